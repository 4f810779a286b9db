//! Tries a lost host again and again, so that it can come back as a spare.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Thread};
use std::time::Duration;

use belay_control::NodeId;
use belay_control::node::Job;
use belay_control::processor::InstructionSets;
use belay_crew::Member;

use super::call::Call;
use super::muster::{Muster, Summons};
use super::roster::Roster;
use super::wire::Greeting;
use crate::driver::{Inbox, Message};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A host that keeps failing costs the job a rollback each time that it is used.
const PAUSE_FACTOR_PER_LOSS: u32 = 4;
const LOSSES_THAT_COUNT: u32 = 6;
/// For a login that is under way to be ended.
const CALL_OFF_LIMIT: Duration = Duration::from_secs(2);

/// Dropping it ends the search.
pub struct Search {
    searcher: Option<Thread>,
    is_called_off: Arc<AtomicBool>,
    found: Receiver<(Call, InstructionSets)>,
}

impl Search {
    /// For the one host of `roster`, which has been lost `losses` times and would return as `node`.
    pub fn start(roster: Roster, node: NodeId, losses: u32, job: Job, inbox: Inbox) -> Self {
        let is_called_off = Arc::new(AtomicBool::new(false));
        let (flag, (finder, found)) = (is_called_off.clone(), mpsc::channel());
        let search = move || {
            let mut pause =
                FIRST_PAUSE * PAUSE_FACTOR_PER_LOSS.pow(losses.clamp(1, LOSSES_THAT_COUNT) - 1);
            let (call, greeting) = loop {
                thread::park_timeout(pause);
                if flag.load(Ordering::SeqCst) {
                    return None;
                }
                match attempt(&roster, &job, &flag) {
                    Some(found) => break found,
                    None => pause = LONGEST_PAUSE.min(pause * 3 / 2),
                }
            };
            finder.send((call, greeting.instruction_sets)).ok()?;
            drop(finder);
            let host = roster.list.hosts[0].name.clone();
            inbox.post(Message::NodeReturned(Member { node, host, address: greeting.address? }));
            Some(())
        };
        let searcher = thread::Builder::new().spawn(search).ok().map(|it| it.thread().clone());
        Self { searcher, is_called_off, found }
    }

    pub fn found(self) -> Option<(Call, InstructionSets)> {
        self.found.try_recv().ok()
    }

    pub fn call_off(&self) {
        self.is_called_off.store(true, Ordering::SeqCst);
        self.searcher.iter().for_each(Thread::unpark);
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        self.call_off();
        let _ = self.found.recv_timeout(CALL_OFF_LIMIT);
    }
}

fn attempt(
    roster: &Roster,
    job: &Job,
    is_called_off: &Arc<AtomicBool>,
) -> Option<(Call, Greeting)> {
    let (mut summons, _probe) = Summons::for_job(job).ok()?;
    summons.is_called_off = is_called_off.clone();
    let mut muster = Muster::call(roster, &summons);
    let greeting = muster.hosts.pop()?.ok()?.greeting;
    Some((muster.calls.pop()?, greeting))
}
