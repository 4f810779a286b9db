//! The real [`Machine`].
//!
//! The engine names only addresses inside mapped segments, its own allocations, and buffers that libfabric's
//! caller has lent until an operation completes. Every block below rests on that.

use std::alloc;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_protocol::{Address, Completion, Machine, News, Outcome, Peer, Refused, Region};

use super::Link;
use super::chooser::{self, Way};
use super::process::{self, Direction};
use crate::tables::Operation;
use crate::{courier, idle, processor};

/// How long a peer's process id is trusted once it has been checked: less than it takes for a
/// process to die, be reaped and have its number given to another.
const TRUSTED_NS: u64 = 100_000;

#[inline(always)]
fn word<'a>(at: Address) -> &'a AtomicU64 {
    // SAFETY: the engine's words are aligned and lie in a segment or an allocation.
    unsafe { AtomicU64::from_ptr(at as *mut u64) }
}

fn allocation(bytes: usize) -> alloc::Layout {
    alloc::Layout::from_size_align(bytes, processor::LINE_BYTES).expect("it is a lane at most")
}

impl Machine for Link {
    type Context = Operation;

    #[inline(always)]
    fn load(&self, at: Address) -> u64 {
        word(at).load(Ordering::Acquire)
    }

    #[inline(always)]
    fn store(&mut self, at: Address, value: u64) {
        word(at).store(value, Ordering::Release);
    }

    fn replace(&mut self, at: Address, old: u64, new: u64) -> bool {
        word(at).compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    #[inline(always)]
    fn prefetch(&self, at: Address) {
        processor::prefetch(at);
    }

    fn prefetch_to_write(&self, at: Address) {
        processor::prefetch_to_write(at);
    }

    fn append(&self, from: Region, onto: &mut Vec<u8>) {
        onto.reserve(from.length);
        copy(onto.spare_capacity_mut().as_mut_ptr().expose_provenance(), from.address, from.length);
        // SAFETY: those bytes have just been written.
        unsafe { onto.set_len(onto.len() + from.length) };
    }

    #[inline]
    fn write(&mut self, to: Address, bytes: &[u8]) {
        copy(to, bytes.as_ptr().expose_provenance(), bytes.len());
    }

    #[inline(always)]
    fn copy(&mut self, to: Address, from: Address, length: usize) {
        copy(to, from, length);
    }

    fn allocate(&mut self, bytes: usize) -> Address {
        // SAFETY: the engine never asks for nothing.
        let memory = unsafe { alloc::alloc(allocation(bytes)) };
        if memory.is_null() {
            alloc::handle_alloc_error(allocation(bytes));
        }
        memory.expose_provenance()
    }

    fn free(&mut self, memory: Region) {
        // SAFETY: the engine frees what it has allocated, once.
        unsafe { alloc::dealloc(memory.address as *mut u8, allocation(memory.length)) };
    }

    fn is_remote(&self, peer: Peer) -> bool {
        self.contacts.get(peer).is_some_and(|contact| contact.is_remote)
    }

    fn dial(&mut self, peer: Peer) {
        self.sockets.dial(peer);
    }

    #[inline]
    fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize {
        self.sockets.transmit(peer, parts)
    }

    #[inline]
    fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize {
        self.sockets.collect(peer, parts)
    }

    fn segment(&self, peer: Peer) -> Address {
        self.contacts[peer].segment
    }

    fn number_at(&self, peer: Peer) -> usize {
        self.contacts[peer].knows_us_as as usize
    }

    #[inline]
    fn caller(&mut self, number: usize) -> Option<Peer> {
        if self.standalone.is_some() { self.attach_caller(number) } else { Some(number) }
    }

    fn is_present(&self, peer: Peer) -> bool {
        self.board(peer).identity().is_some()
    }

    fn precedes(&self, peer: Peer) -> bool {
        self.contacts[self.me].number < self.contacts[peer].number
    }

    fn admit(&mut self, peer: Peer) {
        if self.allows_direct_copy
            && !self.contacts[peer].is_admitted
            && let Some(identity) = self.board(peer).identity()
        {
            self.contacts[peer].is_admitted = true;
            self.tracer.admit(identity.pid);
        }
    }

    fn read_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        let began = process::now();
        self.copy_across(peer, Direction::Read, here, there, length)?;
        if let Some(chooser) = &mut self.chooser {
            chooser.record(Way::Direct, length, process::now().saturating_sub(began));
        }
        Ok(())
    }

    fn write_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        self.copy_across(peer, Direction::Write, here, there, length)
    }

    /// Fragments need both ranks to be running.
    fn prefers_frames(&mut self, length: usize) -> bool {
        let chooser = self.chooser.as_mut().filter(|_| !idle::shares_cores());
        chooser.is_some_and(|chooser| chooser.choose(length) == Way::Fragments)
    }

    fn has_stalled(&mut self, since: &mut Option<u64>, bytes: usize) -> bool {
        // After a restore the clock may stand anywhere.
        let now = now_ns();
        now.abs_diff(*since.get_or_insert(now)) >= chooser::patience_ns(bytes)
    }

    fn copy_piece(&mut self, to: Address, from: Address, length: usize) {
        let Some(chooser) = self.chooser.as_mut() else { return copy(to, from, length) };
        let began = chooser.wants_piece_timed().then(process::now);
        copy(to, from, length);
        if let Some(began) = began {
            chooser.record(Way::Fragments, length, process::now().saturating_sub(began));
        }
    }

    #[inline(always)]
    fn wake(&mut self, peer: Peer, news: News) {
        self.board(peer).wake(news);
    }

    fn call_for_help(&mut self) {
        if !std::mem::replace(&mut self.has_called_courier, true) {
            self.call_courier();
        }
    }

    #[inline(always)]
    fn complete(&mut self, mut completion: Completion<Operation>) {
        if let Some(key) = completion.context.bounce {
            self.scatter(key, &mut completion.outcome);
        }
        self.tables.complete(completion);
    }
}

impl Link {
    pub fn call_courier(&mut self) {
        match self.sockets.watch() {
            Some(watch) => watch.raise_alarm(),
            None => courier::call(),
        }
    }

    fn copy_across(
        &mut self,
        peer: Peer,
        direction: Direction,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        let identity = self.board(peer).identity().filter(|_| self.allows_direct_copy);
        let identity = identity.ok_or(Refused)?;
        let now_ns = now_ns();
        if now_ns >= self.contacts[peer].trusted_until_ns {
            identity.verify()?;
            self.contacts[peer].trusted_until_ns = now_ns.saturating_add(TRUSTED_NS);
        }
        // SAFETY: see the top of the file.
        unsafe { identity.copy(direction, here, there, length) }
    }

    /// Frees a bounce buffer, after moving what it received to where that belongs.
    #[cold]
    fn scatter(&mut self, key: u32, outcome: &mut Outcome) {
        let bounce = self.tables.take_bounce(key);
        let Outcome::Received { stored, .. } = outcome else { return };
        let mut rest = &bounce.bytes[..stored.length];
        for part in &bounce.parts {
            let (bytes, after) = rest.split_at(part.length.min(rest.len()));
            self.write(part.address, bytes);
            rest = after;
        }
        stored.address = bounce.parts[0].address;
    }
}

fn now_ns() -> u64 {
    u64::try_from(process::now().as_nanos()).unwrap_or(u64::MAX)
}

#[inline(always)]
fn copy(to: Address, from: Address, length: usize) {
    // SAFETY: see the top of the file.
    unsafe { processor::copy(to as *mut u8, from as *const u8, length) };
}
