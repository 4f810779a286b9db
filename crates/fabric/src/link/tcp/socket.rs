//! Reads and writes that never block and never raise `SIGPIPE`.
//!
//! The parts are the engine's addresses, which [`crate::link::machine`] explains. The C library is
//! bypassed, because its calls are cancellation points.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::slice;

use belay_protocol::Region;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Break {
    ByPeer,
    /// The peer may not know of it.
    Here,
}

#[inline]
pub fn transmit(socket: &OwnedFd, parts: &[Region]) -> Result<usize, Break> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    // SAFETY: a region and an `IoSlice` are both laid out as an `iovec`; see the top of the file.
    let parts = unsafe { slice::from_raw_parts(parts.as_ptr().cast::<IoSlice<'_>>(), parts.len()) };
    match parts {
        [only] => net::send(socket, only, flags),
        _ => net::sendmsg(socket, parts, &mut Default::default(), flags),
    }
    .or_else(judge)
}

#[inline]
pub fn collect(socket: &OwnedFd, parts: &[Region]) -> Result<usize, Break> {
    // SAFETY: see the top of the file.
    let bytes =
        |it: &Region| unsafe { slice::from_raw_parts_mut(it.address as *mut u8, it.length) };
    let received = match parts {
        [first, second, ..] => {
            let mut parts = [first, second].map(|part| IoSliceMut::new(bytes(part)));
            net::recvmsg(socket, &mut parts, &mut Default::default(), RecvFlags::DONTWAIT)
                .map(|received| received.bytes)
        }
        _ => net::recv(socket, bytes(&parts[0]), RecvFlags::DONTWAIT).map(|(count, _)| count),
    };
    if received == Ok(0) { Err(Break::ByPeer) } else { received.or_else(judge) }
}

pub fn examine(socket: &OwnedFd) -> Result<(), Break> {
    if poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) != Ok(1) {
        return Ok(());
    }
    let error = sockopt::socket_error(socket).ok().and_then(Result::err);
    Err(error.and_then(|error| judge(error).err()).unwrap_or(Break::Here))
}

/// A child of the program may hold the socket too.
pub fn close(socket: OwnedFd) {
    let _ = net::shutdown(&socket, Shutdown::Both);
}

#[inline]
fn judge(error: Errno) -> Result<usize, Break> {
    match error {
        Errno::AGAIN | Errno::INTR => Ok(0),
        Errno::CONNRESET | Errno::PIPE => Err(Break::ByPeer),
        Errno::FAULT => {
            crate::complain(format_args!("a message's buffer is not within the program's memory"));
            std::process::abort()
        }
        _ => Err(Break::Here),
    }
}
