//! The hosts' part of `belay measure network`.

use belay_control::Problem;
use belay_measure::network::Site;

use super::roster::{Placing, Roster, is_this_machine};

/// The hosts that a job would work on. None of them is called.
pub fn working_site(placing: &Placing) -> Result<Site, Problem> {
    let Roster { list, spares, rsh, .. } = Roster::choose(placing, None)?;
    let working = &list.hosts[..list.hosts.len() - spares];
    Ok(Site { hosts: working.iter().map(|it| (it.clone(), is_this_machine(it))).collect(), rsh })
}
