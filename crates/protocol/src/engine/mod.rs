//! One rank's side of the protocol.

mod direct;
mod lending;
mod long;
mod pair;
mod receiving;
mod recovery;
mod remote;
mod retiring;
mod sending;
mod unpaid;

use self::pair::{Pair, Pairs};
use crate::credit::Pool;
use crate::epoch::Epochs;
use crate::mailbox::Mailbox;
use crate::matching::Matcher;
use crate::ring::Reader;
use crate::spare::SpareBuffers;
use crate::{Address, Class, Counters, Geometry, Layout, Machine, Peer};

pub use sending::NoRoom;

/// Never blocks, and never snapshots by itself: it leaves alone whatever comes from a later epoch,
/// and its owner asks [`Engine::snapshot_due`] after each call.
#[derive(Clone, Hash)]
pub struct Engine<C> {
    me: Peer,
    layout: Layout,
    segment: Address,
    epochs: Epochs,
    matcher: Matcher<C>,
    pairs: Pairs<C>,
    /// One for each ring that is lent.
    readers: Vec<Reader>,
    loan_changes_seen: u64,
    mailbox: Mailbox,
    frames_since_review: usize,
    /// For so many more polls frames are left where they are, unless a receive is posted.
    lull: u8,
    spare_buffers: SpareBuffers,
    pool: Pool,
    unpaid: unpaid::Unpaid,
    inbox: remote::Inbox,
    /// The peers for which something waits that no frame of theirs will set going.
    busy: Vec<Peer>,
    /// The peers for which something waits to be written to a connection.
    pending: Vec<Peer>,
    /// Those for which only an acknowledgement does.
    owed: Vec<Peer>,
    /// The source of transfer ids and tickets.
    serial: u64,
    counters: Counters,
    is_closed: bool,
    is_short_of_room: bool,
    /// Whether a frame that the program thinks sent may be waiting for room in a mailbox.
    has_undeposited: bool,
    was_restored: bool,
}

impl<C: Copy> Engine<C> {
    pub fn new(machine: &impl Machine, me: Peer, geometry: Geometry) -> Self {
        let (layout, segment) = (Layout::new(geometry), machine.segment(me));
        Self {
            me,
            layout,
            segment,
            epochs: Epochs::default(),
            matcher: Matcher::new(),
            pairs: Pairs::new(machine, &geometry),
            readers: Vec::new(),
            loan_changes_seen: 0,
            mailbox: Mailbox::new(layout.mailbox(segment)),
            frames_since_review: 0,
            lull: 0,
            spare_buffers: SpareBuffers::default(),
            pool: Pool::new(&geometry),
            unpaid: unpaid::Unpaid::new(&geometry),
            inbox: remote::Inbox::default(),
            busy: Vec::new(),
            pending: Vec::new(),
            owed: Vec::new(),
            serial: 0,
            counters: Counters::default(),
            is_closed: false,
            is_short_of_room: false,
            has_undeposited: false,
            was_restored: false,
        }
    }

    /// Does what can be done now, and says whether there was anything.
    #[inline(always)]
    pub fn progress(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        if self.was_restored {
            self.resume(machine);
        }
        if self.lull > 0 {
            self.lull -= 1;
            return false;
        }
        let loan_changes = machine.load(self.segment + Layout::LOAN_CHANGES);
        if loan_changes != self.loan_changes_seen {
            self.loan_changes_seen = loan_changes;
            self.follow_loans(machine);
        }
        let mut moved = false;
        for index in 0..self.readers.len() {
            let reader = &self.readers[index];
            let next = self.pairs[reader.peer].consumed;
            if let Some(slot) = reader.peek(machine, &mut self.epochs, next) {
                self.drain_ring(machine, index, slot);
                moved = true;
            }
        }
        if !self.mailbox.is_empty(machine) {
            moved |= self.drain_mailbox(machine);
        }
        if !self.busy.is_empty() {
            moved |= self.serve_busy(machine);
        }
        if self.pairs.warm.len() > self.layout.geometry.warm_peers {
            self.retire_at_leisure(machine);
        }
        moved
    }

    /// Has the next [`Engine::progress`] look at all that has come.
    #[inline]
    pub fn end_lull(&mut self) {
        self.lull = 0;
    }

    /// Whether an acknowledgement could let this rank go on.
    pub fn awaits_acknowledgements(&self) -> bool {
        self.is_short_of_room || self.is_closed || !self.busy.is_empty()
    }

    /// Whether a message that the program thinks sent, or waits to see sent, needs more calls of
    /// [`Engine::progress`] and [`Engine::relieve`] than the program is bound to make.
    pub fn has_errands(&self) -> bool {
        self.has_undeposited || self.unpaid.is_any()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline(always)]
    fn count_copy(&mut self, total: usize, bytes: usize) {
        self.counters.count_copy(Class::of(&self.layout.geometry, total), bytes);
    }

    fn mark_busy(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.pairs.work(peer).is_busy, true) {
            self.busy.push(peer);
        }
    }

    #[inline(never)]
    fn serve_busy(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        let (mut moved, mut has_undeposited) = (false, false);
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            moved |= self.pairs[peer].is_remote && self.empty_inbox(machine, peer);
            moved |= self.start_fetches(machine, peer)
                | self.take_over(machine, peer)
                | self.flush(machine, peer);
            let is_stalled = self.is_stalled(peer);
            let Pair { work: Some(work), has_exited, .. } = &mut self.pairs[peer] else {
                unreachable!("a busy peer is warm")
            };
            let waits_for_mailbox = !*has_exited && work.has_undeposited();
            has_undeposited |= waits_for_mailbox;
            work.is_busy = is_stalled
                || waits_for_mailbox
                || work.has_unsent()
                || work.may_have_due_fetch
                || work.may_take_over;
            if !work.is_busy {
                self.busy.swap_remove(index);
            }
        }
        self.has_undeposited = has_undeposited;
        moved
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

#[cfg(test)]
impl<C> Engine<C> {
    pub(crate) fn account(&self, peer: Peer) -> &crate::credit::Account {
        &self.pairs[peer].account
    }

    pub(crate) fn unlent_bytes(&self) -> u32 {
        self.pool.free
    }

    pub(crate) fn has_undeposited(&self) -> bool {
        self.has_undeposited
    }
}
