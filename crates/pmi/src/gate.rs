//! Keeps strangers from OpenPMIx's loopback port.
//!
//! OpenPMIx parses a greeting before it knows who sent it, and its one thread waits for a caller
//! that says nothing. So its `accept` is replaced by one that passes on only the connections of
//! ranks in `MPI_Init`, which have proved the job's secret to their agent.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::path::Path;
use std::sync::Mutex;

use crate::lock;

/// The processes that may call, newest last.
static EXPECTED: Mutex<Vec<i32>> = Mutex::new(Vec::new());

pub fn expect(pid: i32) {
    lock(&EXPECTED).push(pid);
}

pub fn forget(is_forgotten: impl Fn(i32) -> bool) {
    lock(&EXPECTED).retain(|&pid| !is_forgotten(pid));
}

pub unsafe extern "C" fn accept(
    listener: c_int,
    address: *mut libc::sockaddr,
    length: *mut libc::socklen_t,
) -> c_int {
    // SAFETY: the arguments are passed on as they came, and the descriptor is new.
    let socket = unsafe {
        match libc::accept4(listener, address, length, libc::SOCK_CLOEXEC) {
            ..0 => return -1,
            number => TcpStream::from_raw_fd(number),
        }
    };
    if is_expected(&socket) {
        return socket.into_raw_fd();
    }
    drop(socket);
    // SAFETY: it is this thread's `errno`. After this error every version goes on listening.
    unsafe { *libc::__errno_location() = libc::EAGAIN };
    -1
}

fn is_expected(socket: &TcpStream) -> bool {
    let expected = lock(&EXPECTED).clone();
    let (Ok(SocketAddr::V4(theirs)), Ok(SocketAddr::V4(ours)), false) =
        (socket.peer_addr(), socket.local_addr(), expected.is_empty())
    else {
        return false;
    };
    let Some((user, inode)) = far_end(theirs, ours) else { return false };
    let name = format!("socket:[{inode}]");
    // A program that has made itself undumpable hides its descriptors, so its user must do.
    let may_hold = |&pid: &i32| {
        holds(pid, Path::new(&name))
            .unwrap_or_else(|error| error.kind() == io::ErrorKind::PermissionDenied)
    };
    user == rustix::process::geteuid().as_raw() && expected.iter().rev().any(may_hold)
}

/// The owner and inode of the socket that leads from `theirs` to `ours`.
fn far_end(theirs: SocketAddrV4, ours: SocketAddrV4) -> Option<(u32, u64)> {
    let [theirs, ours] = [theirs, ours]
        .map(|end| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port()));
    let look = || {
        let table = BufReader::new(File::open("/proc/self/net/tcp").ok()?);
        table.lines().map_while(Result::ok).find_map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            let [_, local, remote, _, _, _, _, user, _, inode, ..] = words[..] else { return None };
            (local == theirs && remote == ours).then_some((user.parse().ok()?, inode.parse().ok()?))
        })
    };
    // The table is read in pieces, and a socket that closes meanwhile can hide its neighbour.
    look().or_else(look).or_else(look)
}

fn holds(pid: i32, socket: &Path) -> io::Result<bool> {
    let mut entries = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    Ok(entries.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == socket)))
}
