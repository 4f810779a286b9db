//! The end of an allocation in which a step has not finished: the job is requeued if it should be,
//! and then the script never gets to its next line.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::Problem;
use belay_slurm::{Error, Facts, Requeue, Standing};
use rustix::fs::{FileType, fstat};
use rustix::process::Signal;

use super::claim;
use super::ledger::Mark;
use super::step::{Step, StepRecord};
use crate::words::quoted;

/// For steps that run beside this one to checkpoint. They give up sooner by themselves.
const SIBLING_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For Slurm's controller to come back.
const CONTROLLER_LIMIT: Duration = Duration::from_secs(15 * 60);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);
/// For a `tee` to take the last output, and for Slurm to end a script that cannot be seen.
const READER_LIMIT: Duration = Duration::from_secs(2);
const KILL_LIMIT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// So many may have ended before the script got to its first step.
const MAX_FORGOTTEN_ALLOCATIONS: u32 = 3;

/// What is known of the job's way so far.
#[derive(Clone, Copy)]
struct Past {
    has_progressed: bool,
    /// The step that the last allocation was in has not been seen again.
    has_strayed: bool,
    is_spoilt: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Requeue(Requeue),
    AlreadyRequeued,
    /// Completes "Slurm job 7 ...".
    End(&'static str, Fate),
}

#[derive(Debug, PartialEq, Eq)]
enum Fate {
    Requeued,
    Ends,
    /// The step returns its code to the script. Later steps return 75 without running.
    RunsOn,
}

fn judge(facts: &Facts, past: Past) -> Verdict {
    match facts.standing {
        Standing::Requeued => Verdict::AlreadyRequeued,
        Standing::Over => Verdict::End("was cancelled", Fate::Ends),
        _ if past.is_spoilt => Verdict::End("cannot go on", Fate::Ends),
        _ if !facts.may_requeue => Verdict::End("may not be requeued", Fate::RunsOn),
        _ if !past.has_progressed && !facts.is_preempted => Verdict::End(
            "is not requeued, since it committed nothing in this allocation",
            Fate::RunsOn,
        ),
        _ if past.has_strayed => Verdict::End(
            "is not requeued, since its script does not come back to the step that it left \
             unfinished, and would start over each time",
            Fate::RunsOn,
        ),
        Standing::Expired => Verdict::Requeue(Requeue::EvenIfEnded),
        Standing::Running | Standing::Suspended => Verdict::Requeue(Requeue::IfRunning),
    }
}

/// `trouble` is why the step could not go on, unless it stopped in good order.
pub fn leave(step: &Step, trouble: Option<&Problem>) {
    let ledger = &step.ledger;
    let fate = if ledger.is_superseded() {
        Fate::Requeued
    } else {
        stop_siblings(step);
        settle(step, trouble)
    };
    if fate == Fate::RunsOn && trouble.is_none() {
        return;
    }
    let is_requeued = fate == Fate::Requeued;
    await_readers();
    step.script.end();
    if step.script.process().is_none() && (is_requeued || ledger.allocation.cancel().is_ok()) {
        thread::sleep(KILL_LIMIT);
    }
}

fn stop_siblings(step: &Step) {
    let ledger = &step.ledger;
    let _ = ledger.mark(Mark::Leaving);
    ledger.set_active(false);
    ledger.active_steps().iter().for_each(|sibling| sibling.signal(Signal::TERM));
    wait_until(SIBLING_LIMIT, || ledger.active_steps().is_empty());
}

/// Until Slurm has said that the job is not back in the queue, the output may be a later
/// allocation's, so nothing is printed after trouble.
fn settle(step: &Step, trouble: Option<&Problem>) -> Fate {
    let (ledger, allocation) = (&step.ledger, step.ledger.allocation);
    let progressed = |restarts| ledger.has(Mark::Progress, restarts);
    let is_unfinished = |(_, it): (_, StepRecord)| it.job.is_some() && it.end.is_none();
    // The script may delete the ledger, or keep it on each node's own disk.
    let is_forgetful = allocation.restarts >= MAX_FORGOTTEN_ALLOCATIONS
        && !(0..allocation.restarts).any(|restarts| ledger.has(Mark::Begun, restarts));
    let past = Past {
        // Trouble may lie with these nodes, so it earns one more allocation.
        has_progressed: progressed(allocation.restarts)
            || trouble.is_some() && allocation.restarts.checked_sub(1).is_none_or(progressed),
        has_strayed: !step.is_repeat && claim::steps_ahead(ledger).any(is_unfinished)
            || is_forgetful,
        is_spoilt: ledger.has(Mark::Spoilt, allocation.restarts),
    };
    let job = step
        .record()
        .ok()
        .filter(|record| record.end.is_none() && !past.is_spoilt)
        .and_then(|it| it.job);
    let resume = job.map_or_else(String::new, |job| {
        format!("; go on with `belay resume {}`", quoted(job.name.to_os().as_ref()))
    });
    let mut trouble = trouble;
    let mut say = |text: &str| {
        let earlier = trouble.take().map(|it| format!("belay: {it}\n")).unwrap_or_default();
        let _ = writeln!(io::stderr(), "{earlier}belay: Slurm job {} {text}", allocation.name());
    };
    let (deadline, mut delay) = (Instant::now() + CONTROLLER_LIMIT, FIRST_RETRY_DELAY);
    let mut is_announced = false;
    while !ledger.is_superseded() {
        let error = match allocation.facts().map(|facts| judge(&facts, past)) {
            Ok(Verdict::AlreadyRequeued) => break,
            Ok(Verdict::End(why, fate)) => {
                say(&format!("{why}{resume}"));
                return fate;
            }
            Ok(Verdict::Requeue(when)) => {
                if !std::mem::replace(&mut is_announced, true) {
                    say("is being requeued");
                }
                // The next look shows whether it took effect, or a cancellation came first.
                allocation.requeue(when).err()
            }
            Err(error) => Some(error),
        };
        match error {
            None if Instant::now() < deadline && delay == FIRST_RETRY_DELAY => {}
            None | Some(Error::Unreachable) if Instant::now() < deadline => thread::sleep(delay),
            Some(Error::Refused(why)) if why.contains("pending") => break,
            error => {
                let why = error.unwrap_or(Error::Unreachable);
                say(&format!("cannot be requeued: {why}{resume}"));
                return if matches!(why, Error::Unreachable) { Fate::Ends } else { Fate::RunsOn };
            }
        }
        delay = LONGEST_RETRY_DELAY.min(delay * 2);
    }
    Fate::Requeued
}

fn await_readers() {
    for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        if fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo) {
            wait_until(READER_LIMIT, || rustix::io::ioctl_fionread(stream).unwrap_or(0) == 0);
            thread::sleep(POLL_INTERVAL);
        }
    }
}

fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_that_can_get_further_is_requeued() {
        let running = Facts {
            standing: Standing::Running,
            has_left_queue: false,
            may_requeue: true,
            is_preempted: false,
            ends_at: None,
            nodes: String::new(),
            batch_host: String::new(),
            output: String::new(),
        };
        let with = |standing| Facts { standing, ..running.clone() };
        let good = Past { has_progressed: true, has_strayed: false, is_spoilt: false };
        let idle = Past { has_progressed: false, ..good };
        let preempted = Facts { is_preempted: true, ..running.clone() };

        assert_eq!(judge(&running, good), Verdict::Requeue(Requeue::IfRunning));
        assert_eq!(judge(&preempted, idle), Verdict::Requeue(Requeue::IfRunning));
        assert_eq!(judge(&with(Standing::Expired), good), Verdict::Requeue(Requeue::EvenIfEnded));
        assert_eq!(judge(&with(Standing::Requeued), idle), Verdict::AlreadyRequeued);
        for (facts, past) in [
            (with(Standing::Over), good),
            (Facts { may_requeue: false, ..preempted }, good),
            (running.clone(), idle),
            (running.clone(), Past { is_spoilt: true, ..good }),
            (running.clone(), Past { has_strayed: true, ..good }),
        ] {
            assert!(matches!(judge(&facts, past), Verdict::End(..)), "{facts:?}");
        }
    }
}
