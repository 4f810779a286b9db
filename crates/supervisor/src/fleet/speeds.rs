//! The nodes' speeds, for placing ranks and for `belay measure speed`.

use std::collections::BTreeMap;

use belay_control::Problem;
use belay_hosts::{Capacity, MAX_RANKS, share};
use belay_measure::speed::{self, Speed};
use serde::Serialize;

use super::muster::{ANSWER_LIMIT, Attendee, Muster, Summons};
use super::roster::{Placing, Roster};
use super::wire::{Cue, Report, Tag};
use crate::Payload;

/// Nodes that disturbed each other's trials get turns of their own, but no more than these.
const MAX_TURNS: usize = 8;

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
    let mut muster = Muster::call(&roster, &Summons::new(payload.hash, None));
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

impl Muster {
    /// Each host's speed, without the noise; none for a host that does not answer.
    pub fn measure(&mut self) -> Vec<Option<Speed>> {
        let everyone: Vec<_> = (0..self.hosts.len()).collect();
        let mut speeds = self.trial(&everyone);
        let is_disturbed = |&host: &usize| speeds[host].is_some_and(|it| it.was_disturbed());
        let disturbed: Vec<_> = everyone.into_iter().filter(is_disturbed).collect();
        for turn in disturbed.chunks(disturbed.len().div_ceil(MAX_TURNS).max(1)) {
            for (&host, again) in turn.iter().zip(self.trial(turn)) {
                if let (Some(speed), Some(again)) = (&mut speeds[host], again) {
                    speed.availability = speed.availability.max(again.availability);
                }
            }
        }
        let mut known: Vec<_> = speeds.iter().flatten().copied().collect();
        speed::level(&mut known);
        speeds.iter_mut().flatten().zip(known).for_each(|(speed, level)| *speed = level);
        speeds
    }

    fn trial(&mut self, hosts: &[usize]) -> Vec<Option<Speed>> {
        let attendees = hosts.iter().map(|&host| self.hosts[host].as_ref().ok());
        let mut tags: BTreeMap<usize, Vec<Tag>> = BTreeMap::new();
        for Attendee { call, tag, .. } in attendees.clone().flatten() {
            tags.entry(*call).or_default().push(tag.clone());
        }
        tags.iter().for_each(|(&call, tags)| self.calls[call].cue(&Cue::Measure(tags.clone())));
        let collect = |(call, tags): (usize, Vec<_>)| {
            (call, self.calls[call].collect(tags.len(), ANSWER_LIMIT, ANSWER_LIMIT))
        };
        let reports: BTreeMap<_, _> = tags.into_iter().map(collect).collect();
        let speed = |attendee: &Attendee| match reports[&attendee.call].get(&attendee.tag)? {
            Report::Speed(speed) => Some(*speed),
            _ => None,
        };
        attendees.map(|attendee| speed(attendee?)).collect()
    }
}
