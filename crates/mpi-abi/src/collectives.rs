//! Amends the rules by which MPICH chooses its algorithms for collectives.
//!
//! MPICH sees each rank as a node, and so never reaches its rules for shared memory. It takes other
//! rules only as a whole file, in a form that changes with its version. So they are made from the
//! library's own, and a rule that is not found word for word is left alone. They depend on nothing
//! but the library, so all ranks agree.

use memchr::memmem;

use crate::elf::Elf;
use crate::{Family, Library};

/// Names the file of rules.
pub const RULES_VARIABLE: &str = "MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE";

const START: &str = r#"{"collective=bcast":"#;

const AMENDMENTS: [(&str, &str); 2] = [
    // Halving the data takes twice the steps, which no link repays for so few bytes.
    (
        r#""avg_msg_size<=8":{"algorithm=MPIR_Allreduce_intra_recursive_doubling""#,
        r#""avg_msg_size<=4096":{"algorithm=MPIR_Allreduce_intra_recursive_doubling""#,
    ),
    // With one peer there is nothing to overlap, and this spares a message to oneself.
    (
        r#""comm_size<8":{"avg_msg_size<=32768":{"algorithm=MPIR_Alltoall_intra_scattered""#,
        concat!(
            r#""comm_size<3":{"algorithm=MPIR_Alltoall_intra_pairwise":{}},"#,
            r#""comm_size<8":{"avg_msg_size<=32768":{"algorithm=MPIR_Alltoall_intra_scattered""#,
        ),
    ),
];

/// `None` if the library has no rules that need amending.
pub fn rules(library: &Library, family: Family) -> Option<String> {
    (family == Family::Mpich).then(|| amend(&Elf::read(&library.path)?.constants()?))?
}

fn amend(constants: &[u8]) -> Option<String> {
    memmem::find_iter(constants, START).find_map(|start| {
        let own = str::from_utf8(constants[start..].split(|byte| *byte == 0).next()?).ok()?;
        let amended = (AMENDMENTS.iter())
            .fold(own.to_owned(), |rules, (old, new)| rules.replacen(old, new, 1));
        (amended != own).then_some(amended)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rules_that_are_known_are_amended() {
        let (old, new) = AMENDMENTS[0];
        let other = format!("\0{START}unknown\0");
        assert_eq!(amend(other.as_bytes()), None);
        let both = format!("{other}{START}{old}}}\0more");
        assert_eq!(amend(both.as_bytes()), Some(format!("{START}{new}}}")));
    }
}
