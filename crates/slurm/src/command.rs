//! Runs one of Slurm's commands, for a limited time.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

/// Slurm's own commands retry for a minute or more when its controller does not answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// Users set these to filter and format what they see, or to address another cluster.
const PREFERENCES: [&str; 4] = ["SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {0}: {1}")]
    Missing(&'static str, io::Error),
    /// Worth another try.
    #[error("Slurm's controller does not answer")]
    Unreachable,
    #[error("{0}")]
    Refused(String),
}

/// Gives the command's standard output.
pub fn run(program: &'static str, arguments: &[&str]) -> Result<String, Error> {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| is_preference(name)) {
        command.env_remove(name);
    }
    // scontrol drops shell scripts into its working directory, if it may, when a job shrinks.
    command.args(arguments).env("SLURM_TIME_FORMAT", "%s").current_dir("/proc");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| Error::Missing(program, error))?;
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (sender, texts) = mpsc::channel();
    // Complaints are a few lines, so they wait in their pipe.
    thread::spawn(move || sender.send((read(stdout), read(stderr))));
    let texts = texts.recv_timeout(PATIENCE).inspect_err(|_| drop(child.kill()));
    match (child.wait().ok().and_then(|status| status.code()), texts) {
        (Some(0), Ok((output, _))) => Ok(output),
        (Some(_), Ok((_, complaint))) if !is_about_the_network(&complaint) => {
            Err(Error::Refused(complaint.trim().to_owned()))
        }
        _ => Err(Error::Unreachable),
    }
}

fn is_preference(name: &OsStr) -> bool {
    PREFERENCES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn read(pipe: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The commands exit with 1 whatever went wrong, so only the words of `slurm_strerror` tell.
fn is_about_the_network(complaint: &str) -> bool {
    let signs = [
        "Unable to contact slurm controller",
        "timed out",
        "Zero Bytes were transmitted",
        "Communication",
        "standby mode",
        "temporarily unavailable",
        "Connection re",
    ];
    signs.iter().any(|sign| complaint.contains(sign))
}
