//! What `squeue` says about a job, and what that means for one of its allocations.

use std::time::{Duration, SystemTime};

/// For `squeue --Format`. The path comes last, since it may hold the separator.
pub const FIELDS: &str = "State:|,RestartCnt:|,Requeue:|,EndTime:|,PreemptTime:|,Reason:|,NodeList:|,BatchHost:|,StdOut:";

const FINAL_STATES: &str =
    "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Running,
    Suspended,
    /// The job has been put back in the queue, and may already run elsewhere.
    Requeued,
    /// Ended by its time limit, for another job, or by a signal to its script.
    Expired,
    /// Cancelled, or ended in some other way.
    Over,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub standing: Standing,
    /// Whether the job as a whole has left the queue, in this allocation or a later one.
    pub has_left_queue: bool,
    pub may_requeue: bool,
    /// Whether it has been chosen to make way for another job. It runs on for its grace time.
    pub is_preempted: bool,
    pub ends_at: Option<SystemTime>,
    /// In Slurm's notation, such as `n[1-4]`.
    pub nodes: String,
    /// Where the batch script was started. With `--no-kill` the job outlives that node.
    pub batch_host: String,
    /// The batch script's standard output, maybe with patterns such as `%j` left in.
    pub output: String,
}

impl Facts {
    /// For a job that Slurm has forgotten.
    pub(crate) fn of_unknown_job() -> Self {
        Self {
            standing: Standing::Over,
            has_left_queue: true,
            may_requeue: false,
            is_preempted: false,
            ends_at: None,
            nodes: String::new(),
            batch_host: String::new(),
            output: String::new(),
        }
    }

    /// Reads a line of [`FIELDS`], for the allocation that followed `own_restarts` requeues.
    pub(crate) fn parse(line: &str, own_restarts: u32) -> Option<Self> {
        let fields: Vec<_> = line.splitn(9, '|').map(str::trim).collect();
        let [state, restarts, requeue, end, preempted, reason, nodes, host, output] = fields[..]
        else {
            return None;
        };
        let (end, preempted) = (end.parse::<u64>().ok(), preempted.parse::<u64>().ok());
        // COMPLETING hides why. A job that is cancelled in its grace time ends after it was chosen;
        // for one that is preempted, Slurm sets both times together.
        let was_preempted = end.zip(preempted).is_some_and(|(end, at)| end.abs_diff(at) <= 1);
        let standing = match state {
            _ if restarts.parse::<u32>().ok()? > own_restarts => Standing::Requeued,
            "RUNNING" | "CONFIGURING" | "RESIZING" | "SIGNALING" => Standing::Running,
            "SUSPENDED" | "STOPPED" => Standing::Suspended,
            "TIMEOUT" | "PREEMPTED" => Standing::Expired,
            "COMPLETING" if reason == "TimeLimit" || was_preempted => Standing::Expired,
            // Slurm's word for a script that a signal has killed, as `--signal=B:TERM` does.
            "COMPLETING" | "FAILED" if reason == "JobLaunchFailure" => Standing::Expired,
            _ => Standing::Over,
        };
        Some(Self {
            standing,
            has_left_queue: FINAL_STATES.split(' ').any(|it| it == state),
            may_requeue: requeue != "0",
            is_preempted: preempted.is_some(),
            ends_at: end.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(it))),
            nodes: nodes.to_owned(),
            batch_host: host.to_owned(),
            output: output.to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_job_is_read_whole() {
        let facts = Facts::parse("RUNNING|2|0|1000|N/A|None|n[1,3]|n1|/a|b.out", 2).unwrap();
        let expected = Facts {
            standing: Standing::Running,
            has_left_queue: false,
            may_requeue: false,
            is_preempted: false,
            ends_at: Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1000)),
            nodes: "n[1,3]".to_owned(),
            batch_host: "n1".to_owned(),
            output: "/a|b.out".to_owned(),
        };
        assert_eq!(facts, expected);
        assert_eq!(Facts::parse("squeue: a warning", 0), None);
    }

    #[test]
    fn the_reasons_for_completing_are_told_apart() {
        for (line, standing) in [
            ("COMPLETING|0|1|1000|N/A|None|n1|n1|", Standing::Over),
            ("COMPLETING|0|1|1000|N/A|TimeLimit|n1|n1|", Standing::Expired),
            ("COMPLETING|0|1|1000|1000|None|n1|n1|", Standing::Expired),
            ("COMPLETING|0|1|1000|990|None|n1|n1|", Standing::Over),
            ("COMPLETING|1|1|1000|N/A|None|n1|n1|", Standing::Requeued),
            ("RUNNING|1|1|NONE|N/A|None|n2|n2|", Standing::Requeued),
        ] {
            assert_eq!(Facts::parse(line, 0).unwrap().standing, standing, "{line}");
        }
    }
}
