//! Random changes, cuts and rollbacks, checked against descriptions of the tree at each cut.

use std::collections::BTreeMap;
use std::fs::File;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::OFlags;

use crate::job::{DISK, Job, MEMORY, Process};

const NAMES: &[&str] = &["a", "b", "c", "d", "d/a", "d/b", "a/a", "d/a/a"];
/// Several of the pieces in which old bytes are saved.
const FILE_BYTES: u64 = 700_000;

#[derive(Clone, Debug)]
pub enum Step {
    Open(&'static str, OFlags),
    Write(Index, usize),
    WriteAt(Index, usize, u64),
    Truncate(Index, u64),
    Chmod(&'static str, u32),
    MakeDirectory(&'static str),
    Symlink(&'static str, &'static str),
    Link(&'static str, &'static str),
    Remove(&'static str),
    Rename(&'static str, &'static str),
    Exchange(&'static str, &'static str),
    Cut { commit: bool },
    RollBack(Index),
    Forget,
    Reopen,
}

pub fn change(hard_links: bool) -> impl Strategy<Value = Step> {
    let (name, file, offset) = (|| select(NAMES), any::<Index>, || 0..FILE_BYTES);
    let length = || prop_oneof![1..100_usize, 1..300_000_usize];
    let (create, append, truncate) = (OFlags::CREATE, OFlags::APPEND, OFlags::TRUNC);
    let flags = select(vec![OFlags::empty(), create, create | append, create | truncate]);
    let link = move |(from, to)| if hard_links { Step::Link(from, to) } else { Step::Remove(to) };
    prop_oneof![
        5 => (name(), flags).prop_map(|(name, flags)| Step::Open(name, flags)),
        4 => (file(), length()).prop_map(|(file, length)| Step::Write(file, length)),
        4 => (file(), length(), offset()).prop_map(|(f, length, at)| Step::WriteAt(f, length, at)),
        2 => (file(), offset()).prop_map(|(file, size)| Step::Truncate(file, size)),
        1 => (name(), 0o700..0o777_u32).prop_map(|(name, mode)| Step::Chmod(name, mode)),
        2 => name().prop_map(Step::MakeDirectory),
        1 => (name(), name()).prop_map(|(content, name)| Step::Symlink(content, name)),
        2 => (name(), name()).prop_map(link),
        4 => name().prop_map(Step::Remove),
        4 => (name(), name()).prop_map(|(from, to)| Step::Rename(from, to)),
        1 => (name(), name()).prop_map(|(first, second)| Step::Exchange(first, second)),
    ]
}

pub fn step(hard_links: bool) -> impl Strategy<Value = Step> {
    prop_oneof![
        40 => change(hard_links),
        4 => any::<bool>().prop_map(|commit| Step::Cut { commit }),
        2 => any::<Index>().prop_map(Step::RollBack),
        1 => Just(Step::Forget),
        1 => Just(Step::Reopen),
    ]
}

fn steps(hard_links: bool) -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(step(hard_links), 1..80)
}

pub fn populate(process: &Process) {
    std::fs::create_dir(process.path("d")).unwrap();
    process.plant("a", (0..FILE_BYTES).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    process.plant("b", "short");
    process.plant("d/b", "inside");
}

/// Many changes fail, as they would in a job; that must leave no trace either.
pub fn apply(process: &Process, files: &mut Vec<File>, step: &Step, fill: u8) {
    let _ = match *step {
        Step::Open(name, flags) => process.open(name, flags).map(|file| files.push(file)),
        Step::Write(..) | Step::WriteAt(..) | Step::Truncate(..) if files.is_empty() => Ok(()),
        Step::Write(file, length) => process.write(file.get(files), &vec![fill; length]).map(drop),
        Step::WriteAt(file, length, at) => {
            process.write_at(file.get(files), &vec![fill; length], at).map(drop)
        }
        Step::Truncate(file, size) => process.truncate(file.get(files), size),
        Step::Chmod(name, mode) => process.chmod(name, mode),
        Step::MakeDirectory(name) => process.mkdir(name),
        Step::Symlink(content, name) => process.symlink(content, name),
        Step::Link(from, to) => process.link(from, to),
        Step::Remove(name) => process.remove(name),
        Step::Rename(from, to) => process.rename(from, to),
        Step::Exchange(first, second) => process.exchange(first, second),
        _ => unreachable!("not a change"),
    };
}

fn play(mut job: Job, steps: &[Step]) {
    populate(&job);
    let mut cuts = BTreeMap::from([(0, job.tree())]);
    let mut files = Vec::new();
    for (step, number) in steps.iter().zip(1_u8..) {
        match step {
            Step::Cut { commit } => {
                let unsynced = job.cut(number.into());
                if *commit {
                    unsynced.sync().unwrap();
                }
                cuts.insert(u32::from(number), job.tree());
            }
            Step::RollBack(cut) => {
                let epoch = *cuts.keys().nth(cut.index(cuts.len())).unwrap();
                job.roll_back(epoch);
                cuts.split_off(&(epoch + 1));
                assert_eq!(job.tree(), cuts[&epoch], "step {number}");
            }
            Step::Forget if cuts.len() > 2 => {
                cuts.pop_first();
                job.journal.forget(*cuts.keys().next().unwrap()).unwrap();
            }
            Step::Forget => {}
            Step::Reopen => {
                job.commit(number.into());
                cuts.insert(u32::from(number), job.tree());
                job.reopen();
                job.roll_back(number.into());
            }
            change => apply(&job, &mut files, change, number),
        }
    }
    while let Some((epoch, tree)) = cuts.pop_last() {
        job.roll_back(epoch);
        assert_eq!(job.tree(), tree, "at last, to {epoch}");
    }
}

pub fn cases(default: u32) -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    match std::env::var_os("PROPTEST_CASES") {
        Some(_) => config,
        None => ProptestConfig { cases: default, ..config },
    }
}

proptest! {
    #![proptest_config(cases(150))]

    #[test]
    fn on_one_file_system(steps in steps(true)) {
        play(Job::on(MEMORY, MEMORY), &steps);
    }
}

proptest! {
    #![proptest_config(cases(15))]

    /// Deleted files are copied, which does not keep hard links together.
    #[test]
    fn with_the_journal_elsewhere(steps in steps(false)) {
        play(Job::on(DISK, MEMORY), &steps);
    }

    #[test]
    fn on_disk(steps in steps(true)) {
        play(Job::new(), &steps);
    }
}
