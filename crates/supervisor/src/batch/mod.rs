//! A job's manners under Slurm. docs/slurm.md says what users see.
//!
//! A requeue runs the batch script again from the top. Each `belay run` in it is a *step*, which
//! finds in the job's *ledger* what became of it in earlier allocations.

mod claim;
mod copies;
mod leaving;
mod ledger;
mod rescue;
mod restoring;
mod script;
mod sentinel;
mod step;
mod watch;

use std::ffi::OsString;
use std::time::SystemTime;

use belay_control::Problem;
use belay_slurm::{Allocation, Error, Standing};

use self::ledger::Mark;
pub use self::ledger::sweep;
pub use self::rescue::abandoned;
pub use self::sentinel::stand_sentinel;
pub use self::step::{Step, StepJob};
pub use self::watch::{Watch, is_still_in_charge};
use crate::settings::Options;
use crate::{EXIT_STOPPED, Payload, start};

/// Runs a new job to its end, and gives the exit code.
pub fn run(command: &[OsString], options: &Options, payload: &Payload) -> Result<u8, Problem> {
    perform(command, options, payload, |step| start::run(command, options, payload, step))
}

/// Takes a job on from its newest checkpoint, and gives the exit code.
pub fn resume(options: &Options, payload: &Payload) -> Result<u8, Problem> {
    perform(&[], options, payload, |step| start::resume(options, payload, step))
}

fn perform(
    command: &[OsString],
    options: &Options,
    payload: &Payload,
    begin: impl FnOnce(Option<Step>) -> Result<u8, Problem>,
) -> Result<u8, Problem> {
    let Some(step) = Step::claim(command, options)? else { return begin(None) };
    let (ledger, record) = (&step.ledger, step.record()?);
    ledger.set_active(true);
    let is_too_late =
        ledger.is_superseded() || ledger.has(Mark::Leaving, ledger.allocation.restarts);
    let outcome = match (record.end, record.job) {
        _ if is_too_late => Ok(EXIT_STOPPED),
        (Some(end), Some(job)) => step.repeat(&job, end),
        (None, Some(job)) => start::carry_on(&job, options, payload, step.clone()),
        (_, None) => begin(Some(step.clone())),
    };
    let record = step.record().unwrap_or_default();
    // A command that is refused before it has a job fails like any other, unless `srun` failed
    // because the allocation is over or out of reach.
    let may_return = match outcome {
        Ok(_) => record.end.is_some(),
        Err(_) => record.job.is_none() && !step.is_repeat && is_undisturbed(ledger.allocation),
    };
    if may_return && !is_too_late && !ledger.is_superseded() {
        ledger.set_active(false);
        return outcome;
    }
    leaving::leave(&step, outcome.as_ref().err());
    Ok(outcome.unwrap_or(1))
}

fn is_undisturbed(allocation: Allocation) -> bool {
    match allocation.facts() {
        // Slurm starts no step past the time limit, although it ends the job up to 30 s later.
        Ok(facts) => {
            facts.standing == Standing::Running
                && facts.ends_at.is_none_or(|end| SystemTime::now() < end)
        }
        Err(error) => !matches!(error, Error::Unreachable),
    }
}
