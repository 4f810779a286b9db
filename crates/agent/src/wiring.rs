//! Connects the node's ranks for one incarnation.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use belay_control::node::Event;
use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Placement;
use belay_control::seating::Seating;
use belay_control::{Problem, Rank, packet};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::calls::{Caller, Listeners};
use crate::cannot;
use crate::node::{Incarnation, Node};

pub struct Wiring {
    pub placement: Placement,
    pub shared_memory: OwnedFd,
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
        let own = seating.of_node(self.id).map_or(&[][..], |seat| &seat.ranks);
        let listeners = Listeners::open(&self.job, own, self.mailbox.clone())?;
        let (shared_memory, cores) = (|| {
            let shared_memory = memfd_create("belay-fabric", MemfdFlags::CLOEXEC)?;
            ftruncate(&shared_memory, belay_fabric::shared_memory_bytes(ranks))?;
            // This count respects a cgroup's processor quota too.
            io::Result::Ok((shared_memory, std::thread::available_parallelism()?.get()))
        })()
        .map_err(cannot("make shared memory"))?;
        let placement =
            Placement { token, ranks, incarnation: number, shares_cores: own.len() > cores };
        let wiring = Wiring { placement, shared_memory, _listeners: listeners };
        Ok(Incarnation { wiring, exited, seating })
    }

    pub fn restored(&mut self, rank: Rank, caller: &Caller) {
        let Some(Incarnation { wiring, exited, .. }) = &self.incarnation else { return };
        let (socket, buffer) = (&caller.socket, &mut [0; MESSAGE_BYTES]);
        let mut ranks = exited.iter().map(Some).chain([None]);
        let sent = packet::send(socket, buffer, &wiring.placement, &[wiring.shared_memory.as_fd()])
            .and_then(|()| ranks.try_for_each(|rank| packet::send(socket, buffer, &rank, &[])));
        if sent.is_ok() {
            self.tell(Event::Ready { rank });
        }
    }
}
