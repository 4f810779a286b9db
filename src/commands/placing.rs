//! The flags that say where ranks go.

use std::path::PathBuf;

use belay_supervisor::{MAX_RANKS, Placing};
use clap::{Args, value_parser};

#[derive(Args)]
pub struct Flags {
    /// The number of ranks; also -np [default: the hosts' slots, or else their physical cores]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    pub ranks: Option<u32>,
    #[command(flatten)]
    pub hosts: Hosts,
}

#[derive(Args)]
pub struct Hosts {
    /// Hosts and their slots, as a:4,b:4 or n[1-8]:4; without counts, ranks are placed by speed
    /// [default: the Slurm or PBS allocation, or else this machine]
    #[arg(long, visible_alias = "host", value_name = "LIST")]
    hosts: Option<String>,
    /// A host file of Open MPI or MPICH, or a PBS node file
    #[arg(long, visible_alias = "machinefile", value_name = "F", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
    /// Reach hosts with this command, which is given a host and the words to run there
    /// [default: srun in a Slurm allocation, or else ssh]
    #[arg(long, value_name = "CMD")]
    rsh: Option<String>,
    /// Hold back the last K hosts, to take over from those that fail
    #[arg(long, value_name = "K")]
    spares: Option<usize>,
}

impl From<Hosts> for Placing {
    fn from(Hosts { hosts, hostfile, rsh, spares }: Hosts) -> Self {
        Self { hosts, host_file: hostfile, rsh, spares }
    }
}
