//! Tries a lost host again and again, so that it can come back as a spare.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use belay_control::NodeId;
use belay_control::node::Job;
use belay_control::processor::InstructionSets;
use belay_crew::Member;

use super::call::{Audience, Call};
use super::muster::Muster;
use super::roster::Roster;
use super::wire::{Habits, Invitation, Work};
use crate::driver::Message;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A host that keeps failing costs the job a rollback each time that it is used.
const PAUSE_FACTOR_PER_LOSS: u32 = 4;

/// Dropping it ends the search.
pub struct Search {
    _alive: Sender<()>,
    found: Receiver<(Call, InstructionSets)>,
}

impl Search {
    /// For the one host of `roster`, which has been lost `losses` times and would return as `node`.
    pub fn start(
        roster: Roster,
        node: NodeId,
        losses: u32,
        (job, build, audience): (Job, String, Audience),
    ) -> Self {
        let (alive, ended) = mpsc::channel();
        let (finder, found) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || {
            let mut pause = FIRST_PAUSE * PAUSE_FACTOR_PER_LOSS.pow(losses.clamp(1, 6) - 1);
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                pause = LONGEST_PAUSE.min(pause * 3 / 2);
                let Ok((work, _probe)) = Work::pack(&job) else { continue };
                let invitation = Invitation { habits: Habits::own(), work: Some(work) };
                let mut muster = Muster::call(&roster, &build, &invitation);
                let Some(Ok(attendee)) = muster.hosts.pop() else { continue };
                let Some((address, call)) = attendee.greeting.address.zip(muster.calls.pop())
                else {
                    continue;
                };
                if finder.send((call, attendee.greeting.instruction_sets)).is_ok() {
                    let host = roster.list.hosts[0].name.clone();
                    audience.inbox.post(Message::NodeReturned(Member { node, host, address }));
                }
                return;
            }
        });
        Self { _alive: alive, found }
    }

    pub fn found(self) -> Option<(Call, InstructionSets)> {
        self.found.try_recv().ok()
    }
}
