//! The traffic with one node, in one session.

use std::collections::VecDeque;
use std::time::Instant;

use belay_fabric::dock::Class;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// With a smaller one, acknowledgements would call for acknowledgements without end.
pub const LEAST_WINDOW: u32 = 4;

const ASKS: u16 = 1;
const RECALLS: u16 = 2;
/// The message's loss would matter, so its sender wants to hear of it before long.
const MATTERS: u16 = 4;

/// What every message says about its route.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Terms {
    pub session: u32,
    sequence: u32,
    /// How many messages its sender has taken, and posted new buffers for.
    acknowledged: u32,
    /// Parcels that are newly lent, and loans that are given back unused.
    lends: u8,
    pub(super) returns: u8,
    flags: u16,
}

impl Terms {
    pub(super) fn asks(&self) -> bool {
        self.flags & ASKS != 0
    }
}

pub struct Route<C, A> {
    pub session: u32,
    pub is_stirred: bool,
    /// The node has yet to be told of this session.
    is_new: bool,

    pub queue: VecDeque<(Class, C)>,
    window: u32,
    sent: u32,
    acknowledged: u32,
    /// The count of messages up to the last that matters, while it is unacknowledged.
    awaited: Option<u32>,
    stalled_since: Option<Instant>,
    loans: u8,
    to_return: u8,
    has_asked: bool,

    /// Arrived, and not yet taken.
    pub early: Vec<(Terms, Class, A)>,
    own_window: u32,
    taken: u32,
    reported: u32,
    owes_acknowledgement: bool,
    is_acknowledgement_due: bool,
    /// The node's loans, of which it has yet to be told `to_lend`.
    pub lent: u8,
    to_lend: u8,
    is_recalled: bool,
    to_recall: bool,
}

impl<C, A> Route<C, A> {
    pub fn new(window: u32, own_window: u32, session: u32) -> Self {
        Self {
            session,
            is_stirred: false,
            is_new: session > 0,
            queue: VecDeque::new(),
            window,
            sent: 0,
            acknowledged: 0,
            awaited: None,
            stalled_since: None,
            loans: 0,
            to_return: 0,
            has_asked: false,
            early: Vec::new(),
            own_window,
            taken: 0,
            reported: 0,
            owes_acknowledgement: false,
            is_acknowledgement_due: false,
            lent: 0,
            to_lend: 0,
            is_recalled: false,
            to_recall: false,
        }
    }

    /// Gives the old session.
    pub fn restart(&mut self, session: u32) -> Self {
        let new = Self::new(self.window, self.own_window, session);
        std::mem::replace(self, Self { is_stirred: self.is_stirred, ..new })
    }

    pub fn next(&self) -> Option<(Terms, Option<&C>)> {
        let unreported = self.taken.wrapping_sub(self.reported);
        // The last place is kept for a message that makes room in the other direction.
        if self.sent.wrapping_sub(self.acknowledged) + u32::from(unreported == 0) >= self.window {
            return None;
        }
        let head = self.queue.front();
        let cargo = head.filter(|(class, _)| *class == Class::Letter || self.loans > 0);
        let asks = head.is_some() && cargo.is_none() && !self.has_asked;
        let is_pressing = cargo.is_some()
            || asks
            || self.to_recall
            || self.to_return > 0
            || self.to_lend > self.lent / 2
            || self.is_new;
        let is_due = self.is_acknowledgement_due || unreported >= self.own_window / 2;
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let terms = Terms {
            session: self.session,
            sequence: self.sent,
            acknowledged: self.taken,
            lends: self.to_lend,
            returns: self.to_return,
            flags: flag(asks, ASKS)
                | flag(self.to_recall, RECALLS)
                | flag(is_pressing || self.to_lend > 0, MATTERS),
        };
        (is_pressing || is_due).then_some((terms, cargo.map(|(_, cargo)| cargo)))
    }

    pub fn sent(&mut self, terms: Terms, has_cargo: bool) {
        if has_cargo && let Some((Class::Parcel, _)) = self.queue.pop_front() {
            self.loans -= 1;
        }
        self.sent = self.sent.wrapping_add(1);
        if terms.flags & MATTERS != 0 {
            self.awaited = Some(self.sent);
        }
        self.has_asked |= terms.asks();
        self.reported = self.taken;
        (self.to_lend, self.to_return, self.to_recall, self.is_new) = (0, 0, false, false);
        (self.owes_acknowledgement, self.is_acknowledgement_due) = (false, false);
    }

    pub fn take(&mut self) -> Option<(Terms, Class, A)> {
        let next = self.early.iter().position(|(terms, ..)| terms.sequence == self.taken)?;
        let (terms, class, message) = self.early.swap_remove(next);
        self.taken = self.taken.wrapping_add(1);
        self.owes_acknowledgement |= terms.flags & MATTERS != 0;
        if std::mem::replace(&mut self.acknowledged, terms.acknowledged) != terms.acknowledged {
            self.stalled_since = None;
            self.awaited.take_if(|count| count.wrapping_sub(terms.acknowledged).cast_signed() <= 0);
        }
        self.loans += terms.lends;
        self.has_asked &= terms.lends == 0;
        if terms.flags & RECALLS != 0 {
            // A parcel behind a letter is not held up, so the loans that are kept will soon be used.
            let parcels = self.queue.iter().filter(|(class, _)| *class == Class::Parcel);
            let spare = self.loans.saturating_sub(parcels.count().try_into().unwrap_or(u8::MAX));
            self.loans -= spare;
            self.to_return += spare;
        }
        Some((terms, class, message))
    }

    pub fn lend(&mut self, count: u8) {
        self.lent += count;
        self.to_lend += count;
        self.is_recalled = false;
    }

    /// Says whether that is news.
    pub fn recall(&mut self) -> bool {
        let is_news = self.lent > 0 && !std::mem::replace(&mut self.is_recalled, true);
        self.to_recall |= is_news;
        is_news
    }

    pub fn make_acknowledgement_due(&mut self) -> bool {
        self.is_acknowledgement_due = self.owes_acknowledgement;
        self.is_acknowledgement_due
    }

    /// Since when the node has acknowledged nothing, though it should.
    pub fn stalled_since(&mut self, now: Instant) -> Option<Instant> {
        let is_expecting = self.awaited.is_some()
            || self.is_new
            || !self.queue.is_empty() && !self.has_asked
            || self.sent.wrapping_sub(self.acknowledged) + 1 >= self.window;
        self.stalled_since = is_expecting.then(|| self.stalled_since.unwrap_or(now));
        self.stalled_since
    }
}
