//! Jobs on a machine that is short of memory, or unlike the one where they started.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use belay_control::layout;
use belay_image::process::{Process, Processor, RegisterSet};
use belay_image::{DATA_START, Image, Label, PAGE_BYTES, Writer};

use crate::harness::{Flavor, Job, Mpi, Site};
use crate::state::restore_twice;

const UP_FOR_A_YEAR: [&str; 4] = ["unshare", "--time", "--monotonic=31536000", "--fork"];

/// Stops the job, lets `change` alter its surroundings, and sees it through more restores.
fn resume_after(job: Job, change: impl FnOnce(&Site)) {
    let site = job.site.clone();
    job.wait_at("restore");
    job.stop();
    site.forbid_fresh_start();
    change(&site);
    restore_twice(site.resume(&[]));
}

/// Whether this user may run commands under `wrapper`.
pub fn permitted(site: &Site, wrapper: &[&str]) -> bool {
    let outcome = site.output(Command::new(wrapper[0]).args(&wrapper[1..]).arg("true"));
    if !outcome.status.success() {
        eprintln!("skipped: this user cannot make the namespace: {}", outcome.stderr);
    }
    outcome.status.success()
}

on_each_mpi!(temporary_directory_is_gone);
fn temporary_directory_is_gone(mpi: &Mpi) {
    let site = Site::new();
    let temporary = site.root().join("first-tmp");
    fs::create_dir(&temporary).unwrap();
    let job =
        site.run(mpi.compile("state/temporary_directory.c")).env("TMPDIR", &temporary).start();
    resume_after(job, |_| fs::remove_dir_all(&temporary).unwrap());
}

#[test]
fn clocks_on_a_younger_machine() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("state/clocks.c"));
    if permitted(&site, &UP_FOR_A_YEAR) {
        resume_after(site.run(program).under(&UP_FOR_A_YEAR).start(), |_| ());
    }
}

#[test]
fn clocks_on_an_older_machine() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("state/clocks.c"));
    if permitted(&site, &UP_FOR_A_YEAR) {
        let job = site.run(program).start();
        job.wait_at("restore");
        job.stop();
        let mut resume = Command::new(UP_FOR_A_YEAR[0]);
        resume.args(&UP_FOR_A_YEAR[1..]).arg(site.belay().get_program());
        restore_twice(site.spawn(resume.arg("resume").arg(site.job_directory())));
    }
}

/// Changes what the newest image of a rank says about it, and returns what it said before.
fn disguise<T>(site: &Site, rank: u32, change: impl FnOnce(&mut Process) -> T) -> T {
    let record = fs::read(site.job_directory().join("job.json")).unwrap();
    let token = serde_json::from_slice::<serde_json::Value>(&record).unwrap()["token"].as_u64();
    let label = Label { job: token.unwrap(), epoch: site.status().checkpoint, rank };
    let path = layout::image(&site.job_directory(), label.epoch, rank);
    let Image { file, mut contents } = Image::open(&path, label).unwrap();
    let before = change(&mut contents.process);

    // The writer uses direct I/O, which takes aligned memory.
    let [bytes, page] = [contents.data_bytes, PAGE_BYTES].map(|n| usize::try_from(n).unwrap());
    let mut buffer = vec![0; bytes + page];
    let start = buffer.as_ptr().align_offset(page);
    let pages = &mut buffer[start..][..bytes];
    file.read_exact_at(pages, DATA_START).unwrap();
    fs::remove_file(&path).unwrap();
    let mut writer = Writer::new(path);
    writer.append(pages).unwrap();
    writer.finish(label, &contents.process).unwrap();
    before
}

#[test]
fn vdso_of_another_kernel() {
    let job = Site::new().run(need!(Flavor::OpenMpi4).compile("state/vdso.c")).start();
    // The last byte of an ELF file's identification is padding.
    let change = |process: &mut Process| process.vdso.code[15] ^= 1;
    resume_after(job, |site| (0..2).for_each(|rank| disguise(site, rank, change)));
}

#[test]
fn processor_that_lacks_what_a_rank_started_with() {
    let job = Site::new().run(need!(Flavor::OpenMpi4).compile("state/umask.c")).start();
    let site = job.site.clone();
    job.wait_at("restore");
    job.stop();
    let swap = |processor| disguise(&site, 1, |it| std::mem::replace(&mut it.processor, processor));
    let modest = Processor { instruction_sets: ["sse2".into()].into(), registers: Vec::new() };
    let real = swap(Processor { instruction_sets: ["avx9000".into()].into(), ..modest.clone() });
    assert!(real.instruction_sets.is_superset(&modest.instruction_sets));
    site.resume(&[]).finish().failure().says("rank 1: it started with").says("lacks: avx9000");
    let registers = vec![RegisterSet { index: 2, start: 1, end: 2 }];
    swap(Processor { registers, ..modest.clone() });
    site.resume(&[]).finish().failure().says("cannot load its registers");

    // A better processor does not raise what the rank needs.
    swap(modest.clone());
    site.resume(&[]).stop();
    assert_eq!(swap(real).instruction_sets, modest.instruction_sets);
    restore_twice(site.resume(&[]));
}

#[test]
fn mapped_data_file_that_was_copied_again() {
    let job = Site::new().run(need!(Flavor::OpenMpi4).compile("state/private_map.c")).start();
    resume_after(job, |site| {
        for entry in fs::read_dir(site.path("")).unwrap() {
            let file = fs::File::open(entry.unwrap().path()).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    });
}

/// The bytes that a rank maps of its staging area.
fn staging_bytes(job: &Job, rank: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.rank_process(rank).unwrap().pid));
    let length = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    maps.unwrap().lines().filter(|line| line.contains("belay-staging")).filter_map(length).sum()
}

/// In a mount namespace of its own, the job is told that only 64 MiB are free.
#[test]
fn image_larger_than_free_memory_is_streamed() {
    let script = "mount --bind meminfo /proc/meminfo && exec \"$@\"";
    let short_of_memory = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"];
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("state/large_memory.c"));
    site.write("meminfo", "MemTotal: 1048576 kB\nMemFree: 65536 kB\nMemAvailable: 65536 kB\n");
    if permitted(&site, &short_of_memory) {
        let job = site.run(program).args(["200"]).under(&short_of_memory).start();
        job.wait_at("restore");
        job.checkpoint();
        let staging = staging_bytes(&job, 0);
        assert!((1..=64 << 20).contains(&staging), "the staging area has {staging} bytes");
        restore_twice(job);
    }
}
