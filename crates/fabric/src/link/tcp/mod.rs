//! A rank's connections, which its agent makes and hands over the line: each a TCP socket, or else
//! a stream of the [offload link](super::offload).

mod socket;
mod watch;

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use belay_control::line::{Answer, Dial, Edition, MESSAGE_BYTES};
use belay_control::packet;
use belay_protocol::{Epoch, Peer, Region};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::socket::Break;
pub use self::watch::{Source, Watch};
use super::offload::dock::Dock;
use super::offload::{Mooring, Offload};

/// Each connection beyond this many raises the limit on open files, so the program keeps its share.
const FREE_CONNECTIONS: usize = 64;

#[derive(Default)]
pub struct Sockets {
    /// Absent while all peers share this node's memory.
    watch: Option<Watch>,
    pub offload: Offload,
    connections: Vec<Connection>,
    /// The peers whose calls the line has had no room for.
    to_dial: VecDeque<Peer>,
    broken: Vec<(Peer, Break)>,
    open: usize,
    most_open: usize,
}

#[derive(Default)]
struct Connection {
    socket: Option<OwnedFd>,
    edition: Edition,
    is_dialling: bool,
}

/// What the engine must be told.
pub enum Change {
    Connected(Peer),
    Disconnected { peer: Peer, by_peer: bool },
    Departed(Peer, Epoch),
}

impl Sockets {
    pub fn new(ranks: usize) -> Self {
        let connections = std::iter::repeat_with(Connection::default).take(ranks).collect();
        Self { connections, ..Self::default() }
    }

    /// The old descriptors are not in an image, so they are not closed. Does not allocate.
    pub fn rewire(&mut self, line: Option<OwnedFd>) -> Result<(), Errno> {
        std::mem::forget(self.watch.take());
        self.connections.iter_mut().map(std::mem::take).for_each(std::mem::forget);
        self.offload.rewire();
        self.to_dial.clear();
        self.broken.clear();
        self.open = 0;
        self.watch = line.map(Watch::new).transpose()?;
        Ok(())
    }

    #[inline]
    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    pub fn open(&self) -> usize {
        self.open
    }

    pub fn owns(&self, descriptor: RawFd) -> bool {
        let sockets = self.connections.iter().flat_map(|connection| &connection.socket);
        let others =
            self.watch.iter().flat_map(Watch::descriptors).chain(self.offload.descriptors());
        others.chain(sockets).any(|own| own.as_raw_fd() == descriptor)
    }

