//! How other threads get work done on the thread that owns the [`Node`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

use crate::node::Node;

pub type Letter = Box<dyn FnOnce(&mut Node<'_>) + Send>;

#[derive(Clone)]
pub struct Mailbox {
    letters: mpsc::Sender<Letter>,
    bell: Arc<OwnedFd>,
}

pub struct Inbox {
    letters: mpsc::Receiver<Letter>,
    bell: Arc<OwnedFd>,
}

pub fn new() -> io::Result<(Mailbox, Inbox)> {
    let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Mailbox { letters: sender, bell: bell.clone() }, Inbox { letters: receiver, bell }))
}

impl Mailbox {
    pub fn post(&self, letter: impl FnOnce(&mut Node<'_>) + Send + 'static) {
        // Both fail only while the agent is exiting.
        let _ = self.letters.send(Box::new(letter));
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }
}

impl Inbox {
    pub fn take_all(&self) -> Vec<Letter> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.letters.try_iter().collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
