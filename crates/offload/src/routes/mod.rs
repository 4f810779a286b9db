//! What may be sent to each node, so that every message finds a posted buffer. No I/O.
//!
//! A node's posted letters are shared out evenly: a sender may be a *window* of messages ahead of
//! the last acknowledgement. Parcels are too large for that. They are lent to the nodes that ask,
//! and recalled when others wait. Messages are numbered, since a provider may complete them in any
//! order. After an error or a loss the pair starts a new *session*, and drops what was under way.

mod route;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Instant;

use belay_fabric::dock::Class;

use self::route::Route;
pub use self::route::{LEAST_WINDOW, Terms};

/// To one node at a time.
pub const MOST_LOANS: u8 = 16;

/// `C` is what is to be sent, and `A` what has arrived.
pub struct Routes<C, A> {
    routes: Vec<Route<C, A>>,
    /// The parcels that may be posted for nobody yet, and those that must be posted.
    unlent: usize,
    lent: usize,
    /// The nodes that have asked for a loan.
    waiting: VecDeque<usize>,
    /// The nodes for which there may be something to send.
    stirred: Vec<usize>,
}

/// What a new session has made useless.
pub struct Dropped<C, A> {
    pub unsent: Vec<C>,
    pub arrived: Vec<A>,
}

impl<C, A> Routes<C, A> {
    /// Takes each node's window, this one's, and how many parcels can be posted.
    pub fn new(windows: impl Iterator<Item = u32>, own_window: u32, parcels: usize) -> Self {
        let routes = windows.map(|window| Route::new(window, own_window, 0)).collect();
        Self { routes, unlent: parcels, lent: 0, waiting: VecDeque::new(), stirred: Vec::new() }
    }

    /// This many parcels must be posted before anything is sent.
    pub fn lent(&self) -> usize {
        self.lent
    }

    pub fn session(&self, node: usize) -> u32 {
        self.routes[node].session
    }

    pub fn enqueue(&mut self, node: usize, class: Class, cargo: C) {
        self.routes[node].queue.push_back((class, cargo));
        self.stir(node);
    }

    pub fn stir(&mut self, node: usize) {
        if !std::mem::replace(&mut self.routes[node].is_stirred, true) {
            self.stirred.push(node);
        }
    }

    /// Moves the nodes to ask [`Self::next`] about into `nodes`.
    pub fn take_stirred(&mut self, nodes: &mut Vec<usize>) {
        self.stirred.iter().for_each(|&node| self.routes[node].is_stirred = false);
        nodes.append(&mut self.stirred);
    }

    pub fn is_stirred(&self) -> bool {
        !self.stirred.is_empty()
    }

    /// The next message for `node`, if one is due and allowed. Without cargo it is a letter.
    pub fn next(&self, node: usize) -> Option<(Terms, Option<&C>)> {
        self.routes[node].next()
    }

    /// The provider has taken the message that [`Self::next`] gave.
    pub fn sent(&mut self, node: usize, terms: Terms, has_cargo: bool) {
        self.routes[node].sent(terms, has_cargo);
    }

    /// A message has arrived, of the pair's current session.
    pub fn arrived(&mut self, node: usize, terms: Terms, class: Class, message: A) {
        self.routes[node].early.push((terms, class, message));
    }

    /// The next message from `node` in order, if it has arrived. Its buffer must be replaced before
    /// anything is sent.
    pub fn take(&mut self, node: usize) -> Option<A> {
        let route = &mut self.routes[node];
        let (terms, class, message) = route.take()?;
        let is_parcel = class == Class::Parcel;
        let repaid = (terms.returns + u8::from(is_parcel)).min(route.lent);
        route.lent -= repaid;
        // A node that sends parcels is likely to send more, and gets them unasked if nobody waits.
        if terms.asks() && route.lent == 0 || is_parcel && self.waiting.is_empty() {
            self.waiting.retain(|other| *other != node);
            self.waiting.push_back(node);
        }
        self.lend(repaid);
        self.stir(node);
        Some(message)
    }

    fn lend(&mut self, repaid: u8) {
        self.unlent += usize::from(repaid);
        self.lent -= usize::from(repaid);
        while self.unlent > 0
            && let Some(node) = self.waiting.pop_front()
        {
            let share = self.unlent.div_ceil(self.waiting.len() + 1);
            let route = &mut self.routes[node];
            let count = (MOST_LOANS - route.lent).min(share.try_into().unwrap_or(u8::MAX));
            route.lend(count);
            self.unlent -= usize::from(count);
            self.lent += usize::from(count);
            self.stir(node);
        }
        if !self.waiting.is_empty() {
            for node in 0..self.routes.len() {
                if self.routes[node].recall() {
                    self.stir(node);
                }
            }
        }
    }

    /// Starts `session`, and tells the node so.
    pub fn restart(&mut self, node: usize, session: u32) -> Dropped<C, A> {
        let old = self.routes[node].restart(session);
        self.waiting.retain(|other| *other != node);
        self.lend(old.lent);
        self.stir(node);
        Dropped {
            unsent: old.queue.into_iter().map(|(_, cargo)| cargo).collect(),
            arrived: old.early.into_iter().map(|(.., message)| message).collect(),
        }
    }

    /// To be called now and then while it says that anything is unsettled. It sends overdue
    /// acknowledgements, and tells `stalled` since when each node has owed one, if it does.
    pub fn review(&mut self, now: Instant, mut stalled: impl FnMut(usize, Instant)) -> bool {
        let mut is_unsettled = false;
        for node in 0..self.routes.len() {
            if self.routes[node].make_acknowledgement_due() {
                self.stir(node);
            }
            if let Some(since) = self.routes[node].stalled_since(now) {
                is_unsettled = true;
                stalled(node, since);
            }
        }
        is_unsettled
    }
}
