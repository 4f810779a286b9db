//! The instruction sets of this machine's processors. A program chooses its code paths by them when
//! it starts, so it can be restored only where they all exist.

use std::collections::BTreeSet;
use std::fs;

/// As `/proc/cpuinfo` spells them.
pub type InstructionSets = BTreeSet<String>;

/// Every flag that begins like this is an instruction set, so new members need no new release.
const FAMILIES: &[&str] = &["3dnow", "amx", "apx", "avx", "bmi", "mmx", "movdir", "sse"];

/// The others that a program can use. Flags about bugs, power, speed and virtualisation are left
/// out: they differ between equal nodes with their firmware and kernel.
const SINGLES: &str = "abm adx aes clflushopt clwb clzero cldemote cmov cmpccxadd cx16 cx8 f16c \
    fma fma4 fpu fsgsbase fxsr gfni lahf_lm movbe movrs pclmulqdq pni popcnt rdpid rdpru rdrand \
    rdseed rdtscp rtm serialize sha512 sha_ni sm3 sm4 ssse3 tbm tsxldtrk vaes vpclmulqdq waitpkg \
    xgetbv1 xop xsave xsavec xsaveopt";

/// Empty if `/proc/cpuinfo` cannot be read.
pub fn instruction_sets() -> InstructionSets {
    listed_in(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
}

/// Those that every processor has.
fn listed_in(cpuinfo: &str) -> InstructionSets {
    let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let lists: BTreeSet<_> =
        fields.filter(|(name, _)| name.trim() == "flags").map(|(_, list)| list).collect();
    let sets = lists.into_iter().map(|list| -> InstructionSets {
        list.split_whitespace().filter(|flag| is_instruction_set(flag)).map(Into::into).collect()
    });
    sets.reduce(|common, next| &common & &next).unwrap_or_default()
}

fn is_instruction_set(flag: &str) -> bool {
    FAMILIES.iter().any(|family| flag.starts_with(family))
        || SINGLES.split(' ').any(|single| single == flag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_instruction_sets_that_every_processor_has_count() {
        let cpuinfo = "processor\t: 0\nflags\t\t: pni vmx avx2 ibrs hypervisor avx512f amx_tile\n\
            vmx flags\t: ept\nbugs\t\t: spectre_v1\n\nflags\t\t: pni avx2 amx_tile hwp xsaves\n";
        assert_eq!(Vec::from_iter(listed_in(cpuinfo)), ["amx_tile", "avx2", "pni"]);
        assert!(instruction_sets().contains("sse2"));
    }
}
