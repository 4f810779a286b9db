//! The table behind an address vector.

use std::collections::BTreeSet;

use belay_protocol::Port;

use crate::sys::fi_addr_t;

#[derive(Default)]
pub struct AddressVector {
    /// Peers and their endpoints, packed since there is one for every rank of the job.
    ports: Vec<Option<(u32, u8)>>,
    removed: BTreeSet<usize>,
}

impl AddressVector {
    #[inline]
    pub fn get(&self, address: fi_addr_t) -> Option<Port> {
        let (peer, endpoint) = (*self.ports.get(usize::try_from(address).ok()?)?)?;
        Some(Port { peer: peer as usize, endpoint })
    }

    /// Takes the lowest address that is free.
    pub fn insert(&mut self, Port { peer, endpoint }: Port) -> fi_addr_t {
        let index = self.removed.pop_first().unwrap_or_else(|| {
            self.ports.push(None);
            self.ports.len() - 1
        });
        self.ports[index] = Some((u32::try_from(peer).expect("it is a rank"), endpoint));
        index as fi_addr_t
    }

    /// `None` if there never was such an address.
    pub fn remove(&mut self, address: fi_addr_t) -> Option<()> {
        let index = usize::try_from(address).ok()?;
        *self.ports.get_mut(index)? = None;
        self.removed.insert(index);
        Some(())
    }
}
