//! Reads a connection: frames and notes into an inbox, long messages into the program's buffer.
//!
//! All connections share the inbox. A restore drops what is in it: those frames are not
//! acknowledged yet, so their sender still has them.

use crate::engine::Engine;
use crate::engine::pair::Work;
use crate::engine::receiving::Arrival;
use crate::epoch::Stamp;
use crate::frame::{Frame, TransferId};
use crate::layout::LINE_BYTES;
use crate::note::Note;
use crate::{Address, Geometry, Machine, Peer, Region};

/// While a long message is due, this little is read at a time, so that its start is not copied.
const CAUTIOUS_BYTES: usize = 4 << 10;
/// A lead often comes with the `Done` that the program awaits before it posts the receive. So it
/// is dropped only after this many polls.
const LOOKS_FOR_RECEIVE: u8 = 5;

#[derive(Clone, Default, Hash)]
pub(in crate::engine) struct Inbox {
    address: Option<Address>,
    /// The peer whose bytes are in it.
    user: Option<Peer>,
}

impl Inbox {
    pub fn forget(&mut self, peer: Peer) {
        self.user.take_if(|user| *user == peer);
    }
}

#[derive(Clone, Default, Hash)]
pub(super) struct Input {
    /// The bytes of the inbox that have not been acted on.
    start: usize,
    end: usize,
    /// The long message that the next bytes belong to, and how many do.
    bulk: Option<(TransferId, usize)>,
    undecided: Option<Undecided>,
    /// How many of the next bytes are a lead that nobody wants.
    unwanted: usize,
    unacknowledged_frames: usize,
    unacknowledged_bytes: usize,
}

/// A lead that comes next, and has no receive yet.
#[derive(Clone, Copy, Hash)]
struct Undecided {
    id: TransferId,
    length: usize,
    looks: u8,
}

impl<C: Copy> Work<C> {
    /// Lets a lead in if its receive has been posted.
    pub(super) fn look_for_receive(&mut self) {
        if let Some(Undecided { id, length, .. }) = self.stream.input.undecided
            && self.accept_lead(id, length)
        {
            let input = &mut self.stream.input;
            (input.undecided, input.bulk) = (None, Some((id, length)));
        }
    }
}

impl Input {
    /// Whether an acknowledgement should go along with a write that is made anyway.
    pub fn is_worth_acknowledging(&self, geometry: &Geometry) -> bool {
        self.has_used_share(geometry, 4)
    }

    /// A lane that is full is more than half full of frames, or a quarter of payload.
    fn has_used_share(&self, geometry: &Geometry, share: usize) -> bool {
        2 * share * self.unacknowledged_frames >= geometry.slots
            || 4 * share * self.unacknowledged_bytes >= geometry.area_bytes
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.unacknowledged_frames > 0
    }

    pub fn is_between_frames(&self) -> bool {
        self.end + self.unwanted == 0 && self.bulk.is_none() && self.undecided.is_none()
    }

    pub fn mark_acknowledged(&mut self) {
        (self.unacknowledged_frames, self.unacknowledged_bytes) = (0, 0);
    }
}

impl<C: Copy> Engine<C> {
    /// Gives the inbox to `peer`, with what it had left there. It holds the longest frame.
    #[inline]
    fn take_inbox(&mut self, machine: &mut impl Machine, peer: Peer) -> Region {
        let length = self.layout.geometry.area_bytes / 2 + 2 * LINE_BYTES;
        let address = *self.inbox.address.get_or_insert_with(|| machine.allocate(length));
        let last = self.inbox.user.replace(peer);
        if last != Some(peer) {
            if let Some(stream) = last.map(|last| &mut self.pairs.work(last).stream) {
                let Input { start, end, .. } = stream.input;
                let rest = Region { address: address + start, length: end - start };
                machine.append(rest, &mut stream.leftover);
                (stream.input.start, stream.input.end) = (0, rest.length);
            }
            machine.write(address, &std::mem::take(&mut self.pairs.work(peer).stream.leftover));
        }
        Region { address, length }
    }

