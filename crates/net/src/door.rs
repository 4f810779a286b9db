//! A listener that lets in only the job's own.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use belay_control::node::Secret;
use belay_control::system;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use crate::proof::{KNOCK_BYTES, Key};
use crate::{Address, interfaces};

/// Beyond this many connections that have yet to knock, the oldest is dropped. A true caller
/// knocks at once, and calls again if it was dropped all the same.
const MAX_STRANGERS: usize = 64;
/// How long a caller that has knocked may take to confirm.
const CONFIRMATION_LIMIT: Duration = Duration::from_secs(120);
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Loopback,
    Network,
}

impl Reach {
    /// What the doors of nodes on these hosts need, as judged on one of them.
    pub fn among<'a>(hosts: impl IntoIterator<Item = &'a str>) -> Self {
        let (own, hosts) = (system::host_name(), Vec::from_iter(hosts));
        let is_here = |host: &&str| {
            *host == own
                || *host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        if hosts.len() == 1 || hosts.iter().all(is_here) { Self::Loopback } else { Self::Network }
    }
}

/// Listens until it is dropped.
pub struct Door {
    listener: Arc<TcpListener>,
    address: Address,
}

struct Stranger {
    socket: TcpStream,
    knock: [u8; KNOCK_BYTES],
    length: usize,
}

impl Door {
    /// Calls `welcome` on a new thread for each caller that has proved the secret. The socket
    /// blocks, has no timeouts, and has `TCP_NODELAY` set.
    pub fn open(
        secret: &Secret,
        reach: Reach,
        welcome: impl Fn(TcpStream) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let interfaces = if reach == Reach::Network { interfaces::local()? } else { Vec::new() };
        let listener = match reach {
            Reach::Loopback => TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?,
            // Such a socket takes IPv4 too.
            _ if interfaces.iter().any(|it| it.ip.is_ipv6()) => {
                TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0))?
            }
            _ => TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?,
        };
        net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let (identity, port) =
            (u64::from_le_bytes(system::random()?), listener.local_addr()?.port());
        let (key, listener) = (Key::new(secret, identity), Arc::new(listener));
        let watched = listener.clone();
        thread::Builder::new().spawn(move || watch(&watched, key, &Arc::new(welcome)))?;
        Ok(Self { listener, address: Address { identity, port, interfaces } })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // This wakes the thread, whose `accept` then fails.
        let _ = net::shutdown(&*self.listener, Shutdown::Read);
    }
}

fn watch(
    listener: &TcpListener,
    key: Key,
    welcome: &Arc<impl Fn(TcpStream) + Send + Sync + 'static>,
) {
    let mut strangers = VecDeque::<Stranger>::new();
    loop {
        let sockets = strangers.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN));
        let mut entries: Vec<_> = sockets.chain([PollFd::new(listener, PollFlags::IN)]).collect();
        let _ = poll(&mut entries, None);
        let has_spoken: Vec<_> = entries.iter().map(|it| !it.revents().is_empty()).collect();
        for (mut stranger, has_spoken) in std::mem::take(&mut strangers).into_iter().zip(has_spoken)
        {
            if has_spoken {
                match stranger.socket.read(&mut stranger.knock[stranger.length..]) {
                    Ok(count @ 1..) => stranger.length += count,
                    _ => continue,
                }
            }
            if stranger.length < KNOCK_BYTES {
                strangers.push_back(stranger);
            } else if key.accepts(&stranger.knock) {
                let welcome = welcome.clone();
                let _ = thread::Builder::new().spawn(move || admit(stranger, key).map(&*welcome));
            }
        }
        match listener.accept() {
            Ok((socket, _)) => {
                strangers.drain(..(strangers.len() + 1).saturating_sub(MAX_STRANGERS));
                strangers.push_back(Stranger { socket, knock: [0; KNOCK_BYTES], length: 0 });
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => return,
            Err(_) => thread::sleep(OUT_OF_DESCRIPTORS_PAUSE),
        }
    }
}

fn admit(Stranger { socket, knock, .. }: Stranger, key: Key) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(CONFIRMATION_LIMIT))?;
    key.answer(&socket, &knock)?;
    socket.set_read_timeout(None)?;
    Ok(socket)
}
