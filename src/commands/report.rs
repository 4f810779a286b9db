//! `belay report`.

use belay_supervisor::{Bytes, Report, report};

use super::{Outcome, Target};

pub fn run(target: &Target) -> Outcome {
    target.format.print(&report(&target.find()?)?, describe)
}

fn describe(Report { state, checkpoints, recoveries, .. }: &Report) -> Vec<String> {
    let mut lines = vec![format!(
        "state: {state}; checkpoints: {}; recoveries: {}",
        checkpoints.len(),
        recoveries.len()
    )];
    if !checkpoints.is_empty() {
        lines.push(format!(
            "\n{:>10}  {:20}  {:>11}  {:>10}",
            "checkpoint", "time", "pause", "size"
        ));
    }
    lines.extend(checkpoints.iter().map(|entry| {
        let size = Bytes(entry.bytes).to_string();
        format!("{:>10}  {:.0}  {:>8.1} ms  {size:>10}", entry.epoch, entry.time, entry.pause_ms)
    }));
    if !recoveries.is_empty() {
        lines.push(format!(
            "\n{:>10}  {:20}  {:>11}  {:>10}  cause",
            "back to", "time", "downtime", "work lost"
        ));
    }
    lines.extend(recoveries.iter().map(|entry| {
        format!(
            "{:>10}  {:.0}  {:>8.1} ms  {:>8.1} s  {}",
            entry.epoch, entry.time, entry.downtime_ms, entry.lost_s, entry.cause
        )
    }));
    lines
}
