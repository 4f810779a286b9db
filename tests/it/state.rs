//! One small program for each kind of state that a process has; see `tests/programs/state`.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};

use crate::harness::{Flavor, Job, Site};

const INTACT: &str = "intact\n";

/// Twice, because the second image is that of a restored process.
pub fn restore_twice(job: Job) {
    job.site.forbid_fresh_start();
    let restarts = job.wait_running().restarts;
    for rank in [0, 1] {
        job.checkpoint();
        job.kill_and_recover(rank);
    }
    job.open("restore");
    let site = job.site.clone();
    let outcome = job.finish().success().prints(INTACT);
    assert_eq!(site.status().restarts, restarts + 2, "a restored rank crashed\n{outcome}");
}

fn restore_at_gate(job: Job) {
    job.wait_at("restore");
    restore_twice(job);
}

macro_rules! survives {
    ($($name:ident $(with $flag:literal)?),+ $(,)?) => {$(
        #[test]
        fn $name() {
            let source = concat!("state/", stringify!($name), ".c");
            let program = need!(Flavor::OpenMpi4).compile_with(source, &[$($flag)?]);
            restore_at_gate(Site::new().run(program).start());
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
    descriptors, epoll, eventfd, file_locks, long_write, pipes, socket_pair,
    // Large numbers of them.
    many_descriptors, many_mappings, many_threads,
    // The process and its surroundings.
    dynamic_loading, identity, limits, name_lookup, peer_ids, subprocesses, umask,
    working_directory,
}

#[test]
fn fixed_address_executable() {
    let program = need!(Flavor::OpenMpi4).compile_with("state/heap_break.c", &["-no-pie"]);
    restore_at_gate(Site::new().run(program).start());
}

#[test]
fn another_thread_timer_after_a_restore() {
    let flags = ["-DANOTHER_THREAD_TIMER"];
    let program = need!(Flavor::OpenMpi4).compile_with("state/posix_timers.c", &flags);
    restore_at_gate(Site::new().run(program).start());
}

#[test]
#[ignore = "takes 7 GiB of memory and 6 GiB of disk"]
fn three_gibibytes() {
    let program = need!(Flavor::OpenMpi4).compile("state/large_memory.c");
    restore_at_gate(Site::new().run(program).args(["3072"]).start());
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
    restore_at_gate(job);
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

#[test]
fn ranks_that_always_run_a_command() {
    let program = need!(Flavor::OpenMpi4).compile("state/constant_commands.c");
    restore_at_gate(Site::new().run(program).start());
}
