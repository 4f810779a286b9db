//! Learns from the agent how the rank reaches its peers in this incarnation.

use std::io;
use std::os::fd::OwnedFd;

use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Request;
use belay_control::{Rank, packet};
use belay_fabric::Wiring;
use rustix::io::Errno;

use crate::link;
use crate::raw::Table;

static NEIGHBOURS: Table<Rank> = Table::new();
static EXITED: Table<Rank> = Table::new();

/// Once in each incarnation. Does not allocate.
pub fn ask(is_restored: bool) -> io::Result<Wiring<'static>> {
    let agent = link::call(Request::Wiring { is_restored })?;
    let mut buffer = [0; MESSAGE_BYTES];
    let (mut shared_memory, mut line) = (None::<OwnedFd>, None);
    let placement = packet::receive(&agent, &mut buffer, |descriptor| {
        *(if shared_memory.is_none() { &mut shared_memory } else { &mut line }) = Some(descriptor);
    })?;
    for list in [&NEIGHBOURS, &EXITED] {
        list.clear();
        while let Some(rank) = packet::receive(&agent, &mut buffer, drop)? {
            list.push(rank).then_some(()).ok_or(Errno::NOMEM)?;
        }
    }
    // SAFETY: the tables change only at the next restore, which replaces this wiring.
    let (neighbours, exited) = unsafe { (NEIGHBOURS.as_slice(), EXITED.as_slice()) };
    let rank = link::rank().ok_or(Errno::NOTCONN)?;
    let shared_memory = shared_memory.ok_or(Errno::BADF)?;
    Ok(Wiring { placement, rank, neighbours, shared_memory, line, exited })
}
