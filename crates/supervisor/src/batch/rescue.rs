//! What a node does for its Slurm job when it no longer hears the supervisor.
//!
//! With `--no-kill`, a job whose script has died with its node stays RUNNING until its time limit.

use std::fs::File;
use std::io::Write;
use std::thread;
use std::time::Duration;

use belay_control::node::Job;
use belay_slurm::{Allocation, Error, Requeue, Standing};

use crate::directory::JobDirectory;
use crate::directory::lock::{self, FENCE, Holder, Pulse};
use crate::words::quoted;

/// How often a supervisor may touch its lock before it counts as being in charge. One that is cut
/// off needs a while to find that out.
const TOUCHES: u32 = 45;
/// How often Slurm is asked; it does not answer if this node is the one that is cut off.
const ATTEMPTS: u32 = 20;
const RETRY_DELAY: Duration = Duration::from_secs(20);

/// Requeues the Slurm job if its supervisor is gone, and does nothing otherwise. May take minutes.
pub fn abandoned(job: &Job) {
    let (Some(allocation), true) = (Allocation::current(), Allocation::is_batch()) else { return };
    let Ok(directory) = JobDirectory::find(Some(&job.directory)) else { return };
    let Some(supervisor) = lock::claimants(&directory).find(|it| it.allocation == Some(allocation))
    else {
        return;
    };
    for _ in 0..ATTEMPTS {
        if !falls_silent(&supervisor) {
            return;
        }
        match release(allocation, &supervisor, job) {
            Err(Error::Unreachable) => thread::sleep(RETRY_DELAY),
            _ => return,
        }
    }
}

fn falls_silent(supervisor: &Holder) -> bool {
    let mut pulses = (0..TOUCHES).map(|_| supervisor.pulse(FENCE).ok());
    matches!(pulses.find(|&it| it != Some(Pulse::Beating)), Some(Some(Pulse::SilentSince(_))))
}

fn release(allocation: Allocation, supervisor: &Holder, job: &Job) -> Result<(), Error> {
    let facts = allocation.facts()?;
    if facts.standing != Standing::Running {
        return Ok(());
    }
    if facts.may_requeue {
        match allocation.requeue(Requeue::IfRunning) {
            Err(Error::Refused(_)) => {}
            outcome => return outcome,
        }
    }
    let notice = format!(
        "belay: {}, which ran the batch script, is lost, and Slurm job {} may not be requeued; \
         go on with `belay resume {}`\n",
        supervisor.host,
        allocation.name(),
        quoted(&job.directory),
    );
    let output = File::options().append(true).open(facts.output);
    let _ = output.and_then(|mut output| output.write_all(notice.as_bytes()));
    allocation.cancel()
}
