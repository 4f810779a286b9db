//! Checks of credits and memory that chance is no good for: every order of events in small jobs,
//! and one rank among very many. Real engines run on a machine with no luck and no failures.

mod exhaustive;
mod flat;
mod scale;

use crate::Geometry;

/// So small that two messages fill anything.
fn cramped(peers: usize) -> Geometry {
    Geometry {
        rings: 1,
        slots: 4,
        area_bytes: 256,
        mailbox_slots: 2,
        mailbox_area_bytes: 256,
        frames_per_review: 1,
        base_credit_bytes: 0,
        lendable_bytes: 128,
        most_credit_bytes: 128,
        copy_allowance_bytes: 64,
        least_fragment_bytes: 64,
        most_fragment_bytes: 64,
        push_limit_bytes: 128,
        ..Geometry::new(peers)
    }
}
