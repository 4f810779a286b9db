//! Connects the node's ranks for one incarnation.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use belay_control::node::Event;
use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Placement;
use belay_control::seating::Seating;
use belay_control::{Epoch, NodeId, Problem, Rank, packet};
use belay_net::{Address, Reach};
use belay_offload::{Running, has_rdma_device};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::calls::{Caller, Listeners};
use crate::cannot;
use crate::node::{Incarnation, Node};
use crate::switchboard::{Charter, Switchboard};

pub struct Wiring {
    pub placement: Placement,
    /// The node's ranks, in the order of their segments.
    neighbours: Vec<Rank>,
    shared_memory: Arc<OwnedFd>,
    /// Absent while no pair of ranks needs a connection.
    switchboard: Option<Switchboard>,
    _listeners: Listeners,
}

impl Wiring {
    pub fn offload(&mut self, link: Running) -> io::Result<()> {
        self.switchboard.as_mut().map_or(Ok(()), |switchboard| switchboard.offload(link))
    }

    pub fn is_offloaded(&self) -> bool {
        self.switchboard.as_ref().is_some_and(Switchboard::is_offloaded)
    }
}

impl Node<'_> {
    pub fn new_incarnation(
        &mut self,
        number: u32,
        exited: Vec<Rank>,
        seating: Seating,
    ) -> Result<Incarnation, Problem> {
        let (token, ranks) = (self.job.token, self.job.ranks);
        let neighbours = seating.of_node(self.id).map_or(Vec::new(), |seat| seat.ranks.clone());
        let listeners = Listeners::open(&self.job, &neighbours, self.mailbox.clone())?;
        let (shared_memory, cores) = (|| {
            let shared_memory = memfd_create("belay-fabric", MemfdFlags::CLOEXEC)?;
            ftruncate(&shared_memory, belay_fabric::shared_memory_bytes(ranks, neighbours.len()))?;
            // This count respects a cgroup's processor quota too.
            io::Result::Ok((Arc::new(shared_memory), std::thread::available_parallelism()?.get()))
        })()
        .map_err(cannot("make shared memory"))?;
        let placement = Placement {
            token,
            ranks,
            incarnation: number,
            shares_cores: neighbours.len() > cores,
            shares_memory: belay_fabric::allows_shared_memory(&self.job.environment),
        };
        let mut wiring = Wiring {
            placement,
            neighbours,
            shared_memory,
            switchboard: None,
            _listeners: listeners,
        };
        if seating.seats.len() > 1 || !placement.shares_memory {
            let switchboard = self.open_switchboard(&wiring, &seating);
            wiring.switchboard = Some(switchboard.map_err(cannot("listen for other nodes"))?);
        }
        Ok(Incarnation { wiring, exited, seating })
    }

    fn open_switchboard(&self, wiring: &Wiring, seating: &Seating) -> io::Result<Switchboard> {
        let (memory, neighbours) = (wiring.shared_memory.clone(), wiring.neighbours.clone());
        let ranks = self.job.ranks;
        let charter = Charter {
            secret: self.job.secret,
            seating: seating.clone(),
            closed_in: Box::new(move |rank| {
                belay_fabric::closed_in(&*memory, ranks, neighbours.binary_search(&rank).ok()?)
            }),
            tell: Box::new(self.teller()),
        };
        let reach = Reach::among(seating.seats.iter().map(|seat| &*seat.host));
        Switchboard::open(charter, &wiring.neighbours, reach)
    }

    /// Lets another thread tell the supervisor something, while this incarnation lasts.
    fn teller(&self) -> impl Fn(Event) + Send + Sync + use<> {
        let (mailbox, launch) = (self.mailbox.clone(), self.launches);
        move |event| {
            mailbox.post(move |node| {
                if node.launches == launch && node.incarnation.is_some() {
                    node.tell(event);
                }
            });
        }
    }

    fn switchboard(&self) -> Option<&Switchboard> {
        self.incarnation.as_ref()?.wiring.switchboard.as_ref()
    }

    /// Goes on with `next` once the nodes know each other's doors, and what carries their messages.
    pub fn choose_link(&mut self, from: Epoch, next: impl FnOnce(&mut Node<'_>) + Send + 'static) {
        let Some(own) = self.switchboard().map(|it| it.address().clone()) else {
            return next(self);
        };
        let part = (own.clone(), has_rdma_device());
        self.share("switchboard".into(), part, move |node, parts| {
            let has_device = parts.iter().any(|(_, (_, has_device))| *has_device);
            let doors: Vec<_> = parts.into_iter().map(|(node, (door, _))| (node, door)).collect();
            let ip = own.best_for(doors.iter().map(|(_, door)| door));
            let next = move |node: &mut Node<'_>| {
                node.start_switchboard(doors);
                next(node);
            };
            if belay_offload::tries_offload(&node.job.link, has_device) {
                node.try_offload(ip, from, Box::new(next));
            } else {
                next(node);
            }
        });
    }

    fn start_switchboard(&mut self, doors: Vec<(NodeId, Address)>) {
        if let Some(Err(error)) = self.switchboard().map(|switchboard| switchboard.start(doors)) {
            self.tell(Event::Fatal(cannot("start the threads that connect ranks")(error)));
        }
    }

    /// Answers [`belay_control::rank::Request::Wiring`].
    pub fn wire(&mut self, rank: Rank, is_restored: bool, caller: &Caller) {
        let Some(Incarnation { wiring, exited, .. }) = &mut self.incarnation else { return };
        let line = wiring.switchboard.as_mut().and_then(|switchboard| switchboard.take_line(rank));
        let attached = [&*wiring.shared_memory].into_iter().chain(&line);
        let attached: Vec<_> = attached.map(AsFd::as_fd).collect();
        let (socket, buffer) = (&caller.socket, &mut [0; MESSAGE_BYTES]);
        let lists = [&wiring.neighbours, exited].into_iter();
        let mut ranks = lists.flat_map(|list| list.iter().map(Some).chain([None]));
        let sent = packet::send(socket, buffer, &wiring.placement, &attached)
            .and_then(|()| ranks.try_for_each(|rank| packet::send(socket, buffer, &rank, &[])));
        if sent.is_ok() && is_restored {
            self.supervisor.tell(&Event::Ready { rank });
        }
    }
}
