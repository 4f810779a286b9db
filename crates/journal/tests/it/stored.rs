//! The journal on disk: torn, damaged, moved, incomplete, of another version.

use std::fs;

use belay_control::layout;
use belay_journal::Error;

use crate::job::{self, Job, Process};

/// A job whose segment 0 holds a record of each size.
fn busy_job() -> Job {
    let job = Job::new();
    job.plant("old", "precious");
    job.replace("new", "fresh");
    job.replace("old", "overwritten");
    job
}

#[test]
fn a_torn_tail_is_dropped() {
    let mut job = busy_job();
    let whole = fs::read(job.segment(0)).unwrap();
    job.replace("never-made", "");
    fs::remove_file(job.path("never-made")).unwrap();
    let longer = fs::read(job.segment(0)).unwrap();
    fs::write(job.segment(0), &longer[..whole.len() + 5]).unwrap();
    job.reopen();
    job.roll_back(0);
    assert_eq!((job.read("old").as_str(), job.tree().len()), ("precious", 1));
}

#[test]
fn damage_to_any_record_is_refused_before_files_are_touched() {
    const END_MARK_BYTES: usize = 128;
    let job = busy_job();
    let (tree, sound) = (job.tree(), fs::read(job.segment(0)).unwrap());
    for index in 0..sound.len() - END_MARK_BYTES {
        let mut damaged = sound.clone();
        damaged[index] ^= 0x10;
        fs::write(job.segment(0), damaged).unwrap();
        let error = job.journal.roll_back(0).expect_err(&format!("byte {index}"));
        assert!(matches!(error, Error::Damaged { .. } | Error::Version { .. }), "{error}");
        assert!(error.to_string().contains("0.undo"), "{error}");
    }
    assert_eq!(job.tree(), tree);
}

#[test]
fn another_version_is_named() {
    let job = Job::new();
    let mut bytes = fs::read(job.segment(0)).unwrap();
    bytes[8] = 9;
    fs::write(job.segment(0), bytes).unwrap();
    let error = job.journal.roll_back(0).unwrap_err().to_string();
    assert!(error.ends_with("0.undo has format version 9, and this Belay reads 1"), "{error}");
}

#[test]
fn forgotten_lost_and_reused_epochs_are_refused() {
    let job = busy_job();
    (1..=3).for_each(|epoch| job.commit(epoch));
    assert!(matches!(job.journal.begin_cut(3), Err(Error::Reused { .. })));
    let before = job.journal.bytes();
    job.journal.forget(1).unwrap();
    assert!(job.journal.bytes() < before);
    assert!(matches!(job.journal.roll_back(0), Err(Error::Missing { .. })));
    fs::remove_file(job.segment(2)).unwrap();
    let error = job.journal.roll_back(1).unwrap_err().to_string();
    assert!(error.contains("2.undo is missing"), "{error}");
}

#[test]
fn a_record_that_cannot_be_written_spoils_only_earlier_epochs() {
    let mut job = busy_job();
    job.commit(1);
    fs::remove_file(job.segment(1)).unwrap();
    std::os::unix::fs::symlink("/dev/full", job.segment(1)).unwrap();
    job.append("old", ", and more");
    assert_eq!(job.read("old"), "overwritten, and more");
    fs::remove_file(job.segment(1)).unwrap();
    job.commit(2);
    job.append("old", ", and too much");
    job.reopen();
    for epoch in [0, 1] {
        let error = job.journal.roll_back(epoch).unwrap_err().to_string();
        assert!(error.contains("/old was not journalled: No space left"), "{error}");
    }
    job.roll_back(2);
    assert_eq!(job.read("old"), "overwritten, and more");
}

#[test]
fn a_moved_job_directory_takes_its_files_along() {
    let job = Job::new();
    let (first, second) = (job.path("first"), job.path("second"));
    let journal = job::open(&first);
    journal.roll_back(0).unwrap();
    let process = Process::attach(journal.state(), &first, 0);
    process.plant("log", "one\n");
    process.append("log", "two\n");
    job.plant("outside", "deleted");
    process.remove("../outside").unwrap();

    fs::rename(&first, &second).unwrap();
    assert_eq!(job::open(&second).roll_back(0).unwrap(), []);
    assert_eq!([job.read("second/log"), job.read("outside")], ["one\n", "deleted"]);
    assert_eq!(fs::read_dir(layout::journal(&second)).unwrap().count(), 2);
}
