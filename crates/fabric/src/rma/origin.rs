//! Sends requests, and completes each once the target has applied it.

use std::collections::VecDeque;

use belay_protocol::{Machine, Outcome, Peer, Region};

use super::wire::{Action, Header, INLINE_BYTES, Kind, Label, Sequence, Verdict, long_tag};
use super::{Errand, Form, HERALDS, SERVICE};
use crate::node::Node;
use crate::objects::{Call, INJECT_BYTES, MOST_PARTS, Parts};
use crate::sys::{Error, FI_ATOMIC_READ, Result, flag};
use crate::tables::{Entry, Operation};

/// With this many unanswered requests to a peer, the next gets `-FI_EAGAIN`. That bounds the memory
/// at both ends, and keeps sequence numbers distinct.
const MOST_OUTSTANDING: usize = 4096;
/// With more peers than this, an idle one keeps no memory for requests.
const PEERS_WITH_QUEUES: usize = 32;

/// One call of fi_rma(3) or fi_atomic(3).
pub struct Access {
    pub call: Call,
    pub action: Action,
    pub key: u64,
    pub offset: u64,
    pub operands: Parts<MOST_PARTS>,
    pub comparands: Parts<MOST_PARTS>,
    pub results: Parts<MOST_PARTS>,
    /// The target's length, where the call gives one.
    pub room: Option<usize>,
    /// Only a counter hears of its success.
    pub is_injected: bool,
}

/// The requests to one peer, from the oldest that has not completed.
#[derive(Default)]
pub(super) struct Outstanding {
    first: Sequence,
    requests: VecDeque<Request>,
}

struct Request {
    /// `None` once its endpoint is closed.
    operation: Option<Operation>,
    is_injected: bool,
    results: Parts<MOST_PARTS>,
    /// A reply, long data, or both.
    awaited: u8,
    error: Option<Error>,
}

impl Action {
    /// The flags of its completion.
    pub(super) fn flags(self) -> u64 {
        match self {
            Self::Write => flag::RMA | flag::WRITE,
            Self::Read => flag::RMA | flag::READ,
            Self::Atomic(atomic) if atomic.form == Form::Plain => flag::ATOMIC | flag::WRITE,
            Self::Atomic(_) => flag::ATOMIC | flag::READ,
        }
    }

    pub(super) fn only_reads(self) -> bool {
        self == Self::Read || matches!(self, Self::Atomic(it) if it.operator == FI_ATOMIC_READ)
    }
}

impl Access {
    /// How many of the target's bytes it touches, if its buffers agree on that.
    fn length(&self) -> Result<usize> {
        let length = if self.action.only_reads() { &self.results } else { &self.operands }.length();
        let mut most = if self.is_injected { INJECT_BYTES } else { usize::MAX };
        let mut agrees = self.room.is_none_or(|room| room >= length);
        if let Action::Atomic(atomic) = self.action {
            let limits = atomic.limits()?;
            most = most.min(limits.count * limits.size);
            agrees &= atomic.form == Form::Plain || self.results.length() >= length;
            agrees &= atomic.form != Form::Compare || self.comparands.length() == length;
        }
        if length > most {
            return Err(Error::MESSAGE_SIZE);
        }
        if agrees { Ok(length) } else { Err(Error::INVALID) }
    }
}

