//! Job directories that are taken, shared, moved, damaged, unwritable or full.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use belay_control::layout;

use super::conduct;
use crate::harness::{Flavor, Mpi, Site};

/// Leaves a stopped job with checkpoints 1 and 2, which ends as soon as it is resumed.
fn stopped_job(mpi: &Mpi) -> Site {
    let site = Site::new();
    let job = conduct(&site, mpi, &["wait"]).start();
    job.wait_at("0");
    job.checkpoint();
    job.stop();
    site.open("0");
    site
}

#[test]
fn a_directory_in_use_is_refused_even_with_fresh() {
    let (site, mpi) = (Site::new(), need!(Flavor::OpenMpi4));
    let job = conduct(&site, &mpi, &["wait"]).start();
    job.wait_running();
    assert_eq!(fs::metadata(site.job_directory()).unwrap().permissions().mode() & 0o777, 0o700);
    conduct(&site, &mpi, &["wait"]).flags(["--fresh"]).finish().failure().says("in use");
    site.resume(&[]).finish().failure().says("in use");
    job.open("0");
    job.finish().success();
}

#[test]
fn an_unfinished_job_is_discarded_only_with_fresh() {
    let mpi = need!(Flavor::OpenMpi4);
    let site = stopped_job(&mpi);
    conduct(&site, &mpi, &["wait"]).finish().failure().says("belay resume").says("--fresh");
    site.resume(&["-n", "3"]).finish().failure().says("2 ranks");
    assert_eq!(site.status().checkpoint, 2);
    conduct(&site, &mpi, &["wait"]).flags(["--fresh"]).finish().success();
    assert_eq!(site.status().checkpoint, 0);
    conduct(&site, &mpi, &["wait"]).finish().success();
}

#[test]
fn the_working_directory_can_be_the_job_directory_and_loses_nothing() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("conduct.c"));
    let own = ["checkpoints/1/data", "journal/data", "scratch/data", "job.json", "status.json"];
    for name in own {
        fs::create_dir_all(site.path(name).parent().unwrap()).unwrap();
        site.write(name, "mine");
    }
    for _ in 0..2 {
        let mut run = site.belay();
        site.output(run.args(["run", "--fresh", "--dir", "."]).arg(&program).arg("halves"))
            .success();
        site.output(site.belay().args(["clean", "."])).success();
    }
    assert!(own.iter().all(|name| site.read(name) == "mine"));
}

#[test]
fn a_file_named_belay_is_not_in_the_way() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("conduct.c"));
    site.write("belay", "mine");
    site.output(site.belay().arg("run").arg(program).arg("halves")).success();
    assert_eq!(site.output(site.belay().args(["status", "--json"])).json()["state"], "finished");
    assert_eq!(site.read("belay"), "mine");
}

#[test]
fn a_stopped_job_can_move_to_a_long_path() {
    let site = stopped_job(&need!(Flavor::OpenMpi4));
    let moved = site.root().join("far away ".repeat(20));
    fs::rename(site.job_directory(), &moved).unwrap();
    site.forbid_fresh_start();
    fs::remove_file(site.path("gate-0")).unwrap();
    let job = site.spawn(site.belay().arg("resume").arg(&moved));
    job.wait_for_output("resuming from checkpoint 2");
    site.output(site.belay().arg("checkpoint").arg(&moved))
        .success()
        .prints("checkpoint 3 saved\n");
    job.open("0");
    job.finish().success();
}

fn replace_in(file: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(file).unwrap();
    assert!(text.contains(old), "{text}");
    fs::write(file, text.replacen(old, new, 1)).unwrap();
}

