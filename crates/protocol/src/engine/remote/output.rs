//! Writes frames straight from their lane, and long messages straight from the program's buffer.

use std::collections::VecDeque;

use super::lead::Leads;
use crate::engine::Engine;
use crate::engine::pair::Work;
use crate::epoch::{Sequence, Stamp};
use crate::frame::{Frame, TransferId};
use crate::layout::LINE_BYTES;
use crate::note::Note;
use crate::safeguard::Safeguard;
use crate::writer::Writer;
use crate::{Address, Machine, Peer, Region};

/// The most notes in one batch.
const NOTES: usize = 16;

#[derive(Clone, Hash)]
pub(super) struct Output {
    /// What is left of the write that is under way.
    batch: Vec<Region>,
    /// The frames before `written` have gone, and those up to `batched` are in the batch.
    written: Sequence,
    batched: Sequence,
    /// The peer's latest acknowledgement.
    heard: Stamp,
    /// The parts of long messages that the peer has asked for.
    wanted: VecDeque<(TransferId, Region)>,
    /// The latest message with a lead, and whether that is the last part of the batch.
    lead: Option<TransferId>,
    is_leading: bool,
    leads: Leads,
    /// Where the notes of the batch are put together.
    notes: Option<Address>,
    /// The count of frames at which an acknowledgement was last asked for, and if that is to do.
    asked_about: Option<Sequence>,
    is_asking: bool,
    pub owes_status: bool,
    /// The fetches that have yet to ask for their bytes are among the last so many.
    pub unasked: usize,
}

impl Output {
    pub fn new(acknowledged: Sequence) -> Self {
        Self {
            batch: Vec::new(),
            written: acknowledged,
            batched: acknowledged,
            heard: Stamp { sequence: acknowledged, epoch: 0 },
            wanted: VecDeque::new(),
            lead: None,
            is_leading: false,
            leads: Leads::default(),
            notes: None,
            asked_about: None,
            is_asking: false,
            owes_status: false,
            unasked: 0,
        }
    }

    pub fn restore(&mut self, acknowledged: Sequence) {
        self.heard = Stamp { sequence: acknowledged, epoch: 0 };
        self.start_again(true);
    }

    pub fn close(self, machine: &mut impl Machine) {
        if let Some(address) = self.notes {
            machine.free(Region { address, length: NOTES * LINE_BYTES });
        }
    }

    /// Has the next status ask for one in return, unless that has been done for these frames.
    pub fn ask_about(&mut self, sent: Sequence) -> bool {
        self.is_asking |= self.asked_about.replace(sent) != Some(sent);
        self.is_asking
    }

    pub fn heard(&self) -> Sequence {
        self.heard.sequence
    }

    pub fn start_again(&mut self, resends: bool) {
        self.batch.clear();
        self.wanted.clear();
        (self.lead, self.is_leading, self.asked_about) = (None, false, None);
        if resends {
            self.batched = self.heard.sequence;
        }
        self.written = self.batched;
        (self.owes_status, self.unasked) = (true, usize::MAX);
    }

    /// The peer asks for `part` of a message, from `start`.
    pub fn want(&mut self, id: TransferId, start: usize, part: Region) {
        if self.lead == Some(id) && start == 0 {
            self.leads.was_dropped();
        }
        self.wanted.push_back((id, part));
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

impl<C> Work<C> {
    /// A send may be `Done` while its lead is still being written, to be dropped. Any bytes will do.
    pub(in crate::engine) fn release_lead(&mut self, id: TransferId) {
        let output = &mut self.stream.output;
        if let Some(lane) = self.writer.as_ref().map(Writer::lane)
            && output.lead == Some(id)
            && Safeguard::LeadsReleaseBuffers.holds()
            && std::mem::take(&mut output.is_leading)
            && let Some(Region { mut length, .. }) = output.batch.pop()
        {
            while length > 0 {
                let filler = Region { address: lane.area(), length: length.min(lane.area_bytes) };
                output.batch.push(filler);
                length -= filler.length;
            }
        }
    }

    /// Passes the peer's acknowledgement, or the `new` one, to the lane's writer, which applies
    /// rule 2 to it. Frames in the batch must stay as they are, even if the peer has had them.
    pub(super) fn hear(&mut self, machine: &mut impl Machine, new: Option<Stamp>) {
        let (Some(writer), output) = (&self.writer, &mut self.stream.output) else { return };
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
            let is_new = self.pairs.work(peer).stream.output.batch.is_empty();
            if is_new {
                self.compose(machine, peer);
            }
            let work = self.pairs.work(peer);
            let output = &mut work.stream.output;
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
            let (is_over, has_bulk) = (is_new && output.unasked == 0, !output.wanted.is_empty());
            work.hear(machine, None);
            if is_over {
                return has_bulk;
            }
        }
    }

    /// Makes a batch of the notes and frames that are due, and the next piece of a long message.
    fn compose(&mut self, machine: &mut impl Machine, peer: Peer) {
        let (geometry, consumed) = (&self.layout.geometry, self.pairs[peer].consumed);
        let work = self.pairs.work(peer);
        work.look_for_receive();
        let Work { stream, writer, fetches, announced, .. } = work;
        let (input, output) = (&mut stream.input, &mut stream.output);
        let mut line = *output.notes.get_or_insert_with(|| machine.allocate(NOTES * LINE_BYTES));
        let mut add_note = |machine: &mut _, output: &mut Output, note: Note| {
            note.write(machine, line);
            output.add(line, LINE_BYTES);
            line += LINE_BYTES;
        };
        if std::mem::take(&mut output.owes_status) || input.is_worth_acknowledging(geometry) {
            let stamp = Stamp { sequence: consumed, epoch: self.epochs.current() };
            let is_asking = std::mem::take(&mut output.is_asking);
            add_note(machine, output, Note::Status { stamp, is_closed: self.is_closed, is_asking });
            input.mark_acknowledged();
        }
        if output.unasked > 0 {
            let mut latest = fetches.range_mut(fetches.len().saturating_sub(output.unasked)..);
            for want in latest.by_ref().filter_map(|fetch| fetch.ask()).take(NOTES - 2) {
                add_note(machine, output, want);
            }
            output.unasked = latest.len();
        }
        let mut last_frame = None;
        if let Some(writer) = writer {
            let lane = writer.lane();
            while output.batched != writer.sent() {
                let slot = lane.slot(output.batched.index(lane.slots));
                output.add(slot, LINE_BYTES);
                if let Some(chunk) = last_frame.insert(Frame::read(machine, slot)).chunk() {
                    output.add(lane.area() + chunk.offset, chunk.padded_length());
                }
                output.batched = output.batched.next();
            }
        }
        output.is_leading = false;
        if let Some((id, rest)) = output.wanted.pop_front() {
            let length = rest.length.min(geometry.most_bulk_bytes);
            add_note(machine, output, Note::Bulk { id, length });
            output.add(rest.address, length);
            if length < rest.length {
                let rest = Region { address: rest.address + length, length: rest.length - length };
                output.wanted.push_front((id, rest));
            }
        } else if let Some(Frame::Announce { id, address, total, lacks_credit: false, .. }) = last_frame
            // Earlier messages that are under way keep the connection busy by themselves.
            && announced.keys().next() == Some(&id)
            && let length @ 1.. = output.leads.next(geometry, total)
        {
            add_note(machine, output, Note::Lead { id, length });
            output.batch.push(Region { address, length });
            (output.lead, output.is_leading) = (Some(id), true);
        }
    }
}
