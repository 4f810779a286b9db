//! What Slurm's environment variables say about an allocation.

use belay_control::Problem;

use crate::{Host, HostList, MAX_HOSTS, names};

/// The allocation's nodes, each with a slot for each of its tasks. None outside an allocation.
pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<HostList>, Problem> {
    let nodes = variable("SLURM_JOB_ID").and(variable("SLURM_JOB_NODELIST"));
    let Some(nodes) = nodes else { return Ok(None) };
    let nodes = names::expand(&nodes).map_err(|cause| {
        Problem::new(format!("SLURM_JOB_NODELIST: {cause}")).hint("name the hosts with --hosts")
    })?;
    let per_node = |name| counts(&variable(name)?).filter(|counts| counts.len() == nodes.len());
    let per_task = variable("SLURM_CPUS_PER_TASK").and_then(|it| it.parse().ok()).unwrap_or(1);
    // Inside a step the tasks are the step's, which may be on fewer nodes.
    let tasks = per_node("SLURM_TASKS_PER_NODE").or_else(|| {
        let processors = per_node("SLURM_JOB_CPUS_PER_NODE")?;
        Some(processors.iter().map(|count| count / u32::max(per_task, 1)).collect())
    });
    let host = |(index, name)| {
        let slots = tasks.as_ref().map_or(1, |tasks: &Vec<u32>| u32::max(tasks[index], 1));
        Host { name, slots: Some(slots), ..Host::default() }
    };
    Ok(Some(HostList {
        hosts: nodes.into_iter().enumerate().map(host).collect(),
        bare_is_one: true,
    }))
}

/// `3,1(x2)` is 3, 1, 1.
fn counts(text: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for run in text.split(',') {
        let (count, times) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        let times = times.parse().ok().filter(|&times| times <= MAX_HOSTS - counts.len())?;
        counts.extend(std::iter::repeat_n(u32::from(count.parse::<u16>().ok()?), times));
    }
    Some(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(variables: &str) -> Option<Vec<u32>> {
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|it| it.split_once('='));
            pairs.find(|it| name.strip_prefix("SLURM_") == Some(it.0)).map(|it| it.1.to_owned())
        };
        Some(read(variable).unwrap()?.hosts.iter().filter_map(|host| host.slots).collect())
    }

    #[test]
    fn tasks_are_slots_or_else_processors_are() {
        let job = "JOB_ID=2 JOB_NODELIST=n[2-4] JOB_CPUS_PER_NODE=8,4(x2) CPUS_PER_TASK=2";
        assert_eq!(slots(&format!("{job} TASKS_PER_NODE=3,1(x2)")), Some(vec![3, 1, 1]));
        assert_eq!(slots(&format!("{job} TASKS_PER_NODE=1")), Some(vec![4, 2, 2]));
        assert_eq!(slots("JOB_ID=2"), None);
    }
}
