//! Which ranks sit where, as nodes go and come. A place's index is its node's number.

mod groups;

use std::collections::BTreeMap;
use std::mem;

use belay_control::Rank;
use belay_control::processor::InstructionSets;

use crate::shares::Dealer;
use crate::{Capacity, Needs};

/// A node. One that is there and has no ranks is a spare.
#[derive(Clone, Debug)]
pub struct Place {
    capacity: Capacity,
    instruction_sets: InstructionSets,
    is_gone: bool,
    /// In the order of their coming.
    ranks: Vec<Rank>,
    /// With more ranks than this it is overloaded.
    due: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    places: Vec<Place>,
    needs: Needs,
    keeps_together: bool,
}

/// Ranks that change their node.
#[derive(Debug, PartialEq, Eq)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub ranks: Vec<Rank>,
}

/// A rank that no node can take.
#[derive(Debug, PartialEq, Eq)]
pub struct Stranded {
    pub rank: Rank,
    /// What the most able node lacks. Empty if no node is left.
    pub missing: Vec<String>,
    /// How many ranks must go together, if that is more than any node takes.
    pub group: Option<usize>,
}

impl Place {
    pub fn new(capacity: Capacity, instruction_sets: InstructionSets) -> Self {
        Self { capacity, instruction_sets, is_gone: false, ranks: Vec::new(), due: 0 }
    }

    fn suits(&self, needed: &InstructionSets) -> bool {
        !self.is_gone && needed.is_subset(&self.instruction_sets)
    }

    fn is_spare(&self) -> bool {
        !self.is_gone && self.ranks.is_empty()
    }

    fn held(&self) -> u32 {
        u32::try_from(self.ranks.len()).expect("a rank's number has 32 bits")
    }
}

impl Plan {
    /// Gives each place its share, in blocks. A rank that this leaves on a place which does not
    /// suit it goes elsewhere at the first [`Plan::mend`].
    pub fn new(mut places: Vec<Place>, shares: &[u32], needs: Needs) -> Self {
        places.iter_mut().zip(shares).for_each(|(place, &share)| place.due = share as usize);
        let all: Vec<Rank> = (0..shares.iter().sum()).collect();
        let mut misfits = Vec::new();
        for (needed, ranks) in needs.sort(&all) {
            let mut ranks = ranks.into_iter();
            for place in places.iter_mut().filter(|place| place.suits(&needed)) {
                place.ranks.extend(ranks.by_ref().take(place.due - place.ranks.len()));
            }
            misfits.extend(ranks);
        }
        let mut misfits = misfits.into_iter();
        for place in &mut places {
            place.ranks.extend(misfits.by_ref().take(place.due - place.ranks.len()));
        }
        Self { places, needs, keeps_together: false }
    }

    /// As a spare.
    pub fn add(&mut self, place: Place) {
        self.places.push(place);
    }

    pub fn remove(&mut self, index: usize) {
        self.places[index].is_gone = true;
    }

    pub fn is_gone(&self, index: usize) -> bool {
        self.places[index].is_gone
    }

    pub fn is_spare(&self, index: usize) -> bool {
        self.places[index].is_spare()
    }

    pub fn capacity(&self, index: usize) -> Capacity {
        self.places[index].capacity
    }