    pub fn dial(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.connections[peer].is_dialling, true) {
            self.to_dial.push_back(peer);
            self.place_calls();
        }
    }

    pub fn place_calls(&mut self) {
        let Some(watch) = &self.watch else { return };
        while let Some(&peer) = self.to_dial.front() {
            let after = self.connections[peer].edition.max(self.offload.edition(peer));
            let dial = Dial { peer: u32::try_from(peer).expect("it is a rank"), after };
            if packet::send(watch.line(), &mut [0; MESSAGE_BYTES], &dial, &[]).is_err() {
                return;
            }
            self.to_dial.pop_front();
        }
    }

    #[inline]
    pub fn transmit(&mut self, peer: Peer, parts: &[Region]) -> usize {
        if self.offload.is_used() {
            return self.offload.transmit(peer, parts);
        }
        self.use_socket(peer, |socket| socket::transmit(socket, parts))
    }

    #[inline]
    pub fn collect(&mut self, peer: Peer, parts: &[Region]) -> usize {
        if self.offload.is_used() {
            return self.offload.collect(peer, parts);
        }
        self.use_socket(peer, |socket| socket::collect(socket, parts))
    }

    /// Finds out without reading whether the connection has broken.
    pub fn examine(&mut self, peer: Peer) {
        self.use_socket(peer, |socket| socket::examine(socket).map(|()| 0));
    }

    #[inline(always)]
    fn use_socket(
        &mut self,
        peer: Peer,
        action: impl FnOnce(&OwnedFd) -> Result<usize, Break>,
    ) -> usize {
        let Some(socket) = &self.connections[peer].socket else { return 0 };
        action(socket).unwrap_or_else(|how| {
            self.hang_up(peer);
            self.broken.push((peer, how));
            0
        })
    }

    fn hang_up(&mut self, peer: Peer) {
        if let (Some(socket), Some(watch)) = (self.connections[peer].socket.take(), &self.watch) {
            watch.remove(&socket);
            socket::close(socket);
            self.open -= 1;
        }
    }

    /// The next break that has been noticed and then, with `asks_line`, the agent's next answer.
    #[inline]
    pub fn next_change(&mut self, asks_line: bool) -> Option<Change> {
        match self.broken.pop() {
            Some((peer, how)) => Some(Change::Disconnected { peer, by_peer: how == Break::ByPeer }),
            None => self.next_of_offload().or_else(|| asks_line.then(|| self.next_answer())?),
        }
    }

    #[inline]
    fn next_of_offload(&mut self) -> Option<Change> {
        let change = self.offload.next_change()?;
        if let Change::Connected(peer) = change {
            self.connections[peer].is_dialling = false;
        }
        Some(change)
    }

    fn next_answer(&mut self) -> Option<Change> {
        loop {
            let (line, mut attached) = (self.watch.as_ref()?.line(), [None, None, None]);
            let mut places = attached.iter_mut();
            let keep = |descriptor| places.next().map_or((), |place| *place = Some(descriptor));
            let answer = packet::receive(line, &mut [0; MESSAGE_BYTES], keep);
            let [socket, bell, alarm] = attached;
            match answer {
                Ok(Answer::Offloaded { berths, place }) => {
                    self.moor(socket?, [berths, place].map(|it| it as usize), bell?, alarm?);
                }
                Ok(Answer::Connected { peer, edition }) if self.offload.is_used() => {
                    self.offload.adopt(peer as usize, edition);
                    if let Some(change) = self.next_of_offload() {
                        return Some(change);
                    }
                }
                Ok(Answer::Departed { peer, epoch }) => {
                    self.connections[peer as usize].is_dialling = false;
                    return Some(Change::Departed(peer as usize, epoch));
                }
                Ok(Answer::Connected { peer, edition }) => {
                    if self.adopt(peer as usize, edition, socket?) {
                        return Some(Change::Connected(peer as usize));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                // The socket is lost, so the peer sees it closed and dials again.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                    if !allow_another_descriptor() {
                        crate::give_up(format_args!(
                            "a rank has no descriptor left for a connection to another rank\n\
                             hint: raise the hard limit on open files (`ulimit -Hn`)"
                        ));
                    }
                }
                // The agent has gone, and this process is about to.
                Err(_) => return None,
            }
        }
    }

    fn moor(&mut self, dock: OwnedFd, [berths, place]: [usize; 2], bell: OwnedFd, alarm: OwnedFd) {
        let watched = self.watch.iter().try_for_each(|watch| watch.add_alarm(&alarm));
        match watched.and_then(|()| Dock::map(dock, berths)) {
            Ok(dock) => {
                self.offload.moor(Mooring::new(dock, place, bell, alarm), self.connections.len())
            }
            Err(error) => crate::give_up(format_args!(
                "a rank cannot map the buffers of the offload link: {error}\n\
                 hint: raise `ulimit -v`, or use `--link tcp`"
            )),
        }
    }

    /// Says whether the connection is the pair's latest.
    fn adopt(&mut self, peer: Peer, edition: Edition, socket: OwnedFd) -> bool {
        if edition <= self.connections[peer].edition {
            return false;
        }
        self.hang_up(peer);
        if let Some(Err(error)) = self.watch.as_ref().map(|watch| watch.add(&socket, peer)) {
            crate::give_up(format_args!(
                "a rank cannot watch its connection to rank {peer}: {error}\n\
                 hint: free some memory, or raise fs.epoll.max_user_watches"
            ));
        }
        self.connections[peer] = Connection { socket: Some(socket), edition, is_dialling: false };
        self.open += 1;
        if self.open > self.most_open.max(FREE_CONNECTIONS) {
            self.most_open = self.open;
            allow_another_descriptor();
        }
        true
    }
}

fn allow_another_descriptor() -> bool {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|it| it + 1), ..limit }).is_ok()
}
