//! Where things lie in shared memory.
//!
//! Each rank receives in its own *segment*: a board, then one *lane* for each possible sender.
//! The lane of a peer on another node holds the frames *for* that peer, and a *desk* serves its
//! connection. Pages are touched only once they are used, so pairs that never talk cost nothing.

use crate::epoch::Stamp;
use crate::{Address, Epoch, Region};

pub(crate) const LINE_BYTES: usize = 64;
/// Processors fetch lines in pairs, so words with different writers lie this far apart.
const APART_BYTES: usize = 2 * LINE_BYTES;
const PAGE_BYTES: usize = 4096;
/// The most that the payload areas of one segment hold together, until they are at their smallest.
const AREAS_BUDGET_BYTES: usize = 4 << 20;

/// The sizes that all ranks of a job agree on.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub lanes: usize,
    /// Frames in a lane; a power of two.
    pub slots: usize,
    /// Bytes of payload in a lane; a power of two.
    pub area_bytes: usize,
    /// The least that a message is cut into. No more than this travels as a single frame.
    pub least_fragment_bytes: usize,
    /// The most that one frame carries; at most half of the area.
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
    /// For `lanes` possible senders, of which `expected` are likely.
    pub fn new(lanes: usize, expected: usize) -> Self {
        let area_bytes =
            (AREAS_BUDGET_BYTES / expected.next_power_of_two()).clamp(16 << 10, 256 << 10);
        Self {
            lanes,
            slots: (area_bytes / 256).min(256),
            area_bytes,
            least_fragment_bytes: (area_bytes / 4).min(8 << 10),
            most_fragment_bytes: (area_bytes / 4).min(24 << 10),
            push_limit_bytes: area_bytes / 4 * 3,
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
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub geometry: Geometry,
    board_bytes: usize,
    lane_bytes: usize,
    desk_bytes: usize,
}

impl Layout {
    /// Two lines of the board that the machine may use as it likes, [`APART_BYTES`] apart.
    pub const MACHINE_LINES: [usize; 2] = [0, APART_BYTES];
    /// The owner's epoch, and whether it has closed its last endpoint.
    pub const STATE: usize = 2 * APART_BYTES;
    /// How many lanes are in use.
    pub(crate) const CALLER_COUNT: usize = 3 * APART_BYTES;
    /// One bit for each lane in use.
    pub(crate) const CALLER_BITS: usize = Self::CALLER_COUNT + 8;

    pub fn new(geometry: Geometry) -> Self {
        assert!(geometry.slots.is_power_of_two() && geometry.area_bytes.is_power_of_two());
        assert!(2 * geometry.most_fragment_bytes <= geometry.area_bytes);
        let board_bytes = Self::CALLER_BITS + 8 * geometry.lanes.div_ceil(64);
        let lane_bytes = Lane::SLOTS + geometry.slots * LINE_BYTES + geometry.area_bytes;
        let desk_bytes = (Desk::NOTES + 2) * LINE_BYTES + geometry.area_bytes / 2;
        let board_bytes = board_bytes.next_multiple_of(APART_BYTES);
        Self { geometry, board_bytes, lane_bytes, desk_bytes }
    }

    pub fn segment_bytes(&self) -> usize {
        let pair_bytes = self.lane_bytes + self.desk_bytes;
        (self.board_bytes + self.geometry.lanes * pair_bytes).next_multiple_of(PAGE_BYTES)
    }

    /// The epoch in which a segment's owner closed its last endpoint, from its [`Self::STATE`].
    pub fn closed_in(state: u64) -> Option<Epoch> {
        Stamp::decode(state).map(|stamp| stamp.epoch)
    }

    /// A word in `lane` where its sender's machine may say who it is.
    pub fn signature(&self, segment: Address, lane: usize) -> Address {
        self.lane(segment, lane).claim() + 8
    }

    pub(crate) fn lane(&self, segment: Address, lane: usize) -> Lane {
        assert!(lane < self.geometry.lanes);
        let start = segment + self.board_bytes + lane * self.lane_bytes;
        Lane { start, slots: self.geometry.slots }
    }

    #[inline]
    pub(crate) fn desk(&self, segment: Address, peer: usize) -> Desk {
        let first = segment + self.board_bytes + self.geometry.lanes * self.lane_bytes;
        Desk { start: first + peer * self.desk_bytes, bytes: self.desk_bytes }
    }
}

/// Where a connection's notes are put together, and what comes over it is taken apart.
#[derive(Clone, Copy)]
pub(crate) struct Desk {
    start: Address,
    bytes: usize,
}

impl Desk {
    pub const NOTES: usize = 16;

    #[inline]
    pub fn note(self, index: usize) -> Address {
        self.start + index * LINE_BYTES
    }

    /// It holds the longest frame with its payload.
    #[inline]
    pub fn inbox(self) -> Region {
        Region { address: self.note(Self::NOTES), length: self.bytes - Self::NOTES * LINE_BYTES }
    }
}

/// The memory through which one rank sends to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    start: Address,
    pub slots: usize,
}

impl Lane {
    const SLOTS: usize = 2 * APART_BYTES;

    #[inline]
    pub fn acknowledgement(self) -> Address {
        self.start
    }

    /// Decides which of the two copies the second part of a long message.
    #[inline]
    pub fn claim(self) -> Address {
        self.start + APART_BYTES
    }

    #[inline]
    pub fn slot(self, index: usize) -> Address {
        self.start + Self::SLOTS + index * LINE_BYTES
    }

    #[inline]
    pub fn area(self) -> Address {
        self.slot(self.slots)
    }
}
