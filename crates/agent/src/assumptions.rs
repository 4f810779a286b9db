//! Checks, at the cut, what each image assumes about the files that ranks share.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belay_control::{Problem, Rank};
use belay_imager::capture::{Assumptions, Claim, Refusal};
use belay_imager::stamps;
use serde::{Deserialize, Serialize};

/// Ranks snapshot at different moments, so one may have pulled a file from under another's image.
pub fn check_assumptions(ranks: &BTreeMap<Rank, Assumptions>) -> Result<(), Refusal> {
    let (mut checked, mut compared) = (BTreeSet::new(), HashSet::new());
    for (&rank, assumptions) in ranks {
        for named @ (path, inode) in &assumptions.named {
            if checked.insert(named) && !fs::metadata(path).is_ok_and(|now| now.ino() == *inode) {
                let cause = format!(
                    "{} was moved or removed while rank {rank} had it open",
                    path.display()
                );
                return Err(Refusal { problem: Problem::new(cause), passing: true });
            }
        }
        for unchanged @ (path, stamp) in &assumptions.unchanged {
            if compared.insert(unchanged)
                && !stamps::matches(path.as_os_str(), *stamp).unwrap_or(false)
            {
                let cause = format!("{} changed while rank {rank} had it mapped", path.display());
                return Err(Refusal { problem: Problem::new(cause), passing: true });
            }
        }
    }
    check_claims(claims(ranks), |claim| claim.file)
}

fn claims(ranks: &BTreeMap<Rank, Assumptions>) -> impl Iterator<Item = (Rank, &Claim)> {
    ranks.iter().flat_map(|(&rank, all)| all.private.iter().map(move |claim| (rank, claim)))
}

/// A claim on a file that other nodes see too, though on devices with other numbers.
#[derive(Serialize, Deserialize)]
pub struct CommonClaim {
    rank: Rank,
    name: OsString,
    bytes: Range<u64>,
    is_writable: bool,
}

pub fn common_claims(
    ranks: &BTreeMap<Rank, Assumptions>,
    is_local: impl Fn(&Path) -> bool,
) -> Vec<CommonClaim> {
    let is_named =
        |claim: &Claim| fs::metadata(&claim.name).is_ok_and(|it| it.ino() == claim.file.1);
    let common = claims(ranks).filter(|(_, claim)| is_named(claim) && !is_local(&claim.name));
    let portable = |(rank, Claim { name, bytes, is_writable, .. }): (Rank, &Claim)| CommonClaim {
        rank,
        name: name.into(),
        bytes: bytes.clone(),
        is_writable: *is_writable,
    };
    common.map(portable).collect()
}

/// Takes the claims of all nodes.
pub fn check_common_claims(all: Vec<CommonClaim>) -> Result<(), Refusal> {
    let claim = |CommonClaim { rank, name, bytes, is_writable }| {
        (rank, Claim { name: PathBuf::from(name), file: (0, 0), bytes, is_writable })
    };
    let all: Vec<_> = all.into_iter().map(claim).collect();
    check_claims(all.iter().map(|(rank, claim)| (*rank, claim)), |claim| &claim.name)
}

fn check_claims<'a, File: Ord>(
    claims: impl Iterator<Item = (Rank, &'a Claim)>,
    file: impl Fn(&'a Claim) -> File,
) -> Result<(), Refusal> {
    let mut by_file: BTreeMap<_, Vec<(Rank, &Claim)>> = BTreeMap::new();
    for (rank, claim) in claims {
        let earlier = by_file.entry(file(claim)).or_default();
        let overlapping =
            earlier.iter().find(|(other, theirs)| *other != rank && theirs.conflicts_with(claim));
        if let Some((other, _)) = overlapping {
            let name = claim.name.display();
            let problem =
                Problem::new(format!("ranks {other} and {rank} share memory through {name}"))
                    .hint("checkpoints go on once they have let go of it");
            return Err(Refusal { problem, passing: false });
        }
        earlier.push((rank, claim));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use belay_image::process::Stamp;

    use super::*;

    #[test]
    fn a_mapped_file_that_changes_before_the_cut_fails_the_epoch() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let found = file.path().metadata().unwrap();
        let stamp =
            Stamp { bytes: 0, modified: (found.mtime(), found.mtime_nsec()), checksum: None };
        let unchanged = vec![(file.path().to_owned(), stamp)];
        let ranks = BTreeMap::from([(0, Assumptions { unchanged, ..Assumptions::default() })]);
        assert!(check_assumptions(&ranks).is_ok());
        fs::write(file.path(), "more").unwrap();
        assert!(check_assumptions(&ranks).unwrap_err().passing);
    }

    #[test]
    fn nodes_may_not_map_the_same_bytes_of_a_common_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let inode = file.path().metadata().unwrap().ino();
        let node = |rank: Rank, bytes, is_local| {
            let (name, file) = (file.path().into(), (rank.into(), inode));
            let private = vec![Claim { name, file, bytes, is_writable: true }];
            let ranks = BTreeMap::from([(rank, Assumptions { private, ..Default::default() })]);
            common_claims(&ranks, |_| is_local)
        };
        let check = |second, is_local| {
            let nodes = [node(0, 0..4096, is_local), node(1, second, is_local)];
            check_common_claims(nodes.into_iter().flatten().collect())
        };
        assert!(check(4096..8192, false).is_ok());
        assert!(check(0..8192, true).is_ok());
        let cause = check(0..8192, false).unwrap_err().problem.cause;
        assert!(cause.starts_with("ranks 0 and 1 share memory through"), "{cause}");
    }
}
