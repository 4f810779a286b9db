//! What stands behind libfabric's handles, and the way from the engine's completions to the queues.

use std::collections::{BTreeMap, VecDeque};

use belay_protocol::{Completion, Envelope, Outcome, Port, Region};

use crate::sys::{Error, Result, fi_addr_t, flag};

/// Handles hold indices into these. Only endpoint numbers are used again.
#[derive(Default)]
pub struct Tables {
    pub endpoints: Vec<Endpoint>,
    pub address_vectors: Vec<Vec<Option<Port>>>,
    pub queues: Vec<VecDeque<Entry>>,
    pub counters: Vec<Counter>,
    bounces: BTreeMap<u32, Bounce>,
    last_bounce: u32,
}

#[derive(Default)]
pub struct Endpoint {
    pub is_open: bool,
    pub is_enabled: bool,
    pub is_directed: bool,
    pub address_vector: Option<usize>,
    pub sending: Direction,
    pub receiving: Direction,
    pub min_multi_receive_bytes: usize,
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
        let port = || *self.address_vectors[vector?].get(usize::try_from(address).ok()?)?;
        port().ok_or(Error::INVALID)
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
    pub fn complete(&mut self, Completion { context: operation, outcome }: Completion<Operation>) {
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

    #[inline(always)]
    pub fn report(&mut self, operation: Operation, mut entry: Entry) {
        let endpoint = &self.endpoints[usize::from(operation.endpoint)];
        let is_send = operation.flags & flag::SEND != 0;
        let direction = if is_send { &endpoint.sending } else { &endpoint.receiving };
        if let Some(counter) = direction.counter {
            let counter = &mut self.counters[counter];
            *(if entry.error.is_some() { &mut counter.errors } else { &mut counter.successes }) +=
                1;
        }
        let is_wanted = !direction.is_selective
            || operation.flags & flag::COMPLETION != 0
            || entry.flags & flag::MULTI_RECV != 0
            || entry.error.is_some();
        if let Some(queue) = direction.queue.filter(|_| is_wanted) {
            entry.context = operation.context;
            entry.flags |= operation.flags & (flag::SEND | flag::RECV | flag::MSG | flag::TAGGED);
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
