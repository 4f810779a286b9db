//! Calls a door, by the best route that works.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::node::Secret;
use rustix::net::sockopt;

use crate::proof::Key;
use crate::{Address, interfaces};

/// How long one route gets before the next is tried. It doubles with each round.
const FIRST_TRY: Duration = Duration::from_millis(250);
const LONGEST_TRY: Duration = Duration::from_secs(1);
const ROUND_PAUSE: Duration = Duration::from_millis(50);
const KEEPALIVE: Duration = Duration::from_secs(1);

/// The route that last led to each door.
static PROVEN: Mutex<BTreeMap<u64, IpAddr>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub struct Patience {
    /// For the far kernel, which answers however busy its node is.
    pub connection: Duration,
    /// For the far process, while its kernel goes on answering.
    pub answer: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The node is there, and the door is not.
    #[error("nothing listens at {0}")]
    Closed(SocketAddr),
    #[error("no route leads there (tried {tried:?}): {last}")]
    Unreachable { tried: Vec<SocketAddr>, last: io::Error },
}

/// Gives a socket that blocks, has no timeouts, and has `TCP_NODELAY` set.
pub fn dial(
    address: &Address,
    secret: &Secret,
    patience: Patience,
) -> Result<TcpStream, DialError> {
    let proven = || PROVEN.lock().unwrap_or_else(PoisonError::into_inner);
    let known = proven().get(&address.identity).copied();
    let mut routes =
        interfaces::routes(&interfaces::local().unwrap_or_default(), &address.interfaces);
    routes.sort_by_key(|&ip| Some(ip) != known);
    let tried: Vec<_> = routes.iter().map(|&ip| SocketAddr::new(ip, address.port)).collect();
    let (key, started) = (Key::new(secret, address.identity), Instant::now());
    let mut limit = FIRST_TRY;
    loop {
        let (mut refusals, mut last) = (0, io::Error::from(ErrorKind::AddrNotAvailable));
        for &route in &tried {
            match call(route, key, limit, patience) {
                Ok(socket) => {
                    proven().insert(address.identity, route.ip());
                    return Ok(socket);
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    refusals += 1;
                    if refusals == tried.len() || Some(route.ip()) == known {
                        return Err(DialError::Closed(route));
                    }
                    last = error;
                }
                Err(error) => last = error,
            }
        }
        let left = patience.connection.saturating_sub(started.elapsed());
        if left <= ROUND_PAUSE {
            return Err(DialError::Unreachable { tried, last });
        }
        thread::sleep(ROUND_PAUSE);
        limit = (2 * limit).min(LONGEST_TRY).min(left);
    }
}

fn call(route: SocketAddr, key: Key, limit: Duration, patience: Patience) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&route, limit)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(patience.answer))?;
    expect_kernel(&socket, Some(patience.connection))?;
    key.call(&socket)?;
    expect_kernel(&socket, None)?;
    socket.set_read_timeout(None)?;
    Ok(socket)
}

/// Has the connection fail once the far kernel has been silent for `limit`, even while it is idle.
pub fn expect_kernel(socket: &TcpStream, limit: Option<Duration>) -> io::Result<()> {
    let milliseconds = limit.map_or(0, |it| u32::try_from(it.as_millis()).unwrap_or(u32::MAX));
    sockopt::set_tcp_user_timeout(socket, milliseconds)?;
    sockopt::set_tcp_keepidle(socket, 2 * KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE)?;
    Ok(sockopt::set_socket_keepalive(socket, limit.is_some())?)
}
