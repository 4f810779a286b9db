//! Jobs that lose a rank, an agent, their supervisor or an image, and still end well.

use std::fs;
use std::path::{Path, PathBuf};

use belay_control::{Epoch, layout};
use rustix::process::Signal;

use crate::harness::{Flavor, Job, Launch, Melt, Mpi, PATIENCE, Site, campaign, poll};

/// A ring that waits at `gates` gates, named from "0".
fn start_ring(site: &Site, ring: &Path, ranks: u32, gates: u32) -> Job {
    site.run(ring).ranks(ranks).args(["100", &gates.to_string()]).start()
}

pub fn ring_output(ranks: u32, stages: impl IntoIterator<Item = u32>) -> String {
    let line = |stage| format!("stage {stage}: {}\n", 100 * ranks * (stage + 1));
    stages.into_iter().map(line).collect()
}

fn checkpoint_at(job: &Job, gate: &str) -> Epoch {
    job.wait_at(gate);
    job.site.forbid_fresh_start();
    job.checkpoint()
}

/// Each kill comes a stage after the checkpoint, so messages and output are repeated.
fn ring_survives(site: &Site, ring: &Path, ranks: u32) {
    let job = start_ring(site, ring, ranks, 4);
    for (saved_at, killed_at, victim) in [("0", "1", 0), ("2", "3", ranks - 1)] {
        checkpoint_at(&job, saved_at);
        job.open(saved_at);
        job.wait_at(killed_at);
        job.kill_and_recover(victim);
        job.open(killed_at);
    }
    job.finish().success().prints(&ring_output(ranks, 0..=4));
    let status = site.status();
    assert_eq!((status.state.as_str(), status.restarts), ("finished", 2));
}

on_each_mpi!(ring_survives_kills);
fn ring_survives_kills(mpi: &Mpi) {
    ring_survives(&Site::new(), &mpi.compile("ring.c"), 2);
}

on_each_mpi!(more_ranks_than_cores);
fn more_ranks_than_cores(mpi: &Mpi) {
    let cores = u32::try_from(std::thread::available_parallelism().unwrap().get()).unwrap();
    ring_survives(&Site::new(), &mpi.compile("ring.c"), cores + 3);
}

#[test]
fn single_rank() {
    let job = Site::new().run(need!(Flavor::OpenMpi4).compile("state/umask.c")).ranks(1).start();
    checkpoint_at(&job, "restore");
    job.kill_and_recover(0);
    job.open("restore");
    job.finish().success().prints("intact\n");
}

#[test]
fn ordinary_user() {
    let site = Site::unprivileged();
    ring_survives(&site, &site.import(need!(Flavor::OpenMpi4).compile("ring.c")), 2);
}

on_each_mpi!(kill_before_the_first_checkpoint_starts_afresh);
fn kill_before_the_first_checkpoint_starts_afresh(mpi: &Mpi) {
    let job = start_ring(&Site::new(), &mpi.compile("ring.c"), 2, 1);
    job.wait_at("0");
    job.kill_and_recover(1);
    job.open("0");
    job.finish().success().prints(&ring_output(2, 0..=1));
}

on_each_mpi!(stop_and_resume);
fn stop_and_resume(mpi: &Mpi) {
    let site = Site::new();
    let mut job = start_ring(&site, &mpi.compile("ring.c"), 2, 2);
    for stage in 0..2 {
        let gate = stage.to_string();
        job.wait_at(&gate);
        job.stop().prints(&ring_output(2, [stage]));
        assert_eq!(site.status().state, "stopped");
        assert_nothing_runs(&site);
        site.forbid_fresh_start();
        site.open(&gate);
        job = site.resume(&[]);
    }
    job.finish().success().prints(&ring_output(2, [2]));
}

/// Leaves a stopped ring with two checkpoints, and returns rank 1's images, the older first.
fn stopped_ring(site: &Site, ring: &Path) -> [PathBuf; 2] {
    let job = start_ring(site, ring, 2, 2);
    let older = checkpoint_at(&job, "0");
    job.open("0");
    job.wait_at("1");
    job.stop();
    site.open("1");
    [older, site.status().checkpoint].map(|epoch| layout::image(&site.job_directory(), epoch, 1))
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

fn flip_one_bit(file: &Path) {
    edit(file, |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
    });
}

fn falls_back_after(damage: impl FnOnce(&Path)) {
    let site = Site::new();
    let [_, newest] = stopped_ring(&site, &need!(Flavor::OpenMpi4).compile("ring.c"));
    damage(&newest);
    site.resume(&[]).finish().success().says("rank-1.img").prints(&ring_output(2, [2]));
}

#[test]
fn damaged_image_falls_back() {
    falls_back_after(flip_one_bit);
}

