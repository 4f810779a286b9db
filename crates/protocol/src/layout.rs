//! Where things lie in shared memory.
//!
//! Each rank receives in its own *segment*, whose size does not depend on its peers: a board, a
//! *mailbox* that any of them may write, and a few *rings*, each lent to one at a time.

use crate::epoch::Stamp;
use crate::{Address, Epoch};

pub(crate) const LINE_BYTES: usize = 64;
pub(crate) const WORD_BYTES: usize = 8;
/// Processors fetch lines in pairs, so words with different writers lie this far apart.
const APART_BYTES: usize = 2 * LINE_BYTES;
const PAGE_BYTES: usize = 4096;

/// The sizes that all ranks of a job agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub peers: usize,
    pub rings: usize,
    /// Frames in a lane; a power of two.
    pub slots: usize,
    /// Bytes of payload in a lane; a power of two.
    pub area_bytes: usize,
    pub mailbox_slots: usize,
    pub mailbox_area_bytes: usize,
    /// After this many frames in the mailbox, a ring that has had none is recalled.
    pub frames_per_review: usize,
    /// The credit that each sender starts with, and keeps.
    pub base_credit_bytes: u32,
    /// What a receiver can lend on top of that, in all, and the most that one sender may have.
    pub lendable_bytes: u32,
    pub most_credit_bytes: u32,
    /// How much a sender copies aside of messages that it has no credit for, before they wait.
    pub copy_allowance_bytes: usize,
    /// No program counts on a longer message being buffered, since no common MPI does that.
    pub most_buffered_bytes: usize,
    /// So many peers keep their lanes and queues while they are idle.
    pub warm_peers: usize,
    /// The least that a message is cut into. No more than this travels as a single frame.
    pub least_fragment_bytes: usize,
    /// The most that one frame carries; at most half of an area.
    pub most_fragment_bytes: usize,
    /// Longer messages wait for their receive, and are copied directly.
    pub push_limit_bytes: usize,
    /// The most of a long message that a connection carries before frames get a turn.
    pub most_bulk_bytes: usize,
    /// How much of a long message is written before it is asked for.
    pub lead_bytes: usize,
    /// After this many such leads in a row have found their receive, all of it is.
    pub leads_until_trusted: usize,
}

impl Geometry {
    /// The most payload that a rank holds of messages that came before their receives.
    pub const POOL_BYTES: u32 = 16 << 20;

    pub fn new(peers: usize) -> Self {
        let count = u32::try_from(peers).expect("ranks are counted in 32 bits");
        let most_credit_bytes = Self::POOL_BYTES / 4;
        let base_credit_bytes = (Self::POOL_BYTES / 2 / count).min(most_credit_bytes);
        Self {
            peers,
            rings: 8,
            slots: 256,
            area_bytes: 256 << 10,
            mailbox_slots: 1024,
            mailbox_area_bytes: 1 << 20,
            frames_per_review: 512,
            base_credit_bytes,
            lendable_bytes: Self::POOL_BYTES - count * base_credit_bytes,
            most_credit_bytes,
            copy_allowance_bytes: 8 << 20,
            most_buffered_bytes: 64 << 10,
            warm_peers: 32,
            least_fragment_bytes: 8 << 10,
            most_fragment_bytes: 24 << 10,
            push_limit_bytes: 192 << 10,
            most_bulk_bytes: 2 << 20,
            // Just under three of the kernel's largest packets.
            lead_bytes: 188 << 10,
            leads_until_trusted: 24,
        }
    }

    /// More fragments let the two copies overlap more, but each costs a few cache misses.
    pub(crate) fn fragment_bytes(&self, total: usize) -> usize {
        let quarter = total.div_ceil(4).next_multiple_of(LINE_BYTES);
        quarter.clamp(self.least_fragment_bytes, self.most_fragment_bytes)
    }
}

/// Offsets within a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub geometry: Geometry,
}

