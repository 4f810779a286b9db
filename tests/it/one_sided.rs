//! One-sided MPI over the provider's RMA and atomics, also across checkpoints and kills.

use crate::harness::{Flavor, Mpi, Site};
use crate::messages::{DELIVERED, more_ranks_than_cores, survives_kills, under_mpirun};

on_each_mpi!(counters_stay_exact_through_kills);
fn counters_stay_exact_through_kills(mpi: &Mpi) {
    survives_kills(Site::new().run(mpi.compile("one_sided.c")).ranks(more_ranks_than_cores()));
}

on_each_mpi!(counters_stay_exact_through_kills_over_tcp);
fn counters_stay_exact_through_kills_over_tcp(mpi: &Mpi) {
    let launch = Site::new().run(mpi.compile("one_sided.c")).ranks(more_ranks_than_cores());
    survives_kills(launch.env("FI_BELAY_SHARED_MEMORY", "no"));
}

/// Without threads it makes its windows from messages.
#[test]
fn counters_stay_exact_on_open_mpi_4_without_threads() {
    let program = need!(Flavor::OpenMpi4).compile("one_sided.c");
    survives_kills(Site::new().run(program).ranks(2).env("SINGLE", "1"));
}

on_each_mpi!(windows_work_under_mpirun);
fn windows_work_under_mpirun(mpi: &Mpi) {
    under_mpirun(mpi, "one_sided.c").success().prints(DELIVERED);
}

on_each_mpi!(a_target_that_computes_is_served);
fn a_target_that_computes_is_served(mpi: &Mpi) {
    for shares_memory in ["yes", "no"] {
        let launch = Site::new().run(mpi.compile("passive_target.c")).ranks(2);
        let job = launch.env("FI_BELAY_SHARED_MEMORY", shares_memory).start();
        job.wait_at("locked");
        job.checkpoint();
        job.site.forbid_fresh_start();
        job.kill_and_recover(1);
        job.open("locked");
        job.finish().success();
    }
}

#[test]
fn dynamic_windows_that_would_hang_open_mpi_4_are_refused() {
    let program = need!(Flavor::OpenMpi4).compile("one_sided.c");
    let outcome = Site::new().run(program).ranks(2).env("INSIST", "1").finish();
    // Later releases have no such fault.
    if !outcome.stdout.contains(DELIVERED) {
        outcome.failure().says("hangs in dynamic windows").says("Open MPI 4.1.5");
    }
}
