//! A stream of messages between two controllers that outlives its TCP connections.
//!
//! Each end keeps what the other has not confirmed, and sends it again on a new connection. So
//! little is in flight that the far kernel always has room, even for a stopped process. A
//! connection therefore times out only if that kernel is silent.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use belay_control::stream;
use rustix::net::{self, SendFlags, sockopt};
use serde::Serialize;

/// How long the far kernel may leave a connection unanswered.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);
const WINDOW_BYTES: usize = 32 << 10;
const CONFIRM_BYTES: usize = WINDOW_BYTES / 4;
/// Marks a frame that confirms so many bytes, rather than carrying them.
const CONFIRMATION: u32 = 1 << 31;

/// The sending half. Sending never blocks.
#[derive(Clone, Default)]
pub struct Link(Arc<Mutex<Outgoing>>);

#[derive(Default)]
struct Outgoing {
    socket: Option<Arc<TcpStream>>,
    connected_at: Option<Instant>,
    unconfirmed: VecDeque<u8>,
    /// How much of that is on the present connection.
    in_flight: usize,
    confirmed: u64,
    is_closed: bool,
}

impl Outgoing {
    fn write_frame(&mut self, flag: u32, length: usize, bytes: &[u8]) {
        let Some(socket) = &self.socket else { return };
        let header = flag | u32::try_from(length).expect("it is within the window");
        let frame = [&header.to_le_bytes(), bytes].concat();
        if net::send(socket, &frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) != Ok(frame.len()) {
            self.disconnect();
        }
    }

    fn pump(&mut self) {
        let end = self.unconfirmed.len().min(WINDOW_BYTES);
        if self.in_flight < end && self.socket.is_some() {
            let bytes: Vec<_> = self.unconfirmed.range(self.in_flight..end).copied().collect();
            self.in_flight = end;
            self.write_frame(0, bytes.len(), &bytes);
        }
    }

    fn confirm(&mut self, bytes: usize) {
        self.unconfirmed.drain(..bytes.min(self.unconfirmed.len()));
        self.in_flight = self.in_flight.saturating_sub(bytes);
        self.confirmed += bytes as u64;
    }

    /// Wakes the reader. The far end sees a reset, since an orderly close means a farewell.
    fn disconnect(&mut self) {
        if let Some(socket) = self.socket.take() {
            let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Read);
        }
    }
}

impl Link {
    fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, message: &impl Serialize) {
        let mut outgoing = self.outgoing();
        stream::send(&mut outgoing.unconfirmed, message).expect("it is plain data");
        outgoing.pump();
    }

    pub fn backlog_bytes(&self) -> usize {
        self.outgoing().unconfirmed.len()
    }

    /// Gives up the present connection for a new one.
    pub fn disconnect(&self) {
        self.outgoing().disconnect();
    }

    pub fn close(&self) {
        let mut outgoing = self.outgoing();
        outgoing.is_closed = true;
        outgoing.socket.take().map(|socket| socket.shutdown(Shutdown::Both));
    }

    pub fn is_closed(&self) -> bool {
        self.outgoing().is_closed
    }
}

/// All of one controller's links.
#[derive(Clone, Default)]
pub struct Links(Arc<Mutex<Vec<Link>>>);

impl Links {
    pub fn add(&self) -> Link {
        let (link, mut all) = (Link::default(), self.all());
        all.retain(|link| !link.is_closed());
        all.push(link.clone());
        link
    }

    /// Whether one connection has lasted since then, which shows that this node is on the network.
    pub fn has_any_held_since(&self, then: Instant) -> bool {
        self.all().iter().map(Link::outgoing).any(|outgoing| {
            outgoing.socket.is_some() && outgoing.connected_at.is_some_and(|at| at <= then)
        })
    }

    fn all(&self) -> MutexGuard<'_, Vec<Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Why a connection is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    First,
    Broken,
    /// The far end has closed the last one.
    HungUp,
}

/// The receiving half, which gets its connections from `connect`, and fails only if that does.
pub struct Incoming<F> {
    link: Link,
    connect: F,
    socket: Option<BufReader<TcpStream>>,
    need: Need,
    frame_left: usize,
    received: u64,
    unconfirmed: usize,
}

