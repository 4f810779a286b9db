//! What a rank knows of its traffic with each peer: a few counts for all, and queues and a lane
//! only for those that are *warm*.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};

use super::long::{Announced, Fetch};
use super::receiving::Pushed;
use super::remote::Stream;
use super::sending::{Outgoing, Reply};
use crate::credit::Account;
use crate::epoch::Sequence;
use crate::frame::TransferId;
use crate::writer::Writer;
use crate::{Address, Epoch, Geometry, Layout, Machine, Peer};

#[derive(Clone, Hash)]
pub(super) struct Pairs<C> {
    all: Vec<Pair<C>>,
    pub warm: Vec<Peer>,
    /// The index in `warm` of the last to be considered for retirement, and the polls since.
    pub hand: usize,
    pub polls: usize,
    /// The memory of writers that have been closed.
    pub spare: Vec<Address>,
}

#[derive(Clone, Hash)]
pub(super) struct Pair<C> {
    pub work: Option<Box<Work<C>>>,
    /// The next frame from the peer.
    pub consumed: Sequence,
    /// The next frame to the peer, while there is no writer.
    pub sent: Sequence,
    pub account: Account,
    pub has_exited: bool,
    pub is_remote: bool,
    pub is_connected: bool,
    /// The epoch in which a remote peer said that it has no endpoint left.
    pub closed_in: Option<Epoch>,
}

#[derive(Clone, Hash)]
pub(super) struct Work<C> {
    pub writer: Option<Writer>,
    pub backlog: VecDeque<Outgoing<C>>,
    pub replies: VecDeque<Reply<C>>,
    pub announced: BTreeMap<TransferId, Announced<C>>,
    pub pushed: Option<Pushed<C>>,
    pub fetches: VecDeque<Fetch<C>>,
    pub may_have_due_fetch: bool,
    /// Whether a fetch may be by choice, and since when no piece has come.
    pub may_take_over: bool,
    pub silent_since: Option<u64>,
    pub stream: Stream,
    pub is_busy: bool,
    /// The two counts of frames when the peer was last considered for retirement.
    pub seen: Option<[Sequence; 2]>,
}

impl<C> Pairs<C> {
    pub fn new(machine: &impl Machine, geometry: &Geometry) -> Self {
        let pair = |peer| Pair {
            work: None,
            consumed: Sequence::FIRST,
            sent: Sequence::FIRST,
            account: Account::new(geometry),
            has_exited: false,
            is_remote: machine.is_remote(peer),
            is_connected: false,
            closed_in: None,
        };
        let all = (0..geometry.peers).map(pair).collect();
        Self { all, warm: Vec::new(), hand: 0, polls: 0, spare: Vec::new() }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Peer, &mut Pair<C>)> {
        self.all.iter_mut().enumerate()
    }

    /// Makes the peer warm.
    #[inline(always)]
    pub fn work(&mut self, peer: Peer) -> &mut Work<C> {
        self.parts(peer).0
    }

    #[inline(always)]
    pub fn parts(&mut self, peer: Peer) -> (&mut Work<C>, &mut Account) {
        let Pair { work, account, sent, .. } = &mut self.all[peer];
        (work.get_or_insert_with(|| Work::begin(&mut self.warm, peer, *sent)), account)
    }

    #[cold]
    pub fn open_writer(&mut self, machine: &mut impl Machine, layout: &Layout, peer: Peer) {
        let memory =
            self.spare.pop().unwrap_or_else(|| machine.allocate(Writer::memory_bytes(layout)));
        let writer = Writer::open(machine, layout, peer, memory, self[peer].sent);
        self.work(peer).writer = Some(writer);
    }
}

impl<C> Index<Peer> for Pairs<C> {
    type Output = Pair<C>;

    #[inline(always)]
    fn index(&self, peer: Peer) -> &Pair<C> {
        &self.all[peer]
    }
}

impl<C> IndexMut<Peer> for Pairs<C> {
    #[inline(always)]
    fn index_mut(&mut self, peer: Peer) -> &mut Pair<C> {
        &mut self.all[peer]
    }
}

impl<C> Pair<C> {
    #[inline(always)]
    pub fn writer(&self) -> Option<&Writer> {
        self.work.as_ref()?.writer.as_ref()
    }

    pub fn next_to_send(&self) -> Sequence {
        self.writer().map_or(self.sent, Writer::sent)
    }

    pub fn first_unacknowledged(&self) -> Sequence {
        self.writer().map_or(self.sent, Writer::acknowledged)
    }
}

impl<C> Work<C> {
    #[cold]
    fn begin(warm: &mut Vec<Peer>, peer: Peer, sent: Sequence) -> Box<Self> {
        warm.push(peer);
        Box::new(Self {
            writer: None,
            backlog: VecDeque::new(),
            replies: VecDeque::new(),
            announced: BTreeMap::new(),
            pushed: None,
            fetches: VecDeque::new(),
            may_have_due_fetch: false,
            may_take_over: false,
            silent_since: None,
            stream: Stream::new(sent),
            is_busy: false,
            seen: None,
        })
    }

    pub fn has_unsent(&self) -> bool {
        !self.backlog.is_empty() || !self.replies.is_empty()
    }

    pub fn has_undeposited(&self) -> bool {
        self.writer.as_ref().is_some_and(Writer::has_undeposited)
    }
}
