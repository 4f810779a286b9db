//! Keeps an eye on the allocation while a job runs in it: when it ends, whether it is being taken
//! away, and which of its nodes are lost.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use belay_control::Problem;
use belay_slurm::{Allocation, Error, Facts, Standing};

use super::sentinel::Sentinel;
use crate::directory::lock::Tenure;
use crate::driver::{Inbox, Message};

/// Slurm is asked at a tenth of the time that the job has run or has left, within these bounds.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(120);
/// Nodes that are lost together are given up together.
const GATHERING_TIME: Duration = Duration::from_secs(1);
/// The main loop turns every second, unless the job is suspended.
const LEAST_PAUSE: Duration = Duration::from_secs(2);
/// For one question that cannot be put off.
const ATTEMPTS: u32 = 12;

enum Cue {
    Look,
    /// `is_last` if no other host is left.
    Lost {
        host: String,
        is_last: bool,
    },
}

/// The watch ends when this is dropped.
pub struct Watch {
    cues: Sender<Cue>,
    ends_at: Arc<Mutex<Option<Instant>>>,
    last_turn: Instant,
    _sentinel: Option<Sentinel>,
}

impl Watch {
    /// Nothing outside Slurm. A job that `has_step` hears Slurm's signals through that.
    pub fn start(inbox: Inbox, tenure: Tenure, has_step: bool) -> Option<Self> {
        let allocation = Allocation::current()?;
        let (cues, heard) = mpsc::channel();
        let ends_at = Arc::<Mutex<_>>::default();
        let sentinel = (!has_step).then(|| Sentinel::start(inbox.clone()));
        let watcher = Watcher { allocation, inbox, tenure, ends_at: ends_at.clone() };
        thread::spawn(move || watcher.run(&heard));
        Some(Self { cues, ends_at, last_turn: Instant::now(), _sentinel: sentinel })
    }

    /// The host has fallen silent, and will not be used again.
    pub fn lose(&self, host: String, is_last: bool) {
        let _ = self.cues.send(Cue::Lost { host, is_last });
    }

    /// For every turn of the main loop. Slurm moves the time limit by as long as it suspends a job,
    /// so after a pause this gives the end that holds until Slurm has been asked.
    pub fn end_after_pause(&mut self) -> Option<Instant> {
        let pause = std::mem::replace(&mut self.last_turn, Instant::now()).elapsed();
        if pause < LEAST_PAUSE {
            return None;
        }
        let mut ends_at = self.ends_at.lock().unwrap_or_else(PoisonError::into_inner);
        *ends_at = ends_at.map(|end| end + pause);
        let _ = self.cues.send(Cue::Look);
        *ends_at
    }
}

/// Whether this allocation is the job's latest. Waits for a while if Slurm does not answer, which is
/// long enough to be evicted if not.
pub fn is_still_in_charge() -> bool {
    let Some(allocation) = Allocation::current() else { return true };
    let ask = |_| allocation.facts().inspect_err(|_| thread::sleep(SHORTEST_INTERVAL)).ok();
    (0..ATTEMPTS).find_map(ask).is_none_or(|facts| facts.standing != Standing::Requeued)
}

struct Watcher {
    allocation: Allocation,
    inbox: Inbox,
    tenure: Tenure,
    ends_at: Arc<Mutex<Option<Instant>>>,
}

impl Watcher {
    fn run(&self, cues: &Receiver<Cue>) {
        let started = Instant::now();
        let (mut lost, mut is_alone, mut has_answered) = (Vec::new(), false, false);
        loop {
            let mut interval = started.elapsed() / 10;
            match self.allocation.facts() {
                Ok(facts) => {
                    has_answered = true;
                    interval = self.heed(&facts).map_or(interval, |left| interval.min(left / 10));
                    // Without --no-kill, Slurm would end the job when it notices the dead nodes.
                    let given_up =
                        (!lost.is_empty()).then(|| self.allocation.give_up(&lost, &facts));
                    if matches!(given_up, Some(Err(Error::Unreachable))) {
                        interval = Duration::ZERO;
                    } else {
                        (lost, is_alone) = (Vec::new(), false);
                    }
                }
                // The other nodes will have the job requeued once the lock falls silent.
                Err(Error::Unreachable) if is_alone && Allocation::is_batch() => {
                    let why = "this node is cut off from the job's others and from Slurm";
                    return self.tenure.resign(Problem::new(why));
                }
                Err(error @ (Error::Missing(..) | Error::Refused(_))) if !has_answered => {
                    has_answered = true;
                    let cause = format!("cannot learn Slurm's time limit: {error}");
                    let hint =
                        "without `squeue`, only timed checkpoints and SIGTERM protect the job";
                    self.inbox.post(Message::Notice(Problem::new(cause).hint(hint)));
                }
                Err(_) => {}
            }
            let first = match cues.recv_timeout(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
            {
                Err(RecvTimeoutError::Disconnected) => return,
                cue => cue.ok(),
            };
            if matches!(first, Some(Cue::Lost { .. })) {
                thread::sleep(GATHERING_TIME);
            }
            for cue in first.into_iter().chain(cues.try_iter()) {
                if let Cue::Lost { host, is_last } = cue {
                    lost.push(host);
                    is_alone = is_last;
                }
            }
        }
    }

    /// Gives the time that is left.
    fn heed(&self, facts: &Facts) -> Option<Duration> {
        match facts.standing {
            Standing::Running if facts.is_preempted => self.inbox.post(Message::Preempted),
            Standing::Running => {}
            Standing::Suspended => return None,
            _ => self.inbox.post(Message::Signal(libc::SIGTERM)),
        }
        let left = facts.ends_at?.duration_since(SystemTime::now()).unwrap_or_default();
        let end = Instant::now().checked_add(left)?;
        *self.ends_at.lock().unwrap_or_else(PoisonError::into_inner) = Some(end);
        self.inbox.post(Message::EndsAt(end));
        Some(left)
    }
}