impl<F: FnMut(Need) -> io::Result<TcpStream>> Incoming<F> {
    pub fn new(link: Link, connect: F) -> Self {
        let need = Need::First;
        Self { link, connect, socket: None, need, frame_left: 0, received: 0, unconfirmed: 0 }
    }

    /// Each end says how much it has had.
    fn resume(&mut self, mut socket: TcpStream) -> io::Result<()> {
        belay_net::expect_kernel(&socket, Some(SILENCE_LIMIT))?;
        sockopt::set_socket_send_buffer_size(&socket, 4 * WINDOW_BYTES)?;
        stream::send(&mut socket, &self.received)?;
        let theirs: u64 = stream::receive(&mut socket)?;
        let mut outgoing = self.link.outgoing();
        let news = theirs.saturating_sub(outgoing.confirmed);
        outgoing.confirm(usize::try_from(news).map_err(io::Error::other)?);
        (outgoing.socket, outgoing.in_flight) = (Some(Arc::new(socket.try_clone()?)), 0);
        outgoing.connected_at = Some(Instant::now());
        outgoing.pump();
        (self.socket, self.frame_left, self.unconfirmed) = (Some(BufReader::new(socket)), 0, 0);
        Ok(())
    }

    fn read_connected(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = self.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        while self.frame_left == 0 {
            let mut header = [0; 4];
            socket.read_exact(&mut header)?;
            let header = u32::from_le_bytes(header);
            let length = (header & !CONFIRMATION) as usize;
            if header & CONFIRMATION == 0 {
                self.frame_left = length;
            } else {
                let mut outgoing = self.link.outgoing();
                outgoing.confirm(length);
                outgoing.pump();
            }
        }
        let count = buffer.len().min(self.frame_left);
        socket.read_exact(&mut buffer[..count])?;
        self.frame_left -= count;
        self.received += count as u64;
        self.unconfirmed += count;
        if self.unconfirmed >= CONFIRM_BYTES {
            let bytes = std::mem::take(&mut self.unconfirmed);
            self.link.outgoing().write_frame(CONFIRMATION, bytes, &[]);
        }
        Ok(count)
    }
}

impl<F: FnMut(Need) -> io::Result<TcpStream>> Read for Incoming<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.link.is_closed() {
                // It may have been closed while it was connecting.
                self.link.close();
                return Ok(0);
            }
            if self.socket.is_none() {
                let socket = (self.connect)(self.need)?;
                let _ = self.resume(socket);
                self.need = Need::Broken;
                continue;
            }
            match self.read_connected(buffer) {
                Ok(count) => return Ok(count),
                Err(error) => {
                    let mut outgoing = self.link.outgoing();
                    if error.kind() == io::ErrorKind::UnexpectedEof && outgoing.socket.is_some() {
                        self.need = Need::HungUp;
                    }
                    outgoing.disconnect();
                    self.socket = None;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};
    use std::thread;

    use super::*;

    #[test]
    fn every_message_arrives_once_and_in_order_however_often_the_connection_breaks() {
        const COUNT: usize = 400;
        let message = |number: usize| vec![number; number * 7919 % 30_000];
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let (near, far) = (Link::default(), Link::default());
        let mut requests = Incoming::new(far.clone(), move |_| Ok(listener.accept()?.0));
        let echo = far.clone();
        thread::spawn(move || {
            while let Ok(message) = stream::receive::<Vec<usize>>(&mut requests) {
                echo.send(&message);
            }
        });
        let mut echoes = Incoming::new(near.clone(), |_| TcpStream::connect(address));
        (0..COUNT).for_each(|number| near.send(&message(number)));
        for number in 0..COUNT {
            assert_eq!(stream::receive::<Vec<usize>>(&mut echoes).unwrap(), message(number));
            match number % 10 {
                3 => near.disconnect(),
                7 => far.disconnect(),
                _ => {}
            }
        }
        assert!(near.backlog_bytes() <= WINDOW_BYTES);
    }
}
