//! What a rank needs of a processor that it is to go on with.

use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::sync::OnceLock;

use belay_control::Problem;
use belay_control::processor::instruction_sets;
use belay_image::process::{Processor, RegisterSet};

const XSAVE_LEAF: u32 = 0xd;
/// The x87 and SSE registers, below this, have fixed places.
const FIRST_EXTENSION: u32 = 2;
/// Linux has dropped MPX, so these are never in use, and newer processors lack them.
const BOUND_REGISTERS: [u32; 2] = [3, 4];

pub fn this_one() -> &'static Processor {
    static THIS_ONE: OnceLock<Processor> = OnceLock::new();
    THIS_ONE.get_or_init(examine)
}

fn examine() -> Processor {
    // SAFETY: the instruction exists wherever the kernel has enabled XSAVE.
    let enabled = if is_x86_feature_detected!("xsave") { unsafe { _xgetbv(0) } } else { 0 };
    let describe = |index| {
        let place = __cpuid_count(XSAVE_LEAF, index);
        RegisterSet { index, start: place.ebx, end: place.ebx + place.eax }
    };
    let indices = (FIRST_EXTENSION..u64::BITS).filter(|index| enabled & (1 << index) != 0);
    Processor { instruction_sets: instruction_sets(), registers: indices.map(describe).collect() }
}

/// Refuses a processor on which the rank would crash or lose the contents of registers.
pub fn check(needed: &Processor) -> Result<(), Problem> {
    let (here, host) = (this_one(), belay_control::system::host_name());
    let lacking = &needed.instruction_sets - &here.instruction_sets;
    let cause = if !lacking.is_empty() {
        let names = Vec::from_iter(lacking).join(", ");
        format!("it started with instruction sets that the processor of {host} lacks: {names}")
    } else if !can_load(needed, here) {
        format!("the processor of {host} cannot load its registers, which another kind has saved")
    } else {
        return Ok(());
    };
    Err(Problem::new(cause).hint("run `belay resume` on nodes like those that it last ran on"))
}

/// A parked thread's registers are in a signal frame. Linux silently drops the vector registers
/// of one that is larger than its own, and misreads one that is laid out differently.
fn can_load(saved: &Processor, here: &Processor) -> bool {
    let end = |processor: &Processor| processor.registers.iter().map(|set| set.end).max();
    let mut used = saved.registers.iter().filter(|set| !BOUND_REGISTERS.contains(&set.index));
    end(saved) <= end(here) && used.all(|set| here.registers.contains(set))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_registers(sets: &[(u32, u32, u32)]) -> Processor {
        let registers = sets.iter().map(|&(index, start, end)| RegisterSet { index, start, end });
        Processor { registers: registers.collect(), ..Processor::default() }
    }

    #[test]
    fn registers_load_only_into_the_same_places() {
        let (avx, bounds, keys) = ((2, 576, 832), (3, 960, 1024), (9, 2688, 2696));
        let small = with_registers(&[avx]);
        let large = with_registers(&[avx, keys]);
        let moved = with_registers(&[avx, (9, 2432, 2440)]);
        assert!(can_load(&small, &large) && !can_load(&large, &small));
        assert!(!can_load(&moved, &large));
        assert!(can_load(&with_registers(&[avx, bounds, keys]), &large));
        assert!(!can_load(&with_registers(&[avx, bounds]), &small));
        let here = this_one();
        assert_eq!(
            here.instruction_sets.contains("avx"),
            here.registers.contains(&small.registers[0])
        );
    }
}
