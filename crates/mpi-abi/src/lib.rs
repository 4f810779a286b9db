//! Recognises MPI libraries and knows their settings.

#![forbid(unsafe_code)]

mod elf;
mod library;
pub mod pmix;
pub mod settings;

use std::ffi::OsString;
use std::path::Path;

use belay_control::Problem;

pub use library::{Family, Library};

/// Sent by a rank to its PMI-1 server on leaving `MPI_Init`: barriers no longer wait for others.
pub const PMI1_INITIALISED: &str = "cmd=belay_initialised\n";

/// What must change for a command to run under protection.
#[derive(Debug, Default)]
pub struct Launch {
    /// Variables to add or override.
    pub environment: Vec<(OsString, OsString)>,
    /// The MPI that the program will run on, where its files show that.
    pub mpi: Option<String>,
    /// Something that the user should know.
    pub notice: Option<String>,
}

pub fn plan_launch(
    _command: &[OsString],
    _environment: &[(OsString, OsString)],
    _working_directory: &Path,
    _substitute: Option<&Path>,
    _links_directory: &Path,
) -> Result<Launch, Problem> {
    Ok(Launch::default())
}
