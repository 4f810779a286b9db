//! `belay measure speed`.

use belay_control::Problem;
use belay_hosts::{Capacity, MAX_RANKS, share};
use belay_measure::speed::Speed;
use serde::Serialize;

use super::muster::Muster;
use super::roster::{Placing, Roster};
use super::wire::{self, Habits, Invitation};
use crate::Payload;

#[derive(Serialize)]
pub struct Speeds {
    pub nodes: Vec<NodeSpeed>,
    /// The part of the working nodes' summed speed that a job gets from the ranks given here.
    pub efficiency: f64,
    /// The same, if every node had as many ranks as any other.
    pub equal_efficiency: f64,
}

#[derive(Serialize)]
pub struct NodeSpeed {
    pub host: String,
    /// With all its cores busy; the fastest node has 1.
    pub speed: f64,
    pub cores: f64,
    /// The part of those cores that nothing else was using.
    pub availability: f64,
    /// The fastest core has 1.
    pub core_speed: f64,
    /// What `belay run` would place there, given no counts.
    pub ranks: u32,
}

pub fn measure_speeds(
    placing: &Placing,
    ranks: Option<u32>,
    payload: &Payload,
) -> Result<Speeds, Problem> {
    let mut roster = Roster::choose(placing, None)?;
    roster.uses_srun &= !roster.is_this_machine();
    let invitation = Invitation { habits: Habits::own(), work: None };
    let mut muster = Muster::call(&roster, &wire::build(payload.hash), &invitation);
    muster.check(&roster)?;
    let hosts = &roster.list.hosts;
    let answered = |(speed, host): (Option<Speed>, &belay_hosts::Host)| {
        speed.ok_or_else(|| Problem::new(format!("{} does not answer", host.name)))
    };
    let speeds: Vec<_> =
        muster.measure().into_iter().zip(hosts).map(answered).collect::<Result<_, _>>()?;

    let working = &speeds[..hosts.len() - roster.spares];
    let cores = working.iter().map(|speed| belay_measure::whole(speed.cores)).sum();
    let ranks = ranks.unwrap_or(cores).min(MAX_RANKS);
    let capacity = |it: &Speed| Capacity { cores: it.free_cores(), pace: it.pace, limit: u32::MAX };
    let capacities: Vec<_> = working.iter().map(capacity).collect();
    let shares = share(ranks, &capacities);
    let sum: f64 = working.iter().map(Speed::total).sum();
    let times = capacities.iter().zip(&shares).map(|(node, &ranks)| node.time(ranks));
    let slowest = working.iter().map(Speed::total).fold(f64::INFINITY, f64::min);
    let best = |measure: fn(&Speed) -> f64| speeds.iter().map(measure).fold(0.0, f64::max);
    let (best_total, best_pace) = (best(Speed::total), best(|speed| speed.pace));
    let node = |(index, speed): (usize, &Speed)| NodeSpeed {
        host: hosts[index].name.clone(),
        speed: speed.total() / best_total,
        cores: speed.cores,
        availability: speed.availability,
        core_speed: speed.pace / best_pace,
        ranks: shares.get(index).copied().unwrap_or(0),
    };
    Ok(Speeds {
        nodes: speeds.iter().enumerate().map(node).collect(),
        efficiency: f64::from(ranks) / (times.fold(0.0, f64::max) * sum),
        equal_efficiency: slowest * working.len() as f64 / sum,
    })
}
