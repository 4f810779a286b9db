//! Shared windows: what the MPI is told about its node.

use std::env;
use std::ffi::c_void;
use std::sync::OnceLock;

use belay_control::rank::NODE_RANKS_VARIABLE;
use belay_control::{Problem, Rank};

use super::handles::Initialised;
use super::lifecycle;
use crate::link;

/// Where the rank started.
struct Neighbourhood {
    /// With shared windows, the node's ranks as PMIx lists them.
    told: Option<String>,
    is_alone: bool,
}

static NEIGHBOURHOOD: OnceLock<Neighbourhood> = OnceLock::new();

/// Reads the agent's variables, as the MPI starts.
pub fn configure() {
    NEIGHBOURHOOD.get_or_init(|| Neighbourhood {
        told: env::var(NODE_RANKS_VARIABLE).ok(),
        is_alone: env::var_os("MPI_LOCALNRANKS").is_some_and(|count| count == "1"),
    });
}

/// The node's ranks with commas between them, if the MPI may know them.
pub fn node_ranks() -> Option<&'static str> {
    NEIGHBOURHOOD.get()?.told.as_deref()
}

/// The first of [`node_ranks`].
pub fn first_node_rank() -> Option<Rank> {
    node_ranks()?.split(',').next()?.parse().ok()
}

/// Whether the MPI knows of other ranks on its node.
pub fn are_shared() -> bool {
    node_ranks().is_some_and(|ranks| ranks.contains(','))
}

/// Refuses a window that would have been shared, had the MPI known the rank's neighbours.
pub fn check_allocation(communicator: *mut c_void) {
    let is_misled = NEIGHBOURHOOD.get().is_some_and(|it| it.told.is_none() && !it.is_alone);
    let Some(family) = lifecycle::family().filter(|_| is_misled) else { return };
    // SAFETY: the program is making a window, which it may only do while MPI works.
    if !unsafe { Initialised::new(family) }.is_self(communicator) {
        link::refuse(
            Problem::new(
                "the program called MPI_Win_allocate_shared, but MPI was not told which ranks \
                 share a node",
            )
            .hint("start it again with `belay run --shared-windows`"),
        );
    }
}
