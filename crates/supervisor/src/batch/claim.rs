//! Which `belay run` of an earlier allocation this one repeats.
//!
//! Position in the script says little where lines are skipped or run side by side. So a command
//! repeats the first one with the same words that nothing in this allocation has claimed.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use xxhash_rust::xxh3::Xxh3;

use super::ledger::{Ledger, names};
use super::step::{RECORD, StepRecord};
use crate::directory::records::{self, Durability, private_file};
use crate::settings::Options;

/// Gives the step's directory, in which its record is. `command` is empty for `resume`.
pub fn claim(ledger: &Ledger, command: &[OsString], options: &Options) -> io::Result<PathBuf> {
    let places = [env::current_dir()?, options.directory.clone().unwrap_or_default()];
    let words = places.iter().map(|it| it.as_os_str()).chain(command.iter().map(|it| &**it));
    let (prefix, traits) = (format!("{:016x}-", hash(words)), traits(options));
    let path = |number: u32| ledger.steps().join(format!("{prefix}{number}"));
    let numbers: BTreeSet<u32> =
        names(&ledger.steps()).filter_map(|it| it.strip_prefix(&prefix)?.parse().ok()).collect();
    let take = |path: &Path| private_file().create_new(true).open(marker(ledger, path)).map(drop);

    let earlier = numbers.iter().filter(|_| ledger.allocation.restarts > 0);
    let mut candidates: Vec<_> = (earlier.map(|&number| path(number)))
        .filter_map(|path| Some((unclaimed(ledger, &path)?.traits, path)))
        .collect();
    candidates.sort_by_cached_key(|(theirs, _)| theirs.symmetric_difference(&traits).count());
    for (_, path) in candidates {
        match take(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|()| path),
        }
    }
    let path = crate::directory::make_numbered(numbers.last().map_or(1, |it| it + 1), path)?;
    take(&path)?;
    let record = StepRecord { traits, ..StepRecord::default() };
    records::write(&path.join(RECORD), &record, Durability::Cached).map(|()| path)
}

/// The steps of earlier allocations that the script has not come to again.
pub fn steps_ahead(ledger: &Ledger) -> impl Iterator<Item = (PathBuf, StepRecord)> {
    let paths = names(&ledger.steps()).map(|name| ledger.steps().join(name));
    paths.filter_map(|path| unclaimed(ledger, &path).map(|record| (path, record)))
}

fn unclaimed(ledger: &Ledger, step: &Path) -> Option<StepRecord> {
    if marker(ledger, step).exists() { None } else { records::read(&step.join(RECORD)).ok() }
}

/// The file that says that the step is claimed in this allocation.
pub fn marker(ledger: &Ledger, step: &Path) -> PathBuf {
    step.join(format!("claimed-{}", ledger.allocation.restarts))
}

/// What tells apart steps with the same words, but may also change from one allocation to the next.
fn traits(options: &Options) -> BTreeSet<u64> {
    let variables = env::vars_os().filter(|(name, _)| !name.as_bytes().starts_with(b"SLURM"));
    let files = (0..3).filter_map(|number| {
        let target = fs::canonicalize(format!("/proc/self/fd/{number}")).ok()?;
        Some((number.to_string().into(), target.into()))
    });
    let ranks = options.ranks.map(|ranks| ("-n".into(), ranks.to_string().into()));
    variables.chain(files).chain(ranks).map(|(name, value)| hash([&*name, &value])).collect()
}

fn hash<'a>(words: impl IntoIterator<Item = &'a OsStr>) -> u64 {
    let mut hasher = Xxh3::new();
    for word in words {
        hasher.update(word.as_bytes());
        hasher.update(&[0]);
    }
    hasher.digest()
}
