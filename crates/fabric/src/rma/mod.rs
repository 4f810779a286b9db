//! RMA and atomics, made of ordinary messages that the target applies.
//!
//! All their state is private memory that changes under the provider's lock, so a snapshot holds
//! it and the engine's rules make each operation happen once. `origin` sends requests and takes
//! the replies, and `target` serves them.

mod arithmetic;
mod origin;
mod regions;
mod target;
mod wire;

use std::collections::{BTreeMap, VecDeque};

use belay_protocol::{Completion, Envelope, Outcome, Peer, Port, Receive, Region, Selector, Send};

pub use self::arithmetic::{Atomic, Form};
pub use self::origin::Access;
pub use self::regions::{Exposed, Key};
pub use self::wire::{Action, INLINE_BYTES};
use self::wire::{Kind, Label, MESSAGE_BYTES, Sequence};
use crate::node::Node;
use crate::objects::INJECT_BYTES;
use crate::tables::{Bounce, Operation};

/// The endpoint of requests, replies and long data.
const SERVICE: u8 = 0;
/// The endpoint of the requests that long data follows. It has one receive, so the engine pauses
/// after each, and the data finds its place in the window ready instead of going to the heap.
const HERALDS: u8 = 1;
/// The caller's endpoints are numbered from here.
pub const SERVICE_ENDPOINTS: u8 = 2;
/// Standing receives. Messages beyond them wait in the engine.
const SLOTS: usize = 32;

#[derive(Default)]
pub struct Rma {
    pub regions: regions::Regions,
    /// Empty until an endpoint has the capabilities.
    slots: Vec<Vec<u8>>,
    /// The message being composed.
    draft: Vec<u8>,
    origins: BTreeMap<Peer, origin::Outstanding>,
    target: target::Target,
    /// Whether errands have been run since the courier last looked.
    was_busy: bool,
    /// Whether the courier has been asked to look.
    is_watched: bool,
}

/// The engine's completions that are for this module.
pub type Errands = VecDeque<Completion<Operation>>;

/// What one of this module's sends or receives is for.
#[derive(Clone, Copy)]
enum Errand {
    /// A message that only has to leave.
    Sending,
    Standing(usize),
    /// The long data of this rank's request to a peer.
    Requested(Peer, Sequence),
    /// The long data of a peer's request, by this rank's own number for it.
    Serving(usize),
}

impl Errand {
    fn operation(self) -> Operation {
        let (role, context, sequence) = match self {
            Self::Sending => (0, 0, 0),
            Self::Standing(slot) => (1, slot, 0),
            Self::Requested(peer, sequence) => (2, peer, sequence),
            Self::Serving(number) => (3, number, 0),
        };
        let flags = u64::from(sequence) << 48 | role;
        Operation { context, flags, endpoint: SERVICE, bounce: None }
    }

    fn of(&Operation { context, flags, .. }: &Operation) -> Self {
        match flags & 3 {
            0 => Self::Sending,
            1 => Self::Standing(context),
            2 => Self::Requested(context, (flags >> 48) as Sequence),
            _ => Self::Serving(context),
        }
    }
}

impl Node {
    /// From now on peers' requests are served.
    pub fn start_rma(&mut self) {
        if self.rma.slots.is_empty() {
            self.rma.slots.resize_with(SLOTS, || Vec::with_capacity(MESSAGE_BYTES));
            (0..SLOTS).for_each(|slot| self.post_standing(slot));
        }
    }

    /// Acts on what has come, and says whether anything had.
    #[inline(always)]
    pub fn serve_rma(&mut self) -> bool {
        let has_errands = !self.link.tables.errands.is_empty();
        if has_errands {
            self.run_rma_errands();
        }
        has_errands
    }

    /// Has the courier serve a region that has just been exposed.
    pub fn watch_regions(&mut self) {
        if !std::mem::replace(&mut self.rma.is_watched, true) {
            self.link.call_courier();
        }
    }

    /// The courier's turn. Says whether it should come back soon, which it should not while the
    /// program serves requests itself: each visit takes the program's core.
    pub fn stand_in_for_target(&mut self) -> bool {
        self.rma.is_watched = self.rma.regions.is_any_exposed();
        if std::mem::take(&mut self.rma.was_busy) || !self.rma.is_watched {
            return false;
        }
        if self.progress_unasked() {
            self.link.wake_own_threads();
        }
        std::mem::take(&mut self.rma.was_busy)
    }

