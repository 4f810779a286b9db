//! The rank's side of the offload link: it fills and empties buffers, and its agent moves them.
//!
//! None of this outlasts an incarnation, and the [dock] is in no image.

pub mod dock;
mod errands;
mod stream;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use belay_control::Rank;
use belay_control::line::Edition;
use belay_protocol::{Peer, Region};

use self::dock::{Berth, Buffer, Class, Descriptor, Dock, HEAD_BYTES, ring};
use self::stream::{Label, Stream, Unread};
use super::Change;
use crate::processor;

#[derive(Default)]
pub struct Offload {
    /// Absent unless this incarnation uses the link.
    mooring: Option<Mooring>,
    streams: Vec<Option<Box<Stream>>>,
    /// The peers with unread bytes.
    readable: Vec<Peer>,
    /// An idle peer keeps no queue.
    spare_queues: Vec<VecDeque<Unread>>,
    /// The peers whose reports have found no buffer.
    unreported: Vec<Peer>,
    changes: VecDeque<Change>,
    /// A thread of the program has gone to sleep in a wait, and has not polled since.
    pub has_sleeper: bool,
}

pub struct Mooring {
    dock: Dock,
    place: usize,
    /// Event counters: the one wakes the agent, and the agent wakes the courier with the other.
    bell: OwnedFd,
    alarm: OwnedFd,
    wants_alarm: bool,
    wants_room: bool,
}

impl Mooring {
    pub fn new(dock: Dock, place: usize, bell: OwnedFd, alarm: OwnedFd) -> Self {
        Self { dock, place, bell, alarm, wants_alarm: false, wants_room: false }
    }

    #[inline]
    fn berth(&self) -> &Berth {
        self.dock.berth(self.place)
    }

    fn post(&self, descriptor: Descriptor) {
        self.berth().to_agent.push(descriptor);
        if self.dock.bell().take() {
            ring(&self.bell);
        }
    }

    fn take_free(&mut self, class: Class) -> Option<Buffer> {
        let berth = self.dock.berth(self.place);
        berth.take_free(class, self.place).or_else(|| {
            self.wants_room = true;
            berth.room.make();
            berth.take_free(class, self.place)
        })
    }

    fn send(&mut self, peer: Peer, stream: &mut Stream, buffer: Buffer, length: usize) {
        stream.next_label(buffer.class, length).write(self.dock.contents(buffer));
        let peer = Rank::try_from(peer).expect("it is a rank");
        self.post(Descriptor::Message { peer, buffer, length });
    }

    /// Says whether the peer now knows enough of what has been read.
    fn report(&mut self, peer: Peer, stream: &mut Stream) -> bool {
        if stream.owes_report()
            && let Some(buffer) = self.take_free(Class::Letter)
        {
            self.send(peer, stream, buffer, HEAD_BYTES);
        }
        !stream.owes_report()
    }
}

impl Offload {
    pub fn moor(&mut self, mooring: Mooring, ranks: usize) {
        self.streams.resize_with(ranks, || None);
        self.mooring = Some(mooring);
    }

    /// The old mapping and descriptors are not in an image, so they are not closed. Does not
    /// allocate.
    pub fn rewire(&mut self) {
        std::mem::forget(self.mooring.take());
        self.streams.iter_mut().flatten().for_each(|stream| stream.restart(0, false));
        self.readable.clear();
        self.unreported.clear();
        self.changes.clear();
        self.has_sleeper = false;
    }

    #[inline]
    pub fn is_used(&self) -> bool {
        self.mooring.is_some()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &OwnedFd> {
        self.mooring.iter().flat_map(|mooring| [&mooring.bell, &mooring.alarm])
    }

    pub fn edition(&self, peer: Peer) -> Edition {
        self.streams.get(peer).and_then(Option::as_ref).map_or(0, |stream| stream.edition)
    }

    #[inline]
    pub fn next_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// Takes up a connection, if it is the pair's latest.
    pub fn adopt(&mut self, peer: Peer, edition: Edition) {
        if edition > self.edition(peer) {
            self.restart(peer, edition, true);
            self.changes.push_back(Change::Connected(peer));
        }
    }

    fn hang_up(&mut self, peer: Peer, by_peer: bool) {
        if self.streams[peer].as_ref().is_some_and(|stream| stream.is_connected) {
            self.restart(peer, self.edition(peer), false);
            self.changes.push_back(Change::Disconnected { peer, by_peer });
        }
    }

    fn restart(&mut self, peer: Peer, edition: Edition, is_connected: bool) {
        let (stream, Some(mooring)) = (self.streams[peer].get_or_insert_default(), &self.mooring)
        else {
            return;
        };
        stream.unread.iter().for_each(|unread| mooring.post(Descriptor::Read(unread.buffer)));
        stream.restart(edition, is_connected);
        self.readable.retain(|other| *other != peer);
    }

    /// The parts are the engine's addresses, which [`crate::link::machine`] explains.
    pub fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let (Some(mooring), Some(stream)) = (&mut self.mooring, &mut self.streams[peer]) else {
            return 0;
        };
        let total: usize = parts.iter().map(|part| part.length).sum();
        let (mut parts, mut written) = (Cursor::new(parts), 0);
        while written < total && stream.has_room() {
            let length = HEAD_BYTES + total - written;
            let class = if length <= Class::Letter.bytes() { Class::Letter } else { Class::Parcel };
            let Some(buffer) = mooring.take_free(class) else { break };
            let payload = mooring.dock.address(buffer) + HEAD_BYTES;
            let count = parts.advance(class.bytes() - HEAD_BYTES, |offset, from, length| {
                // SAFETY: the part is the engine's, and this much is left of the buffer.
                unsafe { processor::copy((payload + offset) as *mut u8, from as _, length) };
            });
            mooring.send(peer, stream, buffer, HEAD_BYTES + count);
            written += count;
        }
        written
    }

