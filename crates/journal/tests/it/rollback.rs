//! What is promised beyond the state of the tree: inodes, holds, locks and cost.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::thread;

use belay_control::layout;
use belay_journal::{Change, Journal, Outcome, Places, Span, Target};
use rustix::fs::{FlockOperation, OFlags, fcntl_lock};
use rustix::io::Errno;

use crate::job::{DISK, Job, MEMORY, Process};

#[test]
fn a_rerun_wrapper_keeps_its_descriptor() {
    for (journal, removes_first) in [(DISK, false), (DISK, true), (MEMORY, true)] {
        let job = Job::on(DISK, journal);
        job.replace("out", "before\n");
        job.commit(1);
        job.append("out", "lost\n");
        job.roll_back(1);

        if removes_first {
            job.remove("out").unwrap();
        }
        let out = job.open("out", OFlags::CREATE | OFlags::TRUNC | OFlags::APPEND).unwrap();
        job.write(&out, b"again\n").unwrap();
        job.roll_back(1);
        job.write(&out, b"after\n").unwrap();
        assert_eq!(job.read("out"), "before\nafter\n");
        job.roll_back(1);
        assert_eq!(job.read("out"), "before\n");
    }
}

#[test]
fn a_rerun_wrapper_keeps_its_working_directory() {
    let job = Job::new();
    job.mkdir("run").unwrap();
    job.replace("run/log", "before\n");
    job.commit(1);
    job.remove("run/log").unwrap();
    job.remove("run").unwrap();
    job.mkdir("run").unwrap();
    let directory = fs::File::open(job.path("run")).unwrap();
    job.roll_back(1);
    assert_ne!(directory.metadata().unwrap().nlink(), 0);
    assert_eq!(job.read("run/log"), "before\n");
}

#[test]
fn a_hold_stops_one_rank_until_the_cut() {
    let job = Job::new();
    let log = job.open("log", OFlags::CREATE | OFlags::APPEND).unwrap();
    job.journal.hold(0);
    let change = Change::Content(Target::open_file(log.as_fd()), Span::Cursor { length: 1 });
    let outcome = job.recorder.perform(&change.examine().unwrap(), &mut || unreachable!());
    assert!(matches!(outcome, Outcome::Held(_)));

    let scratch = layout::scratch(&job.directory);
    job.mkdir(scratch.to_str().unwrap()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| job.write(&log, b"after\n").unwrap());
        job.another_process(1).append("log", "before\n");
        job.commit(1);
    });
    assert_eq!(job.read("log"), "before\nafter\n");
    job.roll_back(1);
    assert_eq!(job.read("log"), "before\n");
    job.roll_back(0);
    assert!(scratch.exists(), "Belay's own directories are left alone");
}

#[test]
fn concurrent_writers_are_not_foreign_to_each_other() {
    let job = Job::new();
    job.plant("log", "start\n");
    job.plant("grid", vec![7; 4 << 20]);
    let before = job.tree();
    thread::scope(|scope| {
        for rank in 0..4 {
            let process = job.another_process(rank);
            scope.spawn(move || {
                let log = process.open("log", OFlags::APPEND).unwrap();
                let grid = process.open("grid", OFlags::empty()).unwrap();
                for step in 0..5000 {
                    process.write(&log, b"line\n").unwrap();
                    process.write_at(&grid, &[1; 200], u64::from(step * 4 + rank) * 200).unwrap();
                }
            });
        }
    });
    job.roll_back(0);
    assert_eq!(job.tree(), before);
}

#[test]
fn repeated_changes_need_no_more_records() {
    let job = Job::new();
    job.plant("log", vec![1; 1 << 20]);
    job.plant("grid", vec![1; 8 << 20]);
    let round = || {
        job.append("log", "line\n");
        job.replace("new", [2; 100_000]);
        job.write_at(&job.open("grid", OFlags::empty()).unwrap(), b"cell", 5 << 20).unwrap();
        job.segment(0).metadata().unwrap().len()
    };
    let bytes = round();
    assert!(bytes < 300 << 10, "{bytes}");
    assert_eq!(round(), bytes);
}

