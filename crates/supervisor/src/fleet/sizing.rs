//! How many ranks a job has, and how many each host starts with.

use belay_control::Problem;
use belay_hosts::{Capacity, Host, MAX_RANKS, MAX_RANKS_ON_HOST, fill, names, share};
use belay_measure::speed::Speed;

use super::roster::{Roster, Source};

/// What is known of a host that has answered.
#[derive(Clone, Copy)]
pub struct Measures {
    pub cores: f64,
    pub speed: Option<Speed>,
}

pub struct Sizing {
    pub ranks: u32,
    pub capacities: Vec<Capacity>,
    pub shares: Vec<u32>,
}

impl Sizing {
    /// The shares, as `--hosts` would give them.
    pub fn describe(&self, roster: &Roster) -> String {
        let pairs: Vec<_> = roster.list.hosts.iter().zip(&self.shares).collect();
        let runs = pairs.chunk_by(|one, next| one.1 == next.1).flat_map(|run| {
            let folded = names::fold(run.iter().map(|(host, _)| host.name.as_str()));
            Vec::from_iter(names::split(&folded).map(|hosts| format!("{hosts}:{}", run[0].1)))
        });
        Vec::from_iter(runs).join(",")
    }
}

/// Whether ranks are placed by speed, for want of counts.
pub fn goes_by_speed(roster: &Roster) -> bool {
    let hosts = &roster.list.hosts;
    !roster.list.bare_is_one
        && hosts.len() - roster.spares > 1
        && hosts.iter().all(|host| host.slots.is_none())
}

/// Hosts that are absent get their share too, which then goes to spares and survivors.
pub fn size(
    roster: &Roster,
    measures: &[Option<Measures>],
    ranks: Option<u32>,
) -> Result<Sizing, Problem> {
    let hosts = &roster.list.hosts;
    let working = hosts.len() - roster.spares;
    let typical = *measures.iter().flatten().next().expect("some host has answered");
    let measures: Vec<_> = measures.iter().map(|it| it.unwrap_or(typical)).collect();
    let mut slots: Vec<u32> = Vec::new();
    for (index, (host, measures)) in hosts.iter().zip(&measures).enumerate() {
        let bare = match roster.list.bare_is_one {
            true if index >= working => slots[..working].iter().copied().max().unwrap_or(1),
            true => 1,
            false => belay_measure::whole(measures.cores),
        };
        slots.push(host.slots.unwrap_or(bare));
    }
    let capacity = |((host, measures), &slots): ((&Host, &Measures), &u32)| Capacity {
        cores: measures.speed.map_or(slots.into(), |speed| speed.free_cores()),
        pace: measures.speed.or(typical.speed).map_or(1.0, |speed| speed.pace),
        limit: host.max_slots.unwrap_or(MAX_RANKS_ON_HOST).min(MAX_RANKS_ON_HOST),
    };
    let capacities: Vec<_> = hosts.iter().zip(&measures).zip(&slots).map(capacity).collect();
    let ranks = ranks.unwrap_or(slots[..working].iter().fold(0, |sum, &it| it.saturating_add(sum)));
    let most = capacities[..working].iter().fold(0, |sum, it| it.limit.saturating_add(sum));
    check_ranks(ranks, most)?;
    let fills_in_order = roster.source != Source::Slurm && !goes_by_speed(roster);
    let filled = fill(ranks, &slots[..working]).filter(|_| fills_in_order);
    let shares = filled.unwrap_or_else(|| share(ranks, &capacities[..working]));
    Ok(Sizing { ranks, capacities, shares })
}

fn check_ranks(ranks: u32, most: u32) -> Result<(), Problem> {
    let most = most.min(MAX_RANKS);
    if ranks <= most {
        return Ok(());
    }
    Err(Problem::new(format!("{ranks} ranks are too many: the job's hosts take at most {most}"))
        .hint(format!(
            "lower -n or add hosts; a host takes its max_slots, or else {MAX_RANKS_ON_HOST}"
        )))
}
