//! Starts `belay node` on the nodes of a Slurm allocation, as one step.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;
use std::time::Duration;

use belay_control::Problem;
use belay_hosts::names;

use super::call::{Call, NO_PROGRAM};
use super::muster::{Absence, START_LIMIT_VARIABLE, start_limit};
use super::rsh::{INSTALL, cannot_run, own_program};
use super::wire::{Report, Tag};

/// Prologues can be slow, and `srun` itself gives up on a controller that does not answer.
const FIRST_LIMIT: Duration = Duration::from_secs(600);
/// For the rest, after a node has answered.
const STRAGGLER_LIMIT: Duration = Duration::from_secs(8);

const FLAGS: [&str; 10] = [
    "--job-name=belay",
    "--ntasks-per-node=1",
    // Other steps of the script may run beside this one, and an earlier one may never complete.
    "--overlap",
    // These three keep the step going when a node or its task is lost, whatever the site's defaults.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--mpi=none",
    "--cpu-bind=none",
    "--export=ALL",
    "--input=all",
];

/// Variables that `srun` reads as flags, by how their names go on after `SLURM_` or `SRUN_`. They
/// describe the user's tasks, and would keep ours from its node's processors or from its streams.
const MISLEADING: &str = "NTASKS NPROCS NNODES JOB_NUM_NODES TASKS_PER_NODE CPUS_PER_TASK \
    TRES_PER_TASK GPUS_PER_TASK DISTRIBUTION DIST_ HOSTFILE ARBITRARY_NODELIST CPU_BIND MEM_BIND \
    GPU_BIND HINT EXACT EXCLUSIVE LABELIO UNBUFFEREDIO STDOUTMODE STDERRMODE OUTPUT ERROR";

/// The step, and each node's first report or why there is none.
pub type Step = (Option<Call>, BTreeMap<Tag, Result<Report, Absence>>);

/// `srun` gives the whole step up if one node does not answer, so it is started again without.
pub fn reach(nodes: &[&str], is_stale: bool) -> Step {
    let mut outcomes = BTreeMap::new();
    let mut wanted = nodes.to_vec();
    if is_stale && let Some(left) = still_allocated() {
        let gone = Absence::Silent(Problem::new("Slurm has taken it out of the allocation"));
        let lost = wanted.extract_if(.., |node| !left.iter().any(|name| name == node));
        outcomes.extend(lost.map(|node| (node.to_owned(), Err(gone.clone()))));
    }
    while !wanted.is_empty() {
        let srun = command(&wanted, &["node", "--step"]);
        let mut call = match Call::start(srun, "srun".into(), false, Default::default()) {
            Ok(call) => call,
            Err(error) => {
                let absence = Absence::Unfit(cannot_run("srun", &error));
                outcomes.extend(wanted.iter().map(|&node| (node.into(), Err(absence.clone()))));
                break;
            }
        };
        let reports = call.collect(wanted.len(), FIRST_LIMIT, start_limit(STRAGGLER_LIMIT));
        let silent: Vec<_> = wanted.extract_if(.., |node| !reports.contains_key(*node)).collect();
        if silent.is_empty() {
            outcomes.extend(reports.into_iter().map(|(tag, report)| (tag, Ok(report))));
            return (Some(call), outcomes);
        }
        let absence = explain(&call.last_words());
        outcomes.extend(silent.into_iter().map(|node| (node.into(), Err(absence.clone()))));
        if matches!(absence, Absence::Unfit(_)) {
            break;
        }
    }
    (None, outcomes)
}

fn explain(said: &str) -> Absence {
    if said.contains(NO_PROGRAM) {
        let cause = format!("cannot run `belay` at {} ({said})", own_program().display());
        return Absence::Unfit(Problem::new(cause).hint(INSTALL));
    }
    let said = if said.is_empty() { "no answer to srun" } else { said };
    Absence::Silent(Problem::new(format!("unreachable: {said}")).hint(format!(
        "check `srun hostname`; if steps are slow to start, set {START_LIMIT_VARIABLE}=60"
    )))
}

/// Runs `belay` with these arguments, once on each node.
pub fn command(nodes: &[&str], arguments: &[&str]) -> Command {
    let mut command = Command::new("srun");
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let flag = name.strip_prefix("SLURM_").or(name.strip_prefix("SRUN_"));
        if flag.is_some_and(|flag| MISLEADING.split(' ').any(|start| flag.starts_with(start))) {
            command.env_remove(name);
        }
    }
    command.args(FLAGS).args(["--nodes", "--ntasks"].map(|it| format!("{it}={}", nodes.len())));
    command.arg(format!("--nodelist={}", names::fold(nodes.iter().copied())));
    command.arg(own_program()).args(arguments);
    command
}

/// The environment still names the nodes that have failed since the script began.
fn still_allocated() -> Option<Vec<String>> {
    names::expand(&belay_slurm::Allocation::current()?.facts().ok()?.nodes).ok()
}
