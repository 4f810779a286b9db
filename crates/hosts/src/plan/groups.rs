//! Seats ranks that share memory, and so move only together.

use belay_control::Rank;

use super::{Place, Plan, Stranded};

impl Plan {
    /// From the next fresh start on, the ranks that start on one node stay together.
    pub fn keep_together(&mut self) {
        self.keeps_together = true;
    }

    /// A group stays where it is if it is whole there, unless a spare would relieve that node.
    pub(super) fn seat_groups(&mut self) -> Result<(), Stranded> {
        let (mut settled, mut homeless) = (Vec::new(), Vec::new());
        for group in self.needs.groups.clone() {
            let is_home = |place: &Place| {
                self.can_hold(place, &group) && group.iter().all(|rank| place.ranks.contains(rank))
            };
            match self.places.iter().position(is_home) {
                Some(home) => settled.push((home, group)),
                None => homeless.push(group),
            }
        }
        self.places.iter_mut().for_each(|place| place.ranks.clear());
        for (home, group) in &settled {
            self.places[*home].ranks.extend(group);
        }
        homeless.sort_by_key(|group| std::cmp::Reverse(group.len()));
        for group in homeless {
            let home =
                self.best_place(&group, |_| true).ok_or_else(|| self.strand_group(&group))?;
            self.places[home].ranks.extend(group);
        }
        for (home, group) in settled.into_iter().rev() {
            let Place { capacity, ranks, .. } = &self.places[home];
            let (has_others, time) = (ranks.len() > group.len(), capacity.burden(count(ranks)).0);
            let helps = |it: &Place| it.is_spare() && it.capacity.burden(count(&group)).0 < time;
            if let Some(spare) = self.best_place(&group, helps).filter(|_| has_others) {
                self.places[home].ranks.retain(|rank| !group.contains(rank));
                self.places[spare].ranks.extend(group);
            }
        }
        Ok(())
    }

    fn can_hold(&self, place: &Place, group: &[Rank]) -> bool {
        !place.is_gone
            && count(group) <= place.capacity.limit
            && self.needs.allow(group[0], &place.instruction_sets)
    }

    /// As for single ranks, a host that would be over its limit comes after all others.
    fn best_place(&self, group: &[Rank], is_wanted: impl Fn(&Place) -> bool) -> Option<usize> {
        let places = self.places.iter().enumerate();
        let able = places.filter(|(_, place)| self.can_hold(place, group) && is_wanted(place));
        let best = able.min_by_key(|(_, place)| {
            let held = place.held() + count(group);
            (held > place.capacity.limit, place.capacity.burden(held))
        });
        best.map(|(index, _)| index)
    }

    fn strand_group(&self, group: &[Rank]) -> Stranded {
        let (needed, _) = self.needs.sort(group).swap_remove(0);
        let lacks_room = self.places.iter().any(|place| place.suits(&needed));
        Stranded { group: lacks_room.then_some(group.len()), ..self.strand(group[0], &needed) }
    }
}

fn count(ranks: &[Rank]) -> u32 {
    u32::try_from(ranks.len()).expect("a rank's number has 32 bits")
}
