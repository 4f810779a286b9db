//! The one queue through which the supervisor's threads reach its main loop.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use belay_control::Problem;
use belay_control::node::Stream;
use belay_crew::{Member, News};

use crate::machine::Request;
use crate::remote::Caller;

/// Senders wait beyond this, which bounds the output that is on its way.
const CAPACITY: usize = 64;

pub enum Message {
    Crew(News),
    Request(Caller, Request),
    Signal(i32),
    /// A lost host is back, as a spare.
    NodeReturned(Member),
    /// When the allocation ends. The job stops with a checkpoint in good time; it may be revised.
    EndsAt(Instant),
    /// The allocation is about to be taken away: checkpoint and stop.
    Preempted,
    /// No other supervisor can take the directory before this time of `lease::now`, so nodes may
    /// be given leases that last until then. It comes once a second.
    Tenure(Duration),
    /// This supervisor must end the job's processes and change nothing more in the directory.
    Evicted,
    Notice(Problem),
    /// A piece of standard input; empty at its end.
    Input(Vec<u8>),
    /// The first failure to write to a stream.
    OutputFailed(Stream, io::Error),
    /// The console has caught up, wholly or enough to take more.
    OutputDrained,
}

#[derive(Clone)]
pub struct Inbox(SyncSender<Message>);

impl Inbox {
    /// Never from the main loop, which would wait for itself.
    pub fn post(&self, message: Message) {
        let _ = self.0.send(message);
    }
}

pub struct Mail {
    inbox: Inbox,
    messages: Receiver<Message>,
}

impl Mail {
    pub fn new() -> Self {
        let (sender, messages) = mpsc::sync_channel(CAPACITY);
        Self { inbox: Inbox(sender), messages }
    }

    pub fn inbox(&self) -> Inbox {
        self.inbox.clone()
    }

    pub fn receive(&self, deadline: Instant) -> Option<Message> {
        self.messages.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }
}
