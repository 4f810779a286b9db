//! One run of a Slurm job, from its start or requeue to its end or next requeue.

use std::env;
use std::fmt;
use std::str::FromStr;

use crate::command::{Error, run};
use crate::standing::{FIELDS, Facts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Each task of a job array has its own. A requeue keeps it.
    pub job: u32,
    /// How often the job had been requeued before.
    pub restarts: u32,
    /// The array's id and the task's index.
    task: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeue {
    /// Does nothing otherwise, so that it cannot revive a job that has just been cancelled.
    IfRunning,
    EvenIfEnded,
}

impl Allocation {
    /// The allocation that this process runs in.
    pub fn current() -> Option<Self> {
        Some(Self {
            job: number("SLURM_JOB_ID")?,
            restarts: number("SLURM_RESTART_COUNT").unwrap_or(0),
            task: number("SLURM_ARRAY_JOB_ID").zip(number("SLURM_ARRAY_TASK_ID")),
        })
    }

    /// Whether this process was started by a batch script, which a requeue would run again.
    pub fn is_batch() -> bool {
        env::var_os("ENVIRONMENT").is_some_and(|it| it == "BATCH")
    }

    /// The batch script's process, unless `srun` stands between it and this one.
    pub fn script_pid() -> Option<i32> {
        number("SLURM_TASK_PID").filter(|_| env::var_os("SLURM_STEP_ID").is_none())?.try_into().ok()
    }

    /// What Slurm's commands call the job. One task of an array has the array's own id, under
    /// which they would act on all its tasks.
    pub fn name(&self) -> String {
        self.task.map_or_else(|| self.job.to_string(), |(array, index)| format!("{array}_{index}"))
    }

    pub fn facts(&self) -> Result<Facts, Error> {
        let (jobs, format) = (format!("--jobs={}", self.name()), format!("--Format={FIELDS}"));
        match run("squeue", &["--noheader", "--all", "--states=all", &jobs, &format]) {
            Ok(text) if text.trim().is_empty() => Ok(Facts::of_unknown_job()),
            Ok(text) => (text.lines().find_map(|line| Facts::parse(line, self.restarts)))
                .ok_or_else(|| Error::Refused(format!("squeue answered {:?}", text.trim()))),
            Err(Error::Refused(why)) if why.contains("Invalid job id") => {
                Ok(Facts::of_unknown_job())
            }
            Err(error) => Err(error),
        }
    }

    pub fn requeue(&self, when: Requeue) -> Result<(), Error> {
        match when {
            Requeue::IfRunning => run("scontrol", &["requeue", "Incomplete", &self.name()]),
            Requeue::EvenIfEnded => run("scontrol", &["requeue", &self.name()]),
        }
        .map(drop)
    }

    pub fn cancel(&self) -> Result<(), Error> {
        run("scancel", &[&self.name()]).map(drop)
    }

    /// Gives these hosts back. A running job then outlives their failure, even without `--no-kill`.
    pub fn give_up(&self, hosts: &[String], facts: &Facts) -> Result<(), Error> {
        let listed = run("scontrol", &["show", "hostnames", &facts.nodes])?;
        let (gone, kept): (Vec<_>, Vec<_>) =
            listed.lines().partition(|node| hosts.iter().any(|host| host == node));
        if gone.is_empty() {
            return Ok(());
        }
        let (job, nodes) =
            (format!("JobId={}", self.name()), format!("NodeList={}", kept.join(",")));
        run("scontrol", &["update", &job, &nodes]).map(drop)
    }
}

fn number(variable: &str) -> Option<u32> {
    env::var(variable).ok()?.parse().ok()
}

/// Numbers and dots, fit for a file's name.
impl fmt::Display for Allocation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.job, self.restarts)?;
        self.task.iter().try_for_each(|(array, index)| write!(out, ".{array}.{index}"))
    }
}

impl FromStr for Allocation {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers: Result<Vec<u32>, _> = text.split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[job, restarts]) => Ok(Self { job, restarts, task: None }),
            Ok(&[job, restarts, array, index]) => {
                Ok(Self { job, restarts, task: Some((array, index)) })
            }
            _ => Err(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_of_an_array_is_named_by_its_index() {
        for (text, name) in [("12.0", "12"), ("12.3.12.7", "12_7")] {
            let allocation: Allocation = text.parse().unwrap();
            assert_eq!((allocation.to_string(), allocation.name()), (text.into(), name.into()));
        }
        assert_eq!("12".parse::<Allocation>(), Err(()));
    }
}