impl Layout {
    /// Two lines of the board that the machine may use as it likes, [`APART_BYTES`] apart.
    pub const MACHINE_LINES: [usize; 2] = [0, APART_BYTES];
    /// The owner's epoch, and whether it has closed its last endpoint.
    pub const STATE: usize = 2 * APART_BYTES;
    /// Decides which of the two ends copies the second part of a long message.
    pub(crate) const CLAIM: usize = 3 * APART_BYTES;
    /// Counts the changes to the words that follow it, which say who has each ring.
    pub(crate) const LOAN_CHANGES: usize = 4 * APART_BYTES;
    /// How far senders have reserved the mailbox.
    pub(crate) const MAILBOX_TAIL: usize = 5 * APART_BYTES;
    const MAILBOX: usize = 6 * APART_BYTES;

    pub fn new(geometry: Geometry) -> Self {
        let Geometry { slots, area_bytes, mailbox_slots, mailbox_area_bytes, .. } = geometry;
        let sizes = [slots, area_bytes, mailbox_slots, mailbox_area_bytes];
        assert!(sizes.into_iter().all(usize::is_power_of_two));
        assert!(2 * geometry.most_fragment_bytes <= area_bytes.min(mailbox_area_bytes));
        assert!((1 + geometry.rings) * WORD_BYTES <= APART_BYTES);
        Self { geometry }
    }

    /// All that a rank receives through, whatever the number of its peers.
    pub fn buffer_bytes(&self) -> usize {
        self.ring(0, self.geometry.rings).start
    }

    pub fn segment_bytes(&self) -> usize {
        self.signature(0, self.geometry.peers).next_multiple_of(PAGE_BYTES)
    }

    /// The epoch in which a segment's owner closed its last endpoint, from its [`Self::STATE`].
    pub fn closed_in(state: u64) -> Option<Epoch> {
        Stamp::decode(state).map(|stamp| stamp.epoch)
    }

    /// A word where a sender that is no rank may say who it is.
    pub fn signature(&self, segment: Address, caller: usize) -> Address {
        segment + self.buffer_bytes() + caller * WORD_BYTES
    }

    pub(crate) fn borrower(segment: Address, ring: usize) -> Address {
        segment + Self::LOAN_CHANGES + (1 + ring) * WORD_BYTES
    }

    #[inline]
    pub(crate) fn mailbox(&self, segment: Address) -> Lane {
        let Geometry { mailbox_slots: slots, mailbox_area_bytes: area_bytes, .. } = self.geometry;
        Lane { start: segment + Self::MAILBOX, slots, area_bytes }
    }

    pub(crate) fn ring(&self, segment: Address, ring: usize) -> Lane {
        self.lane(self.mailbox(segment).end() + ring * self.lane(0).end())
    }

    pub(crate) fn lane(&self, start: Address) -> Lane {
        Lane { start, slots: self.geometry.slots, area_bytes: self.geometry.area_bytes }
    }
}

/// Slots for frames and an area for their payloads, both used in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub start: Address,
    pub slots: usize,
    pub area_bytes: usize,
}

impl Lane {
    #[inline]
    pub fn acknowledgement(self) -> Address {
        self.start
    }

    #[inline]
    pub fn slot(self, index: usize) -> Address {
        self.start + APART_BYTES + index * LINE_BYTES
    }

    #[inline]
    pub fn area(self) -> Address {
        self.slot(self.slots)
    }

    #[inline]
    pub fn end(self) -> Address {
        self.area() + self.area_bytes
    }

    /// Where `bytes` start after `filled`, in the same running count. A chunk never wraps round.
    #[inline]
    pub fn place(self, filled: usize, bytes: usize) -> usize {
        let left = self.area_bytes - self.offset(filled);
        if bytes <= left { filled } else { filled + left }
    }

    #[inline]
    pub fn offset(self, place: usize) -> usize {
        place & (self.area_bytes - 1)
    }
}
