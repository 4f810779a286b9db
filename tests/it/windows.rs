//! Shared windows, and the `stop` protocol.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::commands::directories::SmallDisk;
use crate::harness::{Flavor, Job, Launch, Mpi, PATIENCE, Site, program_source};
use crate::hosts::{seats, take_down};

const TURNED_ON: &str = "calls MPI_Win_allocate_shared, so --shared-windows is on";
const REMEDY: &str = "hint: start it again with `belay run --shared-windows`";

fn neighbours(mpi: &Mpi, site: &Site, mebibytes: u64) -> Launch {
    site.run(mpi.compile("windows/neighbours.c")).args([mebibytes.to_string()])
}

/// The disk space of each image of a new checkpoint of three ranks, in MiB.
fn image_sizes(job: &Job) -> [u64; 3] {
    let directory = job.site.job_directory().join(format!("checkpoints/{}", job.checkpoint()));
    let image = |rank| fs::metadata(directory.join(format!("rank-{rank}.img"))).unwrap();
    [0, 1, 2].map(|rank| (image(rank).blocks() * 512) >> 20)
}

fn finish(job: Job, leaders: &str) {
    ["filled", "churning", "freed"].into_iter().for_each(|gate| job.open(gate));
    job.finish().success().prints(leaders);
}

on_each_mpi!(a_window_is_saved_once_and_shared_again);
fn a_window_is_saved_once_and_shared_again(mpi: &Mpi) {
    let site = Site::new();
    let job = neighbours(mpi, &site, 16).ranks(3).start();
    job.wait_for_output(TURNED_ON);
    job.wait_at("filled");
    // 48 MiB of the window are filled, and as many untouched.
    let sizes @ [first, second, third] = image_sizes(&job);
    assert!((44..64).contains(&(first - second)) && second.max(third) < 48, "{sizes:?}");
    site.forbid_fresh_start();
    job.kill_and_recover(0);
    job.stop();

    let job = site.resume(&[]);
    job.open("filled");
    job.open("churning");
    job.wait_at("freed");
    let sizes = image_sizes(&job);
    assert!(sizes.iter().all(|&size| size < 48), "the freed window is still saved: {sizes:?}");
    job.kill_and_recover(2);
    finish(job, "0 0 0\n");
}

on_each_mpi!(ranks_that_write_and_make_windows_survive_kills);
fn ranks_that_write_and_make_windows_survive_kills(mpi: &Mpi) {
    let site = Site::new();
    site.open("filled");
    let job = neighbours(mpi, &site, 1).ranks(3).start();
    job.wait_at("churning");
    for kill in 0..6 {
        job.checkpoint();
        site.forbid_fresh_start();
        job.kill_and_recover(kill % 3);
    }
    let restarts = job.status().restarts;
    job.agent().signal(Signal::KILL);
    job.wait_recovered(restarts + 1);
    finish(job, "0 0 0\n");
}

on_each_mpi!(ranks_that_share_memory_move_together);
fn ranks_that_share_memory_move_together(mpi: &Mpi) {
    let site = Site::new();
    site.open("filled");
    let launch = neighbours(mpi, &site, 1).hosts("a:2,b:2,c:2").ranks(5);
    let job = launch.flags(["--local-dir"]).flags([site.root().join("local")]).start();
    job.wait_at("churning");
    job.checkpoint();
    site.forbid_fresh_start();

    // Single ranks would have been spread over both survivors.
    take_down(&site, "b");
    assert_eq!(seats(&job.wait_recovered(1)), "a a c c c");
    site.ask("move", &["--from", "a"]).success();
    assert_eq!(seats(&job.wait_running()), "c c c c c");
    job.stop();

    site.write("small", "d slots=1 max_slots=1\ne slots=1 max_slots=1\nf slots=1 max_slots=1\n");
    site.write("small", site.read("small") + "g slots=1 max_slots=1\nh slots=1 max_slots=1\n");
    let refused = site.resume(&["--hostfile", "small"]).finish().failure();
    refused.says("the 2 ranks that started with rank 0 share memory, and no host takes that many");
    let job = site.resume(&["--hosts", "d:3,e:2"]);
    assert_eq!(seats(&job.wait_running()), "d d d d e");
    finish(job, "0 0 2 2 4\n");
}

