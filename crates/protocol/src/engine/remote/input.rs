//! Reads a connection: frames and notes into an inbox, long messages into the program's buffer.
//!
//! No image holds the inbox. Its frames are not acknowledged yet, so their sender still has them.

use super::Stream;
use crate::engine::{Engine, Pair};
use crate::epoch::Stamp;
use crate::frame::{Frame, TransferId};
use crate::layout::LINE_BYTES;
use crate::note::Note;
use crate::safeguard::Safeguard;
use crate::{Address, Geometry, Machine, Peer, Region};

/// While a long message is due, this little is read at a time, so that its start is not copied.
const CAUTIOUS_BYTES: usize = 4 << 10;
/// A lead often comes with the `Done` that the program awaits before it posts the receive. So it
/// is dropped only after this many polls.
const LOOKS_FOR_RECEIVE: u8 = 5;

#[derive(Clone, Default)]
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
#[derive(Clone, Copy)]
struct Undecided {
    id: TransferId,
    length: usize,
    looks: u8,
}

impl<C> Pair<C> {
    /// Lets a lead in if its receive has been posted.
    pub(super) fn look_for_receive(&mut self) {
        if let Some(Undecided { id, length, .. }) = self.stream().input.undecided
            && self.accept_lead(id, length)
        {
            let input = &mut self.stream().input;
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

    pub fn mark_acknowledged(&mut self) {
        (self.unacknowledged_frames, self.unacknowledged_bytes) = (0, 0);
    }
}

impl<C: Copy> Engine<C> {
    /// Reads from the connection to `peer` once, and says how many bytes came.
    pub fn absorb(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer) -> usize {
        let inbox = self.layout.desk(self.segment, peer).inbox();
        let pair = &mut self.pairs[peer];
        let Input { end, bulk, undecided, unwanted, .. } = pair.stream().input;
        if undecided.is_some() || bulk.is_some() && end > 0 {
            return 0;
        }
        let most = if pair.fetches.is_empty() { inbox.length } else { unwanted + CAUTIOUS_BYTES };
        let room = Region { address: inbox.address + end, length: most.min(inbox.length - end) };
        let direct = bulk.map(|(id, length)| pair.bulk_window(id, length));
        let count = match direct {
            Some(window) => machine.collect(peer, &[window, room]),
            None if room.length == 0 => 0,
            None => machine.collect(peer, &[room]),
        };
        if count == 0 {
            return 0;
        }
        let in_place = direct.map_or(0, |window| window.length.min(count));
        pair.stream().input.end += count - in_place;
        if in_place > 0 {
            self.count_bulk(machine, peer, in_place);
        }
        self.empty_inbox(machine, peer);
        count
    }

    /// How many bytes of a long message `peer` is in the middle of writing.
    pub fn bulk_bytes_due(&self, peer: Peer) -> usize {
        let bulk = self.pairs[peer].stream.as_ref().and_then(|stream| stream.input.bulk);
        bulk.map_or(0, |(_, length)| length)
    }

    /// Acts on all that is whole and not from a later epoch, and says whether there was anything.
    pub(in crate::engine) fn empty_inbox(
        &mut self,
        machine: &mut impl Machine<Context = C>,
        peer: Peer,
    ) -> bool {
        let inbox = self.layout.desk(self.segment, peer).inbox().address;
        let mut moved = false;
        loop {
            self.pairs[peer].look_for_receive();
            let input = &mut self.pairs[peer].stream().input;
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
                    let window = self.pairs[peer].bulk_window(id, left.min(length));
                    machine.copy(window.address, at, window.length);
                    self.count_bulk(machine, peer, window.length);
                    window.length
                }
                None if length >= LINE_BYTES && start.is_multiple_of(size_of::<u64>()) => {
                    self.take_line(machine, peer, at, length)
                }
                _ => 0,
            };
            let input = &mut self.pairs[peer].stream().input;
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
        let stream = self.pairs[peer].stream();
        // A peer that has closed is waiting for its last acknowledgement.
        let is_awaited = stream.closed_in.is_some() && stream.input.unacknowledged_frames > 0;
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
        let payload_bytes = Frame::read(machine, line).chunk().map_or(0, |it| it.padded_length());
        assert!(payload_bytes <= self.layout.geometry.most_fragment_bytes, "a frame is too long");
        if available < LINE_BYTES + payload_bytes {
            return 0;
        }
        let stamp = Stamp::decode(machine.load(line)).expect("a frame has a stamp");
        let reader = self.pairs[peer].reader.unwrap_or_else(|| self.add_reader(peer, peer));
        let expected = self.readers[reader].consumed();
        if stamp.sequence == expected {
            if Safeguard::FramesForceSnapshots.holds() && !self.epochs.admit(stamp.epoch) {
                self.mark_busy(peer);
                return 0;
            }
            self.act(machine, reader, line, Some(line + LINE_BYTES));
            self.readers[reader].advance();
            let input = &mut self.pairs[peer].stream().input;
            input.unacknowledged_frames += 1;
            input.unacknowledged_bytes += payload_bytes;
        } else {
            assert!(stamp.sequence.is_before(expected), "a connection has left out a frame");
        }
        LINE_BYTES + payload_bytes
    }

    /// No note changes what an image holds, but for a long message's bytes, which were fixed when
    /// it was announced. So rule 2 applies only once the rank relies on a status.
    fn take_note(&mut self, machine: &mut impl Machine, peer: Peer, note: Note) {
        let pair = &mut self.pairs[peer];
        match note {
            Note::Status { stamp, is_closed } => {
                pair.stream().closed_in = is_closed.then_some(stamp.epoch);
                pair.hear(machine, Some(stamp));
            }
            Note::Want { id, start, length } => {
                let part = pair.announced_part(id, start, length);
                pair.stream().output.want(id, start, part);
                self.mark_pending(peer);
            }
            Note::Bulk { id, length } => pair.stream().input.bulk = Some((id, length)),
            Note::Lead { id, length } => {
                pair.stream().input.undecided = Some(Undecided { id, length, looks: 0 });
            }
        }
    }

    fn count_bulk(&mut self, machine: &mut impl Machine<Context = C>, peer: Peer, count: usize) {
        let input = &mut self.pairs[peer].stream().input;
        let (id, left) = input.bulk.expect("a note comes before the bytes");
        input.bulk = (count < left).then_some((id, left - count));
        self.advance_fetch(machine, peer, id, count);
    }

    /// Whether the inbox holds a frame from a later epoch, or a lead that awaits its receive.
    pub(in crate::engine) fn is_stalled(&self, peer: Peer) -> bool {
        self.pairs[peer].stream.as_deref().is_some_and(|Stream { input, .. }| {
            input.undecided.is_some() || input.end > 0 && self.epochs.due().is_some()
        })
    }
}
