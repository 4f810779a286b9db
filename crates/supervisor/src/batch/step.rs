//! One `belay run` or `belay resume` of a batch script, through all the job's allocations.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belay_control::{Epoch, Problem, layout};
use belay_slurm::{Allocation, Standing};
use serde::{Deserialize, Serialize};

use super::claim;
use super::copies::Copies;
use super::ledger::{Ledger, Mark};
use super::restoring::Rerun;
use super::script::Script;
use crate::directory::JobDirectory;
use crate::directory::lock::Lock;
use crate::directory::records::{self, Durability, Text};
use crate::input;
use crate::machine::Ending;
use crate::output::{Remains, Transcript};
use crate::settings::Options;
use crate::words::cannot;

pub const RECORD: &str = "step.json";
const OUTPUT: &str = "output";
/// File times are coarse. A requeue takes far longer than this.
const TIME_SLACK: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
pub struct StepRecord {
    pub traits: BTreeSet<u64>,
    /// Known once the step's job exists.
    pub job: Option<StepJob>,
    /// Known once the step is over, for good.
    pub end: Option<StepEnd>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepJob {
    /// As the user would name it, in the step's working directory.
    pub name: Text,
    pub token: u64,
    /// How much of its input the job had read before this step.
    pub input_offset: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StepEnd {
    pub exit_code: u8,
    input_bytes: u64,
}

#[derive(Clone)]
pub struct Step {
    pub(super) ledger: Ledger,
    pub(super) script: Script,
    /// Whether an earlier allocation had begun it.
    pub is_repeat: bool,
    pub is_resume: bool,
    path: PathBuf,
    /// Whether the job's files have been rolled back since they were copied.
    copies_are_due: bool,
}

impl Step {
    /// Nothing outside a batch script. `command` is empty for `resume`.
    pub(super) fn claim(command: &[OsString], options: &Options) -> Result<Option<Self>, Problem> {
        let Some(allocation) = Allocation::current().filter(|_| Allocation::is_batch()) else {
            return Ok(None);
        };
        let script = Script::find();
        let ledger = Ledger::open(allocation, script.process(), options.directory.as_deref())?;
        let path =
            claim::claim(&ledger, command, options).map_err(cannot("write to", &ledger.steps()))?;
        let is_resume = command.is_empty();
        let mut step =
            Self { ledger, script, path, is_repeat: false, is_resume, copies_are_due: false };
        step.is_repeat = step.record()?.job.is_some();
        Ok(Some(step))
    }

    /// Leaves the step to the program that this process is about to become.
    pub fn release(&self) {
        let _ = fs::remove_file(claim::marker(&self.ledger, &self.path));
    }

    pub fn record(&self) -> Result<StepRecord, Problem> {
        records::read(&self.path.join(RECORD))
    }

    fn amend(&self, change: impl FnOnce(&mut StepRecord)) -> Result<(), Problem> {
        let (mut record, path) = (self.record()?, self.path.join(RECORD));
        change(&mut record);
        records::write(&path, &record, Durability::Synced)
            .and_then(|()| records::sync(&self.path))
            .map_err(cannot("write", &path))
    }

    /// From now on, the step goes on with this job.
    pub fn begin(&self, job: &JobDirectory, token: u64) -> Result<Transcript, Problem> {
        if !self.is_repeat {
            self.ledger.link_from(job);
            let (name, input_offset) = (Text::new(job.given_name()), input::spooled_bytes(job));
            self.amend(|record| record.job = Some(StepJob { name, token, input_offset }))?;
        }
        // If this step is interrupted, an `rm` at the script's top must not cost them their results.
        self.ledger.steps_with_uncopied().for_each(|step| Copies::of(&step).link_uncopied());
        let path = self.path.join(OUTPUT);
        Transcript::open(&path).map_err(cannot("write", &path))
    }

    /// For a step that is over: makes its output, input and files what they were at its end.
    pub(super) fn repeat(&self, job: &StepJob, end: StepEnd) -> Result<u8, Problem> {
        self.replay_output()?;
        input::skip(end.input_bytes);
        let name = PathBuf::from(job.name.to_os());
        let directory = JobDirectory::find(Some(&name)).map_or(name, |it| it.path().to_owned());
        let kept = layout::kept(&directory);
        self.restore(|rerun| rerun.restore_results(&self.copies(), &self.ledger, &kept))?;
        Ok(end.exit_code)
    }

    /// The same for a step that was interrupted, and is to go on from `epoch`.
    pub fn catch_up(
        &self,
        job: &JobDirectory,
        epoch: Epoch,
        lock: &Lock,
    ) -> Result<Remains, Problem> {
        let remains = self.replay_output()?;
        input::skip(self.input_bytes(job)?);
        // Someone may have taken the job further with `belay resume`.
        if self.copies().list().epoch < epoch {
            self.copies().keep_exact(epoch).map_err(cannot("write to", &self.path))?;
        }
        self.restore(|rerun| rerun.restore_work(&self.copies(), job, lock.predecessor_seen()))?;
        Ok(remains)
    }

    /// For an interrupted step whose job has since been finished by another `belay`.
    pub fn accept_finished(&self, job: &JobDirectory) -> Result<u8, Problem> {
        let record = self.record()?;
        if let Some((job, end)) = record.job.zip(record.end) {
            return self.repeat(&job, end);
        }
        self.replay_output()?;
        self.finish(job, 0, 0).map(|()| 0)
    }

    fn replay_output(&self) -> Result<Remains, Problem> {
        let path = self.path.join(OUTPUT);
        Transcript::replay(&path).map_err(cannot("repeat the output in", &path))
    }

    fn input_bytes(&self, job: &JobDirectory) -> Result<u64, Problem> {
        let offset = self.record()?.job.map_or(0, |job| job.input_offset);
        Ok(input::spooled_bytes(job).saturating_sub(offset))
    }

    fn restore(&self, restore: impl FnOnce(Rerun) -> Result<(), Problem>) -> Result<(), Problem> {
        // The file system's clock need not agree with this host's.
        let marker = claim::marker(&self.ledger, &self.path);
        let now = fs::write(&marker, "\n").and_then(|()| fs::metadata(&marker)?.modified());
        let started = now.map_err(cannot("write", &marker))? - self.script.age() - TIME_SLACK;
        restore(Rerun { started }).inspect_err(|_| drop(self.ledger.mark(Mark::Spoilt)))
    }

    fn copies(&self) -> Copies {
        Copies::of(&self.path)
    }

    /// The cut is made, and the epoch is about to commit.
    pub fn before_commit(&mut self, job: &Path, epoch: Epoch) -> Result<(), Problem> {
        self.copies_are_due = false;
        self.copies().update(job, epoch).map_err(cannot("write to", &self.path))
    }

    pub fn after_commit(&self) {
        let _ = self.ledger.mark(Mark::Progress);
    }

    pub fn before_rollback(&mut self, epoch: Epoch) -> Result<(), Problem> {
        self.copies_are_due = true;
        self.copies().keep_exact(epoch).map_err(cannot("write to", &self.path))
    }

    /// `epoch` is the newest.
    pub fn while_running(&mut self, job: &Path, epoch: Epoch) {
        if std::mem::take(&mut self.copies_are_due) && epoch > 0 {
            let _ = self.copies().update(job, epoch);
        }
    }

    /// Whether the step is to go on in another allocation, rather than be over.
    pub fn is_interrupted(&self, ending: &Ending, is_terminating: bool) -> bool {
        let is_running = |facts: belay_slurm::Facts| facts.standing == Standing::Running;
        match ending {
            Ending::Finished | Ending::Signalled(libc::SIGINT) => false,
            // A failure may be Slurm's doing, and heard of before its signal.
            _ => is_terminating || !self.ledger.allocation.facts().map_or(true, is_running),
        }
    }

    /// Later allocations will not run the step again. The job's journal must still be there.
    pub fn finish(&self, job: &JobDirectory, epoch: Epoch, exit_code: u8) -> Result<(), Problem> {
        let copied = self.copies().update(job.path(), epoch);
        let input_bytes = self.input_bytes(job)?;
        self.amend(|record| record.end = Some(StepEnd { exit_code, input_bytes }))?;
        self.after_commit();
        self.copies().drop_links();
        if self.copies().uncopied().next().is_some() {
            self.ledger.note_uncopied(&self.path).map_err(cannot("write to", &self.path))?;
        }
        let is_last = self.ledger.active_steps().len() <= 1;
        for copies in self.ledger.steps_with_uncopied().map(|step| Copies::of(&step)) {
            if is_last { copies.drop_links() } else { copies.link_uncopied() }
        }
        copied.map_err(cannot("write to", &self.path))
    }
}
