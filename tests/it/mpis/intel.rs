//! Intel MPI, on the libfabric that it comes with.

use std::fs;

use super::*;
use crate::harness::campaign;
use crate::messages::{self, more_ranks_than_cores, survives_kills};

macro_rules! on_intel {
    ($($module:ident::$name:ident),+ $(,)?) => {$(
        #[test]
        fn $name() {
            $module::$name(&need!(Flavor::Intel));
        }
    )+};
}

on_intel! {
    super::fortran_in_each_binding,
    super::python,
    super::communicators_files_and_windows,
    super::abort_after_a_restore,
    super::fatal_error_after_a_restore,
    super::profiling_tools_still_work,
    super::foreign_settings_are_overridden,
    super::a_launcher_inside_the_job_is_refused,
    super::env_puts_the_provider_under_mpirun,
    messages::waiting_rank_sleeps_on_a_shared_core,
}

#[test]
fn own_libfabric_is_used_with_or_without_its_variables() {
    let intel = need!(Flavor::Intel);
    let program = intel.compile("mpis/sum.c");
    // The packages have `vars.sh` under conda's name for it.
    let read = "CONDA_PREFIX=$1; . $1/etc/conda/activate.d/mpivars.activate.sh; exec $0";
    for script in ["exec $0", read] {
        let launch = Site::new().run("sh").args(["-c", script]).args([&program, &intel.prefix]);
        let job = checkpointed(with_only_debians_mpis(launch));
        job.kill_and_recover(1);
        let maps = format!("/proc/{}/maps", job.rank_process(1).unwrap().pid);
        let maps = fs::read_to_string(maps).unwrap();
        let files: Vec<_> = maps.lines().filter(|line| line.contains("/libfabric.so")).collect();
        let own = intel.prefix.to_str().unwrap();
        assert!(!files.is_empty() && files.iter().all(|line| line.contains(own)), "{files:#?}");
        job.open("restore");
        job.finish().success().prints(TOTAL);
    }
}

#[test]
fn messages_and_windows_survive_kills() {
    let intel = need!(Flavor::Intel);
    for source in ["messages.c", "one_sided.c"] {
        survives_kills(Site::new().run(intel.compile(source)).ranks(2));
    }
}

#[test]
fn messages_survive_kills_between_hosts_that_share_cores() {
    let (program, ranks) = (need!(Flavor::Intel).compile("messages.c"), more_ranks_than_cores());
    survives_kills(Site::new().run(program).hosts(&format!("a:1,b:{}", ranks - 1)).ranks(ranks));
}

#[test]
fn kills_at_random_moments() {
    assert_eq!(campaign::run(&need!(Flavor::Intel), 1, 6).values().sum::<u32>(), 6);
}

#[test]
fn wtime_is_the_clock_that_a_restore_bridges() {
    restored(Site::new().run(need!(Flavor::Intel).compile("mpis/wtime.c"))).success();
}

#[test]
fn it_stands_in_for_debians_mpich() {
    let (debian, intel) = (need!(Flavor::Mpich4), need!(Flavor::Intel));
    let launch = on(&intel, Site::new().run(debian.compile("mpis/sum.c")));
    restored(launch).success().prints(TOTAL);
}
