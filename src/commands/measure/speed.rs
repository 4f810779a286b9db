//! `belay measure speed`.

use belay_supervisor::{NodeSpeed, Speeds, measure_speeds};
use clap::Args;

use crate::PAYLOAD;
use crate::commands::{Format, Outcome, placing};

pub const HELP: &str = "Example:\n  belay measure speed --hosts n[1-4] -n 64";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    placing: placing::Flags,
    #[command(flatten)]
    format: Format,
}

pub fn run(Arguments { placing, format }: Arguments) -> Outcome {
    format.print(&measure_speeds(&placing.hosts.into(), placing.ranks, &PAYLOAD)?, describe)
}

fn describe(Speeds { nodes, efficiency, equal_efficiency }: &Speeds) -> Vec<String> {
    let width = nodes.iter().map(|node| node.host.len()).fold("host".len(), usize::max);
    let row = |NodeSpeed { host, speed, cores, availability, core_speed, ranks }: &NodeSpeed| {
        let free = 100.0 * availability;
        format!("{host:width$}{speed:7.2}{cores:8.2}{free:5.0}%{core_speed:12.2}{ranks:7}")
    };
    let mut lines = vec![format!("{:width$}  speed   cores  free  core speed  ranks", "host")];
    lines.extend(nodes.iter().map(row));
    lines.push(format!(
        "these ranks would use {:.0}% of the nodes' speed; equal shares at most {:.0}%",
        100.0 * efficiency,
        100.0 * equal_efficiency
    ));
    lines
}
