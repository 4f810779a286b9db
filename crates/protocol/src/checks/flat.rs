//! A job whose ranks all live in one array of bytes.

use std::collections::BTreeMap;

use crate::{
    Address, Completion, Engine, Envelope, Geometry, Layout, Machine, News, Outcome, Peer, Port,
    Receive, Refused, Region, Selector, Send,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    SharedMemory,
    /// Direct copies are refused.
    Fragments,
    Tcp,
}

#[derive(Clone, Hash)]
pub struct Job {
    pub engines: Vec<Engine<Address>>,
    pub ground: Ground,
}

#[derive(Clone, Hash)]
pub struct Ground {
    link: Link,
    /// Then each rank but the first knows only two peers: the first, and itself.
    is_star: bool,
    segment_bytes: usize,
    /// A segment for each rank, then the private memory of the first rank, then that of the others.
    memory: Vec<u8>,
    /// For each rank, where its next allocation starts, and where its room ends.
    heaps: Vec<(Address, Address)>,
    /// By rank and length.
    freed: BTreeMap<(Peer, usize), Vec<Address>>,
    /// By reader and writer.
    unread: BTreeMap<(Peer, Peer), Vec<u8>>,
    /// For each rank, how many of its operations have not completed.
    pub unfinished: Vec<usize>,
}

/// A message's bytes follow from its tag.
fn contents(tag: u64) -> u8 {
    tag.to_le_bytes()[0] | 0x80
}

impl Job {
    pub fn new(geometry: Geometry, link: Link, is_star: bool, heap_bytes: [usize; 2]) -> Self {
        let (ranks, segment_bytes) = (geometry.peers, Layout::new(geometry).buffer_bytes());
        let mut end = ranks * segment_bytes;
        let mut heap = |rank| {
            let start = end;
            end += heap_bytes[usize::from(rank > 0)];
            (start, end)
        };
        let mut ground = Ground {
            link,
            is_star,
            segment_bytes,
            heaps: (0..ranks).map(&mut heap).collect(),
            memory: vec![0; end],
            freed: BTreeMap::new(),
            unread: BTreeMap::new(),
            unfinished: vec![0; ranks],
        };
        let engine = |rank| {
            let view = View { ground: &mut ground, rank };
            let (me, peers) = if is_star && rank > 0 { (1, 2) } else { (rank, ranks) };
            let mut engine = Engine::new(&view, me, Geometry { peers, ..geometry });
            (0..peers).filter(|peer| view.is_remote(*peer)).for_each(|peer| engine.connected(peer));
            engine
        };
        let mut job = Self { engines: (0..ranks).map(engine).collect(), ground };
        // New connections start with a status each way.
        (0..ranks).chain(0..ranks).for_each(|rank| job.poll(rank));
        job
    }

    pub fn with<T>(
        &mut self,
        rank: Peer,
        action: impl FnOnce(&mut Engine<Address>, &mut View<'_>) -> T,
    ) -> T {
        let (engine, view) =
            (&mut self.engines[rank], &mut View { ground: &mut self.ground, rank });
        let result = action(engine, view);
        engine.transmit(view);
        result
    }

    pub fn send(&mut self, rank: Peer, to: Peer, tag: u64, length: usize) {
        self.ground.unfinished[rank] += 1;
        self.with(rank, |engine, view| {
            let address = view.allocate(length);
            view.write(address, &vec![contents(tag); length]);
            let envelope = Envelope { tagged: true, tag, ..Envelope::default() };
            let payload = Region { address, length };
            engine.send(view, Send { to, envelope, payload, confirmed: false, context: address });
        });
    }

    pub fn receive(&mut self, rank: Peer, from: Peer, tag: u64, length: usize) {
        self.ground.unfinished[rank] += 1;
        self.with(rank, |engine, view| {
            let buffer = Region { address: view.allocate(length), length };
            let source = Some(Port { peer: from, endpoint: 0 });
            let selector = Selector { endpoint: 0, tagged: true, source, tag, ignore: 0 };
            let context = buffer.address;
            engine.receive(view, Receive { selector, buffer, until_below: None, context });
        });
    }

    pub fn poll(&mut self, rank: Peer) {
        let unread = self.ground.unread.range((rank, 0)..(rank + 1, 0));
        let speakers: Vec<_> = unread.map(|((_, writer), _)| *writer).collect();
        self.with(rank, |engine, view| {
            engine.end_lull();
            engine.progress(view);
            for peer in speakers {
                engine.absorb(view, peer);
            }
            engine.acknowledge();
        });
    }
}

impl Ground {
    /// The most private memory that the engine and the program of `rank` have had at once.
    pub fn heap_used(&self, rank: Peer, heap_bytes: usize) -> usize {
        heap_bytes - (self.heaps[rank].1 - self.heaps[rank].0)
    }

