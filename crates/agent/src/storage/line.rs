//! Reading and writing that can be called off, so that no halt waits for another node.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::node::Secret;
use belay_net::{Address, Patience};

/// How soon a wait notices that it has been called off.
pub const GLANCE: Duration = Duration::from_millis(20);
/// Longer than the supervisor takes to find a lost node, so that its halt comes first.
pub const KERNEL_PATIENCE: Duration = Duration::from_secs(15);
/// For an agent whose kernel answers. It may be swapping, or syncing a large image.
const AGENT_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn call_off(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> io::Result<()> {
        if self.0.load(Ordering::Relaxed) {
            return Err(io::Error::other("the copy was called off"));
        }
        Ok(())
    }
}

pub struct Cancellable<'a, R>(pub R, pub &'a Cancel);

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.1.check().and_then(|()| self.0.read(target))
    }
}

/// A connection between two agents.
pub struct Line {
    socket: TcpStream,
    cancel: Cancel,
    /// Tells the connection's errors from those of a disk at either end.
    pub is_broken: bool,
}

impl Line {
    pub fn new(socket: TcpStream, cancel: Cancel) -> io::Result<Self> {
        socket.set_read_timeout(Some(GLANCE))?;
        socket.set_write_timeout(Some(GLANCE))?;
        belay_net::expect_kernel(&socket, Some(AGENT_PATIENCE))?;
        Ok(Self { socket, cancel, is_broken: false })
    }

    pub fn dial(address: &Address, secret: Secret, cancel: &Cancel) -> io::Result<Self> {
        let (address, (sender, outcome)) = (address.clone(), mpsc::channel());
        let patience = Patience { connection: KERNEL_PATIENCE, answer: AGENT_PATIENCE };
        thread::Builder::new()
            .spawn(move || drop(sender.send(belay_net::dial(&address, &secret, patience))))?;
        loop {
            match outcome.recv_timeout(GLANCE) {
                Ok(socket) => return Self::new(socket.map_err(io::Error::other)?, cancel.clone()),
                Err(mpsc::RecvTimeoutError::Timeout) => cancel.check()?,
                Err(error) => return Err(io::Error::other(error)),
            }
        }
    }

    fn patiently(
        &mut self,
        mut transfer: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let started = Instant::now();
        let outcome = loop {
            self.cancel.check()?;
            match transfer(&self.socket) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => break Err(error),
                Err(_) if started.elapsed() > AGENT_PATIENCE => {
                    break Err(ErrorKind::TimedOut.into());
                }
                Err(_) => {}
                done => break done,
            }
        };
        self.is_broken = !matches!(outcome, Ok(1..));
        outcome
    }
}

impl Read for Line {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.read(target))
    }
}

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
