//! How many messages of each class a rank has sent, and how many bytes it has copied for them.

use crate::Geometry;
use crate::frame::TINY_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Tiny,
    Short,
    Medium,
    Long,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Tiny, Self::Short, Self::Medium, Self::Long];

    #[inline(always)]
    pub(crate) fn of(geometry: &Geometry, length: usize) -> Self {
        match length {
            ..=TINY_BYTES => Self::Tiny,
            _ if length <= geometry.least_fragment_bytes => Self::Short,
            _ if length <= geometry.push_limit_bytes => Self::Medium,
            _ => Self::Long,
        }
    }

    pub fn name(self) -> &'static str {
        ["tiny", "short", "medium", "long"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent_messages: usize,
    pub sent_bytes: usize,
    /// As sender or receiver. The way through a connection counts as one copy, the receiver's.
    pub copied_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Counters {
    classes: [Tally; 4],
    /// Messages that were announced because their receiver's pool had no room.
    pub without_credit: usize,
}

impl Counters {
    pub fn of(&self, class: Class) -> Tally {
        self.classes[class as usize]
    }

    #[inline(always)]
    pub(crate) fn count_sent(&mut self, class: Class, bytes: usize) {
        let tally = &mut self.classes[class as usize];
        tally.sent_messages += 1;
        tally.sent_bytes += bytes;
    }

    #[inline(always)]
    pub(crate) fn count_copy(&mut self, class: Class, bytes: usize) {
        self.classes[class as usize].copied_bytes += bytes;
    }
}

/// Counts decide nothing, so states that differ only in them are the same to a model checker.
impl std::hash::Hash for Counters {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}
