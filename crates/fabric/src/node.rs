//! All the provider's state in this process, and the moments at which it is snapshotted.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use belay_protocol::{Class, Engine, Epoch, Tally};

use crate::idle::Idleness;
use crate::link::Link;
use crate::lock::Lock;
use crate::rma::Rma;
use crate::tables::Operation;
use crate::traffic::Pace;
use crate::{Snapshot, Wiring, complain, courier, settings};

pub struct Node {
    pub engine: Engine<Operation>,
    pub link: Link,
    pub idleness: Idleness,
    pub pace: Pace,
    pub rma: Rma,
    /// Whether the program has polled since the courier last looked.
    pub was_polled: bool,
    snapshot: Option<Snapshot>,
}

static NODE: Lock<Option<Node>> = Lock::new(None);
/// The latest epoch that the agent has asked for.
static REQUESTED: AtomicU32 = AtomicU32::new(0);
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Whether an endpoint has been enabled.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Ordering::Relaxed)
}

pub fn mark_in_use() {
    IS_IN_USE.store(true, Ordering::Relaxed);
}

pub fn join(wiring: Wiring<'_>, snapshot: Snapshot) -> io::Result<()> {
    let mut node = NODE.lock();
    if node.is_some() {
        return Err(io::Error::other("the provider was already in use before MPI_Init"));
    }
    *node = Some(Node::new(Link::join(wiring)?, Some(snapshot)));
    node.favour_this_thread();
    Ok(())
}

/// Starts the provider on its own, unless the process has joined a job.
pub fn start() -> io::Result<()> {
    let mut node = NODE.lock();
    if node.is_none() {
        *node = Some(Node::new(Link::alone()?, None));
        node.favour_this_thread();
    }
    Ok(())
}

/// Runs `action` under the lock, and then any snapshot that has fallen due.
#[inline(always)]
pub fn with<T>(action: impl FnOnce(&mut Node) -> T) -> T {
    let mut node = NODE.lock();
    let node = node.as_mut().expect("opening a domain starts the node");
    let result = action(node);
    node.snapshot_if_due();
    result
}

/// As [`with`], unless the lock is held. What `look` sees is not from before a restore.
pub fn try_with<T>(action: impl FnOnce(&mut Node), look: impl FnOnce(&mut Node) -> T) -> Option<T> {
    let mut node = NODE.try_lock()?;
    let node = node.as_mut()?;
    action(node);
    node.snapshot_if_due();
    Some(look(node))
}

/// Snapshots `epoch` now or, if the provider is busy, as it finishes. Safe in a signal handler.
pub fn request_snapshot(epoch: Epoch) {
    REQUESTED.fetch_max(epoch, Ordering::Relaxed);
    if let Some(mut node) = NODE.try_lock()
        && let Some(node) = node.as_mut()
    {
        node.snapshot_if_due();
    }
}

impl Node {
    pub fn new(link: Link, snapshot: Option<Snapshot>) -> Self {
        let engine = Engine::new(&link, link.me(), link.geometry());
        let pace = Pace::default();
        Self {
            engine,
            link,
            idleness: Idleness::default(),
            pace,
            rma: Rma::default(),
            was_polled: false,
            snapshot,
        }
    }

    /// Says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.was_polled = true;
        let mut moved = self.engine.progress(&mut self.link);
        if self.link.sockets.watch().is_some() {
            moved |= self.serve_sockets(moved);
        }
        moved |= self.serve_rma();
        if moved {
            self.note_activity();
        } else {
            self.idleness.count_poll();
        }
        moved
    }

    pub fn show_counters(&self) {
        if !settings::shows_counters() {
            return;
        }
        let (me, counters) = (self.link.describe_me(), self.engine.counters());
        for class in Class::ALL {
            let (Tally { sent_messages, sent_bytes, copied_bytes }, class) =
                (counters.of(class), class.name());
            complain(format_args!(
                "{me}: {class}: sent {sent_messages} messages of {sent_bytes} bytes, copied {copied_bytes} bytes"
            ));
        }
        complain(format_args!("{me}: {} messages had no credit", counters.without_credit));
    }

    #[inline(always)]
    fn snapshot_if_due(&mut self) {
        let due = REQUESTED.load(Ordering::Relaxed).max(self.engine.snapshot_due().unwrap_or(0));
        if due > self.engine.epoch() {
            self.take_snapshot(due);
        }
    }

    /// Neither allocates nor frees: another thread may be parked inside `malloc`.
    #[cold]
    fn take_snapshot(&mut self, epoch: Epoch) {
        self.engine.save(&mut self.link, epoch);
        let owns = |descriptor| self.link.sockets.owns(descriptor);
        let Some(wiring) = self.snapshot.and_then(|take| take(epoch, &owns)) else { return };
        // A request that came while the image was being taken belongs to the old incarnation.
        REQUESTED.store(epoch, Ordering::Relaxed);
        let exited = wiring.exited.iter().map(|rank| *rank as usize);
        if let Err(errno) = self.link.rewire(wiring) {
            let number = errno.raw_os_error();
            complain(format_args!("cannot set up the links after a restore (errno {number})"));
            std::process::abort();
        }
        // The clock starts afresh in a restored process.
        self.pace = Pace::default();
        self.engine.restore(&mut self.link, exited);
        self.link.has_called_courier = false;
        courier::recall();
    }
}
