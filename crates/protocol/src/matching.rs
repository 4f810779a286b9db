//! Pairs messages with receives: each takes the oldest of the other that suits it.

use crate::frame::TransferId;
use crate::queue::Queue;
use crate::{Address, Completion, Envelope, Outcome, Peer, Port, Receive, Region, Selector};

/// A message that came before its receive.
#[derive(Clone, Hash)]
pub(crate) struct Held {
    pub peer: Peer,
    pub envelope: Envelope,
    pub body: Body,
}

#[derive(Clone, Hash)]
pub(crate) enum Body {
    Here(Vec<u8>),
    AtSender { id: TransferId, address: Address, total: usize },
}

impl Held {
    #[inline]
    fn origin(&self) -> (Port, u64) {
        self.envelope.origin(self.peer)
    }

    pub fn length(&self) -> usize {
        match &self.body {
            Body::Here(bytes) => bytes.len(),
            Body::AtSender { total, .. } => *total,
        }
    }
}

/// Where a matched message goes.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Target<C> {
    context: C,
    pub envelope: Envelope,
    pub stored: Region,
    overflow: usize,
    /// Set if the receive takes many messages.
    series: Option<u64>,
}

impl<C> Target<C> {
    #[inline]
    pub fn new(context: C, buffer: Region, envelope: Envelope, total: usize) -> Self {
        let stored = Region { address: buffer.address, length: total.min(buffer.length) };
        Self { context, envelope, stored, overflow: total - stored.length, series: None }
    }

    /// The length of the message.
    #[inline]
    pub fn total(&self) -> usize {
        self.stored.length + self.overflow
    }

    /// The place of `length` bytes from `position` in the message, less what does not fit.
    #[inline]
    pub fn window(&self, position: usize, length: usize) -> Region {
        let start = position.min(self.stored.length);
        let length = length.min(self.stored.length - start);
        Region { address: self.stored.address + start, length }
    }
}

#[derive(Clone, Copy, Hash)]
pub(crate) struct Posted<C> {
    receive: Receive<C>,
    series: Option<u64>,
}

/// Messages can finish out of order, and the buffer that they share is free only after the last.
#[derive(Clone, Hash)]
struct Series {
    id: u64,
    unfinished: usize,
    is_open: bool,
}

#[derive(Clone, Hash)]
struct Queues<C> {
    posted: Queue<Posted<C>>,
    held: Queue<Held>,
}

#[derive(Clone, Hash)]
pub(crate) struct Matcher<C> {
    /// Two for each endpoint: untagged, then tagged.
    queues: Vec<Queues<C>>,
    claimed: Vec<(usize, Held)>,
    series: Vec<Series>,
    series_made: u64,
}

impl<C: Copy> Matcher<C> {
    pub fn new() -> Self {
        Self { queues: Vec::new(), claimed: Vec::new(), series: Vec::new(), series_made: 0 }
    }

    #[inline(always)]
    fn queues(&mut self, endpoint: u8, tagged: bool) -> &mut Queues<C> {
        let index = 2 * usize::from(endpoint) + usize::from(tagged);
        if index >= self.queues.len() {
            self.grow(index + 1);
        }
        &mut self.queues[index]
    }

    #[cold]
    fn grow(&mut self, length: usize) {
        let empty = || Queues { posted: Queue::default(), held: Queue::default() };
        self.queues.resize_with(length, empty);
    }

    /// Whether any receive could take another message like this one.
    #[inline]
    pub fn expects_more(&mut self, envelope: &Envelope) -> bool {
        !self.queues(envelope.to_endpoint, envelope.tagged).posted.is_empty()
    }

    /// Finds the receive for a message of `total` bytes.
    #[inline(always)]
    pub fn arrive(&mut self, peer: Peer, envelope: Envelope, total: usize) -> Option<Target<C>> {
        let queue = &mut self.queues(envelope.to_endpoint, envelope.tagged).posted;
        let index = queue.receive_for(envelope.origin(peer), |posted| &posted.receive.selector)?;
        let (target, is_used_up) = queue.at(index).take(envelope, total);
        if is_used_up {
            queue.remove(index);
        }
        self.begin(&target, is_used_up);
        Some(target)
    }

    pub fn hold(&mut self, held: Held) {
        self.queues(held.envelope.to_endpoint, held.envelope.tagged).held.push(held);
    }

    /// Posts a receive for one message, unless any is held that it might take.
    #[inline(always)]
    pub fn post_at_once(&mut self, receive: Receive<C>) -> bool {
        let queues = self.queues(receive.selector.endpoint, receive.selector.tagged);
        let is_plain = receive.until_below.is_none() && queues.held.is_empty();
        if is_plain {
            queues.posted.push(Posted { receive, series: None });
        }
        is_plain
    }

