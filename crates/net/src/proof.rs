//! The handshake. Its messages have fixed sizes and are only ever compared.
//!
//! The caller knocks with a nonce and a tag, the door answers with its own, and the caller
//! confirms the door's nonce, so that a recorded knock is of no use.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use belay_control::node::Secret;
use belay_control::system::random;

type Nonce = [u8; 32];

/// A nonce and a tag.
pub const KNOCK_BYTES: usize = 64;

#[derive(Clone, Copy)]
enum Step {
    Knock,
    Answer,
    Confirmation,
}

/// Good for one door of one job.
#[derive(Clone, Copy)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &Secret, door: u64) -> Self {
        Self(blake3::keyed_hash(secret, &door.to_le_bytes()).into())
    }

    /// Comparing the result takes constant time.
    fn tag(&self, step: Step, nonces: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&[step as u8]);
        nonces.iter().for_each(|nonce| _ = hasher.update(nonce));
        hasher.finalize()
    }

    pub fn call(&self, mut socket: &TcpStream) -> io::Result<()> {
        let ours: Nonce = random()?;
        socket.write_all(&[ours, self.tag(Step::Knock, &[&ours]).into()].concat())?;
        let mut answer = [0; KNOCK_BYTES];
        socket.read_exact(&mut answer)?;
        let (theirs, tag) = answer.split_at(ours.len());
        require(self.tag(Step::Answer, &[&ours, theirs]) == *tag)?;
        socket.write_all(self.tag(Step::Confirmation, &[&ours, theirs]).as_bytes())
    }

    pub fn accepts(&self, knock: &[u8; KNOCK_BYTES]) -> bool {
        let (nonce, tag) = knock.split_at(size_of::<Nonce>());
        self.tag(Step::Knock, &[nonce]) == *tag
    }

    pub fn answer(&self, mut socket: &TcpStream, knock: &[u8; KNOCK_BYTES]) -> io::Result<()> {
        let ours: Nonce = random()?;
        let nonces = [&knock[..ours.len()], &ours];
        socket.write_all(&[ours, self.tag(Step::Answer, &nonces).into()].concat())?;
        let mut confirmation = [0; blake3::OUT_LEN];
        socket.read_exact(&mut confirmation)?;
        require(self.tag(Step::Confirmation, &nonces) == confirmation)
    }
}

fn require(is_proved: bool) -> io::Result<()> {
    is_proved.then_some(()).ok_or_else(|| io::Error::other("it does not know the job's secret"))
}
