//! What a node does for its Slurm job when it no longer hears the supervisor.
//!
//! With `--no-kill`, a job whose script has died with its node stays RUNNING until its time limit.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Duration;

use belay_control::node::Job;
use belay_hosts::names;
use belay_slurm::{Allocation, Error, Facts, Requeue, Standing};

use crate::directory::JobDirectory;
use crate::directory::lock::{self, FENCE, Holder, Pulse};
use crate::words::quoted;

/// How often a supervisor may touch its lock between two questions to Slurm.
const TOUCHES: u32 = 45;
/// Questions in a row that Slurm may leave unanswered, as it does if this node is cut off.
const ATTEMPTS: u32 = 25;
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(20);

/// Requeues the Slurm job once its supervisor or its script's node is gone. If neither is, the
/// supervisor ends this process, by shrinking the job or by ending its step.
pub fn abandoned(job: &Job) {
    let (Some(allocation), true) = (Allocation::current(), Allocation::is_batch()) else { return };
    let (mut delay, mut unanswered) = (FIRST_DELAY, 0);
    while unanswered < ATTEMPTS {
        // A supervisor that is cut off may still finish its job, and leave no lock to go by.
        let is_silent = supervisor(job, allocation).is_some_and(|it| falls_silent(&it));
        let is_settled = allocation.facts().and_then(|facts| match facts.standing {
            Standing::Running if is_silent || has_lost_batch_host(&facts) => {
                release(allocation, &facts, job).map(|()| true)
            }
            Standing::Running | Standing::Suspended => Ok(false),
            _ => Ok(true),
        });
        match is_settled {
            Ok(false) => unanswered = 0,
            Err(Error::Unreachable) => unanswered += 1,
            Ok(true) | Err(_) => return,
        }
        thread::sleep(delay);
        delay = LONGEST_DELAY.min(delay * 2);
    }
}

fn supervisor(job: &Job, allocation: Allocation) -> Option<Holder> {
    let directory = JobDirectory::find(Some(&job.directory)).ok()?;
    lock::claimants(&directory).find(|it| it.allocation == Some(allocation))
}

fn falls_silent(supervisor: &Holder) -> bool {
    let mut pulses = (0..TOUCHES).map(|_| supervisor.pulse(FENCE).ok());
    matches!(pulses.find(|&it| it != Some(Pulse::Beating)), Some(Some(Pulse::SilentSince(_))))
}

fn has_lost_batch_host(facts: &Facts) -> bool {
    names::expand(&facts.nodes).is_ok_and(|nodes| !nodes.contains(&facts.batch_host))
}

fn release(allocation: Allocation, facts: &Facts, job: &Job) -> Result<(), Error> {
    if facts.may_requeue {
        match allocation.requeue(Requeue::IfRunning) {
            Err(Error::Refused(_)) => {}
            outcome => return outcome,
        }
    }
    let notice = format!(
        "belay: {}, which ran the batch script, is lost, and Slurm job {} may not be requeued; \
         go on with `belay resume {}`\n",
        facts.batch_host,
        allocation.name(),
        quoted(&job.directory),
    );
    // Slurm's name for the file may be a pattern, such as `%x-%j.out`.
    let own = job.own_output.iter().rev().map(AsRef::as_ref);
    let mut paths = [Path::new(&facts.output)].into_iter().chain(own);
    let output = paths.find_map(|path| File::options().append(true).open(path).ok());
    output.map(|mut output| output.write_all(notice.as_bytes()));
    allocation.cancel()
}
