//! Applies peers' requests to this rank's memory, in the order in which each peer made them.

use std::collections::BTreeMap;

use belay_protocol::{Machine, Peer, Region};

use super::wire::{Action, Header, INLINE_BYTES, Kind, Label, Sequence, Verdict, long_tag};
use super::{Errand, Key, SERVICE};
use crate::node::Node;
use crate::sys::{Error, Result, flag};
use crate::tables::Entry;

#[derive(Default)]
pub(super) struct Target {
    /// The number of each peer's next request.
    expected: BTreeMap<Peer, Sequence>,
    /// Messages are matched in order, but need not be whole in order.
    early: BTreeMap<(Peer, Sequence), (Label, u64, Vec<u8>)>,
    /// Those whose long data is under way.
    transfers: BTreeMap<usize, Served>,
    transfers_begun: usize,
    /// The last few successes, which share one reply: whose, the first and how many.
    unconfirmed: Option<(Peer, Sequence, u16)>,
}

struct Served {
    peer: Peer,
    label: Label,
    action: Action,
    data: Option<u64>,
    place: Result<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    key: Key,
    window: Region,
    counter: Option<usize>,
}

impl Node {
    pub(super) fn take_request(&mut self, peer: Peer, label: Label, offset: u64, bytes: &[u8]) {
        let target = &mut self.rma.target;
        let mut sequence = label.sequence;
        if *target.expected.entry(peer).or_default() != sequence {
            target.early.insert((peer, sequence), (label, offset, bytes.to_vec()));
            return;
        }
        self.serve(peer, label, offset, bytes);
        sequence = sequence.wrapping_add(1);
        while let Some((label, offset, bytes)) = self.rma.target.early.remove(&(peer, sequence)) {
            self.serve(peer, label, offset, &bytes);
            sequence = sequence.wrapping_add(1);
        }
        self.rma.target.expected.insert(peer, sequence);
    }

    fn serve(&mut self, peer: Peer, label: Label, offset: u64, bytes: &[u8]) {
        let Kind::Request(action) = label.kind else { unreachable!("a reply is not served") };
        let (header, body) = Header::split(label, bytes);
        let place = self.place(label.endpoint, action, header, offset);
        let served = Served { peer, label, action, data: header.data, place };
        if header.length > INLINE_BYTES {
            return self.begin_transfer(served);
        }
        if let Ok(Place { window, .. }) = place {
            match action {
                Action::Write => self.link.write(window.address, &body[..window.length]),
                Action::Read => self.link.append(window, &mut self.rma.draft),
                // SAFETY: the caller of `fi_mr_reg` has lent this memory for such access.
                Action::Atomic(atomic) => unsafe {
                    atomic.apply(window, body, &mut self.rma.draft)
                },
            }
        }
        self.tell_owner(&served);
        self.answer(&served);
    }

    fn place(&self, endpoint: u8, action: Action, header: Header, offset: u64) -> Result<Place> {
        let endpoint = self.link.tables.endpoints.get(usize::from(endpoint));
        let endpoint = endpoint.filter(|it| it.is_open && it.has_rma).ok_or(Error::UNREACHABLE)?;
        let key = Key { domain: endpoint.domain, number: header.key };
        let reads = if action.flags() & flag::READ != 0 { flag::REMOTE_READ } else { 0 };
        let writes = if action.only_reads() { 0 } else { flag::REMOTE_WRITE };
        let part = self.rma.regions.locate(key, offset, header.length, reads | writes)?;
        Ok(Place { key, window: part.memory, counter: part.counter.filter(|_| writes != 0) })
    }

    /// A refused write is received into nothing, and a refused read gets nothing but the error.
    fn begin_transfer(&mut self, served: Served) {
        let Served { peer, label, action, place, .. } = served;
        let target = &mut self.rma.target;
        target.transfers_begun += 1;
        let errand = Errand::Serving(target.transfers_begun).operation();
        target.transfers.insert(target.transfers_begun, served);
        let window = place.map_or_else(|_| Region::default(), |place| place.window);
        let tag = long_tag(action, label.sequence);
        if action == Action::Write {
            self.receive_long(peer, tag, window, errand);
        } else {
            self.send_long(peer, tag, Verdict::of_one(place.err()), window, errand);
        }
    }

    pub(super) fn finish_serving(&mut self, number: usize) {
        let served = self.rma.target.transfers.remove(&number).expect("a transfer ends once");
        self.tell_owner(&served);
        if served.action == Action::Write {
            self.answer(&served);
        }
    }

    /// Whether the engine still has part of a region.
    pub fn is_transferring(&self, key: Key) -> bool {
        self.rma.target.transfers.values().any(|it| it.place.is_ok_and(|place| place.key == key))
    }

    /// `FI_RMA_EVENT` and `FI_REMOTE_CQ_DATA`.
    fn tell_owner(&mut self, served: &Served) {
        let Ok(Place { window, counter, .. }) = served.place else { return };
        let tables = &mut self.link.tables;
        let endpoint = &tables.endpoints[usize::from(served.label.endpoint)];
        let is_read = served.action.flags() & flag::READ != 0;
        let flags = served.action.flags() & (flag::RMA | flag::ATOMIC)
            | if is_read { flag::REMOTE_READ } else { flag::REMOTE_WRITE }
            | flag::REMOTE_CQ_DATA;
        let entry =
            Entry { flags, buffer: window, data: served.data.unwrap_or(0), ..Entry::default() };
        let queue = endpoint.receiving.queue.filter(|_| served.data.is_some());
        tables.record(endpoint.remote_accesses.of(is_read), queue, entry);
        tables.record(counter, None, entry);
    }

    /// Replies with the draft. A plain success waits for those that may follow it.
    fn answer(&mut self, &Served { peer, label: Label { sequence, .. }, place, .. }: &Served) {
        if place.is_err() || !self.rma.draft.is_empty() {
            return self.reply(peer, sequence, Verdict::of_one(place.err()));
        }
        match &mut self.rma.target.unconfirmed {
            Some((whose, first, count))
                if (*whose, first.wrapping_add(*count)) == (peer, sequence) =>
            {
                *count += 1;
            }
            _ => {
                self.send_confirmations();
                self.rma.target.unconfirmed = Some((peer, sequence, 1));
            }
        }
    }

    pub(super) fn send_confirmations(&mut self) {
        if let Some((peer, first, requests)) = self.rma.target.unconfirmed.take() {
            self.reply(peer, first, Verdict { requests, error: None }.encode());
        }
    }

    fn reply(&mut self, peer: Peer, sequence: Sequence, verdict: u64) {
        self.send_draft(peer, SERVICE, self.label(Kind::Reply, sequence).encode(), verdict);
    }
}
