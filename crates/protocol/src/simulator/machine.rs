//! One rank's view of the modelled cluster.

use super::program::REUSED;
use super::world::{Event, World};
use crate::{Address, Completion, Layout, Machine, News, Peer, Refused, Region};

/// Private memory starts at zero. Each incarnation maps its shared memory at another multiple of
/// this, so that a stale address is caught.
const SHARED_STRIDE: Address = 1 << 24;

/// What fresh allocations hold.
const UNTOUCHED: u8 = 0xdd;

pub struct View<'a> {
    pub world: &'a mut World,
    pub rank: Peer,
    /// The context of each is the number of its message.
    pub completions: Vec<Completion<usize>>,
}

impl<'a> View<'a> {
    pub fn new(world: &'a mut World, rank: Peer) -> Self {
        Self { world, rank, completions: Vec::new() }
    }

    fn shared_start(&self) -> Address {
        SHARED_STRIDE * (1 + self.world.incarnation)
    }

    pub fn bytes(&self, address: Address, length: usize) -> &[u8] {
        match address.checked_sub(self.shared_start()) {
            Some(offset) => &self.world.shared[offset..][..length],
            None => &self.world.memories[self.rank][address..][..length],
        }
    }

    pub fn bytes_mut(&mut self, address: Address, length: usize) -> &mut [u8] {
        match address.checked_sub(self.shared_start()) {
            Some(offset) => &mut self.world.shared[offset..][..length],
            None => &mut self.world.memories[self.rank][address..][..length],
        }
    }

    /// Lets the peer run in the middle of a direct copy, as it does on another core.
    fn reach(&mut self, peer: Peer) -> Result<(), Refused> {
        assert!(!self.is_remote(peer), "another node's process was reached for");
        for _ in 0..self.world.dice.pick(&[0, 0, 1, 4]) {
            self.world.run_rank(peer);
        }
        assert!(self.is_present(peer), "a process id of an old incarnation was used");
        if self.world.is_gone(peer) || self.world.dice.below(4) < self.world.refusals_in_four {
            self.world.note(Event::RefusedCopy);
            return Err(Refused);
        }
        Ok(())
    }
}

impl Machine for View<'_> {
    type Context = usize;

    fn load(&self, at: Address) -> u64 {
        u64::from_ne_bytes(self.bytes(at, 8).try_into().unwrap())
    }

    fn store(&mut self, at: Address, word: u64) {
        self.write(at, &word.to_ne_bytes());
    }

    fn replace(&mut self, at: Address, old: u64, new: u64) -> bool {
        let is_same = self.load(at) == old;
        if is_same {
            self.store(at, new);
        }
        is_same
    }

    fn append(&self, from: Region, onto: &mut Vec<u8>) {
        onto.extend_from_slice(self.bytes(from.address, from.length));
    }

    fn write(&mut self, to: Address, bytes: &[u8]) {
        self.bytes_mut(to, bytes.len()).copy_from_slice(bytes);
    }

    fn copy(&mut self, to: Address, from: Address, length: usize) {
        let bytes = self.bytes(from, length).to_vec();
        self.write(to, &bytes);
    }

    fn allocate(&mut self, bytes: usize) -> Address {
        let memory = &mut self.world.memories[self.rank];
        let address = memory.len().next_multiple_of(64);
        memory.resize(address + bytes, UNTOUCHED);
        address
    }

    fn free(&mut self, memory: Region) {
        self.bytes_mut(memory.address, memory.length).fill(REUSED);
    }

    fn is_remote(&self, peer: Peer) -> bool {
        self.world.network.separates(self.rank, peer)
    }

    fn dial(&mut self, peer: Peer) {
        assert!(self.is_remote(peer));
        self.world.network.dial(self.rank, peer);
    }

    fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let parts: Vec<_> =
            parts.iter().map(|it| (it, self.bytes(it.address, it.length))).collect();
        let is_taken_back = |(part, bytes): &(&Region, &[u8])| {
            part.address < SHARED_STRIDE && bytes.len() > 8 && bytes.iter().all(|it| *it == REUSED)
        };
        assert!(!parts.iter().any(is_taken_back), "a buffer was read after its send completed");
        let bytes = parts.iter().map(|(_, bytes)| *bytes).collect::<Vec<_>>().concat();
        self.world.network.write(self.rank, peer, &bytes)
    }

    fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let room: usize = parts.iter().map(|part| part.length).sum();
        let most = room.min(self.world.dice.pick(&[7, 90, 5000, 5000]));
        let bytes = self.world.network.read(self.rank, peer, most);
        let mut rest = &bytes[..];
        for part in parts {
            let (now, later) = rest.split_at(part.length.min(rest.len()));
            self.write(part.address, now);
            rest = later;
        }
        if parts.len() > 1 && !bytes.is_empty() {
            self.world.note(Event::ReadIntoBuffer);
        }
        bytes.len()
    }

    fn segment(&self, peer: Peer) -> Address {
        assert!(!self.is_remote(peer), "another node's memory was used");
        self.shared_start() + peer * Layout::new(self.world.plan.geometry).segment_bytes()
    }

    fn number_at(&self, _peer: Peer) -> usize {
        self.rank
    }

    fn caller(&mut self, number: usize) -> Option<Peer> {
        Some(number)
    }

    fn is_present(&self, peer: Peer) -> bool {
        self.world.has_arrived[peer]
    }

    fn precedes(&self, peer: Peer) -> bool {
        self.rank < peer
    }

    fn admit(&mut self, _peer: Peer) {}

    fn read_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        self.reach(peer)?;
        let bytes = self.world.memories[peer][there..][..length].to_vec();
        self.write(here, &bytes);
        Ok(())
    }

    fn write_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        self.reach(peer)?;
        self.world.note(Event::SenderWroteItsHalf);
        let bytes = self.bytes(here, length).to_vec();
        let target = &mut self.world.memories[peer][there..][..length];
        self.world.overwritten[peer].push((there, target.to_vec()));
        target.copy_from_slice(&bytes);
        Ok(())
    }

    fn prefers_frames(&mut self, _length: usize) -> bool {
        self.world.dice.one_in(3)
    }

    fn has_stalled(&mut self, _since: &mut Option<u64>, _bytes: usize) -> bool {
        let has_stalled = self.world.dice.one_in(8);
        if has_stalled {
            self.world.note(Event::ReceiverTookOver);
        }
        has_stalled
    }

    fn wake(&mut self, peer: Peer, _news: News) {
        assert!(!self.is_remote(peer));
    }

    fn call_for_help(&mut self) {}

    fn complete(&mut self, completion: Completion<usize>) {
        self.completions.push(completion);
    }
}
