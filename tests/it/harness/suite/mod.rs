//! MPICH's own test suite under `belay run`. `docs/conformance.md` explains the method.

mod build;
mod lists;
mod trial;

use std::path::PathBuf;

pub use build::Builder;
pub use lists::{Area, Test};
pub use trial::{Trial, Verdict};

/// The suite's sources, as `scripts/setup.sh` leaves them.
#[derive(Clone)]
pub struct Suite {
    root: PathBuf,
}

impl Suite {
    pub fn find() -> Option<Self> {
        let root = super::mpi::conda_environments().join("mpich-suite").canonicalize().ok();
        if root.is_none() {
            super::skip("MPICH's test suite is not installed");
        }
        root.map(|root| Self { root })
    }
}
