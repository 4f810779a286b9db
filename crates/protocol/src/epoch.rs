//! Rule 2: a rank snapshots an epoch before it acts on anything written in that epoch.

use crate::safeguard::Safeguard;

pub type Epoch = u32;

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Epochs {
    current: Epoch,
    latest_seen: Epoch,
}

impl Epochs {
    #[inline]
    pub fn current(&self) -> Epoch {
        self.current
    }

    /// Whether the rank may act on something written in `epoch`. If not, a snapshot falls due.
    #[inline]
    pub fn admit(&mut self, epoch: Epoch) -> bool {
        if epoch <= self.current {
            return true;
        }
        self.latest_seen = self.latest_seen.max(epoch);
        false
    }

    #[inline]
    pub fn admit_frame(&mut self, epoch: Epoch) -> bool {
        !Safeguard::FramesForceSnapshots.holds() || self.admit(epoch)
    }

    #[inline]
    pub fn due(&self) -> Option<Epoch> {
        (self.latest_seen > self.current).then_some(self.latest_seen)
    }

    pub fn advance(&mut self, epoch: Epoch) {
        assert!(epoch > self.current, "epochs only rise");
        self.current = epoch;
    }
}

/// The first word of a frame, and the whole of an acknowledgement: a count and its writer's epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub sequence: Sequence,
    pub epoch: Epoch,
}

/// Tells a stamp from fresh memory.
const WRITTEN: u32 = 1 << 31;

impl Stamp {
    #[inline]
    pub fn encode(self) -> u64 {
        u64::from(self.epoch) << 32 | u64::from(self.sequence.0 | WRITTEN)
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "takes the word apart")]
    pub fn decode(word: u64) -> Option<Self> {
        let (low, epoch) = (word as u32, (word >> 32) as u32);
        (low & WRITTEN != 0).then_some(Self { sequence: Sequence(low & !WRITTEN), epoch })
    }
}

/// Counts a pair's frames, modulo 2³¹, through all incarnations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Sequence(u32);

impl Sequence {
    /// Just short of wrapping round, so that every run tests that.
    pub const FIRST: Self = Self(WRITTEN - 16);

    #[inline]
    pub fn next(self) -> Self {
        Self((self.0 + 1) & !WRITTEN)
    }

    #[inline]
    pub fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1) & !WRITTEN)
    }

    pub fn encode(self) -> u64 {
        self.0.into()
    }

    /// From the low half of a word.
    #[expect(clippy::cast_possible_truncation, reason = "takes the word apart")]
    pub fn decode(word: u64) -> Self {
        Self(word as u32 & !WRITTEN)
    }

    #[inline]
    pub fn since(self, earlier: Self) -> usize {
        (self.0.wrapping_sub(earlier.0) & !WRITTEN) as usize
    }

    #[inline]
    pub fn is_before(self, other: Self) -> bool {
        (1..WRITTEN as usize / 2).contains(&other.since(self))
    }

    /// Its place in a ring of `slots`, a power of two.
    #[inline]
    pub fn index(self, slots: usize) -> usize {
        self.0 as usize & (slots - 1)
    }
}
