//! The memory that a node's ranks share with their agent's offload thread.
//!
//! Each rank has a *berth*, with a queue of descriptors in each direction. Behind the berths lie
//! the buffers, which the agent registers with its provider. A buffer belongs to one side at a
//! time, and a descriptor passes it over.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use belay_control::Rank;
use rustix::io::Errno;
use rustix::mm;

/// Every buffer starts with the agent's envelope, and then the rank's label.
pub const ENVELOPE_BYTES: usize = 48;
pub const HEAD_BYTES: usize = 64;
/// More than all the buffers that a rank can have.
const QUEUE_LENGTH: u32 = 256;
const BUFFER_ALIGNMENT: usize = 4096;

/// The two sizes of buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Letter,
    Parcel,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Letter, Self::Parcel];

    pub const fn bytes(self) -> usize {
        [12 << 10, 256 << 10][self as usize]
    }

    /// How many a rank has for sending.
    pub const fn owned(self) -> usize {
        [32, 6][self as usize]
    }

    /// How many that have arrived a rank may hold.
    pub const fn most_held(self) -> usize {
        [48, 10][self as usize]
    }

    /// How many the agent has besides, for the whole node.
    pub const fn agents(self) -> usize {
        [544, 32][self as usize]
    }

    /// The bits of `Berth::lent` for this class.
    const fn bits(self) -> u64 {
        ((1 << self.owned()) - 1) << self.first_bit()
    }

    const fn first_bit(self) -> usize {
        [0, Self::Letter.owned()][self as usize]
    }
}

/// Within a class, the ranks' own come first, berth by berth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub class: Class,
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// For or from `peer`. The length includes the head.
    Message { peer: Rank, buffer: Buffer, length: usize },
    /// The rank has read this buffer.
    Read(Buffer),
    /// The peer's process has ended, and all that it sent has come.
    Ended(Rank),
    /// Messages to or from the peer may have been lost.
    Broken(Rank),
}

impl Descriptor {
    fn encode(self) -> [u32; 4] {
        let word = |number| u32::try_from(number).expect("buffers are few and small");
        let code = |Buffer { class, index }| word(2 * index + class as usize);
        match self {
            Self::Message { peer, buffer, length } => [0, peer, code(buffer), word(length)],
            Self::Read(buffer) => [1, 0, code(buffer), 0],
            Self::Ended(peer) => [2, peer, 0, 0],
            Self::Broken(peer) => [3, peer, 0, 0],
        }
    }

    fn decode([kind, peer, code, length]: [u32; 4]) -> Self {
        let buffer = Buffer { class: Class::ALL[code as usize % 2], index: code as usize / 2 };
        match kind {
            0 => Self::Message { peer, buffer, length: length as usize },
            1 => Self::Read(buffer),
            2 => Self::Ended(peer),
            _ => Self::Broken(peer),
        }
    }
}

/// Keeps words with different writers from sharing a pair of cache lines.
#[repr(C, align(128))]
struct Apart<T>(T);

/// For one writer and one reader.
#[repr(C)]
pub struct Queue {
    pushed: Apart<AtomicU32>,
    popped: Apart<AtomicU32>,
    entries: [[AtomicU32; 4]; QUEUE_LENGTH as usize],
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pushed.0.load(Acquire) == self.popped.0.load(Acquire)
    }

    pub fn is_full(&self) -> bool {
        self.pushed.0.load(Relaxed).wrapping_sub(self.popped.0.load(Acquire)) >= QUEUE_LENGTH
    }

    pub fn push(&self, descriptor: Descriptor) {
        let at = self.pushed.0.load(Relaxed);
        for (word, value) in self.entry(at).iter().zip(descriptor.encode()) {
            word.store(value, Relaxed);
        }
        self.pushed.0.store(at.wrapping_add(1), Release);
    }

    #[inline]
    pub fn pop(&self) -> Option<Descriptor> {
        let at = self.popped.0.load(Relaxed);
        (at != self.pushed.0.load(Acquire)).then(|| {
            let words = self.entry(at).each_ref().map(|word| word.load(Relaxed));
            self.popped.0.store(at.wrapping_add(1), Release);
            Descriptor::decode(words)
        })
    }

    fn entry(&self, at: u32) -> &[AtomicU32; 4] {
        &self.entries[(at % QUEUE_LENGTH) as usize]
    }
}

