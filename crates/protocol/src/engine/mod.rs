//! One rank's side of the protocol.

mod direct;
mod long;
mod receiving;
mod recovery;
mod remote;
mod sending;

use std::collections::VecDeque;

use crate::epoch::Epochs;
use crate::matching::Matcher;
use crate::ring::{Reader, Writer};
use crate::{Address, Geometry, Layout, Machine, News, Peer};

pub use sending::NoRoom;

/// Never blocks, and never snapshots by itself: it leaves alone whatever comes from a later epoch,
/// and its owner asks [`Engine::snapshot_due`] after each call.
#[derive(Clone)]
pub struct Engine<C> {
    me: Peer,
    layout: Layout,
    segment: Address,
    epochs: Epochs,
    matcher: Matcher<C>,
    pairs: Vec<Pair<C>>,
    /// One for each peer that has sent a frame. Those on this node come first, and are polled.
    readers: Vec<Reader>,
    polled: usize,
    callers_seen: u64,
    /// The peers for which something waits that no frame of theirs will set going.
    busy: Vec<Peer>,
    /// The peers for which something waits to be written to a connection.
    pending: Vec<Peer>,
    /// Those for which only an acknowledgement does.
    owed: Vec<Peer>,
    /// The source of transfer ids and tickets.
    serial: u64,
    is_closed: bool,
    is_short_of_room: bool,
    was_restored: bool,
}

/// All that a rank knows of its traffic with one peer.
#[derive(Clone)]
struct Pair<C> {
    writer: Option<Writer>,
    has_exited: bool,
    is_remote: bool,
    stream: Option<Box<remote::Stream>>,
    is_busy: bool,
    backlog: VecDeque<sending::Outgoing<C>>,
    replies: VecDeque<sending::Reply<C>>,
    announced: VecDeque<long::Announced<C>>,
    /// The index in `readers`.
    reader: Option<usize>,
    pushed: Option<receiving::Pushed<C>>,
    fetches: VecDeque<long::Fetch<C>>,
}

impl<C: Copy> Engine<C> {
    pub fn new(machine: &impl Machine, me: Peer, geometry: Geometry) -> Self {
        let pair = |peer| Pair::new(machine.is_remote(peer));
        Self {
            me,
            layout: Layout::new(geometry),
            segment: machine.segment(me),
            epochs: Epochs::default(),
            matcher: Matcher::new(),
            pairs: (0..geometry.lanes).map(pair).collect(),
            readers: Vec::new(),
            polled: 0,
            callers_seen: 0,
            busy: Vec::new(),
            pending: Vec::new(),
            owed: Vec::new(),
            serial: 0,
            is_closed: false,
            is_short_of_room: false,
            was_restored: false,
        }
    }

    /// Does what can be done now, and says whether there was anything.
    #[inline(always)]
    pub fn progress(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        if self.was_restored {
            self.resume(machine);
        }
        let callers = machine.load(self.segment + Layout::CALLER_COUNT);
        if callers != self.callers_seen {
            self.callers_seen = callers;
            self.meet_callers(machine);
        }
        let mut moved = false;
        for index in 0..self.polled {
            if let Some(slot) = self.readers[index].peek(machine, &mut self.epochs) {
                self.drain(machine, index, slot);
                moved = true;
            }
        }
        if !self.busy.is_empty() {
            moved |= self.serve_busy(machine);
        }
        moved
    }

    /// Whether an acknowledgement could let this rank go on.
    pub fn awaits_acknowledgements(&self) -> bool {
        self.is_short_of_room || self.is_closed || !self.busy.is_empty()
    }

    #[cold]
    fn meet_callers(&mut self, machine: &mut impl Machine) {
        for group in 0..self.layout.geometry.lanes.div_ceil(64) {
            let mut bits = machine.load(self.segment + Layout::CALLER_BITS + 8 * group);
            for reader in self.readers.iter().filter(|reader| reader.lane_number / 64 == group) {
                bits &= !(1 << (reader.lane_number % 64));
            }
            for lane in (0..64).filter(|bit| bits >> bit & 1 != 0).map(|bit| 64 * group + bit) {
                if let Some(peer) = machine.caller(lane) {
                    self.add_reader(peer, lane);
                }
            }
        }
    }

    #[cold]
    fn add_reader(&mut self, peer: Peer, lane: usize) -> usize {
        self.readers.push(Reader::new(peer, lane, self.layout.lane(self.segment, lane)));
        self.sort_readers();
        self.pairs[peer].reader.expect("it was just listed")
    }

    /// Does not allocate.
    fn sort_readers(&mut self) {
        self.polled = 0;
        for index in 0..self.readers.len() {
            if !self.pairs[self.readers[index].peer].is_remote {
                self.readers.swap(self.polled, index);
                self.polled += 1;
            }
        }
        for (index, reader) in self.readers.iter().enumerate() {
            self.pairs[reader.peer].reader = Some(index);
        }
    }

    /// Lets `peer` know of the frames that have been posted for it.
    #[inline(always)]
    fn ring(&mut self, machine: &mut impl Machine, peer: Peer) {
        if self.pairs[peer].is_remote {
            self.mark_pending(peer);
        } else {
            machine.wake(peer, News::Frames);
        }
    }

    fn mark_busy(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.pairs[peer].is_busy, true) {
            self.busy.push(peer);
        }
    }

    #[inline(never)]
    fn serve_busy(&mut self, machine: &mut impl Machine<Context = C>) -> bool {
        let mut moved = false;
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            moved |= self.pairs[peer].is_remote && self.empty_inbox(machine, peer);
            moved |= self.start_fetches(machine, peer) | self.flush(machine, peer);
            let is_stalled = self.is_stalled(peer);
            let pair = &mut self.pairs[peer];
            pair.is_busy =
                is_stalled || pair.has_unsent() || pair.fetches.iter().any(long::Fetch::is_due);
            if !pair.is_busy {
                self.busy.swap_remove(index);
            }
        }
        moved
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

impl<C> Pair<C> {
    fn new(is_remote: bool) -> Self {
        Self {
            writer: None,
            has_exited: false,
            is_remote,
            stream: None,
            is_busy: false,
            backlog: VecDeque::new(),
            replies: VecDeque::new(),
            announced: VecDeque::new(),
            reader: None,
            pushed: None,
            fetches: VecDeque::new(),
        }
    }

    fn has_unsent(&self) -> bool {
        !self.backlog.is_empty() || !self.replies.is_empty()
    }

    #[inline]
    fn writer(
        &mut self,
        machine: &mut impl Machine,
        layout: &Layout,
        me: Peer,
        peer: Peer,
    ) -> &mut Writer {
        self.writer.get_or_insert_with(|| Writer::open(machine, layout, me, peer))
    }
}
