//! Every kind of MPI message crosses the provider intact, also across checkpoints and kills.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::harness::{Flavor, Launch, Mpi, Outcome, Site};

pub const DELIVERED: &str = "all delivered\n";

pub fn more_ranks_than_cores() -> u32 {
    u32::try_from(std::thread::available_parallelism().unwrap().get()).unwrap() + 1
}

/// The program never pauses, so each checkpoint and kill falls among messages in flight.
pub fn survives_kills(launch: Launch) {
    let job = launch.args(["1"]).start();
    job.wait_at("0");
    job.site.forbid_fresh_start();
    for victim in [0, 1, 0] {
        job.checkpoint();
        job.kill_and_recover(victim);
    }
    job.open("0");
    job.finish().success().prints(DELIVERED);
}

on_each_mpi!(all_kinds_survive_kills);
fn all_kinds_survive_kills(mpi: &Mpi) {
    survives_kills(Site::new().run(mpi.compile("messages.c")).ranks(2));
}

on_each_mpi!(all_kinds_survive_kills_on_shared_cores);
fn all_kinds_survive_kills_on_shared_cores(mpi: &Mpi) {
    survives_kills(Site::new().run(mpi.compile("messages.c")).ranks(more_ranks_than_cores()));
}

on_each_mpi!(all_kinds_survive_kills_over_tcp);
fn all_kinds_survive_kills_over_tcp(mpi: &Mpi) {
    let launch = Site::new().run(mpi.compile("messages.c")).ranks(more_ranks_than_cores());
    survives_kills(launch.env("FI_BELAY_SHARED_MEMORY", "no"));
}

#[test]
fn long_messages_survive_kills_without_direct_copies() {
    let program = need!(Flavor::OpenMpi4).compile("messages.c");
    survives_kills(Site::new().run(program).ranks(2).env("FI_BELAY_DIRECT_COPY", "no"));
}

on_each_mpi!(all_kinds_arrive_under_mpirun);
fn all_kinds_arrive_under_mpirun(mpi: &Mpi) {
    under_mpirun(mpi, "messages.c").success().prints(DELIVERED);
}

/// Runs three ranks on the provider alone, where Open MPI 4 has no windows for threads.
pub fn under_mpirun(mpi: &Mpi, source: &str) -> Outcome {
    let site = Site::new();
    let exports = site.output(site.belay().arg("env")).success().stdout;
    let mpirun = mpi.mpirun(3);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{exports}\nexec \"$@\""), "sh"]);
    shell.arg(mpirun.get_program()).args(mpirun.get_args()).arg(mpi.compile(source));
    shell.envs(mpirun.get_envs().filter_map(|(name, value)| Some((name, value?))));
    site.output(shell.env("SINGLE", "1"))
}

on_each_mpi!(waiting_rank_sleeps_on_a_shared_core);
pub fn waiting_rank_sleeps_on_a_shared_core(mpi: &Mpi) {
    rank_1_sleeps(Site::new().run(mpi.compile("waiter.c")).ranks(more_ranks_than_cores()));
}

pub fn rank_1_sleeps(waiter: Launch) {
    let job = waiter.start();
    job.wait_at("ready");
    job.open("ready");
    job.wait_for_output("rank 0 waits at gate release");
    let pid = job.rank_process(1).unwrap().pid;
    // A rank that is thought to be only testing takes naps of some microseconds.
    job.wait_for("rank 1 to sleep", || futex_timeout_ns(pid).filter(|&it| it == 2_000_000));
    job.open("release");
    job.finish().success();
}

/// The nanoseconds in the timeout of the futex call that the process's main thread is in.
fn futex_timeout_ns(pid: i32) -> Option<u64> {
    let call = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
    let timeout = call.strip_prefix(&format!("{} ", libc::SYS_futex))?.split(" 0x").nth(3)?;
    let (address, mut bytes) = (u64::from_str_radix(timeout, 16).ok()? + 8, [0; 8]);
    File::open(format!("/proc/{pid}/mem")).ok()?.read_exact_at(&mut bytes, address).ok()?;
    Some(u64::from_ne_bytes(bytes))
}
