//! What the protocol needs from the world.

use crate::{Completion, Region};

/// A place in a rank's address space, where its own memory and the shared memory both lie.
pub type Address = usize;

/// A small number for another process, or for this one. In a job it is the rank.
pub type Peer = usize;

/// A direct copy between two processes was not made, so the bytes must travel in frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

/// What a sleeping peer may want to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Frames,
    Acknowledgements,
}

/// The engine passes only addresses that it was given: those within a segment or an
/// allocation, and those of operations that have not completed.
pub trait Machine {
    /// Comes back in an operation's completion.
    type Context: Copy;

    /// Reads a shared word, with acquire ordering.
    fn load(&self, at: Address) -> u64;
    /// Writes a shared word, with release ordering.
    fn store(&mut self, at: Address, word: u64);
    /// Compares and swaps a shared word.
    fn replace(&mut self, at: Address, old: u64, new: u64) -> bool;

    /// A hint that the line will soon be read.
    fn prefetch(&self, _at: Address) {}
    /// A hint that the line will soon be written.
    fn prefetch_to_write(&self, _at: Address) {}
    fn append(&self, from: Region, onto: &mut Vec<u8>);
    fn write(&mut self, to: Address, bytes: &[u8]);
    /// The two places may overlap.
    fn copy(&mut self, to: Address, from: Address, length: usize);

    /// Private memory that starts at a cache line and holds anything. `bytes` is not zero.
    fn allocate(&mut self, bytes: usize) -> Address;
    fn free(&mut self, memory: Region);

    /// Whether `peer` is reached over a connection in this incarnation. If so, it is passed only
    /// to the next three.
    fn is_remote(&self, peer: Peer) -> bool;
    /// Asks for a connection, unless that has been done. The engine is told when there is one.
    fn dial(&mut self, peer: Peer);
    /// Writes as much as the connection takes now. If it has broken, the engine is told later.
    fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize;
    /// Reads what has come, likewise.
    fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize;

    /// The shared memory in which `peer` receives.
    fn segment(&self, peer: Peer) -> Address;
    /// The number under which `peer` knows this rank; below [`crate::Geometry::peers`].
    fn number_at(&self, peer: Peer) -> usize;
    /// Whom this rank knows under `number`.
    fn caller(&mut self, number: usize) -> Option<Peer>;

    /// Whether `peer` has been started or restored in this incarnation.
    fn is_present(&self, peer: Peer) -> bool;
    /// Whether this rank comes before `peer`, in an order that both agree on.
    fn precedes(&self, peer: Peer) -> bool;
    /// `peer` is about to be told an address that it will copy from or to.
    fn admit(&mut self, peer: Peer);
    fn read_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused>;
    fn write_peer(
        &mut self,
        peer: Peer,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused>;

    /// Whether a long message would come sooner in frames, if its sender keeps polling.
    fn prefers_frames(&mut self, _length: usize) -> bool {
        false
    }
    /// Whether to stop waiting for the `bytes` that remain of such a message. `since` is the
    /// machine's to keep the time in, and is `None` after each frame of the message.
    fn has_stalled(&mut self, _since: &mut Option<u64>, _bytes: usize) -> bool {
        false
    }
    /// Like [`Machine::copy`], for a fragment of a long message.
    fn copy_piece(&mut self, to: Address, from: Address, length: usize) {
        self.copy(to, from, length);
    }

    fn wake(&mut self, peer: Peer, news: News);
    /// [`crate::Engine::has_errands`] has become true, and the program may not call again soon.
    fn call_for_help(&mut self);
    fn complete(&mut self, completion: Completion<Self::Context>);
}
