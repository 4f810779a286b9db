//! Makes the TCP connections between ranks, so that no rank listens or proves the secret.
//!
//! A rank asks over its [line](belay_control::line). Its agent dials the peer's agent, and each
//! hands its end to its rank. A door lasts for one incarnation, so no other's call gets in. Under
//! the offload link a call goes the same way, but the ranks get only its edition.

mod calling;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use belay_control::line::{Answer, Edition, MESSAGE_BYTES};
use belay_control::node::{Event, Secret};
use belay_control::seating::Seating;
use belay_control::{Epoch, NodeId, Rank, packet, stream};
use belay_net::{Address, Door, Reach};
use belay_offload::Running;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

/// A connection whose bytes go unacknowledged for this long is replaced, perhaps by another route.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// What the switchboard needs from its agent.
pub struct Charter {
    pub secret: Secret,
    pub seating: Seating,
    /// The epoch in which one of the node's ranks closed its last endpoint, if it has.
    pub closed_in: Box<dyn Fn(Rank) -> Option<Epoch> + Send + Sync>,
    pub tell: Box<dyn Fn(Event) + Send + Sync>,
}

pub struct Switchboard {
    exchange: Arc<Exchange>,
    door: Door,
    /// The ranks' ends, until they come for them. What is handed over meanwhile waits in there.
    unclaimed: BTreeMap<Rank, OwnedFd>,
    offload: Option<Running>,
}

struct Exchange {
    charter: Charter,
    lines: BTreeMap<Rank, Line>,
    is_over: AtomicBool,
    has_warned: AtomicBool,
}

struct Line {
    socket: OwnedFd,
    /// The latest connection to each peer that the rank has been given.
    editions: Mutex<HashMap<Rank, Edition>>,
    is_offloaded: AtomicBool,
}

/// What the dialling agent says first.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Call {
    from: Rank,
    to: Rank,
    edition: Edition,
}

/// What the other answers. After it, the connection is the ranks'.
#[derive(Serialize, Deserialize)]
enum Outcome {
    Connected,
    Departed(Epoch),
    /// The rank has been killed, and its caller will be.
    Dead,
}

impl Switchboard {
    pub fn open(charter: Charter, ranks: &[Rank], reach: Reach) -> io::Result<Self> {
        let (mut lines, mut unclaimed) = (BTreeMap::new(), BTreeMap::new());
        for &rank in ranks {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let (socket, theirs) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
            rustix::io::ioctl_fionbio(&theirs, true)?;
            let (editions, is_offloaded) = Default::default();
            lines.insert(rank, Line { socket, editions, is_offloaded });
            unclaimed.insert(rank, theirs);
        }
        let (is_over, has_warned) = Default::default();
        let exchange = Arc::new(Exchange { charter, lines, is_over, has_warned });
        let answering = exchange.clone();
        // The caller tries again after any error.
        let answer = move |socket| drop(answering.answer(socket));
        let door = Door::open(&exchange.charter.secret, reach, answer)?;
        Ok(Self { door, exchange, unclaimed, offload: None })
    }

    /// Before any rank of the job has been started.
    pub fn offload(&mut self, link: Running) -> io::Result<()> {
        let berths = self.exchange.lines.len().try_into().map_err(|_| Errno::RANGE)?;
        for (place, line) in (0..).zip(self.exchange.lines.values()) {
            line.is_offloaded.store(true, Ordering::Release);
            line.tell(Answer::Offloaded { berths, place }, &link.descriptors(place as usize))?;
        }
        self.offload = Some(link);
        Ok(())
    }

    pub fn is_offloaded(&self) -> bool {
        self.offload.is_some()
    }

    pub fn address(&self) -> &Address {
        self.door.address()
    }

    pub fn take_line(&mut self, rank: Rank) -> Option<OwnedFd> {
        self.unclaimed.remove(&rank)
    }

    /// Starts to serve the ranks' calls, which have waited in their lines until now.
    pub fn start(&self, doors: Vec<(NodeId, Address)>) -> io::Result<()> {
        let doors = Arc::new(BTreeMap::from_iter(doors));
        self.exchange.lines.keys().enumerate().try_for_each(|(place, &rank)| {
            let (exchange, doors) = (self.exchange.clone(), doors.clone());
            let farewell = self.offload.as_ref().map(|link| link.farewell(place));
            let serve = move || {
                exchange.serve(rank, &doors);
                farewell.map(|farewell| farewell())
            };
            thread::Builder::new().spawn(serve).map(drop)
        })
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.exchange.is_over.store(true, Ordering::Relaxed);
        for line in self.exchange.lines.values() {
            let _ = net::shutdown(&line.socket, Shutdown::Both);
        }
    }
}

impl Exchange {
    fn answer(&self, socket: TcpStream) -> io::Result<()> {
        let Call { from, to, edition } = stream::receive(&mut &socket)?;
        let line = self.lines.get(&to).ok_or(io::ErrorKind::NotFound)?;
        if line.has_hung_up() {
            let outcome = (self.charter.closed_in)(to).map_or(Outcome::Dead, Outcome::Departed);
            return stream::send(&mut &socket, &outcome);
        }
        // The rank writes as soon as it has the socket, so this must be in there first.
        stream::send(&mut &socket, &Outcome::Connected)?;
        line.hand_over(from, edition, &socket)
    }
}

impl Line {
    fn editions(&self) -> MutexGuard<'_, HashMap<Rank, Edition>> {
        crate::lock(&self.editions)
    }

    fn has_hung_up(&self) -> bool {
        crate::calls::has_hung_up(&self.socket)
    }

    fn tell(&self, answer: Answer, attached: &[BorrowedFd<'_>]) -> io::Result<()> {
        packet::send(&self.socket, &mut [0; MESSAGE_BYTES], &answer, attached)
    }

    fn hand_over(&self, peer: Rank, edition: Edition, socket: &TcpStream) -> io::Result<()> {
        let limit = u32::try_from(STALL_LIMIT.as_millis()).map_err(|_| Errno::RANGE)?;
        sockopt::set_tcp_user_timeout(socket, limit)?;
        avoid_pacing(socket);
        let attached = (!self.is_offloaded.load(Ordering::Acquire)).then(|| socket.as_fd());
        self.tell(Answer::Connected { peer, edition }, attached.as_slice())?;
        let mut editions = self.editions();
        let latest = editions.entry(peer).or_default();
        *latest = edition.max(*latest);
        Ok(())
    }
}

/// BBR spreads a burst out at the rate that it last measured, and messages come in bursts. Any
/// other choice of the site's stays. A user may always choose Reno.
fn avoid_pacing(socket: &TcpStream) {
    if sockopt::tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr")) {
        let _ =
            ["cubic", "reno"].iter().any(|name| sockopt::set_tcp_congestion(socket, name).is_ok());
    }
}
