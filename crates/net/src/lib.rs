//! TCP connections whose two ends have proved the job's secret.
//!
//! A [`Door`] listens and publishes an [`Address`]; [`dial`] picks the best route to it. What
//! follows the proof is neither encrypted nor signed.

#![forbid(unsafe_code)]

mod dial;
mod door;
mod interfaces;
mod proof;

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

pub use dial::{DialError, Patience, dial, expect_kernel};
pub use door::{Door, Reach};
pub use interfaces::INTERFACES_VARIABLE;

/// Where a door is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// Random, so that a route which leads to another of the job's doors is seen to be wrong.
    identity: u64,
    port: u16,
    /// Empty for a door that listens on loopback.
    interfaces: Vec<interfaces::Interface>,
}

impl Address {
    /// Of this door's addresses, the one that the first of `callers` on another host tries first.
    pub fn best_for<'a>(&self, callers: impl IntoIterator<Item = &'a Self>) -> IpAddr {
        let routes =
            callers.into_iter().map(|it| interfaces::routes(&it.interfaces, &self.interfaces));
        routes.flatten().find(|ip| !ip.is_loopback()).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }
}

#[cfg(test)]
mod tests;
