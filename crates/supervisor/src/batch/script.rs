//! The processes of the batch script that this command is a line of.

use std::iter;
use std::time::Duration;

use belay_control::lease;
use belay_slurm::Allocation;
use rustix::process::{Pid, Signal, getpid};

use crate::process::Process;

#[derive(Clone)]
pub struct Script {
    /// From the script down to this process. Empty if the script cannot be seen from here.
    line: Vec<Process>,
}

impl Script {
    pub fn find() -> Self {
        let is_script =
            |it: &Process| Some(it.pid) == Allocation::script_pid().and_then(Pid::from_raw);
        let mut line: Vec<_> = iter::successors(Process::at(getpid()), Process::parent).collect();
        line.truncate(line.iter().position(is_script).map_or(0, |index| index + 1));
        line.reverse();
        Self { line }
    }

    pub fn process(&self) -> Option<Process> {
        self.line.first().copied()
    }

    /// How long ago the script began; failing that, this process.
    pub fn age(&self) -> Duration {
        let process = self.process().or_else(|| Process::at(getpid()));
        process.map_or(Duration::ZERO, |it| lease::now().saturating_sub(it.started_after_boot()))
    }

    /// Kills it and its subshells, outermost first, so that none sees another end. A shell could
    /// catch any other signal and go on to its next line.
    pub fn end(&self) {
        self.line.iter().filter(|it| it.pid != getpid()).for_each(|it| it.signal(Signal::KILL));
    }
}
