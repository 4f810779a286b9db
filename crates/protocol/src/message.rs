//! The operations that an engine takes, and their results.

use crate::{Address, Peer};

/// Laid out as an `iovec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Region {
    pub address: Address,
    pub length: usize,
}

/// One endpoint of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Port {
    pub peer: Peer,
    pub endpoint: u8,
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Envelope {
    pub from_endpoint: u8,
    pub to_endpoint: u8,
    pub tagged: bool,
    pub has_data: bool,
    pub tag: u64,
    /// Handed to the receiver with its completion.
    pub data: u64,
}

impl Envelope {
    /// What receives choose by.
    #[inline]
    pub(crate) fn origin(&self, peer: Peer) -> (Port, u64) {
        (Port { peer, endpoint: self.from_endpoint }, self.tag)
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Send<C> {
    pub to: Peer,
    pub envelope: Envelope,
    pub payload: Region,
    /// Complete only once the receiver has the whole message.
    pub confirmed: bool,
    pub context: C,
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Selector {
    pub endpoint: u8,
    pub tagged: bool,
    pub source: Option<Port>,
    pub tag: u64,
    /// The bits of the tag that need not agree.
    pub ignore: u64,
}

impl Selector {
    #[inline]
    pub(crate) fn accepts(&self, (source, tag): (Port, u64)) -> bool {
        (self.tag ^ tag) & !self.ignore == 0 && self.source.is_none_or(|port| port == source)
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Receive<C> {
    pub selector: Selector,
    pub buffer: Region,
    /// Take one message after another, until fewer bytes than this are left.
    pub until_below: Option<usize>,
    pub context: C,
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Completion<C> {
    pub context: C,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Sent,
    Received {
        envelope: Envelope,
        stored: Region,
        /// How many bytes did not fit.
        overflow: usize,
        /// No more completions follow for this receive.
        last: bool,
    },
    Cancelled,
}
