//! Pipes and sockets, which can be saved only if nothing outside the rank is at their other end.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use belay_image::process::{Object, Pipe, SocketPair};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketType, sockopt};
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use super::descriptors::Lent;
use super::{Description, Refusal};

/// Above the default limit of one message on a Unix socket.
const MESSAGE_BYTES: usize = 256 << 10;

impl Description<'_> {
    pub(super) fn add_channels(&mut self, channels: &[&Lent]) -> Result<(), Refusal> {
        let mut pipes: BTreeMap<u64, Vec<&Lent>> = BTreeMap::new();
        let mut connected = Vec::new();
        for &lent in channels {
            if FileType::from_raw_mode(lent.status.st_mode) == FileType::Fifo {
                pipes.entry(lent.status.st_ino).or_default().push(lent);
            } else if let Some(object) = unused_socket(lent)? {
                self.add_open(lent, object);
            } else {
                connected.push(lent);
            }
        }
        pipes.values().try_for_each(|ends| self.add_pipe(ends))?;
        self.add_socket_pairs(&connected)
    }

    fn add_pipe(&mut self, ends: &[&Lent]) -> Result<(), Refusal> {
        let reader = ends.iter().find(|end| !end.flags.contains(OFlags::WRONLY));
        let has_writer = ends.iter().any(|end| end.flags.intersects(OFlags::WRONLY | OFlags::RDWR));
        if !(reader.is_some() && has_writer || has_hung_up(ends[0].file.as_fd())?) {
            return Err(Refusal::passing(
                format!("its descriptor {} is a pipe to another process", ends[0].number()),
                "in a wrapper script, redirect to a file or pipe into one `tee`; other filters go after `belay run`",
            ));
        }
        let capacity = pipe::fcntl_getpipe_size(&ends[0].file)?;
        let unread = reader.map(|reader| peek_pipe(reader.file.as_fd(), capacity)).transpose()?;
        let index = self.process.pipes.len();
        self.process.pipes.push(Pipe { capacity, unread: unread.unwrap_or_default() });
        ends.iter().for_each(|end| self.add_open(end, Object::Pipe { index }));
        Ok(())
    }

    fn add_socket_pairs(&mut self, sockets: &[&Lent]) -> Result<(), Refusal> {
        // The ends of a pair have no names, but an empty `bind` makes one up, and the other end
        // then tells it.
        let mut by_name = HashMap::new();
        for &lent in sockets {
            if sockopt::socket_domain(&lent.file)? != AddressFamily::UNIX {
                return Err(outside(lent));
            }
            let _ = net::bind(&lent.file, &SocketAddrUnix::new_unnamed());
            by_name.insert(net::getsockname(&lent.file)?, lent);
        }
        for &lent in sockets {
            let peer = net::getpeername(&lent.file).ok().flatten();
            let other = peer.and_then(|name| by_name.get(&name).copied());
            if other.is_none() && !has_hung_up(lent.file.as_fd())? {
                return Err(outside(lent));
            }
            if other.is_some_and(|other| other.number() < lent.number()) {
                continue;
            }
            let kind = sockopt::socket_type(&lent.file)?;
            let mut pair = SocketPair { kind: kind.as_raw(), unread: Default::default() };
            for (end, lent) in [lent].into_iter().chain(other).enumerate() {
                pair.unread[end] = peek_socket(lent.file.as_fd(), kind)?;
                let index = self.process.socket_pairs.len();
                self.add_open(lent, Object::SocketPair { index, end });
            }
            self.process.socket_pairs.push(pair);
        }
        Ok(())
    }
}

/// A socket that is neither bound nor connected, such as one kept for `ioctl`s.
fn unused_socket(lent: &Lent) -> io::Result<Option<Object>> {
    let name = net::getsockname(&lent.file)?;
    let is_unbound = SocketAddr::try_from(name.clone()).is_ok_and(|address| address.port() == 0)
        || SocketAddrUnix::try_from(name).is_ok_and(|address| address.is_unnamed());
    if !is_unbound || net::getpeername(&lent.file).is_ok() {
        return Ok(None);
    }
    Ok(Some(Object::Socket {
        family: sockopt::socket_domain(&lent.file)?.as_raw(),
        kind: sockopt::socket_type(&lent.file)?.as_raw(),
        protocol: sockopt::socket_protocol(&lent.file)?.map_or(0, |known| known.as_raw().get()),
    }))
}

fn outside(lent: &Lent) -> Refusal {
    let address = net::getpeername(&lent.file).ok().flatten().map(|peer| ("connected to", peer));
    let address = address.or_else(|| Some(("bound to", net::getsockname(&lent.file).ok()?)));
    let detail = address.map(|(how, address)| format!(" {how} {address:?}")).unwrap_or_default();
    Refusal::lasting(
        format!(
            "its descriptor {} is a socket{detail}, which leads outside the rank",
            lent.number()
        ),
        "checkpoints go on once the program has closed it",
    )
}

fn has_hung_up(channel: BorrowedFd<'_>) -> io::Result<bool> {
    let mut entries = [PollFd::new(&channel, PollFlags::empty())];
    poll(&mut entries, Some(&Timespec::default()))?;
    Ok(entries[0].revents().intersects(PollFlags::HUP | PollFlags::ERR))
}

fn peek_pipe(reader: BorrowedFd<'_>, capacity: usize) -> io::Result<Vec<u8>> {
    let count = rustix::io::ioctl_fionread(reader)?;
    let mut unread = vec![0; crate::size(count)];
    if count > 0 {
        let (copy, feed) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        pipe::fcntl_setpipe_size(&feed, capacity)?;
        pipe::tee(reader, &feed, unread.len(), SpliceFlags::NONBLOCK)?;
        drop(feed);
        File::from(copy).read_exact(&mut unread)?;
    }
    Ok(unread)
}

fn peek_socket(socket: BorrowedFd<'_>, kind: SocketType) -> io::Result<Vec<Vec<u8>>> {
    let mut messages = Vec::new();
    if kind == SocketType::STREAM && rustix::io::ioctl_fionread(socket)? == 0 {
        return Ok(messages);
    }
    let mut buffer = vec![0; MESSAGE_BYTES];
    set_peek_offset(socket, 0)?;
    let outcome = loop {
        match net::recv(socket, &mut buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::AGAIN) => break Ok(messages),
            Ok((count, _)) => messages.push(buffer[..count].to_vec()),
            Err(error) => break Err(error.into()),
        }
    };
    set_peek_offset(socket, -1)?;
    outcome
}

/// From zero, each peek goes on where the last ended; -1 switches that off.
fn set_peek_offset(socket: BorrowedFd<'_>, offset: i32) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let (number, value) = (socket.as_raw_fd(), (&raw const offset).cast());
    // SAFETY: the option takes the four bytes of an integer.
    match unsafe { libc::setsockopt(number, libc::SOL_SOCKET, libc::SO_PEEK_OFF, value, 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
