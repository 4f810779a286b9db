//! A node's network interfaces, and which of another's to call.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};
use std::{env, fs, io};

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

/// The only interfaces to offer, as in `ib0,eth1`.
pub const INTERFACES_VARIABLE: &str = "BELAY_INTERFACES";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub ip: IpAddr,
    prefix_bits: u8,
    /// Zero if the driver does not say.
    megabits: u32,
}

impl Interface {
    fn is_beside(&self, other: &Self) -> bool {
        let differing = match (self.ip, other.ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        differing >= self.prefix_bits.into()
    }
}

pub fn local() -> io::Result<Vec<Interface>> {
    let wanted = env::var(INTERFACES_VARIABLE).ok().filter(|names| !names.is_empty());
    let mut found = if_addrs::get_if_addrs()?;
    found.retain(|it| !it.is_loopback() && !it.is_link_local());
    if let Some(names) = wanted {
        found.retain(|it| names.split(',').any(|name| name.trim() == it.name));
        if found.is_empty() {
            let cause = format!("{INTERFACES_VARIABLE}={names} names no interface with an address");
            return Err(io::Error::other(cause));
        }
    }
    let describe = |it: if_addrs::Interface| {
        let speed = fs::read_to_string(format!("/sys/class/net/{}/speed", it.name));
        Interface {
            ip: it.ip(),
            prefix_bits: match &it.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            },
            megabits: speed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0),
        }
    };
    Ok(found.into_iter().map(describe).collect())
}

/// The addresses of `theirs` worth trying, best first: a shared subnet, then the faster link.
pub fn routes(ours: &[Interface], theirs: &[Interface]) -> Vec<IpAddr> {
    // A bridge for containers has the same address on every host, and leads to none of them.
    let mut foreign: Vec<_> =
        theirs.iter().filter(|it| ours.iter().all(|own| own.ip != it.ip)).collect();
    if foreign.is_empty() {
        return vec![Ipv4Addr::LOCALHOST.into()];
    }
    foreign.sort_by_key(|it| {
        let beside = ours.iter().filter(|own| own.is_beside(it));
        let shared = beside.map(|own| own.megabits.min(it.megabits)).max();
        (Reverse(shared), Reverse(it.megabits), it.ip.is_ipv6())
    });
    foreign.iter().map(|it| it.ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(interfaces: &[(&str, u32)]) -> Vec<Interface> {
        let describe = |&(ip, megabits): &(&str, u32)| Interface {
            ip: ip.parse().unwrap(),
            prefix_bits: 24,
            megabits,
        };
        interfaces.iter().map(describe).collect()
    }

    #[test]
    fn the_fastest_shared_subnet_comes_first_and_a_common_address_never() {
        let bridge = ("172.17.0.1", 10_000);
        let ours = host(&[bridge, ("10.0.0.1", 1000), ("10.1.0.1", 100_000)]);
        let theirs =
            host(&[bridge, ("10.9.0.2", 400_000), ("10.0.0.2", 1000), ("10.1.0.2", 100_000)]);
        let order: Vec<_> = routes(&ours, &theirs).iter().map(IpAddr::to_string).collect();
        assert_eq!(order, ["10.1.0.2", "10.0.0.2", "10.9.0.2"]);
        assert_eq!(routes(&ours, &ours), [Ipv4Addr::LOCALHOST]);
    }
}
