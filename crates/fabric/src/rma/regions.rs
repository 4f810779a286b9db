//! The memory that peers may reach, and the checks of fi_mr(3).

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use belay_protocol::Region;

use crate::sys::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub domain: usize,
    pub number: u64,
}

#[derive(Clone, Copy)]
pub struct Exposed {
    pub memory: Region,
    /// What peers call its first byte.
    pub first_offset: u64,
    /// `REMOTE_READ`, `REMOTE_WRITE` or both.
    pub access: u64,
    /// Counts the writes.
    pub counter: Option<usize>,
}

#[derive(Default)]
pub struct Regions {
    exposed: BTreeMap<Key, Exposed>,
    keys_made: u64,
}

impl Regions {
    /// Never the same twice, so a stale key is refused.
    pub fn make_key(&mut self) -> u64 {
        self.keys_made += 1;
        self.keys_made
    }

    pub fn expose(&mut self, key: Key, region: Exposed) -> Result {
        let Entry::Vacant(place) = self.exposed.entry(key) else { return Err(Error::KEY_IN_USE) };
        place.insert(region);
        Ok(())
    }

    pub fn withdraw(&mut self, key: Key) {
        self.exposed.remove(&key);
    }

    pub fn is_any_exposed(&self) -> bool {
        !self.exposed.is_empty()
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Exposed> {
        self.exposed.get_mut(&key)
    }

    /// The part of a region that a request names, if it may have that access.
    pub fn locate(&self, key: Key, offset: u64, length: usize, access: u64) -> Result<Exposed> {
        let region = *self.exposed.get(&key).ok_or(Error::UNKNOWN_KEY)?;
        let start = offset.checked_sub(region.first_offset).and_then(|it| it.try_into().ok());
        let fits = |start: &usize| region.memory.length.checked_sub(*start) >= Some(length);
        let start = start.filter(fits).ok_or(Error::OUT_OF_BOUNDS)?;
        if region.access & access != access {
            return Err(Error::DENIED);
        }
        Ok(Exposed { memory: Region { address: region.memory.address + start, length }, ..region })
    }
}
