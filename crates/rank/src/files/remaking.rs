//! Lets a wrapper script that is run again "make" the directories and links that it made before.
//!
//! They are still there, so a plain `mkdir` or `ln -s` would fail, and often end the script.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;

use belay_control::packet;
use belay_control::rank::Request;
use belay_journal::Target;

use super::{errno, set_errno};
use crate::{link, mpi, takeover};

/// The result that the caller is to see, of a call that was to make `entry`.
pub fn forgive(entry: Option<Target<'_>>, result: c_int) -> c_int {
    let cause = errno();
    let existed = result != 0 && cause == libc::EEXIST && takeover::is_repeat();
    let is_of_interest = (result == 0 || existed) && !mpi::has_joined();
    let Some(entry) = entry.filter(|_| is_of_interest) else { return result };
    let is_made = report(entry, existed).unwrap_or(false);
    set_errno(cause);
    if is_made { 0 } else { result }
}

// Its buffers stay off the stack of callers that never get here.
#[inline(never)]
fn report(entry: Target<'_>, existed: bool) -> io::Result<bool> {
    let agent = link::call(Request::Made { directory: entry.descriptor.as_raw_fd(), existed })?;
    let mut buffer = [0; libc::PATH_MAX as usize + 8];
    packet::send(&agent, &mut buffer, &entry.path.to_bytes(), &[])?;
    packet::receive(&agent, &mut buffer, drop)
}