    #[inline(never)]
    fn run_rma_errands(&mut self) {
        self.rma.was_busy = true;
        while !self.link.tables.errands.is_empty() {
            while let Some(Completion { context, outcome }) = self.link.tables.errands.pop_front() {
                match (Errand::of(&context), outcome) {
                    (Errand::Standing(slot), Outcome::Received { envelope, stored, .. }) => {
                        self.take_message(slot, &envelope, stored.length);
                    }
                    (Errand::Requested(peer, sequence), _) => {
                        self.finish_requested(peer, sequence, outcome);
                    }
                    (Errand::Serving(number), _) => self.finish_serving(number),
                    _ => {}
                }
            }
            self.send_confirmations();
        }
        self.dispatch_replies();
    }

    fn take_message(&mut self, slot: usize, envelope: &Envelope, length: usize) {
        let mut bytes = std::mem::take(&mut self.rma.slots[slot]);
        // SAFETY: the engine has stored this many bytes in the vector's spare room.
        unsafe { bytes.set_len(length) };
        let label = Label::decode(envelope.tag);
        let peer = self.link.peer_numbered(label.sender).expect("a sender is known to the link");
        match label.kind {
            Kind::Reply => self.take_reply(peer, label.sequence, envelope.data, &bytes),
            _ => self.take_request(peer, label, envelope.data, &bytes),
        }
        bytes.clear();
        self.rma.slots[slot] = bytes;
        self.post_standing(slot);
    }

    fn number_of(&self, peer: Peer) -> u32 {
        self.link.name(Port { peer, endpoint: SERVICE }).number
    }

    fn label(&self, kind: Kind, sequence: Sequence) -> Label {
        Label { kind, sequence, sender: self.number_of(self.link.me()), ..Label::default() }
    }

    fn post_standing(&mut self, slot: usize) {
        let address = self.rma.slots[slot].as_mut_ptr().expose_provenance();
        let endpoint = if slot == 0 { HERALDS } else { SERVICE };
        let ignore = !wire::LONG_DATA;
        let receive = Receive {
            selector: Selector { endpoint, tagged: true, source: None, tag: 0, ignore },
            buffer: Region { address, length: MESSAGE_BYTES },
            until_below: None,
            context: Errand::Standing(slot).operation(),
        };
        self.engine.receive(&mut self.link, receive);
    }

    /// Sends the draft, which is left empty.
    fn send_draft(&mut self, to: Peer, endpoint: u8, tag: u64, data: u64) {
        let envelope = envelope(endpoint, tag, data);
        let draft = &mut self.rma.draft;
        let payload = Region { address: draft.as_ptr().expose_provenance(), length: draft.len() };
        if payload.length <= INJECT_BYTES
            && self.engine.inject(&mut self.link, to, envelope, payload).is_ok()
        {
            return draft.clear();
        }
        let bounce = Bounce { bytes: std::mem::take(draft), parts: Vec::new() };
        let mut context = Errand::Sending.operation();
        let payload = self.bounce(&mut context, bounce);
        self.engine.send(&mut self.link, Send { to, envelope, payload, confirmed: false, context });
    }

    fn send_long(&mut self, to: Peer, tag: u64, data: u64, payload: Region, context: Operation) {
        let envelope = envelope(SERVICE, tag, data);
        self.engine.send(&mut self.link, Send { to, envelope, payload, confirmed: false, context });
    }

    fn receive_long(&mut self, peer: Peer, tag: u64, buffer: Region, context: Operation) {
        let source = Some(Port { peer, endpoint: SERVICE });
        let selector = Selector { endpoint: SERVICE, tagged: true, source, tag, ignore: 0 };
        let receive = Receive { selector, buffer, until_below: None, context };
        self.engine.receive(&mut self.link, receive);
    }
}

fn envelope(to_endpoint: u8, tag: u64, data: u64) -> Envelope {
    Envelope { from_endpoint: SERVICE, to_endpoint, tagged: true, has_data: true, tag, data }
}
