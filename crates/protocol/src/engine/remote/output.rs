//! Writes frames straight from their lane, and long messages straight from the program's buffer.

use std::collections::VecDeque;

use crate::engine::{Engine, Pair};
use crate::epoch::{Sequence, Stamp};
use crate::frame::{Frame, TransferId};
use crate::layout::{Desk, LINE_BYTES};
use crate::note::Note;
use crate::{Machine, Peer, Region};

#[derive(Clone)]
pub(super) struct Output {
    /// What is left of the write that is under way.
    batch: Vec<Region>,
    /// The frames before `written` have gone, and those up to `batched` are in the batch.
    written: Sequence,
    batched: Sequence,
    /// The peer's latest acknowledgement.
    heard: Stamp,
    /// The parts of long messages that the peer has asked for.
    pub wanted: VecDeque<(TransferId, Region)>,
    pub owes_status: bool,
    /// Whether a long receive may not have asked for its bytes yet.
    pub has_wants: bool,
}

impl Output {
    pub fn new(acknowledged: Sequence) -> Self {
        Self {
            batch: Vec::new(),
            written: acknowledged,
            batched: acknowledged,
            heard: Stamp { sequence: acknowledged, epoch: 0 },
            wanted: VecDeque::new(),
            owes_status: false,
            has_wants: false,
        }
    }

    pub fn restore(&mut self, acknowledged: Sequence) {
        self.heard = Stamp { sequence: acknowledged, epoch: 0 };
        self.start_again(true);
    }

    pub fn heard(&self) -> Sequence {
        self.heard.sequence
    }

    pub fn start_again(&mut self, resends: bool) {
        self.batch.clear();
        self.wanted.clear();
        if resends {
            self.batched = self.heard.sequence;
        }
        self.written = self.batched;
        (self.owes_status, self.has_wants) = (true, true);
    }

    fn add(&mut self, address: usize, length: usize) {
        match self.batch.last_mut() {
            Some(last) if last.address + last.length == address => last.length += length,
            _ if length == 0 => {}
            _ => self.batch.push(Region { address, length }),
        }
    }

    fn forget_written(&mut self, mut count: usize) {
        self.batch.retain_mut(|part| {
            let taken = count.min(part.length);
            count -= taken;
            *part = Region { address: part.address + taken, length: part.length - taken };
            part.length > 0
        });
    }
}

impl<C> Pair<C> {
    /// Passes the peer's acknowledgement, or the `new` one, to the lane's writer, which applies
    /// rule 2 to it. Frames in the batch must stay as they are, even if the peer has had them.
    pub(super) fn hear(&mut self, machine: &mut impl Machine, new: Option<Stamp>) {
        let (Some(writer), Some(stream)) = (&self.writer, &mut self.stream) else { return };
        let output = &mut stream.output;
        output.heard = new.unwrap_or(output.heard);
        let mut stamp = output.heard;
        assert!(!writer.sent().is_before(stamp.sequence), "an unsent frame was acknowledged");
        if output.batch.is_empty() {
            output.written = output.batched;
        }
        if output.written.is_before(stamp.sequence) {
            if output.batch.is_empty() {
                (output.written, output.batched) = (stamp.sequence, stamp.sequence);
            }
            stamp.sequence = output.written;
        }
        machine.store(writer.lane().acknowledgement(), stamp.encode());
    }
}

impl<C: Copy> Engine<C> {
    /// Says whether there is more to write.
    pub(super) fn write_out(
        &mut self,
        machine: &mut impl Machine,
        peer: Peer,
        moved: &mut bool,
    ) -> bool {
        loop {
            let is_new = self.pairs[peer].stream().output.batch.is_empty();
            if is_new {
                self.compose(machine, peer);
            }
            let pair = &mut self.pairs[peer];
            let output = &mut pair.stream().output;
            if output.batch.is_empty() {
                return false;
            }
            let count = machine.transmit(peer, &output.batch);
            *moved |= count > 0;
            output.forget_written(count);
            if !output.batch.is_empty() {
                return true;
            }
            // The rest of a long message waits for the next call, so that the rank also reads.
            let (is_over, has_bulk) = (is_new && !output.has_wants, !output.wanted.is_empty());
            pair.hear(machine, None);
            if is_over {
                return has_bulk;
            }
        }
    }

    /// Makes a batch of the notes and frames that are due, and the next piece of a long message.
    fn compose(&mut self, machine: &mut impl Machine, peer: Peer) {
        let (geometry, desk) = (self.layout.geometry, self.layout.desk(self.segment, peer));
        let Pair { stream: Some(stream), writer, reader, fetches, .. } = &mut self.pairs[peer]
        else {
            return;
        };
        let (input, output) = (&mut stream.input, &mut stream.output);
        let mut notes = 0;
        let mut add_note = |machine: &mut _, output: &mut Output, note: Note| {
            note.write(machine, desk.note(notes));
            output.add(desk.note(notes), LINE_BYTES);
            notes += 1;
        };
        if std::mem::take(&mut output.owes_status) || input.is_worth_acknowledging(&geometry) {
            let sequence = reader.map_or(Sequence::FIRST, |index| self.readers[index].consumed());
            let stamp = Stamp { sequence, epoch: self.epochs.current() };
            add_note(machine, output, Note::Status { stamp, is_closed: self.is_closed });
            input.mark_acknowledged();
        }
        if output.has_wants {
            const MOST: usize = Desk::NOTES - 2;
            let wants = fetches.iter_mut().filter_map(|fetch| fetch.ask()).take(MOST);
            output.has_wants = wants.map(|want| add_note(machine, output, want)).count() == MOST;
        }
        if let Some(writer) = writer {
            let lane = writer.lane();
            while output.batched != writer.sent() {
                let slot = lane.slot(output.batched.index(lane.slots));
                output.add(slot, LINE_BYTES);
                if let Some(chunk) = Frame::read(machine, slot).chunk() {
                    output.add(lane.area() + chunk.offset, chunk.padded_length());
                }
                output.batched = output.batched.next();
            }
        }
        if let Some((id, rest)) = output.wanted.pop_front() {
            let length = rest.length.min(geometry.most_bulk_bytes);
            add_note(machine, output, Note::Bulk { id, length });
            output.add(rest.address, length);
            if length < rest.length {
                let rest = Region { address: rest.address + length, length: rest.length - length };
                output.wanted.push_front((id, rest));
            }
        }
    }
}
