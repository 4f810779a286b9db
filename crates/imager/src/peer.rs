use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use belay_control::packet;
use belay_control::parked::MESSAGE_BYTES;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The connection to a process that follows instructions.
pub struct Peer(pub OwnedFd);

impl Peer {
    pub fn tell(&self, message: &impl Serialize, attached: &[BorrowedFd<'_>]) -> io::Result<()> {
        packet::send(&self.0, &mut [0; MESSAGE_BYTES], message, attached)
    }

    pub fn hear<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut attached = Vec::new();
        let message = packet::receive(&self.0, &mut [0; MESSAGE_BYTES], |one| attached.push(one))?;
        Ok((message, attached))
    }
}