impl Node {
    pub fn access(&mut self, access: &Access) -> Result {
        let &Access { call, action, key, offset, results, is_injected, .. } = access;
        let endpoint = self.link.tables.enabled(call.endpoint)?;
        let port = self.link.tables.port(endpoint.address_vector, call.address)?;
        let given = call.flags.unwrap_or(endpoint.sending.flags);
        if !endpoint.has_rma {
            return Err(Error::NO_SUCH_OPERATION);
        } else if given & (flag::FENCE | flag::TRIGGER) != 0 {
            return Err(Error::BAD_FLAGS);
        }
        let length = access.length()?;
        let outstanding = self.rma.origins.entry(port.peer).or_default();
        if outstanding.requests.len() >= MOST_OUTSTANDING {
            return Err(Error::AGAIN);
        }
        #[expect(clippy::cast_possible_truncation, reason = "it is below the limit")]
        let sequence = outstanding.first.wrapping_add(outstanding.requests.len() as Sequence);
        let is_long = length > INLINE_BYTES;
        let is_long_write = is_long && action == Action::Write;
        let flags = given & flag::COMPLETION | action.flags();
        let operation =
            Some(Operation { context: call.context, flags, endpoint: call.endpoint, bounce: None });
        let awaited = 1 + u8::from(is_long_write);
        let request = Request { operation, is_injected, results, awaited, error: None };
        outstanding.requests.push_back(request);

        let mut errand = Errand::Requested(port.peer, sequence).operation();
        if is_long && action == Action::Read {
            let buffer = self.landing(&mut errand, &results);
            self.receive_long(port.peer, long_tag(action, sequence), buffer, errand);
        }
        Header { key, length, data: call.data }.append(&mut self.rma.draft);
        if !is_long && !action.only_reads() {
            for part in access.operands.iter().chain(access.comparands.iter()) {
                self.link.append(*part, &mut self.rma.draft);
            }
        }
        let label = self.label(Kind::Request(action), sequence);
        let label = Label { endpoint: port.endpoint, has_data: call.data.is_some(), ..label };
        let service = if is_long_write { HERALDS } else { SERVICE };
        self.send_draft(port.peer, service, label.encode(), offset);
        if is_long_write {
            let payload = self.payload(&mut errand, given, &access.operands);
            self.send_long(port.peer, long_tag(action, sequence), 0, payload, errand);
        }
        self.dispatch(port.peer, length);
        self.note_activity();
        Ok(())
    }

    pub(super) fn take_reply(&mut self, peer: Peer, first: Sequence, data: u64, bytes: &[u8]) {
        let Verdict { requests, error } = Verdict::decode(data);
        for sequence in (0..requests).map(|index| first.wrapping_add(index)) {
            self.advance(peer, sequence, error, bytes);
        }
    }

    pub(super) fn finish_requested(&mut self, peer: Peer, sequence: Sequence, outcome: Outcome) {
        match outcome {
            Outcome::Received { envelope, .. } => {
                self.advance(peer, sequence, Verdict::decode(envelope.data).error, &[]);
            }
            Outcome::Sent => self.advance(peer, sequence, None, &[]),
            // Its endpoint has closed. The target's send still needs a receive.
            Outcome::Cancelled => {
                let errand = Errand::Requested(peer, sequence).operation();
                let tag = long_tag(Action::Read, sequence);
                self.receive_long(peer, tag, Region::default(), errand);
            }
        }
    }

    /// One of the things that a request awaited has come.
    fn advance(&mut self, peer: Peer, sequence: Sequence, error: Option<Error>, bytes: &[u8]) {
        let peers = self.rma.origins.len();
        let Outstanding { first, requests } =
            self.rma.origins.get_mut(&peer).expect("a reply follows a request");
        let request = &mut requests[usize::from(sequence.wrapping_sub(*first))];
        request.awaited -= 1;
        request.error = request.error.or(error);
        if let Some(operation) = request.operation.filter(|_| request.awaited == 0) {
            let mut rest = bytes;
            for part in request.results.iter() {
                let (bytes, after) = rest.split_at(part.length.min(rest.len()));
                self.link.write(part.address, bytes);
                rest = after;
            }
            let Operation { context, flags, endpoint, .. } = operation;
            let tables = &mut self.link.tables;
            let endpoint = &tables.endpoints[usize::from(endpoint)];
            let is_chosen = !endpoint.sending.is_selective || flags & flag::COMPLETION != 0;
            let is_wanted = is_chosen && !request.is_injected || request.error.is_some();
            let queue = endpoint.sending.queue.filter(|_| is_wanted);
            let counter = endpoint.local_accesses.of(flags & flag::READ != 0);
            let flags = flags & !flag::COMPLETION;
            let entry = Entry { context, flags, error: request.error, ..Entry::default() };
            tables.record(counter, queue, entry);
        }
        while requests.pop_front_if(|request| request.awaited == 0).is_some() {
            *first = first.wrapping_add(1);
        }
        if requests.is_empty() && peers > PEERS_WITH_QUEUES {
            *requests = VecDeque::new();
        }
    }

    /// A closed endpoint gets no completions, and the buffers of its reads are the caller's again.
    pub fn abandon_accesses(&mut self, endpoint: u8) {
        for (peer, Outstanding { first, requests }) in &mut self.rma.origins {
            for (index, request) in (0..).zip(requests) {
                if request.operation.take_if(|it| it.endpoint == endpoint).is_some() {
                    let errand = Errand::Requested(*peer, first.wrapping_add(index)).operation();
                    self.engine.cancel(&mut self.link, SERVICE, |it| {
                        (it.context, it.flags) == (errand.context, errand.flags)
                    });
                }
            }
        }
    }
}
