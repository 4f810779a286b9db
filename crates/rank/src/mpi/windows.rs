//! Shared windows: what the MPI is told about its node, and the memory that it then shares.
//!
//! The MPI shares memory through files in /dev/shm. Opening and removing those goes to the agent,
//! which hands out memfds instead.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::OnceLock;
use std::{env, io};

use belay_control::rank::{NODE_RANKS_VARIABLE, Request, SegmentCall};
use belay_control::{Problem, packet};
use belay_mpi_abi::windows::is_segment;
use rustix::io::{Errno, Result};

use super::handles::Initialised;
use super::lifecycle;
use crate::{link, snapshot};

/// Where the rank started.
struct Neighbourhood {
    /// With shared windows, the node's ranks as PMIx lists them.
    told: Option<String>,
    is_alone: bool,
}

static NEIGHBOURHOOD: OnceLock<Neighbourhood> = OnceLock::new();

/// Reads the agent's variables, as the MPI starts.
pub fn configure() {
    NEIGHBOURHOOD.get_or_init(|| Neighbourhood {
        told: env::var(NODE_RANKS_VARIABLE).ok(),
        is_alone: env::var_os("MPI_LOCALNRANKS").is_some_and(|count| count == "1"),
    });
}

/// The node's ranks with commas between them, if the MPI may know them.
pub fn node_ranks() -> Option<&'static str> {
    NEIGHBOURHOOD.get()?.told.as_deref()
}

/// Whether the MPI knows of other ranks on its node.
pub fn are_shared() -> bool {
    node_ranks().is_some_and(|ranks| ranks.contains(','))
}

/// Refuses a window that would have been shared, had the MPI known the rank's neighbours.
pub fn check_allocation(communicator: *mut c_void) {
    let is_misled = NEIGHBOURHOOD.get().is_some_and(|it| it.told.is_none() && !it.is_alone);
    let Some(family) = lifecycle::family().filter(|_| is_misled) else { return };
    // SAFETY: the program is making a window, which it may only do while MPI works.
    if !unsafe { Initialised::new(family) }.is_self(communicator) {
        link::refuse(
            Problem::new(
                "the program called MPI_Win_allocate_shared, but MPI was not told which ranks \
                 share a node",
            )
            .hint("start it again with `belay run --shared-windows`"),
        );
    }
}

/// Opens a segment. `None` if `path` is an ordinary file's.
pub fn open_segment(path: &CStr, flags: c_int) -> Option<Result<usize>> {
    let (create, exclusive) = (flags & libc::O_CREAT != 0, flags & libc::O_EXCL != 0);
    Some(ask(SegmentCall::Open { create, exclusive }, path)?.and_then(|file| {
        usize::try_from(file.ok_or(Errno::IO)?.into_raw_fd()).map_err(|_| Errno::BADF)
    }))
}

/// Removes a segment's name. `None` if `path` is an ordinary file's.
pub fn unlink_segment(path: &CStr) -> Option<Result<usize>> {
    Some(ask(SegmentCall::Unlink, path)?.map(|_| 0))
}

fn ask(call: SegmentCall, path: &CStr) -> Option<Result<Option<OwnedFd>>> {
    if !are_shared() || !is_segment(path.to_bytes()) {
        return None;
    }
    // An image must not hold half a conversation.
    let _delay = snapshot::delay();
    Some(match converse(call, path) {
        Ok((0, file)) => Ok(file),
        Ok((code, _)) => Err(Errno::from_raw_os_error(code)),
        Err(error) => Err(Errno::from_io_error(&error).unwrap_or(Errno::IO)),
    })
}

// Its buffers stay off the stack of callers that never get here.
#[inline(never)]
fn converse(call: SegmentCall, path: &CStr) -> io::Result<(i32, Option<OwnedFd>)> {
    let agent = link::call(Request::Segment(call))?;
    let (mut buffer, mut file) = ([0; libc::PATH_MAX as usize + 8], None);
    packet::send(&agent, &mut buffer, &path.to_bytes(), &[])?;
    let code = packet::receive(&agent, &mut buffer, |attached| file = Some(attached))?;
    Ok((code, file))
}