    /// Reads from the connection to `peer` once, and says how many bytes came.
    pub fn absorb(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> usize {
        let inbox = self.take_inbox(machine, peer);
        let work = self.pairs.work(peer);
        let Input { end, bulk, undecided, unwanted, .. } = work.stream.input;
        if undecided.is_some() || bulk.is_some() && end > 0 {
            return 0;
        }
        let most = if work.fetches.is_empty() { inbox.length } else { unwanted + CAUTIOUS_BYTES };
        let room = Region { address: inbox.address + end, length: most.min(inbox.length - end) };
        let direct = bulk.map(|(id, length)| work.bulk_window(id, length));
        let count = match direct {
            Some(window) => machine.collect(peer, &[window, room]),
            None if room.length == 0 => 0,
            None => machine.collect(peer, &[room]),
        };
        if count == 0 {
            return 0;
        }
        let in_place = direct.map_or(0, |window| window.length.min(count));
        work.stream.input.end += count - in_place;
        if in_place > 0 {
            self.count_bulk(machine, peer, in_place, 1);
        }
        self.empty_inbox(machine, peer);
        count
    }

    /// How many bytes of a long message `peer` is in the middle of writing.
    pub fn bulk_bytes_due(&self, peer: Peer) -> usize {
        let bulk = self.pairs[peer].work.as_ref().and_then(|work| work.stream.input.bulk);
        bulk.map_or(0, |(_, length)| length)
    }

    /// Acts on all that is whole and not from a later epoch, and says whether there was anything.
    pub(in crate::engine) fn empty_inbox(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
    ) -> bool {
        let inbox = self.take_inbox(machine, peer).address;
        let mut moved = false;
        loop {
            self.pairs.work(peer).look_for_receive();
            let input = &mut self.pairs.work(peer).stream.input;
            if let Some(Undecided { length, looks, .. }) = &mut input.undecided {
                *looks += 1;
                if *looks < LOOKS_FOR_RECEIVE {
                    self.mark_busy(peer);
                    break;
                }
                (input.unwanted, input.undecided) = (*length, None);
            }
            let Input { start, end, bulk, unwanted, .. } = *input;
            let (at, length) = (inbox + start, end - start);
            let taken = match bulk {
                _ if unwanted > 0 => {
                    input.unwanted -= unwanted.min(length);
                    unwanted.min(length)
                }
                Some((id, left)) if length > 0 => {
                    let window = self.pairs.work(peer).bulk_window(id, left.min(length));
                    machine.copy(window.address, at, window.length);
                    self.count_bulk(machine, peer, window.length, 2);
                    window.length
                }
                None if length >= LINE_BYTES && start.is_multiple_of(size_of::<u64>()) => {
                    self.take_line(machine, peer, at, length)
                }
                _ => 0,
            };
            let input = &mut self.pairs.work(peer).stream.input;
            if taken > 0 {
                input.start += taken;
                moved = true;
            } else if start > 0 {
                machine.copy(inbox, at, length);
                (input.start, input.end) = (0, length);
            } else {
                break;
            }
        }
        let has_closed = self.pairs[peer].closed_in.is_some();
        let stream = &mut self.pairs.work(peer).stream;
        // A peer that has closed is waiting for its last acknowledgement.
        let is_awaited = has_closed && stream.input.has_unacknowledged();
        if is_awaited || stream.input.has_used_share(&self.layout.geometry, 1) {
            stream.output.owes_status = true;
            if !self.owed.contains(&peer) {
                self.owed.push(peer);
            }
        }
        moved
    }

    /// Acts on the note or frame at `line`, and returns its length; zero if it must wait.
    fn take_line(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        line: Address,
        available: usize,
    ) -> usize {
        if let Some(note) = Note::read(machine, line) {
            self.take_note(machine, peer, note);
            return LINE_BYTES;
        }
        let payload_bytes = Frame::read(machine, line).area_bytes();
        assert!(payload_bytes <= self.layout.geometry.most_fragment_bytes, "a frame is too long");
        if available < LINE_BYTES + payload_bytes {
            return 0;
        }
        let stamp = Stamp::decode(machine.load(line)).expect("a frame has a stamp");
        if self.is_next(peer, stamp.sequence) {
            if !self.epochs.admit_frame(stamp.epoch) {
                self.mark_busy(peer);
                return 0;
            }
            self.act(machine, peer, line, Arrival::Passed(line + LINE_BYTES));
            let input = &mut self.pairs.work(peer).stream.input;
            input.unacknowledged_frames += 1;
            input.unacknowledged_bytes += payload_bytes;
        }
        LINE_BYTES + payload_bytes
    }

    /// No note changes what an image holds, but for a long message's bytes, which were fixed when
    /// it was announced. So rule 2 applies only once the rank relies on a status.
    fn take_note(&mut self, machine: &mut impl Machine, peer: Peer, note: Note) {
        let work = self.pairs.work(peer);
        match note {
            Note::Status { stamp, is_closed, is_asking } => {
                work.hear(machine, Some(stamp));
                work.stream.output.owes_status |= is_asking;
                self.pairs[peer].closed_in = is_closed.then_some(stamp.epoch);
                if is_asking {
                    self.mark_pending(peer);
                }
            }
            Note::Want { id, start, length } => {
                let part = work.announced_part(&mut self.unpaid, id, (start, length));
                work.stream.output.want(id, start, part);
                self.mark_pending(peer);
            }
            Note::Bulk { id, length } => work.stream.input.bulk = Some((id, length)),
            Note::Lead { id, length } => {
                work.stream.input.undecided = Some(Undecided { id, length, looks: 0 });
            }
        }
    }

    fn count_bulk(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
        count: usize,
        copies: usize,
    ) {
        let input = &mut self.pairs.work(peer).stream.input;
        let (id, left) = input.bulk.expect("a note comes before the bytes");
        input.bulk = (count < left).then_some((id, left - count));
        self.advance_fetch(machine, peer, id, count, copies);
    }

    /// Whether the inbox holds a frame from a later epoch, or a lead that awaits its receive.
    pub(in crate::engine) fn is_stalled(&mut self, peer: Peer) -> bool {
        let input = &self.pairs.work(peer).stream.input;
        input.undecided.is_some() || input.end > 0 && self.epochs.due().is_some()
    }
}
