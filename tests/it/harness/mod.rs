//! Starts real jobs, disturbs them and collects their results, for the tests and the benchmarks.
//!
//! ```ignore
//! let mpi = need!(Flavor::OpenMpi4);
//! let job = Site::new().run(mpi.compile("ring.c")).ranks(2).args(["100", "1"]).start();
//! job.wait_at("0");
//! job.checkpoint();
//! job.kill_and_recover(1);
//! job.open("0");
//! assert_eq!(job.finish().success().stdout, expected);
//! ```

#![allow(dead_code, unused_imports, unused_macros, reason = "each user needs only a part")]

pub mod campaign;
pub mod cluster;
mod job;
mod lammps;
mod launch;
mod mpi;
pub mod outages;
mod outcome;
mod process;
mod site;
pub mod suite;

use std::time::{Duration, Instant};

pub use cluster::{Cluster, LOCAL_DISK};
pub use job::{Job, RankStatus, Status};
pub use lammps::Melt;
pub use launch::Launch;
pub use mpi::{Flavor, Mpi, conda_environments, program_source};
pub use outcome::Outcome;
pub use process::Process;
pub use site::Site;

/// Only a hang reaches this: no test depends on how fast the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The [`Mpi`] of a [`Flavor`], or else the test is skipped.
macro_rules! need {
    ($flavor:expr) => {
        match $crate::harness::Mpi::find($flavor) {
            Some(mpi) => mpi,
            None => return,
        }
    };
}

/// Turns `fn name(mpi: &Mpi)` into the tests `name::openmpi4`, `name::openmpi5` and `name::mpich5`.
macro_rules! on_each_mpi {
    ($name:ident) => {
        mod $name {
            on_each_mpi!($name: openmpi4 = OpenMpi4, openmpi5 = OpenMpi5, mpich5 = Mpich5);
        }
    };
    ($name:ident: $($test:ident = $flavor:ident),+) => {
        $(#[test]
        fn $test() {
            super::$name(&need!($crate::harness::Flavor::$flavor));
        })+
    };
}

/// Says that a test cannot run here. Under `CI` that is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}; scripts/test installs it");
    eprintln!("skipped: {reason}");
}

/// Whether a program is on the `PATH`; if not, the test is to be skipped.
pub fn installed(program: &str) -> bool {
    let found = which(program).is_some();
    if !found {
        skip(&format!("{program} is not installed"));
    }
    found
}

pub fn which(program: &str) -> Option<std::path::PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

/// Asks until there is an answer, or `limit` has passed.
pub fn poll<T>(limit: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(25);
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(1);
    loop {
        let answer = ask();
        if answer.is_some() || Instant::now() > deadline {
            return answer;
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
