//! What stands behind libfabric's handles, and the way from the engine's completions to the queues.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use belay_protocol::{Completion, Envelope, Outcome, Port, Region};

use crate::addresses::AddressVector;
use crate::rma::{Errands, SERVICE_ENDPOINTS};
use crate::sys::{Error, Result, fi_addr_t, flag};

/// Handles hold indices into these. Only endpoint numbers are used again.
#[derive(Default)]
pub struct Tables {
    pub endpoints: Vec<Endpoint>,
    pub address_vectors: Vec<AddressVector>,
    pub queues: Vec<VecDeque<Entry>>,
    pub signalled_queues: BTreeSet<usize>,
    pub counters: Vec<Counter>,
    /// Each event is a kind and some bytes.
    pub event_queues: Vec<VecDeque<(u32, Vec<u8>)>>,
    pub errands: Errands,
    bounces: BTreeMap<u32, Bounce>,
    last_bounce: u32,
}

#[derive(Default)]
pub struct Endpoint {
    pub is_open: bool,
    pub is_enabled: bool,
    pub is_directed: bool,
    pub has_rma: bool,
    pub domain: usize,
    pub address_vector: Option<usize>,
    pub sending: Direction,
    pub receiving: Direction,
    pub min_multi_receive_bytes: usize,
    pub local_accesses: AccessCounters,
    pub remote_accesses: AccessCounters,
}

#[derive(Default)]
pub struct AccessCounters {
    pub reads: Option<usize>,
    pub writes: Option<usize>,
}

impl AccessCounters {
    pub fn of(&self, is_read: bool) -> Option<usize> {
        if is_read { self.reads } else { self.writes }
    }
}

#[derive(Default)]
pub struct Direction {
    pub queue: Option<usize>,
    pub counter: Option<usize>,
    pub is_selective: bool,
    /// The flags of calls that take none.
    pub flags: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Counter {
    pub successes: u64,
    pub errors: u64,
}

/// One entry of a completion queue, in the fullest form.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub buffer: Region,
    pub data: u64,
    pub tag: u64,
    pub overflow: usize,
    pub error: Option<Error>,
}

impl Entry {
    #[inline]
    pub fn received(envelope: &Envelope, buffer: Region) -> Self {
        let flags = if envelope.has_data { flag::REMOTE_CQ_DATA } else { 0 };
        Self { flags, buffer, data: envelope.data, tag: envelope.tag, ..Self::default() }
    }
}

/// What the provider remembers of a call until it completes.
#[derive(Clone, Copy)]
pub struct Operation {
    pub context: usize,
    /// The call's flags, with its direction and `MSG` or `TAGGED`.
    pub flags: u64,
    pub endpoint: u8,
    pub bounce: Option<u32>,
}

/// Stands in for a buffer that is in several parts, or that the caller may use again at once.
pub struct Bounce {
    pub bytes: Vec<u8>,
    /// Where a received message belongs.
    pub parts: Vec<Region>,
}

impl Tables {
    #[inline]
    pub fn enabled(&self, endpoint: u8) -> Result<&Endpoint> {
        let endpoint = &self.endpoints[usize::from(endpoint)];
        if endpoint.is_enabled { Ok(endpoint) } else { Err(Error::BAD_STATE) }
    }

    #[inline]
    pub fn port(&self, vector: Option<usize>, address: fi_addr_t) -> Result<Port> {
        vector.and_then(|vector| self.address_vectors[vector].get(address)).ok_or(Error::INVALID)
    }

    pub fn add_bounce(&mut self, mut bounce: Bounce) -> (u32, Region) {
        let address = bounce.bytes.as_mut_ptr().expose_provenance();
        let region = Region { address, length: bounce.bytes.len() };
        while self.bounces.contains_key(&self.last_bounce) {
            self.last_bounce = self.last_bounce.wrapping_add(1);
        }
        self.bounces.insert(self.last_bounce, bounce);
        (self.last_bounce, region)
    }

    #[cold]
    pub fn take_bounce(&mut self, key: u32) -> Bounce {
        self.bounces.remove(&key).expect("an operation completes once")
    }

    #[inline(always)]
    pub fn complete(&mut self, completion: Completion<Operation>) {
        let Completion { context: operation, outcome } = completion;
        if operation.endpoint < SERVICE_ENDPOINTS {
            return self.add_errand(completion);
        }
        let release = operation.flags & flag::MULTI_RECV;
        let entry = match outcome {
            Outcome::Sent => Entry::default(),
            Outcome::Cancelled => {
                Entry { flags: release, error: Some(Error::CANCELLED), ..Entry::default() }
            }
            Outcome::Received { envelope, stored, overflow, last } => {
                let mut entry = Entry::received(&envelope, stored);
                if last {
                    entry.flags |= release;
                }
                if overflow > 0 && operation.flags & flag::DISCARD == 0 {
                    (entry.overflow, entry.error) = (overflow, Some(Error::TRUNCATED));
                }
                entry
            }
        };
        self.report(operation, entry);
    }

    #[cold]
    fn add_errand(&mut self, completion: Completion<Operation>) {
        self.errands.push_back(completion);
    }

    #[inline(always)]
    pub fn report(&mut self, operation: Operation, mut entry: Entry) {
        let endpoint = &self.endpoints[usize::from(operation.endpoint)];
        let is_send = operation.flags & flag::SEND != 0;
        let direction = if is_send { &endpoint.sending } else { &endpoint.receiving };
        let is_wanted = !direction.is_selective
            || operation.flags & flag::COMPLETION != 0
            || entry.flags & flag::MULTI_RECV != 0
            || entry.error.is_some();
        entry.context = operation.context;
        entry.flags |= operation.flags & (flag::SEND | flag::RECV | flag::MSG | flag::TAGGED);
        self.record(direction.counter, direction.queue.filter(|_| is_wanted), entry);
    }

    #[inline(always)]
    pub fn record(&mut self, counter: Option<usize>, queue: Option<usize>, entry: Entry) {
        if let Some(counter) = counter {
            let Counter { successes, errors } = &mut self.counters[counter];
            *(if entry.error.is_some() { errors } else { successes }) += 1;
        }
        if let Some(queue) = queue {
            self.queues[queue].push_back(entry);
        }
    }

    /// Counts an injected message, which has no entry in any queue.
    #[inline]
    pub fn count_sent(&mut self, endpoint: u8) {
        if let Some(counter) = self.endpoints[usize::from(endpoint)].sending.counter {
            self.counters[counter].successes += 1;
        }
    }
}
