//! `--local-dir` on one machine, where every image also goes to the job directory at once.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use belay_control::layout;
use rustix::process::Signal;

use crate::harness::{Flavor, Job, Launch, Mpi, PATIENCE, Site};
use crate::state::restore_twice;
use crate::surroundings::permitted;

fn local(site: &Site) -> PathBuf {
    site.root().join("local")
}

fn entries(directory: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn copies(site: &Site) -> Vec<PathBuf> {
    let files = entries(local(site)).into_iter().flat_map(entries);
    files.filter(|path| path.extension().is_some_and(|it| it == "img")).collect()
}

fn launch(mpi: &Mpi, site: &Site, local: PathBuf) -> Launch {
    let launch = site.run(mpi.compile("state/large_memory.c")).args(["8"]);
    launch.flags(["--local-dir".into(), local])
}

fn checkpointed(mpi: &Mpi) -> Job {
    let site = Site::new();
    let job = launch(mpi, &site, local(&site)).start();
    job.wait_at("restore");
    job.checkpoint();
    job
}

#[test]
fn local_copies_are_private_follow_the_kept_epochs_and_end_with_the_agent() {
    let job = checkpointed(&need!(Flavor::OpenMpi4));
    let site = job.site.clone();
    let [shelf] = &entries(local(&site))[..] else { job.fail("expected one directory") };
    assert_eq!(shelf.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(copies(&site).len(), 2);
    (0..3).for_each(|_| _ = job.checkpoint());
    job.wait_for("old copies to go", || (copies(&site).len() == 4).then_some(()));
    job.stop();
    assert_eq!(entries(local(&site)), [] as [PathBuf; 0]);
    restore_twice(site.resume(&[]));
    assert_eq!(entries(local(&site)), [] as [PathBuf; 0]);
}

#[test]
fn a_damaged_copy_gives_way_to_the_next() {
    let job = checkpointed(&need!(Flavor::OpenMpi4));
    for copy in copies(&job.site) {
        fs::File::options().write(true).open(copy).unwrap().write_all_at(b"oops", 20).unwrap();
    }
    job.site.forbid_fresh_start();
    assert_eq!(job.kill_and_recover(0).checkpoint, 1);
    job.wait_for_output("is damaged");
    restore_twice(job);
}

#[test]
fn a_wiped_disk_is_named_and_used_again() {
    let job = checkpointed(&need!(Flavor::OpenMpi4));
    fs::remove_dir_all(local(&job.site)).unwrap();
    job.checkpoint();
    job.wait_for_output("something has removed the images");
    assert_eq!(copies(&job.site).len(), 2);
    restore_twice(job);
}

#[test]
fn a_directory_that_cannot_be_made_costs_no_checkpoint() {
    let site = Site::new();
    site.write("file", "");
    let job = launch(&need!(Flavor::OpenMpi4), &site, site.path("file/below")).start();
    job.wait_for_output("goes straight to the job directory");
    job.wait_at("restore");
    restore_twice(job);
}

#[test]
fn a_full_disk_costs_no_checkpoint() {
    let script = "mount -t tmpfs -o size=$0 none ../local && exec \"$@\"";
    // A file system runs out of names where no look at its free space foresees it.
    for limits in ["1m", "1g,nr_inodes=4"] {
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, limits];
        let site = Site::new();
        fs::create_dir(local(&site)).unwrap();
        if permitted(&site, &wrapper) {
            let job = launch(&need!(Flavor::OpenMpi4), &site, local(&site)).under(&wrapper).start();
            job.wait_at("restore");
            job.checkpoint();
            job.wait_for_output("goes straight to the job directory");
            restore_twice(job);
        }
    }
}

/// The job is told that only 16 MiB are free, and has no privilege to override permissions.
#[test]
fn a_disk_that_fails_under_a_streamed_image_is_avoided_on_the_next_try() {
    let script = "mount --bind meminfo /proc/meminfo && exec setpriv --bounding-set=-all \"$@\"";
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"];
    let (site, mpi) = (Site::new(), need!(Flavor::OpenMpi4));
    site.write("meminfo", "MemAvailable: 16384 kB\n");
    if permitted(&site, &wrapper) {
        let job = launch(&mpi, &site, local(&site)).under(&wrapper).start();
        job.wait_at("restore");
        let shelf = entries(local(&site)).remove(0);
        fs::set_permissions(&shelf, fs::Permissions::from_mode(0o500)).unwrap();
        job.checkpoint();
        job.wait_for_output("goes straight to the job directory");
        fs::set_permissions(&shelf, fs::Permissions::from_mode(0o700)).unwrap();
        restore_twice(job);
    }
}

/// Kills all of the job at once, which leaves its copies on the disk.
fn cut_power(job: Job) -> Site {
    let (site, agent) = (job.site.clone(), job.agent());
    job.signal(Signal::STOP);
    assert!(agent.signal(Signal::KILL) && agent.ends_within(PATIENCE));
    drop(job);
    assert_eq!(copies(&site).len(), 2);
    site
}

#[test]
fn a_resume_uses_the_copies_that_a_killed_agent_left() {
    let site = cut_power(checkpointed(&need!(Flavor::OpenMpi4)));
    (0..2).for_each(|rank| fs::remove_file(layout::image(&site.job_directory(), 1, rank)).unwrap());
    site.forbid_fresh_start();
    restore_twice(site.resume(&[]));
    assert_eq!(entries(local(&site)), [] as [PathBuf; 0]);
}

#[test]
fn copies_of_another_epoch_with_the_same_number_are_not_used() {
    let site = cut_power(checkpointed(&need!(Flavor::OpenMpi4)));
    let directory = site.job_directory();
    (0..2).for_each(|rank| fs::remove_file(layout::image(&directory, 1, rank)).unwrap());
    let origin = layout::epoch(&directory, 1).join("origin");
    fs::remove_file(&origin).unwrap();
    std::os::unix::fs::symlink("0123456789abcdef", origin).unwrap();
    site.open("restore");
    site.resume(&[]).finish().success().says("image is on no node");
}

#[test]
fn a_later_job_removes_what_a_dead_one_no_longer_needs_and_nothing_else() {
    let mpi = need!(Flavor::OpenMpi4);
    let first = cut_power(checkpointed(&mpi));
    fs::remove_file(layout::image(&first.job_directory(), 1, 0)).unwrap();
    let strangers = local(&first).join("belay-notes");
    fs::create_dir(&strangers).unwrap();
    let run_until = |copies_left: usize| {
        let job = launch(&mpi, &Site::new(), local(&first)).start();
        job.wait_for("a sweep", || (copies(&first).len() == copies_left).then_some(()));
        job.open("restore");
        job.finish().success();
        assert_eq!(copies(&first).len(), copies_left);
    };
    run_until(1);
    fs::remove_dir_all(first.job_directory()).unwrap();
    run_until(0);
    assert_eq!(entries(local(&first)), [strangers]);
}