    /// Ascending.
    pub fn ranks(&self, index: usize) -> Vec<Rank> {
        let mut ranks = self.places[index].ranks.clone();
        ranks.sort_unstable();
        ranks
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// Finds places for the ranks that have lost theirs: on spares, or else beside the others, who
    /// stay put. Spares that are left then relieve overloaded nodes. Ranks that start `afresh` can
    /// go anywhere, and from then on need what they find there. A failure changes nothing.
    pub fn mend(&mut self, afresh: bool) -> Result<Vec<Move>, Stranded> {
        let mut next = self.clone();
        if afresh {
            next.needs = Needs::default();
        }
        if !next.needs.groups.is_empty() {
            next.seat_groups()?;
            return Ok(mem::replace(self, next).moves_to(self));
        }
        let mut homeless = Vec::new();
        for index in 0..next.places.len() {
            let place = &mut next.places[index];
            let stays =
                |&rank: &Rank| !place.is_gone && next.needs.allow(rank, &place.instruction_sets);
            let (staying, leaving): (Vec<_>, Vec<_>) = place.ranks.iter().copied().partition(stays);
            place.ranks = staying;
            homeless.extend(next.offer_to_spares(leaving, self.places[index].capacity));
        }
        next.spread(&homeless)?;
        next.relieve();
        if afresh {
            let seats = next.places.iter().map(|it| (&it.instruction_sets, &it.ranks[..]));
            next.needs = Needs::of(seats);
            if next.keeps_together {
                let seats = (0..next.places.len()).map(|index| next.ranks(index));
                next.needs.groups = seats.filter(|ranks| !ranks.is_empty()).collect();
            }
        }
        Ok(mem::replace(self, next).moves_to(self))
    }

    /// A spare takes as many as it can without being slower than their old node. Gives the rest.
    fn offer_to_spares(&mut self, mut ranks: Vec<Rank>, old: Capacity) -> Vec<Rank> {
        let Ok(count @ 1..) = u32::try_from(ranks.len()) else { return ranks };
        let time = old.burden(count).0;
        for spare in self.places.iter_mut().filter(|place| place.is_spare()) {
            ranks.retain(|&rank| {
                let wanted = spare.held() + 1;
                let has_room = f64::from(wanted) <= spare.capacity.cores.ceil()
                    || wanted <= spare.capacity.limit && spare.capacity.burden(wanted).0 <= time;
                let goes = has_room && self.needs.allow(rank, &spare.instruction_sets);
                spare.ranks.extend(goes.then_some(rank));
                !goes
            });
            spare.due = spare.ranks.len();
        }
        ranks
    }

    fn spread(&mut self, homeless: &[Rank]) -> Result<(), Stranded> {
        for (needed, ranks) in self.needs.sort(homeless) {
            let mut dealer = Dealer::new();
            let mut extra = vec![0; self.places.len()];
            for (index, place) in self.places.iter().enumerate() {
                if place.suits(&needed) {
                    dealer.offer(index, &place.capacity, place.held());
                }
            }
            for &rank in &ranks {
                let index = dealer.take().ok_or_else(|| self.strand(rank, &needed))?;
                let place = &self.places[index];
                extra[index] += 1;
                dealer.offer(index, &place.capacity, place.held() + extra[index]);
            }
            // Neighbours talk most, so they go together.
            let mut ranks = ranks.into_iter();
            for (place, extra) in self.places.iter_mut().zip(extra) {
                place.ranks.extend(ranks.by_ref().take(extra as usize));
            }
        }
        Ok(())
    }

    fn strand(&self, rank: Rank, needed: &InstructionSets) -> Stranded {
        let present = self.places.iter().filter(|place| !place.is_gone);
        let lacks = present.map(|place| Vec::from_iter(needed - &place.instruction_sets));
        Stranded { rank, missing: lacks.min_by_key(Vec::len).unwrap_or_default(), group: None }
    }

    fn relieve(&mut self) {
        let spares: Vec<_> =
            (0..self.places.len()).filter(|&index| self.places[index].is_spare()).collect();
        while let Some((from, to)) = self.next_relief(&spares) {
            let rank = self.places[from].ranks.pop();
            let spare = &mut self.places[to];
            spare.ranks.extend(rank);
            spare.due = spare.ranks.len();
        }
    }

    /// The most overloaded node whose last guest would be better off on one of `spares`.
    fn next_relief(&self, spares: &[usize]) -> Option<(usize, usize)> {
        let burden = |index: usize, more| {
            self.places[index].capacity.burden(self.places[index].held() + more)
        };
        let overloaded = self.places.iter().enumerate().filter(|(_, it)| it.ranks.len() > it.due);
        let reliefs = overloaded.filter_map(|(from, place)| {
            let guest = *place.ranks.last()?;
            let helps = |&to: &usize| {
                let spare = &self.places[to];
                spare.held() < spare.capacity.limit
                    && burden(to, 1).0 < burden(from, 0).0
                    && self.needs.allow(guest, &spare.instruction_sets)
            };
            Some((from, spares.iter().copied().find(helps)?))
        });
        reliefs.max_by_key(|&(from, _)| burden(from, 0))
    }

    fn moves_to(&self, next: &Self) -> Vec<Move> {
        let homes = |plan: &Self| -> BTreeMap<Rank, usize> {
            let places = plan.places.iter().enumerate();
            places.flat_map(|(at, it)| it.ranks.iter().map(move |&rank| (rank, at))).collect()
        };
        let mut moves: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((rank, from), to) in homes(self).into_iter().zip(homes(next).into_values()) {
            if from != to {
                moves.entry((from, to)).or_default().push(rank);
            }
        }
        moves.into_iter().map(|((from, to), ranks)| Move { from, to, ranks }).collect()
    }
}

#[cfg(test)]
mod tests;
