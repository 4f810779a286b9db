//! Recognises MPI libraries and knows their settings.

use std::ffi::OsString;
use std::path::Path;

use belay_control::Problem;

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
