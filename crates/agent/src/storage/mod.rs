//! The two levels of storage: copies on the nodes, and the job directory that they drain to.

mod depot;
mod draft;
mod leftovers;
mod line;
mod name;
mod peer;
mod saving;
mod shelf;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, thread};

use belay_control::node::Event;
use belay_control::{Epoch, NodeId, Problem, Rank};
use belay_net::{Address, Door, Reach};
use serde::{Deserialize, Serialize};

pub use self::depot::{Depot, Unobtainable, from_job_directory};
use self::line::Cancel;
use self::name::{Name, Origin};
use self::peer::Peer;
pub use self::saving::Saving;
use self::shelf::Shelf;
use crate::node::Node;
use crate::{cannot, lock, system};

/// A drain gets about a tenth of a core that a rank wants too: enough to finish.
const DRAIN_NICENESS: i32 = 10;
/// How long an agent that is ending goes on draining: less than its controller waits for it.
/// What is left stays for a resume.
const LAST_DRAIN_LIMIT: Duration = Duration::from_secs(7);

/// Stays empty in a job without a local directory.
#[derive(Default)]
pub struct Storage {
    shelf: Option<Arc<Shelf>>,
    door: Option<Door>,
    /// Of the last launch. It outlasts a halt, which a drain may follow.
    depot: Option<Depot>,
    cancel: Cancel,
    /// The ranks of this node that have an image in each epoch.
    imaged: BTreeMap<Epoch, Vec<Rank>>,
    retention: Arc<Mutex<Retention>>,
    /// No earlier epoch can still commit.
    first_open: Epoch,
    is_finished: bool,
}

/// Which copies stay. A partner's may come before this node has heard of their epoch.
#[derive(Default)]
struct Retention {
    committed: Vec<Epoch>,
    origin: Origin,
    first_open: Epoch,
}

impl Retention {
    fn keeps(&self, name: Name) -> bool {
        self.committed.contains(&name.epoch)
            || (name.origin == self.origin && name.epoch >= self.first_open)
    }
}

/// What a node tells the others at a launch.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The first node's counts.
    origin: Origin,
    door: Option<Address>,
    /// Whose images it has, of the epoch that the job starts from.
    holds: Vec<Rank>,
}

impl Storage {
    pub fn depot(&self) -> Option<Depot> {
        self.depot.clone().map(|depot| Depot { cancel: self.cancel.clone(), ..depot })
    }

    /// Ends every copy that is under way.
    pub fn call_off(&mut self) {
        std::mem::take(&mut self.cancel).call_off();
    }

    pub fn close_epochs_before(&mut self, epoch: Epoch) {
        self.first_open = epoch;
    }

    pub fn note_image(&mut self, epoch: Epoch, rank: Rank) {
        self.imaged.entry(epoch).or_default().push(rank);
    }

    /// Drains what the job has committed, its partner's images too, since that node may be the
    /// one that has gone. Then it removes all that the job directory makes needless.
    pub fn close(&mut self) {
        self.call_off();
        let Some(shelf) = self.shelf.take() else { return };
        if !self.is_finished {
            let (cancel, (done, wait)) = (self.cancel.clone(), mpsc::channel::<()>());
            let source = shelf.clone();
            thread::spawn(move || {
                let names = source.names();
                for name in
                    names.into_iter().filter(|name| name.awaits_drain(&source.job.directory))
                {
                    let _ = depot::drain_own(&source, name, &cancel);
                }
                drop(done);
            });
            let _ = wait.recv_timeout(LAST_DRAIN_LIMIT);
            self.call_off();
        }
        shelf.close();
        leftovers::sweep(&shelf.root, &shelf.prefixes()[0], !self.is_finished);
    }
}

