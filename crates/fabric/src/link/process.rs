//! Copies between this process's memory and another's.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use belay_protocol::{Address, Refused};
use rustix::time::{ClockId, clock_gettime};

/// Only this process, in this incarnation, holds this value at this address.
static PROOF: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub struct Identity {
    pub pid: u32,
    pub proof: u64,
    pub proof_address: Address,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// The real process id: the C library's `getpid` is made to stay the same across restores.
pub fn own_pid() -> u32 {
    rustix::process::getpid().as_raw_pid().cast_unsigned()
}

pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub fn introduce(proof: u64) -> Identity {
    PROOF.store(proof, Ordering::Relaxed);
    Identity { pid: own_pid(), proof, proof_address: PROOF.as_ptr().expose_provenance() }
}

impl Identity {
    /// Checks that the process id has not passed to a stranger since its owner died.
    pub fn verify(self) -> Result<(), Refused> {
        let mut found = !self.proof;
        let here = (&raw mut found).expose_provenance();
        // SAFETY: `found` has room for the word.
        unsafe { self.copy(Direction::Read, here, self.proof_address, size_of::<u64>())? };
        if found == self.proof { Ok(()) } else { Err(Refused) }
    }

    /// # Safety
    /// The `length` bytes at `here` may be read or written, as `direction` needs.
    pub unsafe fn copy(
        self,
        direction: Direction,
        here: Address,
        there: Address,
        length: usize,
    ) -> Result<(), Refused> {
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        let mut done = 0;
        // The kernel copies at most 2 GiB a call.
        while done < length {
            let rest =
                |start| libc::iovec { iov_base: (start + done) as _, iov_len: length - done };
            // SAFETY: the caller vouches for the local range, and the kernel checks the other.
            let copied =
                unsafe { call(self.pid.cast_signed(), &rest(here), 1, &rest(there), 1, 0) };
            done += usize::try_from(copied).ok().filter(|copied| *copied > 0).ok_or(Refused)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_proof_is_a_stranger() {
        let proof = 7;
        let me = Identity { pid: own_pid(), proof, proof_address: (&raw const proof).addr() };
        assert_eq!(me.verify(), Ok(()));
        assert_eq!(Identity { proof: 8, ..me }.verify(), Err(Refused));
        assert_eq!(Identity { proof_address: 0, ..me }.verify(), Err(Refused));
    }
}
