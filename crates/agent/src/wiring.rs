//! Connects the node's ranks for one incarnation.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use belay_control::node::Event;
use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Placement;
use belay_control::seating::Seating;
use belay_control::{NodeId, Problem, Rank, packet};
use belay_net::{Address, Reach};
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
    /// Absent while no pair of ranks needs TCP.
    switchboard: Option<Switchboard>,
    _listeners: Listeners,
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
            if let belay_control::link::Link::Offload(_) = self.job.link {
                return Err(Problem::new("this build has no offload link").hint("use --link tcp"));
            }
            let switchboard = self.open_switchboard(&wiring, &seating);
            wiring.switchboard = Some(switchboard.map_err(cannot("listen for other nodes"))?);
        }
        Ok(Incarnation { wiring, exited, seating })
    }

    fn open_switchboard(&mut self, wiring: &Wiring, seating: &Seating) -> io::Result<Switchboard> {
        let (memory, neighbours) = (wiring.shared_memory.clone(), wiring.neighbours.clone());
        let (ranks, mailbox, launch) = (self.job.ranks, self.mailbox.clone(), self.launches);
        let charter = Charter {
            secret: self.job.secret,
            seating: seating.clone(),
            closed_in: Box::new(move |rank| {
                belay_fabric::closed_in(&*memory, ranks, neighbours.binary_search(&rank).ok()?)
            }),
            tell: Box::new(move |event| {
                mailbox.post(move |node| {
                    if node.launches == launch && node.incarnation.is_some() {
                        node.tell(event);
                    }
                });
            }),
        };
        let reach = Reach::among(seating.seats.iter().map(|seat| &*seat.host));
        let switchboard = Switchboard::open(charter, &wiring.neighbours, reach)?;
        let address = switchboard.address().clone();
        self.gather("switchboard", Some(address), |node, doors| node.start_switchboard(doors));
        Ok(switchboard)
    }

    fn start_switchboard(&mut self, doors: Vec<(NodeId, Address)>) {
        let switchboard = self.incarnation.as_ref().and_then(|it| it.wiring.switchboard.as_ref());
        if let Some(Err(error)) = switchboard.map(|switchboard| switchboard.start(doors)) {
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