impl Node<'_> {
    /// Finds what this node has of epoch `from`, and goes on with `next` unless a halt comes first.
    pub fn make_offer(
        &mut self,
        from: Epoch,
        next: impl FnOnce(&mut Node<'_>, Option<Offer>) + Send + 'static,
    ) {
        let (Some(root), Some(incarnation)) = (&self.job.local_directory, &self.incarnation) else {
            return next(self, None);
        };
        let (seating, storage) = (&incarnation.seating, &mut self.storage);
        let shelf = storage.shelf.get_or_insert_with(|| {
            let host = seating.of_node(self.id).map(|seat| seat.host.clone()).unwrap_or_default();
            Arc::new(Shelf::new(self.job.clone(), host, root.clone(), self.mailbox.clone()))
        });
        let (shelf, served) = (shelf.clone(), shelf.clone());
        let welcome = move |socket| drop(peer::serve(&served, socket));
        let hosts = seating.seats.iter().map(|seat| seat.host.as_str());
        let door = (seating.seats.len() > 1)
            .then(|| Door::open(&self.job.secret, Reach::among(hosts), welcome))
            .transpose();
        storage.door = match door {
            Ok(door) => door,
            Err(error) => return self.unusable(from, cannot("listen for images")(error), false),
        };
        let door = storage.door.as_ref().map(|door| door.address().clone());
        let cancel = storage.cancel.clone();
        let look = move || {
            // The user should hear of a wrong directory now, not at the first checkpoint.
            if let Err(error) = shelf.make() {
                shelf.warn_of_detour(&shelf.host, &error);
            }
            leftovers::adopt(&shelf);
            let origin = name::origin(&shelf.job.directory, from).ok().flatten();
            let mut names = shelf.names();
            names.retain(|name| name.epoch == from && Some(name.origin) == origin);
            names.into_iter().map(|name| name.rank).collect()
        };
        self.in_background(look, move |node, holds| {
            if cancel.check().is_ok() {
                next(node, Some(Offer { origin: system::random(), door, holds }));
            }
        });
    }

    /// Learns from every node's offer where the images of `ranks` are, and where new ones go.
    pub fn take_offers(&mut self, offers: &[(NodeId, Offer)], ranks: &[Rank], from: Epoch) {
        let storage = &mut self.storage;
        let (Some(shelf), Some(incarnation)) = (&storage.shelf, &self.incarnation) else { return };
        let Some(own) = offers.iter().position(|(node, _)| *node == self.id) else { return };
        let (mut partner, mut holders) = (None, BTreeMap::<_, Vec<_>>::new());
        for (node, offer) in offers[own + 1..].iter().chain(&offers[..own]) {
            let (Some(seat), Some(address)) = (incarnation.seating.of_node(*node), &offer.door)
            else {
                continue;
            };
            let secret = self.job.secret;
            let peer = Peer { host: seat.host.clone(), address: address.clone(), secret };
            for rank in offer.holds.iter().filter(|rank| ranks.binary_search(rank).is_ok()) {
                holders.entry(*rank).or_default().push(peer.clone());
            }
            partner = partner.or((peer.host != shelf.host).then_some(peer));
        }
        let (origin, holders) = (offers[0].1.origin, Arc::new(holders));
        let cancel = Cancel::default();
        storage.depot = Some(Depot { shelf: shelf.clone(), origin, partner, holders, cancel });
        storage.imaged = [(from, ranks.to_vec())].into();
        storage.first_open = 0;
        let mut retention = lock(&storage.retention);
        (retention.origin, retention.first_open) = (origin, 0);
        retention.committed.push(from);
        // Other jobs' directories may be slow to answer, so nothing waits for this.
        let root = shelf.root.clone();
        thread::spawn(move || leftovers::sweep(&root, "belay-", true));
    }

    pub fn keep_copies(&mut self, epochs: &[Epoch]) {
        let storage = &mut self.storage;
        storage.is_finished = epochs.is_empty();
        let first_open = if storage.is_finished { Epoch::MAX } else { storage.first_open };
        storage.imaged.retain(|epoch, _| epochs.contains(epoch) || *epoch >= first_open);
        let mut retention = lock(&storage.retention);
        (retention.committed, retention.first_open) = (epochs.to_vec(), first_open);
        let Some(shelf) = storage.shelf.clone() else { return };
        let retention = storage.retention.clone();
        thread::spawn(move || {
            let mut names = shelf.names();
            // Judged after they were listed, so by a rule that is no older than any of them.
            names.retain(|&name| !lock(&retention).keeps(name));
            names.into_iter().for_each(|name| shelf.remove(name));
        });
    }

    pub fn drain(&mut self, epoch: Epoch) {
        let Some(depot) = self.storage.depot() else {
            return self.tell(Event::Drained { epoch, problem: None });
        };
        let ranks = self.storage.imaged.get(&epoch).cloned().unwrap_or_default();
        let cancel = depot.cancel.clone();
        let drain = move || {
            // It applies to this thread alone.
            let _ = rustix::process::nice(DRAIN_NICENESS);
            ranks.into_iter().try_for_each(|rank| {
                depot.drain(epoch, rank).map_err(|error: io::Error| {
                    let host = &depot.shelf.host;
                    cannot(&format!("drain rank {rank}'s image from {host}"))(error)
                })
            })
        };
        // A halt does not wait for this: the job directory may hang, and a late image does no harm.
        self.in_background(drain, move |node, outcome: Result<(), Problem>| {
            if cancel.check().is_ok() {
                node.tell(Event::Drained { epoch, problem: outcome.err() });
            }
        });
    }
}
