//! The quick part of MPICH's test suite. `cargo bench --bench conformance` runs all of it.

use crate::harness::suite::{Area, Builder, Suite, Trial, Verdict};
use crate::harness::{Flavor, Mpi, PATIENCE, Site};

/// Runs the first test that the lists have for each of these programs.
fn expect(verdict: Verdict, flavor: Flavor, area: Area, programs: &str) {
    let mpi = need!(flavor);
    let Some(suite) = Suite::find() else { return };
    let builder = Builder::new(&suite, &mpi);
    let tests = suite.tests(area);
    for program in programs.split_whitespace() {
        let test = tests.iter().find(|test| test.program == program);
        let test = test.unwrap_or_else(|| panic!("the suite has no {program}"));
        let trial = Trial::run(&builder, test, PATIENCE);
        assert_eq!(trial.verdict, verdict, "{}\n{}", test.name, trial.evidence);
    }
}

fn survive(area: Area, programs: &str) {
    expect(Verdict::RolledBack, Flavor::Mpich5, area, programs);
}

#[test]
fn point_to_point() {
    let programs = "sendall anyall bsend5 isendirecv icsend rqfreeb probe_unexp mprobe \
        huge_underflow huge_anysrc huge_ssend manylmt rcancel sendrecv1 parrived";
    survive(Area::PointToPoint, programs);
}

#[test]
fn collectives() {
    let programs = "allred2 alltoallv alltoallw2 bcastzerotype gather scatterv redscat scantst \
        nonblocking2 neighb_alltoall p_allred";
    survive(Area::Collectives, programs);
}

#[test]
fn communicators() {
    survive(Area::Communicators, "dup dupic cmsplit icm comm_idup comm_create_group distgraph1");
}

#[test]
fn datatypes() {
    survive(Area::Datatypes, "sendrecvt2 getpartelm tresized struct_pack darray_pack");
}

#[test]
fn rma() {
    let programs = "test1 test2 test4 transpose1 fetch_and_op_int compare_and_swap reqops \
        win_dynamic_acc lock_dt putfence1";
    survive(Area::Rma, programs);
}

#[test]
fn threads() {
    survive(Area::Threads, "threaded_sr mt_sendrecv mt_mprobe_sendrecv multisend2 ctxdup");
}

#[test]
fn io() {
    survive(Area::Io, "rdwrord setviewcur async resized i_coll_test simple_collective");
}

#[test]
fn dynamic_processes_are_refused() {
    let programs = "spawn1 spawnmult2 selfconacc join namepub";
    expect(Verdict::Refused, Flavor::Mpich5, Area::DynamicProcesses, programs);
}

on_each_mpi!(displaced);
/// Open MPI 4 fails the suite's `rma/getfence1` on this, unless Belay steps in.
fn displaced(mpi: &Mpi) {
    let job = Site::new().run(mpi.compile("displaced.c")).start();
    job.wait_at("prepared");
    job.checkpoint();
    job.site.forbid_fresh_start();
    job.kill_and_recover(0);
    job.open("prepared");
    job.finish().success();
}
