//! Checks, at the cut, what each image assumes about the files that ranks share.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use belay_control::{Problem, Rank};
use belay_imager::capture::{Assumptions, Claim, Refusal};
use belay_imager::stamps;

/// Ranks snapshot at different moments, so one may have pulled a file from under another's image.
pub fn check_assumptions(ranks: &BTreeMap<Rank, Assumptions>) -> Result<(), Refusal> {
    let mut claims: BTreeMap<_, Vec<(Rank, &Claim)>> = BTreeMap::new();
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
        for claim in &assumptions.private {
            let earlier = claims.entry(claim.file).or_default();
            let overlapping = earlier
                .iter()
                .find(|(other, theirs)| *other != rank && theirs.conflicts_with(claim));
            if let Some((other, _)) = overlapping {
                let cause = format!(
                    "ranks {other} and {rank} share memory through {}",
                    claim.name.display()
                );
                let problem =
                    Problem::new(cause).hint("checkpoints go on once they have let go of it");
                return Err(Refusal { problem, passing: false });
            }
            earlier.push((rank, claim));
        }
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
}