/// A wish to be woken. Its owner makes it and then looks for work once more, while the other side
/// supplies work and then looks at the wish, so one of them sees the other.
#[repr(transparent)]
pub struct Wish(Apart<AtomicBool>);

impl Wish {
    pub fn make(&self) {
        self.0.0.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn withdraw(&self) {
        self.0.0.store(false, Relaxed);
    }

    pub fn stands(&self) -> bool {
        fence(SeqCst);
        self.0.0.load(Relaxed)
    }

    /// Says whether the caller is the one to fulfil it.
    pub fn take(&self) -> bool {
        self.stands() && self.0.0.swap(false, Relaxed)
    }
}

#[repr(C)]
pub struct Berth {
    pub to_agent: Queue,
    pub to_rank: Queue,
    /// One bit for each of the rank's own buffers that the agent has.
    lent: Apart<AtomicU64>,
    /// The rank is not polling, so any news should raise its alarm at once.
    pub alarm: Wish,
    /// The rank has found no free buffer, so the return of one is news.
    pub room: Wish,
}

impl Berth {
    /// For the rank at `place`: the one that was used last is likely to be cached.
    pub fn take_free(&self, class: Class, place: usize) -> Option<Buffer> {
        let free = !self.lent.0.load(Acquire) & class.bits();
        let bit = (free != 0).then(|| free.trailing_zeros() as usize)?;
        self.lent.0.fetch_or(1 << bit, Relaxed);
        Some(Buffer { class, index: place * class.owned() + bit - class.first_bit() })
    }

    pub fn give_back(&self, Buffer { class, index }: Buffer) {
        self.lent.0.fetch_and(!(1 << (class.first_bit() + index % class.owned())), Release);
    }
}

/// Wakes whoever waits on an event counter.
pub fn ring(counter: impl AsFd) {
    let _ = rustix::io::write(counter, &1_u64.to_ne_bytes());
}

/// A mapping of the memory.
pub struct Dock {
    start: usize,
    berths: usize,
}

impl Dock {
    pub fn bytes(berths: usize) -> usize {
        ManuallyDrop::new(Self { start: 0, berths }).all_buffers().end
    }

    /// The file was zero-filled at first.
    pub fn map(file: impl AsFd, berths: usize) -> Result<Self, Errno> {
        Ok(Self { start: crate::link::map(&file, Self::bytes(berths))?, berths })
    }

    /// The agent's wish to be rung for a descriptor.
    pub fn bell(&self) -> &Wish {
        // SAFETY: it is mapped and aligned, and only ever holds what a wish stores.
        unsafe { &*(self.start as *const Wish) }
    }

    #[inline]
    pub fn berth(&self, place: usize) -> &Berth {
        assert!(place < self.berths);
        // SAFETY: as for the bell.
        unsafe { &*(self.berth_address(place) as *const Berth) }
    }

    fn berth_address(&self, place: usize) -> usize {
        self.start + size_of::<Wish>() + place * size_of::<Berth>()
    }

    pub fn count(&self, class: Class) -> usize {
        self.berths * (class.owned() + class.most_held()) + class.agents()
    }

    /// The berth that `buffer` is one of the own buffers of.
    pub fn owner(&self, Buffer { class, index }: Buffer) -> Option<usize> {
        Some(index / class.owned()).filter(|place| *place < self.berths)
    }

    /// The addresses of all the buffers together.
    pub fn all_buffers(&self) -> std::ops::Range<usize> {
        let start = self.berth_address(self.berths).next_multiple_of(BUFFER_ALIGNMENT);
        start..start + Class::ALL.iter().map(|&it| self.count(it) * it.bytes()).sum::<usize>()
    }

    pub fn address(&self, Buffer { class, index }: Buffer) -> usize {
        assert!(index < self.count(class));
        let before = class as usize * self.count(Class::Letter) * Class::Letter.bytes();
        self.all_buffers().start + before + index * class.bytes()
    }

    /// The contents of a buffer that the caller's side has.
    pub fn contents(&mut self, buffer: Buffer) -> &mut [u8] {
        // SAFETY: it lies in the mapping, and the other side leaves it alone until it is passed.
        unsafe {
            std::slice::from_raw_parts_mut(self.address(buffer) as *mut u8, buffer.class.bytes())
        }
    }
}

impl Drop for Dock {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping any more.
        let _ = unsafe { mm::munmap(self.start as *mut _, Self::bytes(self.berths)) };
    }
}