    pub fn heap_free(&self, rank: Peer) -> usize {
        let lists = self.freed.range((rank, 0)..(rank + 1, 0));
        lists.map(|((_, length), list)| length * list.len()).sum()
    }
}

pub struct View<'a> {
    ground: &'a mut Ground,
    rank: Peer,
}

impl View<'_> {
    fn rank_of(&self, peer: Peer) -> Peer {
        if self.ground.is_star && self.rank > 0 { peer * self.rank } else { peer }
    }

    fn bytes(&self, region: Region) -> &[u8] {
        &self.ground.memory[region.address..][..region.length]
    }

    fn copy_across(&mut self, to: Address, from: Address, length: usize) -> Result<(), Refused> {
        (self.ground.link == Link::SharedMemory).then(|| self.copy(to, from, length)).ok_or(Refused)
    }
}

impl Machine for View<'_> {
    type Context = Address;

    fn load(&self, at: Address) -> u64 {
        u64::from_ne_bytes(self.bytes(Region { address: at, length: 8 }).try_into().unwrap())
    }

    fn store(&mut self, at: Address, word: u64) {
        self.write(at, &word.to_ne_bytes());
    }

    fn replace(&mut self, at: Address, old: u64, new: u64) -> bool {
        (self.load(at) == old).then(|| self.store(at, new)).is_some()
    }

    fn append(&self, from: Region, onto: &mut Vec<u8>) {
        onto.extend_from_slice(self.bytes(from));
    }

    fn write(&mut self, to: Address, bytes: &[u8]) {
        self.ground.memory[to..][..bytes.len()].copy_from_slice(bytes);
    }

    fn copy(&mut self, to: Address, from: Address, length: usize) {
        self.ground.memory.copy_within(from..from + length, to);
    }

    fn allocate(&mut self, bytes: usize) -> Address {
        let bytes = bytes.next_multiple_of(64);
        self.ground.freed.get_mut(&(self.rank, bytes)).and_then(Vec::pop).unwrap_or_else(|| {
            let (next, end) = &mut self.ground.heaps[self.rank];
            *next += bytes;
            assert!(next <= end, "rank {} has run out of memory", self.rank);
            *next - bytes
        })
    }

    fn free(&mut self, Region { address, length }: Region) {
        self.ground.memory[address..][..length].fill(0);
        let key = (self.rank, length.next_multiple_of(64));
        self.ground.freed.entry(key).or_default().push(address);
    }

    fn is_remote(&self, peer: Peer) -> bool {
        self.ground.link == Link::Tcp && self.rank_of(peer) != self.rank
    }

    fn dial(&mut self, _peer: Peer) {
        unreachable!("connections last");
    }

    fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let bytes = parts.iter().map(|part| self.bytes(*part)).collect::<Vec<_>>().concat();
        self.ground.unread.entry((self.rank_of(peer), self.rank)).or_default().extend(&bytes);
        bytes.len()
    }

    fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let key = (self.rank, self.rank_of(peer));
        let mut unread = self.ground.unread.remove(&key).unwrap_or_default();
        let before = unread.len();
        for part in parts {
            self.write(part.address, unread.drain(..part.length.min(unread.len())).as_slice());
        }
        let count = before - unread.len();
        self.ground.unread.extend((!unread.is_empty()).then_some((key, unread)));
        count
    }

    fn segment(&self, peer: Peer) -> Address {
        self.rank_of(peer) * self.ground.segment_bytes
    }

    fn number_at(&self, peer: Peer) -> usize {
        if self.ground.is_star && self.rank_of(peer) > 0 { self.rank.min(1) } else { self.rank }
    }

    fn caller(&mut self, number: usize) -> Option<Peer> {
        Some(number)
    }

    fn is_present(&self, _peer: Peer) -> bool {
        true
    }

    fn precedes(&self, peer: Peer) -> bool {
        self.rank < self.rank_of(peer)
    }

    fn admit(&mut self, _peer: Peer) {}

    fn read_peer(
        &mut self,
        _: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        self.copy_across(here, there, length)
    }

    fn write_peer(
        &mut self,
        _: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        self.copy_across(there, here, length)
    }

    fn wake(&mut self, _peer: Peer, _news: News) {}

    fn call_for_help(&mut self) {}

    fn complete(&mut self, completion: Completion<Address>) {
        self.ground.unfinished[self.rank] -= 1;
        if let Outcome::Received { envelope, stored, overflow, .. } = completion.outcome {
            let is_right = |byte: &u8| *byte == contents(envelope.tag);
            assert!(overflow == 0 && self.bytes(stored).iter().all(is_right), "wrong bytes");
            self.free(stored);
        }
    }
}