#[test]
fn a_damaged_manifest_falls_back() {
    let site = stopped_job(&need!(Flavor::OpenMpi4));
    let manifest = layout::epoch(&site.job_directory(), 2).join("manifest.json");
    replace_in(&manifest, r#""exited":[]"#, r#""exited":[1]"#);
    site.forbid_fresh_start();
    site.resume(&[]).finish().success().says("manifest.json is damaged").says("from checkpoint 1");
}

#[test]
fn another_build_hands_a_job_to_the_one_that_started_it() {
    let site = stopped_job(&need!(Flavor::OpenMpi4));
    let record = fs::read(site.job_directory().join("job.json")).unwrap();
    let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
    // The same program, but for the hash by which it knows its library.
    let hash = record["payload_hash"].as_str().unwrap().as_bytes();
    let mut program = fs::read(site.belay().get_program()).unwrap();
    while let Some(place) = program.windows(hash.len()).position(|bytes| bytes == hash) {
        program[place] = b'x';
    }
    let upgraded = site.root().join("upgraded");
    fs::write(&upgraded, program).unwrap();
    fs::set_permissions(&upgraded, fs::Permissions::from_mode(0o700)).unwrap();
    site.forbid_fresh_start();
    let mut resume = Command::new(upgraded);
    site.output(resume.arg("resume").arg(site.job_directory())).success().says("from checkpoint");
}

#[test]
fn a_job_of_an_unknown_build_or_format_is_not_resumed() {
    let site = stopped_job(&need!(Flavor::OpenMpi4));
    let record = site.job_directory().join("job.json");
    replace_in(&record, r#""payload_hash":""#, r#""payload_hash":"0"#);
    site.resume(&[]).finish().failure().says("another build").says("hint:");
    replace_in(&record, r#""version":1"#, r#""version":99"#);
    site.resume(&[]).finish().failure().says("format 99").says("hint:");
}

#[test]
fn an_unwritable_directory_is_refused() {
    let site = Site::unprivileged();
    let program = site.import(need!(Flavor::OpenMpi4).compile("conduct.c"));
    fs::create_dir(site.job_directory()).unwrap();
    fs::set_permissions(site.job_directory(), fs::Permissions::from_mode(0o555)).unwrap();
    site.run(program).args(["halves"]).finish().failure().says("Permission denied").says("--dir");
}

/// A small file system on the job directory, where the tests may mount one.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(site: &Site, mebibytes: u32) -> Option<Self> {
        let path = site.job_directory();
        fs::create_dir(&path).unwrap();
        let options = format!("size={mebibytes}m,mode=700");
        let mut mount = Command::new("mount");
        if !mount.args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&path).status().ok()?.success()
        {
            eprintln!("skipped: only root can mount a small disk");
            return None;
        }
        Some(Self(path))
    }

    fn fill_but_for(&self, bytes: u64) {
        let disk = rustix::fs::statvfs(&self.0).unwrap();
        let filler =
            tempfile::NamedTempFile::with_prefix_in("filler", &self.0).unwrap().keep().unwrap().0;
        let length = disk.f_bavail * disk.f_frsize - bytes;
        rustix::fs::fallocate(filler, rustix::fs::FallocateFlags::empty(), 0, length).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().ok();
    }
}

#[test]
fn a_full_disk_is_refused() {
    let (site, mpi) = (Site::new(), need!(Flavor::OpenMpi4));
    let Some(disk) = SmallDisk::mount(&site, 1) else { return };
    disk.fill_but_for(0);
    conduct(&site, &mpi, &["wait"]).finish().failure().says("No space left").says("--dir");
}

#[test]
fn a_filling_disk_costs_the_older_checkpoint_but_never_the_last_or_the_job() {
    let (site, mpi) = (Site::new(), need!(Flavor::OpenMpi4));
    let Some(disk) = SmallDisk::mount(&site, 256) else { return };
    let job = conduct(&site, &mpi, &["wait", "8"]).start();
    job.wait_at("0");
    site.forbid_fresh_start();
    let [older, newer] = [job.checkpoint(), job.checkpoint()];
    disk.fill_but_for(1 << 20);
    let older = layout::epoch(&site.job_directory(), older);
    job.wait_for("the older epoch to go", || (!older.exists()).then_some(()));

    disk.fill_but_for(1 << 20);
    site.ask("stop", &[]).failure().says("not enough disk space");
    assert_eq!(job.kill_and_recover(0).checkpoint, newer);
    job.open("0");
    job.finish().success();
}