#[test]
fn damaged_header_falls_back() {
    falls_back_after(|image| edit(image, |bytes| bytes[..64].fill(0xff)));
}

#[test]
fn cut_off_image_falls_back() {
    falls_back_after(|image| edit(image, |bytes| bytes.truncate(bytes.len() / 2)));
}

#[test]
fn missing_image_falls_back() {
    falls_back_after(|image| fs::remove_file(image).unwrap());
}

#[test]
fn with_every_image_damaged_the_job_does_not_start_over() {
    let site = Site::new();
    for image in stopped_ring(&site, &need!(Flavor::OpenMpi4).compile("ring.c")) {
        flip_one_bit(&image);
    }
    let outcome = site.resume(&[]).finish().failure().says("rank-1.img").says("--fresh").prints("");
    assert!(!outcome.stderr.contains("no-fresh-start"), "{outcome}");
}

#[test]
fn replaced_library_is_noticed() {
    let mpi = need!(Flavor::OpenMpi4);
    let site = Site::new();
    let library = site.root().join("libextra.so");
    let install = |optimisation| {
        let build = mpi.compile_with("empty.c", &["-shared", "-fPIC", optimisation]);
        fs::copy(build, &library).unwrap();
    };
    install("-O0");
    let ring = mpi.compile_with("ring.c", &["-Wl,--no-as-needed", library.to_str().unwrap()]);
    stopped_ring(&site, &ring);

    install("-O2");
    site.resume(&[]).finish().failure().says("libextra.so").says("hint:").prints("");

    // The same code with a new modification time will do.
    install("-O0");
    site.resume(&[]).finish().success().prints(&ring_output(2, [2]));
}

on_each_mpi!(killed_agent_is_replaced);
fn killed_agent_is_replaced(mpi: &Mpi) {
    let site = Site::new();
    let job = start_ring(&site, &mpi.compile("ring.c"), 2, 1);
    checkpoint_at(&job, "0");
    let old_processes = job.descendants();
    assert!(job.agent().signal(Signal::KILL));
    job.wait_recovered(1);
    assert!(old_processes.iter().all(|process| process.ends_within(PATIENCE)));
    job.open("0");
    job.finish().success().prints(&ring_output(2, 0..=1));
    assert_nothing_runs(&site);
}

#[track_caller]
fn assert_nothing_runs(site: &Site) {
    poll(PATIENCE, || site.processes().is_empty().then_some(()));
    let left: Vec<_> = site.processes().iter().map(|process| process.command_line()).collect();
    assert!(left.is_empty(), "left running: {left:?}");
}

/// Other jobs use `/dev/shm` too, so a job's files are known by its processes' hold on them.
fn shared_memory_files(job: &Job) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for process in job.descendants() {
        let directory = PathBuf::from(format!("/proc/{}", process.pid));
        let maps = fs::read_to_string(directory.join("maps")).unwrap();
        files.extend(maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())));
        let descriptors = fs::read_dir(directory.join("fd")).unwrap().flatten();
        files.extend(descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()));
    }
    files.retain(|file| file.starts_with("/dev/shm"));
    files
}

on_each_mpi!(killed_supervisor_leaves_nothing_and_resumes);
fn killed_supervisor_leaves_nothing_and_resumes(mpi: &Mpi) {
    let site = Site::new();
    let job = start_ring(&site, &mpi.compile("ring.c"), 2, 1);
    checkpoint_at(&job, "0");
    let (processes, mut files) = (job.descendants(), shared_memory_files(&job));
    job.signal(Signal::KILL);
    job.finish();
    assert!(processes.iter().all(|process| process.ends_within(PATIENCE)));
    assert_nothing_runs(&site);
    files.retain(|file| file.exists());
    assert!(files.is_empty(), "left behind: {files:?}");
    assert_ne!(site.status().state, "running");

    site.open("0");
    site.resume(&[]).finish().success().prints(&ring_output(2, [1]));
}

#[test]
fn ranks_in_a_group_of_their_own_die_with_supervisor_and_agent() {
    let (site, ring) = (Site::new(), need!(Flavor::OpenMpi4).compile("ring.c"));
    let job = site.run("sh").args(["-c", "timeout 600 $0 100 1; true"]).args([ring]).start();
    checkpoint_at(&job, "0");
    job.kill_and_recover(0);
    let agent = job.agent();
    // Neither gets the time to clean up after the other.
    job.signal(Signal::STOP);
    assert!(agent.signal(Signal::KILL));
    job.signal(Signal::KILL);
    job.finish();
    assert_nothing_runs(&site);
}

