//! The command of a rank, and the variables that depend on where it runs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;

use belay_control::node::Job;
use belay_control::rank::{
    AGENT_VARIABLE, NODE_RANKS_VARIABLE, RANK_VARIABLE, RESTORING_VARIABLE, SECRET_VARIABLE,
};
use belay_control::{Rank, layout};

use crate::binding::Share;
use crate::calls;

/// Slurm describes a task's own node with these. The job's values are those of the batch host.
const OF_SLURM_NODE: [&str; 7] = [
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_CPUS_ON_NODE",
    "SLURM_TOPOLOGY_ADDR",
    "SLURM_TOPOLOGY_ADDR_PATTERN",
    "SLURM_LAUNCH_NODE_IPADDR",
    "SLURM_GPUS_ON_NODE",
];
/// These describe the batch script's process, which no rank is.
const OF_SLURM_TASK: [&str; 2] = ["SLURM_TASK_PID", "SLURM_GTIDS"];

/// Where a rank stands on its node.
pub struct Place {
    pub local_rank: usize,
    pub node_ranks: Vec<Rank>,
    pub share: Share,
}

pub fn command(job: &Job, rank: Rank, place: &Place, is_restoring: bool) -> Command {
    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]).current_dir(&job.working_directory).env_clear();
    // The rank may believe that it has the node to itself, so it must be told its share.
    command.env("OMP_NUM_THREADS", place.share.cores.to_string());
    let inherited = job.environment.iter();
    command
        .envs(inherited.filter_map(|(name, value)| Some((name, here(name, value, rank, place)?))));
    command.envs(belay_pmi::rank_environment(
        [rank as usize, job.ranks as usize],
        [place.local_rank, place.node_ranks.len()],
    ));
    let library = job.payload.join(layout::RANK_LIBRARY);
    let preloads: Vec<_> =
        [library.as_os_str()].into_iter().chain(variable(job, "LD_PRELOAD")).collect();
    let secret: String = job.secret.iter().map(|byte| format!("{byte:02x}")).collect();
    command
        .env("LD_PRELOAD", preloads.join(OsStr::new(":")))
        .env("FI_PROVIDER_PATH", &job.payload)
        .env(AGENT_VARIABLE, calls::socket_name(job, rank))
        .env(SECRET_VARIABLE, secret)
        .env(RANK_VARIABLE, rank.to_string())
        .env_remove(NODE_RANKS_VARIABLE)
        .env_remove(RESTORING_VARIABLE);
    if job.shared_windows {
        let ranks: Vec<_> = place.node_ranks.iter().map(Rank::to_string).collect();
        command.env(NODE_RANKS_VARIABLE, ranks.join(","));
    }
    if is_restoring {
        command.env(RESTORING_VARIABLE, "1");
    }
    command
}

/// What one of the job's variables is for this rank on this node, if it applies at all.
fn here(name: &OsStr, value: &OsStr, rank: Rank, place: &Place) -> Option<OsString> {
    match name.to_str().unwrap_or_default() {
        "HOSTNAME" => {
            Some(OsStr::from_bytes(rustix::system::uname().nodename().to_bytes()).to_owned())
        }
        "SLURM_PROCID" => Some(rank.to_string().into()),
        "SLURM_LOCALID" => Some(place.local_rank.to_string().into()),
        name if OF_SLURM_NODE.contains(&name) => env::var_os(name),
        name if OF_SLURM_TASK.contains(&name) => None,
        _ => Some(value.to_owned()),
    }
}

fn variable<'a>(job: &'a Job, name: &str) -> Option<&'a OsStr> {
    job.environment.iter().rfind(|(key, _)| key == name).map(|(_, value)| &**value)
}

/// A `TMPDIR` may exist on the first node alone, or have gone with an earlier allocation.
pub fn make_temporary_directory(job: &Job) {
    if let Some(path) = variable(job, "TMPDIR").map(Path::new).filter(|path| path.is_absolute()) {
        // If that is not allowed, a program that needs it says so itself.
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(path);
    }
}