#[test]
fn a_segment_keeps_its_name_and_outlives_the_rank_that_made_it() {
    let (mpi, site) = (need!(Flavor::OpenMpi4), Site::new());
    let job = site.run(mpi.compile("windows/halfway.c")).flags(["--shared-windows"]).start();
    job.wait_at("named");
    job.checkpoint();
    site.forbid_fresh_start();
    job.kill_and_recover(0);

    let maker = job.rank_process(0).unwrap();
    job.open("named");
    job.wait_for_output("rank 1 waits at gate outlived");
    assert!(maker.ends_within(PATIENCE));
    job.checkpoint();
    job.kill_and_recover(1);
    job.open("outlived");
    job.finish().success().prints("42\n");
}

#[test]
fn groups_that_come_to_share_a_host_keep_their_segments_apart() {
    let (mpi, site) = (need!(Flavor::OpenMpi4), Site::new());
    let launch = site.run(mpi.compile("windows/namesakes.c")).hosts("a:2,b:2").ranks(4);
    let job = launch.flags(["--shared-windows"]).start();
    job.wait_at("moved");
    site.ask("move", &["--from", "b"]).success();
    assert_eq!(seats(&job.wait_running()), "a a a a");
    job.open("moved");
    job.finish().success().prints("apart\n");
}

#[test]
fn the_first_estimate_of_disk_space_counts_a_window_once() {
    let (mpi, site) = (need!(Flavor::OpenMpi4), Site::new());
    let Some(_disk) = SmallDisk::mount(&site, 32) else { return };
    let job = neighbours(&mpi, &site, 48).start();
    job.wait_at("filled");
    let refusal = site.ask("checkpoint", &[]).failure().says("the images need ").stderr;
    let needed = refusal.split("the images need ").nth(1).unwrap().split(" MiB").next().unwrap();
    assert!((96.0..192.0).contains(&needed.parse::<f64>().unwrap()), "{refusal}");
}

on_each_mpi!(communicators_and_files_work_as_before);
fn communicators_and_files_work_as_before(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(mpi.compile("mpis/features.c")).ranks(3).env("SHARES_NODE", "1");
    let job = launch.flags(["--shared-windows"]).start();
    job.wait_at("restore");
    job.checkpoint();
    site.forbid_fresh_start();
    job.kill_and_recover(1);
    job.open("restore");
    job.finish().success().prints("intact\n");
    assert_eq!([site.read("early.txt"), site.read("late.txt")], ["abcABC", "012"]);
}

mod intel {
    on_each_mpi!(a_window_is_saved_once_and_shared_again: saved_once = Intel);
    on_each_mpi!(ranks_that_write_and_make_windows_survive_kills: kills = Intel);
    on_each_mpi!(ranks_that_share_memory_move_together: moves = Intel);
    on_each_mpi!(the_flag_turns_itself_on_or_is_asked_for: flag = Intel);
    on_each_mpi!(a_window_that_nobody_could_share_needs_no_flag: no_flag = Intel);
}

/// A program whose window is made by a library.
fn caller_of_library(mpi: &Mpi) -> PathBuf {
    let library = mpi.compile_with("windows/library.c", &["-shared", "-fPIC"]);
    mpi.compile_with("windows/library.c", &["-DPROGRAM", library.to_str().unwrap()])
}

on_each_mpi!(the_flag_turns_itself_on_or_is_asked_for);
fn the_flag_turns_itself_on_or_is_asked_for(mpi: &Mpi) {
    let program = caller_of_library(mpi);
    Site::new().run(&program).finish().success().says(TURNED_ON).prints("2\n");
    let hidden = || Site::new().run("env").args([&program]);
    hidden().finish().failure().says(REMEDY).prints("");
    hidden().flags(["--shared-windows"]).finish().success().prints("2\n");

    let python = || Site::new().run(mpi.python()).args([program_source("windows/sharers.py")]);
    python().finish().failure().says(REMEDY);
    python().flags(["--shared-windows"]).finish().success().prints("2\n");
}