/// A ring with one gate, which `script` starts as `"$@"`.
fn wrapped_ring(site: &Site, ring: &Path, script: &str) -> Launch {
    site.run("sh").args(["-c", script, "sh", ring.to_str().unwrap(), "100", "1"])
}

#[test]
fn wrapper_reads_on_where_it_was_in_the_input() {
    let (site, ring) = (Site::new(), need!(Flavor::OpenMpi4).compile("ring.c"));
    site.write("input", "before\nafter\n");
    let input = fs::File::open(site.path("input")).unwrap();
    // The first line is read only once, as if by the program.
    let script = r#"[ -e no-fresh-start ] || read -r line; "$@"; cat"#;
    let job = wrapped_ring(&site, &ring, script).stdin(input).start();
    checkpoint_at(&job, "0");
    job.kill_and_recover(0);
    job.open("0");
    job.finish().success().prints(&(ring_output(2, 0..=1) + "after\n"));
}

#[test]
fn ranks_may_share_a_deleted_file_only_to_read_it() {
    let ring = need!(Flavor::OpenMpi4).compile("ring.c");
    let start = |redirection: &str| {
        let site = Site::new();
        site.write("shared", "contents");
        let script = format!(r#"[ -e shared ] && exec 9{redirection}shared; exec "$@""#);
        let job = wrapped_ring(&site, &ring, &script).start();
        job.wait_at("0");
        fs::remove_file(site.path("shared")).unwrap();
        job
    };
    start("<>").site.ask("checkpoint", &[]).failure().says("share memory");

    let job = start("<");
    checkpoint_at(&job, "0");
    job.kill_and_recover(0);
    job.open("0");
    job.finish().success().prints(&ring_output(2, 0..=1));
}

#[test]
fn file_that_cannot_be_opened_again_is_refused() {
    let site = Site::unprivileged();
    let ring = site.import(need!(Flavor::OpenMpi4).compile("ring.c"));
    let job = wrapped_ring(&site, &ring, r#"exec 9>log.$$; chmod 444 log.$$; exec "$@""#).start();
    job.wait_at("0");
    site.ask("checkpoint", &[]).failure().says("permissions of").says("log.");
    job.open("0");
    job.finish().success().prints(&ring_output(2, 0..=1));
}

on_each_mpi!(rank_that_has_exited_stays_so);
fn rank_that_has_exited_stays_so(mpi: &Mpi) {
    let job = Site::new().run(mpi.compile("early_exit.c")).start();
    job.wait_at("together");
    job.site.forbid_fresh_start();
    let leaver = job.rank_process(1).unwrap();
    job.open("together");
    job.wait_for_output("rank 0 waits at gate alone");
    assert!(leaver.ends_within(PATIENCE));
    job.checkpoint();
    job.kill_and_recover(0);
    job.open("alone");
    job.finish().success().prints("the answer is 42\n");
}

on_each_mpi!(rank_that_exited_after_the_checkpoint_returns);
fn rank_that_exited_after_the_checkpoint_returns(mpi: &Mpi) {
    let job = Site::new().run(mpi.compile("early_exit.c")).start();
    checkpoint_at(&job, "together");
    let leaver = job.rank_process(1).unwrap();
    job.open("together");
    job.wait_for_output("rank 0 waits at gate alone");
    assert!(leaver.ends_within(PATIENCE));
    job.kill_and_recover(0);
    job.open("alone");
    job.finish().success().prints("the answer is 42\n");
}

on_each_mpi!(short_campaign);
fn short_campaign(mpi: &Mpi) {
    let seed = std::env::var("BELAY_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    campaign::run(mpi, seed, 12);
}

#[test]
fn lammps_ends_as_if_undisturbed() {
    let Some(melt) = Melt::new(2, 8000) else { return };
    let site = Site::new();
    let job = melt.launch(&site).every("0.5s").start();
    for (victim, step) in [(0, 1000), (1, 2000), (0, 3000)] {
        Melt::wait_for_step(&job, step);
        job.wait_until("a checkpoint", |status| status.checkpoint > 0);
        job.kill_and_recover(victim);
    }
    melt.check_ending(job);
    assert_eq!(site.status().restarts, 3);
}

/// The old agent's PMIx server may have been left hanging by a rank that died in `MPI_Init`.
#[test]
fn a_fresh_start_gets_a_fresh_agent() {
    let site = Site::new();
    let job = start_ring(&site, &need!(Flavor::OpenMpi5).compile("ring.c"), 2, 1);
    job.wait_at("0");
    let first = job.agent();
    job.kill_and_recover(0);
    assert_ne!(job.agent().pid, first.pid);
    job.open("0");
    job.finish().success().prints(&ring_output(2, 0..=1));
    assert_eq!(site.status().restarts, 1);
}
