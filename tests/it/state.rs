//! One small program for each kind of state that a process has; see `tests/programs/state`.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use crate::harness::{Flavor, Job, Mpi, Site};

const INTACT: &str = "intact\n";

/// Twice, because the second image is that of a restored process.
fn restore_twice(job: Job) {
    job.wait_at("restore");
    job.site.forbid_fresh_start();
    for rank in [0, 1] {
        job.checkpoint();
        job.kill_and_recover(rank);
    }
    job.open("restore");
    let site = job.site.clone();
    let outcome = job.finish().success().prints(INTACT);
    assert_eq!(site.status().restarts, 2, "a restored rank crashed\n{outcome}");
}

macro_rules! survives {
    ($($name:ident $(with $flag:literal)?),+ $(,)?) => {$(
        #[test]
        fn $name() {
            let source = concat!("state/", stringify!($name), ".c");
            let program = need!(Flavor::OpenMpi4).compile_with(source, &[$($flag)?]);
            restore_twice(Site::new().run(program).start());
        }
    )+};
}

survives! {
    // Memory.
    deleted_files, guard_regions, heap_break, memfd, memory_advice, private_map, shared_map,
    stack_growth, vdso,
    // Threads and the processor.
    condition, mutex_owner, openmp with "-fopenmp", robust_list, rounding_mode, rseq, thread_churn,
    thread_ids, thread_join, thread_local, vector_registers,
    // Signals and time.
    clocks, interval_timers, posix_timers, signal_handlers, signals_blocked, signals_pending,
    sleeps, timerfd,
    // Descriptors.
    descriptors, epoll, eventfd, file_locks, pipes, socket_pair,
    // The process and its surroundings.
    dynamic_loading, identity, limits, name_lookup, subprocesses, umask, working_directory,
}

#[test]
fn fixed_address_executable() {
    let program = need!(Flavor::OpenMpi4).compile_with("state/heap_break.c", &["-no-pie"]);
    restore_twice(Site::new().run(program).start());
}

/// A time namespace stands in for a first machine that had been up for a year longer.
#[test]
fn clocks_on_a_younger_machine() {
    let program = need!(Flavor::OpenMpi4).compile("state/clocks.c");
    let site = Site::new();
    let on_older_machine = |program: &Path| {
        let mut command = Command::new("unshare");
        command.args(["--time", "--monotonic=31536000", "--fork"]);
        command.arg(program);
        command
    };
    if !site.output(&mut on_older_machine(Path::new("true"))).status.success() {
        return eprintln!("skipped: this user cannot make a time namespace");
    }
    let mut run = on_older_machine(Path::new(site.belay().get_program()));
    let job = site
        .spawn(run.args(["run", "-n2", "--dir"]).arg(site.job_directory()).arg("--").arg(program));
    job.wait_at("restore");
    job.stop();
    site.forbid_fresh_start();
    site.open("restore");
    site.resume(&[]).finish().success().prints(INTACT);
}

on_each_mpi!(temporary_directory_is_gone);
fn temporary_directory_is_gone(mpi: &Mpi) {
    let site = Site::new();
    let temporary = site.root().join("first-tmp");
    fs::create_dir(&temporary).unwrap();
    let job =
        site.run(mpi.compile("state/temporary_directory.c")).env("TMPDIR", &temporary).start();
    job.wait_at("restore");
    job.stop();
    fs::remove_dir_all(&temporary).unwrap();
    site.forbid_fresh_start();
    site.open("restore");
    site.resume(&[]).finish().success().prints(INTACT);
}

#[test]
fn fifty_generations() {
    const GENERATIONS: u32 = 50;
    let program = need!(Flavor::OpenMpi4).compile("state/generations.c");
    let job = Site::new().run(program).args([GENERATIONS.to_string()]).start();
    for generation in 0..GENERATIONS {
        let gate = generation.to_string();
        job.wait_at(&gate);
        job.site.forbid_fresh_start();
        job.checkpoint();
        assert_eq!(job.kill_and_recover(generation % 2).restarts, generation + 1);
        job.open(&gate);
    }
    job.finish().success().prints(INTACT);
}

/// Rank 1 holds the resource between the gates "0" and "1".
fn refused_while_held(job: Job, resource: &str) {
    job.wait_at("0");
    let good = job.checkpoint();
    job.open("0");
    job.wait_at("1");
    job.site.ask("checkpoint", &[]).failure().says("rank 1").says(resource);
    let status = job.status();
    assert_eq!((status.state.as_str(), status.checkpoint, status.restarts), ("running", good, 0));
    job.open("1");
    restore_twice(job);
}

#[test]
fn outside_socket_is_refused() {
    let program = need!(Flavor::OpenMpi4).compile("state/outside_socket.c");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    refused_while_held(Site::new().run(program).args([port.to_string()]).start(), "socket");
    let mut received = String::new();
    listener.accept().unwrap().0.read_to_string(&mut received).unwrap();
    assert_eq!(received, "unharmed");
}

#[test]
fn child_process_is_refused() {
    let program = need!(Flavor::OpenMpi4).compile("state/child_process.c");
    refused_while_held(Site::new().run(program).start(), "child");
}
