//! Credits: how much payload a sender may push before its receives are known to exist.
//!
//! A receiver has one pool. Each sender has a small share of it for good, and is lent more when it
//! runs short. Credit moves only in frames, which arrive exactly once whatever is rolled back, so
//! the accounts are imaged like any other memory and never need settling.

use crate::frame::TINY_BYTES;
use crate::layout::LINE_BYTES;
use crate::{Geometry, Peer};

/// Any frame can take up to 255 of these along. Tests use a size at which that matters.
const UNIT_BYTES: u32 = if cfg!(test) { 64 } else { 1024 };
/// A loan makes room for at least this many messages like the one that asked for it.
const MESSAGES_PER_LOAN: u32 = 4;
/// How many borrowers are looked at when the pool has run dry.
const LOOKS_PER_SHORTAGE: usize = 4;

/// What a pushed message of `length` bytes takes.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "longer messages are not pushed")]
pub(crate) fn cost(length: usize) -> u32 {
    if length <= TINY_BYTES { 0 } else { length.next_multiple_of(LINE_BYTES) as u32 }
}

/// Both directions of one pair.
#[derive(Clone, Hash)]
pub(crate) struct Account {
    /// What this rank may still push to the peer.
    pub credit: u32,
    /// The peer's part of this rank's pool: its credit, what is on the way, `held` and `owed`.
    pub share: u32,
    /// In messages that have no receive yet.
    pub held: u32,
    /// Free again, which the peer has not been told.
    pub owed: u32,
    is_borrower: bool,
    is_recalled: bool,
    has_spent: bool,
}

impl Account {
    pub fn new(geometry: &Geometry) -> Self {
        let base = geometry.base_credit_bytes;
        let (is_borrower, is_recalled, has_spent) = Default::default();
        Self { credit: base, share: base, held: 0, owed: 0, is_borrower, is_recalled, has_spent }
    }

    /// What a frame that is being posted takes along.
    #[inline]
    pub fn take_units(&mut self) -> u8 {
        let units = u8::try_from(self.owed / UNIT_BYTES).unwrap_or(u8::MAX);
        self.owed -= u32::from(units) * UNIT_BYTES;
        units
    }

    #[inline]
    pub fn add_units(&mut self, units: u8) {
        self.credit += u32::from(units) * UNIT_BYTES;
    }

    /// A pushed message has its receive. Says whether the credit is now worth a frame of its own.
    #[inline]
    pub fn release(&mut self, cost: u32) -> bool {
        self.has_spent = true;
        self.owed += cost;
        2 * self.owed > self.share
    }
}

/// What a receiver has to lend.
#[derive(Clone, Hash)]
pub(crate) struct Pool {
    pub free: u32,
    borrowers: Vec<Peer>,
    hand: usize,
}

impl Pool {
    pub fn new(geometry: &Geometry) -> Self {
        Self { free: geometry.lendable_bytes, borrowers: Vec::new(), hand: 0 }
    }

    /// Answers a sender that lacked `cost`, and says whether the pool had all that it should get.
    pub fn lend(
        &mut self,
        geometry: &Geometry,
        peer: Peer,
        account: &mut Account,
        cost: u32,
    ) -> bool {
        let goal = (2 * account.share).max(MESSAGES_PER_LOAN * cost);
        let wanted = goal.min(geometry.most_credit_bytes).saturating_sub(account.share);
        let loan = wanted.min(self.free);
        self.free -= loan;
        account.share += loan;
        account.owed += loan;
        account.has_spent = true;
        if loan > 0 && !std::mem::replace(&mut account.is_borrower, true) {
            self.borrowers.push(peer);
        }
        loan == wanted
    }

    /// The borrowers whose turn it is to be looked at.
    pub fn next_to_review(&mut self) -> Vec<Peer> {
        let count = self.borrowers.len();
        let mut next = |_| {
            self.hand = (self.hand + 1) % count;
            self.borrowers[self.hand]
        };
        (0..count.min(LOOKS_PER_SHORTAGE)).map(&mut next).collect()
    }

    /// How much to ask back from a borrower, if it has been idle since it was last looked at.
    pub fn recall(
        &mut self,
        geometry: &Geometry,
        peer: Peer,
        account: &mut Account,
    ) -> Option<u32> {
        if std::mem::take(&mut account.has_spent) || account.is_recalled {
            return None;
        }
        let untold = account.owed.min(account.share - geometry.base_credit_bytes);
        account.owed -= untold;
        self.take_back(geometry, peer, account, untold);
        let unused = account.share - account.held - account.owed;
        let most = unused.min(account.share - geometry.base_credit_bytes);
        account.is_recalled = most > 0;
        account.is_recalled.then_some(most)
    }

    pub fn take_back(
        &mut self,
        geometry: &Geometry,
        peer: Peer,
        account: &mut Account,
        bytes: u32,
    ) {
        account.is_recalled = false;
        account.share -= bytes;
        self.free += bytes;
        if account.share == geometry.base_credit_bytes && std::mem::take(&mut account.is_borrower) {
            self.borrowers.retain(|other| *other != peer);
        }
    }
}
