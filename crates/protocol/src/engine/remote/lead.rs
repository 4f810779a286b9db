//! How much of a long message to write before its receiver has asked for it.
//!
//! A lead saves a round trip if the receive is waiting, and is wasted if not. Programs repeat
//! themselves, so the sender goes by what became of its earlier leads.

use crate::Geometry;

const MOST_SKIPPED: u8 = 31;

#[derive(Clone, Default, Hash)]
pub(super) struct Leads {
    /// How many have been sent since one was dropped.
    streak: usize,
    /// How many announcements get none, and how many did after the last one that was dropped.
    to_skip: u8,
    penalty: u8,
}

impl Leads {
    /// For a message of `total` bytes; zero for no lead.
    pub fn next(&mut self, geometry: &Geometry, total: usize) -> usize {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return 0;
        }
        self.streak += 1;
        if self.streak > 1 {
            self.penalty = 0;
        }
        let is_trusted = self.streak > geometry.leads_until_trusted;
        let is_whole = is_trusted && total <= geometry.most_bulk_bytes;
        if is_whole { total } else { total.min(geometry.lead_bytes) }
    }

    pub fn was_dropped(&mut self) {
        self.penalty = (2 * self.penalty + 1).min(MOST_SKIPPED);
        (self.streak, self.to_skip) = (0, self.penalty);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_BYTES: usize = 1 << 20;

    #[test]
    fn little_is_wasted_however_often_the_receiver_is_late() {
        let geometry = Geometry::new(2);
        for period in 1..100 {
            let (mut leads, mut wasted_bytes) = (Leads::default(), 0);
            for message in 0..1000 {
                let lead_bytes = leads.next(&geometry, MESSAGE_BYTES);
                if message % period == 0 && lead_bytes > 0 {
                    wasted_bytes += lead_bytes;
                    leads.was_dropped();
                }
            }
            assert!(wasted_bytes < 1000 * MESSAGE_BYTES / 15, "late once in {period}");
        }
    }
}
