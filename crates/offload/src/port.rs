//! A node's endpoint for one incarnation: opened, introduced to the others, and set running.

use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::abort;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use belay_control::node::Secret;
use belay_control::seating::Seating;
use belay_control::{Problem, system};
use belay_fabric::dock::{Class, Dock, ring};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use serde::{Deserialize, Serialize};

use crate::Site;
use crate::envelope::Pass;
use crate::provider::Endpoint;
use crate::pump::{MOST_OWN_LETTERS, Neighbour, Plan, Pump};
use crate::routes::LEAST_WINDOW;

/// More would only spread the traffic over more memory.
const WIDEST_WINDOW: usize = 64;

/// What other nodes need to know of a port.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub provider: String,
    name: Vec<u8>,
    identity: u64,
    window: u32,
}

pub struct Port {
    endpoint: Endpoint,
    memory: OwnedFd,
    signals: Arc<Signals>,
    card: Card,
    /// By class, the most buffers that are posted.
    receives: [usize; 2],
}

/// How the port's thread and the ranks wake each other.
pub(crate) struct Signals {
    pub bell: OwnedFd,
    pub alarms: Vec<OwnedFd>,
    pub is_over: AtomicBool,
}

/// The port's thread, which ends when this is dropped.
pub struct Running {
    memory: OwnedFd,
    signals: Arc<Signals>,
    departures: mpsc::Sender<usize>,
    thread: Option<JoinHandle<()>>,
}

fn cannot_set_up(error: impl Display) -> Problem {
    Problem::new(format!("cannot set up the offload link: {error}"))
}

impl Port {
    /// For a node with this many `ranks`, in a job of this many `nodes`. It may take a while.
    pub fn open(site: &Site<'_>, ranks: usize, nodes: usize) -> Result<Self, Problem> {
        let (memory, signals, identity) = (|| {
            let memory = memfd_create("belay-offload", MemfdFlags::CLOEXEC)?;
            ftruncate(&memory, Dock::bytes(ranks) as u64)?;
            let counter = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
            let alarms = (0..ranks).map(|_| counter()).collect::<Result<_, _>>()?;
            let signals = Signals { bell: counter()?, alarms, is_over: AtomicBool::new(false) };
            io::Result::Ok((memory, Arc::new(signals), u64::from_le_bytes(system::random()?)))
        })()
        .map_err(cannot_set_up)?;
        let (name, endpoint) = site.open(|offer| {
            let provider = offer.provider();
            let endpoint = Endpoint::open(offer, Dock::map(&memory, ranks).map_err(cannot_set_up)?);
            endpoint.and_then(|it| Ok((it.name()?, it))).map_err(|error| {
                Problem::new(format!("{provider} fails in {error}"))
                    .hint("see to the device and to `ulimit -l`; FI_LOG_LEVEL=warn shows more")
            })
        })?;
        let (_, depth) = endpoint.offer().depths();
        let parcels = Class::Parcel.agents().min(depth.div_ceil(8));
        let letters = (Class::Letter.agents() - MOST_OWN_LETTERS).min(depth - parcels);
        let letters = letters.min(nodes * WIDEST_WINDOW);
        let window = u32::try_from(letters / nodes).expect("it is small").max(LEAST_WINDOW);
        let card = Card { provider: endpoint.offer().provider(), name, identity, window };
        Ok(Self { endpoint, memory, signals, card, receives: [letters, parcels] })
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Takes every node's card in the order of the seats, and this node's place among them.
    /// `give_up` is called if a node cannot be reached for long, and should have the port replaced.
    pub fn start(
        mut self,
        secret: &Secret,
        seating: &Seating,
        (cards, own): (&[Card], usize),
        give_up: impl FnOnce(Problem) + Send + 'static,
    ) -> Result<Running, Problem> {
        let mut neighbours = Vec::new();
        for (Card { name, identity, window, .. }, seat) in cards.iter().zip(&seating.seats) {
            let address = self.endpoint.insert(name).map_err(|error| {
                cannot_set_up(format!("the address of {} is refused by {error}", seat.host))
            })?;
            neighbours.push(Neighbour::new(
                seat.clone(),
                address,
                Pass::new(secret, *identity),
                *window,
            ));
        }
        let Self { endpoint, memory, signals, receives, .. } = self;
        let (departures, departed) = mpsc::channel();
        let plan = Plan { neighbours, own, receives, departed, give_up: Some(Box::new(give_up)) };
        let pump = Pump::new(endpoint, signals.clone(), plan);
        // Without the thread the job would hang, while a lost agent is replaced.
        let run = || catch_unwind(AssertUnwindSafe(|| pump.run())).unwrap_or_else(|_| abort());
        let thread = thread::Builder::new().name("belay-offload".into()).spawn(run);
        Ok(Running { memory, signals, departures, thread: Some(thread.map_err(cannot_set_up)?) })
    }
}

impl Running {
    /// For the rank at `place`: the dock, the bell and its alarm.
    pub fn descriptors(&self, place: usize) -> [BorrowedFd<'_>; 3] {
        [&self.memory, &self.signals.bell, &self.signals.alarms[place]].map(AsFd::as_fd)
    }

    /// Gives a call that says of the rank at `place` that its process has ended.
    pub fn farewell(&self, place: usize) -> impl FnOnce() + Send + use<> {
        let (departures, signals) = (self.departures.clone(), self.signals.clone());
        move || {
            let _ = departures.send(place);
            ring(&signals.bell);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signals.is_over.store(true, Ordering::Relaxed);
        ring(&self.signals.bell);
        // libfabric must not be in use when the process exits.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