on_each_mpi!(each_fortran_spelling_is_known);
fn each_fortran_spelling_is_known(mpi: &Mpi) {
    // The modules of conda-forge's MPICH are for a later gfortran, so Debian's stand in.
    let compiler = if mpi.flavor == Flavor::Mpich5 { need!(Flavor::Mpich4) } else { mpi.clone() };
    for binding in ["-DBINDING=77", "-DBINDING=90", "-DBINDING=2008"] {
        let program = compiler.compile_with("windows/sharers.f90", &["-cpp", binding]);
        let run = || Site::new().run(&program).flags(["--mpi"]).flags([&mpi.prefix]);
        run().finish().success().says(TURNED_ON).prints("2\n");
        run().flags(["--shared-windows=no"]).finish().failure().says(REMEDY);
    }
}

on_each_mpi!(a_window_that_nobody_could_share_needs_no_flag);
fn a_window_that_nobody_could_share_needs_no_flag(mpi: &Mpi) {
    let program = caller_of_library(mpi);
    let hidden = || Site::new().run("env").args([&program]);
    hidden().args(["on MPI_COMM_SELF"]).finish().success().prints("1\n");
    hidden().hosts("a:1,b:1").finish().success().prints("1\n");
    let alone = Site::new().run(&program).ranks(1).finish().success().prints("1\n");
    assert!(!alone.stderr.contains(TURNED_ON), "{alone}");
}

on_each_mpi!(doctor_tells_a_caller_from_the_bindings);
fn doctor_tells_a_caller_from_the_bindings(mpi: &Mpi) {
    let site = Site::new();
    let finding = |program: PathBuf| site.output(site.belay().arg("doctor").arg(program)).stdout;
    assert!(finding(caller_of_library(mpi)).contains(&format!("`library` {TURNED_ON}")));
    let plain = finding(mpi.compile_with("mpis/sum.f90", &["-cpp", "-DBINDING=77"]));
    assert!(plain.contains("runs on") && !plain.contains(TURNED_ON), "{plain}");
}

#[test]
fn shared_windows_need_the_stop_protocol_and_cannot_change() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let feasible = || neighbours(&mpi, &site, 1).flags(["--protocol", "feasible"]);
    feasible().finish().failure().says(TURNED_ON).says("--shared-windows=no");
    let cannot = "the `feasible` protocol cannot save shared windows";
    feasible().flags(["--shared-windows"]).finish().failure().says(cannot);

    let job = neighbours(&mpi, &site, 1).start();
    job.wait_at("filled");
    job.stop();
    site.resume(&["--protocol", "feasible"]).finish().failure().says(cannot);
    site.resume(&["--shared-windows=no"]).finish().failure().says("cannot change");
}

#[test]
fn under_stop_no_rank_goes_on_while_another_has_yet_to_park() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let launch = site.run(mpi.compile("ring.c")).args(["10", "1"]).hosts("a:2,b:1").ranks(3);
    let job = launch.flags(["--protocol", "stop"]).start();
    job.wait_at("0");
    let ranks = [0, 1, 2].map(|rank| job.rank_process(rank).unwrap());
    ranks[0].signal(Signal::STOP);
    let checkpoint = site.spawn(site.belay().arg("checkpoint").arg(site.job_directory()));

    // The other node's rank is saved, and held; the neighbour is not even copied.
    let image = |rank| site.job_directory().join(format!("checkpoints/1/rank-{rank}.img"));
    job.wait_for("an image", || fs::metadata(image(2)).ok().filter(|file| file.len() > 0));
    for rank in &ranks[1..] {
        let call = || fs::read_to_string(format!("/proc/{}/syscall", rank.pid)).unwrap();
        let awaits_agent = || call().starts_with(&format!("{} ", libc::SYS_recvmsg));
        job.wait_for("a parked rank", || awaits_agent().then_some(()));
    }
    assert!(!image(1).exists());
    ranks[0].signal(Signal::CONT);
    checkpoint.finish().success();

    site.forbid_fresh_start();
    job.kill_and_recover(1);
    job.open("0");
    job.finish().success().prints("stage 0: 30\nstage 1: 60\n");
}
