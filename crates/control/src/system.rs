//! What several crates ask of the kernel.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Fit for secrets.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests this small are never cut short.
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    Ok(bytes)
}