    pub fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize {
        let (Some(mooring), Some(stream)) = (&mut self.mooring, &mut self.streams[peer]) else {
            return 0;
        };
        let (mut parts, mut collected) = (Cursor::new(parts), 0);
        while let Some(unread) = stream.unread.front_mut() {
            let bytes = mooring.dock.address(unread.buffer) + unread.start;
            let count = parts.advance(unread.end - unread.start, |offset, to, length| {
                // SAFETY: the part is the engine's, and this much is left of the message.
                unsafe { processor::copy(to as *mut u8, (bytes + offset) as _, length) };
            });
            unread.start += count;
            collected += count;
            let Some(buffer) = stream.pop_read() else { break };
            mooring.post(Descriptor::Read(buffer));
        }
        if !mooring.report(peer, stream) && !self.unreported.contains(&peer) {
            self.unreported.push(peer);
        }
        if stream.unread.is_empty() {
            self.spare_queues
                .extend(Some(std::mem::take(&mut stream.unread)).filter(|it| it.capacity() > 0));
            self.readable.retain(|other| *other != peer);
            if stream.has_ended {
                self.hang_up(peer, true);
            }
        }
        collected
    }

    /// Sorts what the agent has brought into its streams. The engine must hear of the changes
    /// before it next reads or writes. Says whether anything had come.
    #[inline]
    pub fn take_arrivals(&mut self) -> bool {
        let mut has_come = false;
        while let Some(descriptor) = self.mooring.as_ref().and_then(|it| it.berth().to_rank.pop()) {
            has_come = true;
            match descriptor {
                Descriptor::Message { peer, buffer, length } => {
                    self.take_message(peer as Peer, buffer, length);
                }
                Descriptor::Ended(peer) => match &mut self.streams[peer as Peer] {
                    Some(stream) if !stream.unread.is_empty() => stream.has_ended = true,
                    _ => self.hang_up(peer as Peer, true),
                },
                Descriptor::Broken(peer) => self.hang_up(peer as Peer, false),
                Descriptor::Read(_) => {}
            }
        }
        if let Some(mooring) = &mut self.mooring {
            // The writes that follow wish again if they must.
            if std::mem::take(&mut mooring.wants_room) {
                mooring.berth().room.withdraw();
            }
            self.unreported.retain(|&peer| {
                self.streams[peer].as_mut().is_some_and(|stream| !mooring.report(peer, stream))
            });
        }
        has_come
    }

    fn take_message(&mut self, peer: Peer, buffer: Buffer, length: usize) {
        let Some(mooring) = &mut self.mooring else { return };
        let label = Label::of(mooring.dock.contents(buffer));
        // The peer may write before the agent's word of the connection has been read.
        self.adopt(peer, label.edition);
        let stream = self.streams[peer].get_or_insert_default();
        let is_current = stream.is_connected && stream.edition == label.edition;
        let is_accepted = is_current && stream.accept(label, buffer.class, length);
        if is_accepted && length > HEAD_BYTES {
            if stream.unread.is_empty() {
                stream.unread = self.spare_queues.pop().unwrap_or_default();
                self.readable.push(peer);
            }
            return stream.unread.push_back(Unread { buffer, start: HEAD_BYTES, end: length });
        }
        self.mooring.iter().for_each(|mooring| mooring.post(Descriptor::Read(buffer)));
        if is_current && !is_accepted {
            self.hang_up(peer, false);
        }
    }

    pub fn readable(&self) -> &[Peer] {
        &self.readable
    }

    /// Tells the agent whether to raise the alarm for news at once, or to wait for a poll first.
    #[inline]
    pub fn want_alarm(&mut self, wants_alarm: bool) {
        let Some(mooring) = &mut self.mooring else { return };
        if wants_alarm {
            mooring.berth().alarm.make();
            // What has come since the last look raises no alarm, unless it is raised here.
            if !mooring.berth().to_rank.is_empty() {
                ring(&mooring.alarm);
            }
        } else if mooring.wants_alarm {
            mooring.berth().alarm.withdraw();
        }
        mooring.wants_alarm = wants_alarm;
    }
}

/// A place in a list of parts.
struct Cursor<'a> {
    parts: &'a [Region],
    offset: usize,
}

impl<'a> Cursor<'a> {
    fn new(parts: &'a [Region]) -> Self {
        Self { parts, offset: 0 }
    }

    /// Passes over up to `most` bytes, and says how many. `visit` gets each piece's distance from
    /// the first, its address and its length.
    fn advance(&mut self, most: usize, mut visit: impl FnMut(usize, usize, usize)) -> usize {
        let mut count = 0;
        while let ([part, rest @ ..], true) = (self.parts, count < most) {
            let length = (part.length - self.offset).min(most - count);
            visit(count, part.address + self.offset, length);
            count += length;
            self.offset += length;
            if self.offset == part.length {
                *self = Self::new(rest);
            }
        }
        count
    }
}