    #[inline]
    pub fn prepare(&mut self, receive: Receive<C>) -> Posted<C> {
        let series = receive.until_below.map(|_| {
            self.series_made += 1;
            self.series.push(Series { id: self.series_made, unfinished: 0, is_open: true });
            self.series_made
        });
        Posted { receive, series }
    }

    /// Finds a held message for a new receive, and says whether that uses the receive up.
    #[inline]
    pub fn satisfy(&mut self, posted: &mut Posted<C>) -> Option<(Held, Target<C>, bool)> {
        let held = self.take_held(&posted.receive.selector)?;
        let (target, is_used_up) = posted.take(held.envelope, held.length());
        self.begin(&target, is_used_up);
        Some((held, target, is_used_up))
    }

    #[inline]
    pub fn post(&mut self, posted: Posted<C>) {
        let Selector { endpoint, tagged, .. } = posted.receive.selector;
        self.queues(endpoint, tagged).posted.push(posted);
    }

    pub fn peek(&mut self, selector: &Selector) -> Option<&Held> {
        let queue = &mut self.queues(selector.endpoint, selector.tagged).held;
        queue.message_for(selector, Held::origin).map(|index| &*queue.at(index))
    }

    #[inline]
    fn take_held(&mut self, selector: &Selector) -> Option<Held> {
        let queue = &mut self.queues(selector.endpoint, selector.tagged).held;
        queue.message_for(selector, Held::origin).map(|index| queue.remove(index))
    }

    pub fn claim(&mut self, selector: &Selector, key: usize) {
        if let Some(held) = self.take_held(selector) {
            self.claimed.push((key, held));
        }
    }

    pub fn take_claimed(&mut self, key: usize) -> Option<Held> {
        let index = self.claimed.iter().position(|(other, _)| *other == key)?;
        Some(self.claimed.swap_remove(index).1)
    }

    /// Withdraws the oldest receive that is `wanted` and has no message yet.
    pub fn cancel(&mut self, endpoint: u8, wanted: impl Fn(&C) -> bool) -> Option<C> {
        let posted = [true, false].into_iter().find_map(|tagged| {
            let queue = &mut self.queues(endpoint, tagged).posted;
            let index = queue.position(|posted| wanted(&posted.receive.context))?;
            Some(queue.remove(index))
        })?;
        self.series.retain(|series| Some(series.id) != posted.series);
        Some(posted.receive.context)
    }

    /// Forgets the receives of an endpoint, and gives up its messages.
    pub fn clear(&mut self, endpoint: u8) -> Vec<Held> {
        while self.cancel(endpoint, |_| true).is_some() {}
        let claimed =
            self.claimed.extract_if(.., |(_, held)| held.envelope.to_endpoint == endpoint);
        let mut dropped: Vec<_> = claimed.map(|(_, held)| held).collect();
        for tagged in [false, true] {
            dropped.extend(std::mem::take(&mut self.queues(endpoint, tagged).held).into_items());
        }
        dropped
    }

    #[inline]
    fn begin(&mut self, target: &Target<C>, is_used_up: bool) {
        if let Some(index) = self.series_of(target) {
            self.series[index].unfinished += 1;
            self.series[index].is_open = !is_used_up;
        }
    }

    #[inline]
    fn series_of(&self, target: &Target<C>) -> Option<usize> {
        let id = target.series?;
        self.series.iter().position(|series| series.id == id)
    }

    /// The completion for a message whose bytes are all in place.
    #[inline(always)]
    pub fn finish(&mut self, target: &Target<C>) -> Completion<C> {
        let mut last = target.series.is_none();
        if let Some(index) = self.series_of(target) {
            let series = &mut self.series[index];
            series.unfinished -= 1;
            last = series.unfinished == 0 && !series.is_open;
            if last {
                self.series.swap_remove(index);
            }
        }
        let Target { context, envelope, stored, overflow, .. } = *target;
        Completion { context, outcome: Outcome::Received { envelope, stored, overflow, last } }
    }
}

impl<C: Copy> Posted<C> {
    /// Gives a message the front of the buffer, and says whether that uses the receive up.
    #[inline]
    fn take(&mut self, envelope: Envelope, total: usize) -> (Target<C>, bool) {
        let Receive { context, buffer, until_below, .. } = &mut self.receive;
        let target =
            Target { series: self.series, ..Target::new(*context, *buffer, envelope, total) };
        let Some(least) = *until_below else { return (target, true) };
        buffer.address += target.stored.length;
        buffer.length -= target.stored.length;
        (target, buffer.length < least.max(1))
    }
}