#[test]
fn read_only_files_and_directories() {
    for journal in [DISK, MEMORY] {
        let job = Job::on(DISK, journal);
        job.mkdir("old").unwrap();
        job.replace("old/deleted", "precious");
        let file = job.open("old/written", OFlags::CREATE).unwrap();
        job.write(&file, b"before").unwrap();
        ["old/deleted", "old/written"].iter().for_each(|name| job.chmod(name, 0o400).unwrap());
        job.commit(1);
        let before = job.tree();

        job.write_at(&file, b"after, and longer", 0).unwrap();
        job.remove("old/deleted").unwrap();
        job.mkdir("new").unwrap();
        job.replace("new/file", "x");
        ["old", "new"].iter().for_each(|name| job.chmod(name, 0).unwrap());
        job.commit(2);
        job.roll_back(1);
        assert_eq!(job.tree(), before);
    }
}

#[test]
fn a_name_that_is_too_long_does_not_spoil_the_journal() {
    let job = Job::new();
    for length in [300, 5000] {
        let name = "n".repeat(length);
        assert_eq!(job.open(&name, OFlags::CREATE).err(), Some(Errno::NAMETOOLONG));
        assert_eq!(job.remove(&name), Err(Errno::NAMETOOLONG));
    }
    job.roll_back(0);
}

#[test]
fn holes_take_no_space() {
    let job = Job::new();
    let file = fs::File::create(job.path("sparse")).unwrap();
    rustix::io::pwrite(&file, b"end", 1 << 36).unwrap();
    job.replace("sparse", "dense");
    assert!(job.segment(0).metadata().unwrap().len() < 1 << 20);
    job.roll_back(0);
    let file = fs::File::open(job.path("sparse")).unwrap();
    for (offset, expected) in [(0, *b"\0\0\0"), (1 << 36, *b"end")] {
        let mut found = [9; 3];
        rustix::io::pread(&file, &mut found, offset).unwrap();
        assert_eq!(found, expected);
    }
}

#[test]
fn saving_a_file_keeps_its_record_locks() {
    let job = Job::new();
    job.plant("table", "old");
    let file = job.open("table", OFlags::empty()).unwrap();
    fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
    job.write_at(&file, b"new", 0).unwrap();
    let details = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
    assert!(fs::read_to_string(details).unwrap().contains("POSIX"));
    job.roll_back(0);
    assert_eq!(job.read("table"), "old");
}

#[test]
fn more_files_than_the_table_holds() {
    let job = Job::on(MEMORY, MEMORY);
    job.replace("edited", "ours");
    job.plant("edited", "someone else's");
    let edited = job.path("edited");
    (0..20_000).for_each(|number| job.replace(&number.to_string(), "x"));
    let kept = job.journal.roll_back(0).unwrap();
    assert_eq!(kept.iter().map(|kept| &kept.original).collect::<Vec<_>>(), [&edited]);
    assert_eq!(job.tree().len(), 0);
}

#[test]
fn the_journal_gives_way_to_the_job_at_its_quota() {
    let job = Job::new();
    job.plant("big", vec![1; 1 << 20]);
    job.remove("big").unwrap();
    let before = job.journal.bytes();
    let file = job.open("out", OFlags::CREATE).unwrap();
    let is_over_quota = || job.journal.bytes() >= before;
    let write = || if is_over_quota() { Err(Errno::DQUOT) } else { rustix::io::write(&file, b"x") };
    assert_eq!(job.content(&file, Span::Cursor { length: 1 }, write), Ok(1));
    let error = job.journal.roll_back(0).unwrap_err().to_string();
    assert!(error.contains("/out was not journalled: Disk quota exceeded"), "{error}");
}

#[test]
fn only_belays_own_part_of_the_local_directory_is_left_alone() {
    let job = Job::new();
    let (directory, images) = (job.path("job"), job.path(&layout::local_prefix(7)));
    let places =
        Places { job: &directory, working_directory: &job.work, local_images: Some(&images) };
    let journal = Journal::open(places, 1).unwrap();
    journal.roll_back(0).unwrap();
    let process = Process::attach(journal.state(), &job.work, 0);
    let names = [layout::local_prefix(7) + "n1", "belay-results".into()];
    names.iter().for_each(|name| process.mkdir(name).unwrap());
    journal.roll_back(0).unwrap();
    assert_eq!(names.map(|name| job.path(&name).exists()), [true, false]);
}
