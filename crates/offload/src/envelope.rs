//! What the agents write in the head of every message.

use belay_control::Rank;
use belay_control::node::Secret;
use belay_fabric::dock::{ENVELOPE_BYTES, HEAD_BYTES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::routes::Terms;

const PASS_BYTES: usize = 16;

/// Opens every message to one endpoint. It takes the job's secret to make, and is of no use with
/// another endpoint or in another incarnation.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Pass([u8; PASS_BYTES]);

impl Pass {
    /// `identity` is the endpoint's, and random.
    pub fn new(secret: &Secret, identity: u64) -> Self {
        let (mut pass, mut hasher) = ([0; PASS_BYTES], blake3::Hasher::new_keyed(secret));
        hasher.update(b"the pass to an offload endpoint").update(&identity.to_le_bytes());
        hasher.finalize_xof().fill(&mut pass);
        Self(pass)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    pub pass: Pass,
    /// The sender's place in the seating.
    pub node: u32,
    pub terms: Terms,
    pub from: Rank,
    pub to: Rank,
    /// One of the constants below.
    pub contents: u32,
}

const _: () = assert!(size_of::<Envelope>() == ENVELOPE_BYTES);

impl Envelope {
    /// Only the terms count.
    pub const NOTHING: u32 = 0;
    pub const MESSAGE: u32 = 1;
    /// The process of rank `from` has ended.
    pub const END: u32 = 2;

    /// Looks at nothing else unless the message has the `pass`, which it compares in constant time.
    pub fn open(message: &[u8], pass: Pass) -> Option<Self> {
        let shown = u128::from_ne_bytes(*message.first_chunk()?);
        let is_admitted = shown == u128::from_ne_bytes(pass.0) && message.len() >= HEAD_BYTES;
        Some(Self::read_from_prefix(is_admitted.then_some(message)?).ok()?.0)
    }

    pub fn write(&self, message: &mut [u8]) {
        message[..ENVELOPE_BYTES].copy_from_slice(self.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_a_whole_message_for_this_job_and_endpoint_is_opened() {
        let (pass, mut message) = (Pass::new(&[1; 32], 7), [0; HEAD_BYTES]);
        Envelope { pass, from: 5, ..Envelope::new_zeroed() }.write(&mut message);
        assert_eq!(Envelope::open(&message, pass).unwrap().from, 5);
        assert!(Envelope::open(&message, Pass::new(&[2; 32], 7)).is_none());
        assert!(Envelope::open(&message, Pass::new(&[1; 32], 8)).is_none());
        assert!((0..HEAD_BYTES).all(|length| Envelope::open(&message[..length], pass).is_none()));
    }
}
