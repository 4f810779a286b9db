//! An MPI shares memory through files in /dev/shm, and some make one even for a rank that is alone.
//! A kill would leave those behind, so opening and removing them goes to the agent, which hands out
//! memfds instead.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd};

use belay_control::packet;
use belay_control::rank::{Request, SegmentCall};
use belay_mpi_abi::windows::is_segment;
use rustix::io::{Errno, Result};

use super::lifecycle::has_joined;
use super::windows;
use crate::{link, snapshot};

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
    if !has_joined() || !is_segment(path.to_bytes()) {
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
    let group = windows::first_node_rank().or_else(link::rank).ok_or(Errno::NOTCONN)?;
    packet::send(&agent, &mut buffer, &(group, path.to_bytes()), &[])?;
    let code = packet::receive(&agent, &mut buffer, |attached| file = Some(attached))?;
    Ok((code, file))
}
