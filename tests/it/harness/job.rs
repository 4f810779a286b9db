//! A running command, usually `belay run`, and what a test can do to it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command};
use std::time::Duration;

use belay_control::Epoch;
use rustix::process::Signal;
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::outcome::transcript;
use super::{Outcome, PATIENCE, Process, Site, poll, process};

/// What `belay status --json` prints.
#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub state: String,
    pub checkpoint: Epoch,
    pub restarts: u32,
    pub ranks: Vec<RankStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub pid: Option<i32>,
    pub host: String,
}

/// Dropping it kills the command and its descendants.
pub struct Job {
    child: Child,
    process: Process,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    pub site: Site,
}

impl Job {
    /// The exit code of a job that was stopped with a checkpoint.
    pub const STOPPED: i32 = 75;

    pub(super) fn spawn(site: Site, command: &mut Command) -> Self {
        let capture = || NamedTempFile::new_in(site.root()).expect("the site is writable");
        let (stdout, stderr) = (capture(), capture());
        let child = command
            .stdout(stdout.reopen().expect("it was just made"))
            .stderr(stderr.reopen().expect("it was just made"))
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let process = Process::open(child.id().cast_signed(), |_| true).expect("it is not reaped");
        Self { child, process, stdout, stderr, site }
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("the input is piped, and taken once")
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    pub fn ends_within(&self, limit: Duration) -> bool {
        self.process.ends_within(limit)
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.wait_until("a status", |_| true)
    }

    /// Waits for `ask` to give an answer; fails at once if the job ends without one.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
        let answer = poll(PATIENCE, || {
            let ended = self.has_ended();
            let answer = ask();
            (answer.is_some() || ended).then_some(answer)
        });
        match answer {
            Some(Some(answer)) => answer,
            Some(None) => self.fail(&format!("the job ended while the test waited for {what}")),
            None => self.fail(&format!("gave up waiting for {what}")),
        }
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        self.wait_for(what, || self.site.try_status().filter(&holds))
    }

    #[track_caller]
    pub fn wait_running(&self) -> Status {
        self.wait_until("the job to run", |status| status.state == "running")
    }

    /// Waits for `text` on either stream.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let seen = || self.stdout().contains(text) || self.stderr().contains(text);
        self.wait_for(&format!("{text:?}"), || seen().then_some(()));
    }

    /// Waits until every rank has reached `gate(name)` of `testing.h` for the first time.
    #[track_caller]
    pub fn wait_at(&self, gate: &str) {
        for RankStatus { rank, .. } in self.wait_running().ranks {
            self.wait_for_output(&format!("rank {rank} waits at gate {gate}\n"));
        }
    }

    pub fn open(&self, gate: &str) {
        self.site.open(gate);
    }

    /// Commits a checkpoint and returns its epoch.
    #[track_caller]
    pub fn checkpoint(&self) -> Epoch {
        let before = self.wait_running().checkpoint;
        let outcome = self.site.ask("checkpoint", &[]);
        let epoch = self.status().checkpoint;
        if !outcome.status.success() || epoch <= before {
            self.fail(&format!("no checkpoint was committed: {}", outcome.stderr));
        }
        epoch
    }

    /// The process that the status names for the rank, if it is still part of this job.
    pub fn rank_process(&self, rank: u32) -> Option<Process> {
        let pid = self.site.try_status()?.ranks.iter().find(|entry| entry.rank == rank)?.pid?;
        Process::open(pid, |pid| process::descends_from(pid, self.process.pid))
    }

    /// Sends the rank SIGKILL and waits until it is dead.
    #[track_caller]
    pub fn kill_rank(&self, rank: u32) {
        let kill = || self.rank_process(rank).filter(|process| process.signal(Signal::KILL));
        self.wait_for("a rank to kill", kill).ends_within(PATIENCE);
    }

    /// Kills the rank and waits until the job runs again.
    #[track_caller]
    pub fn kill_and_recover(&self, rank: u32) -> Status {
        let restarts = self.wait_running().restarts;
        self.kill_rank(rank);
        self.wait_recovered(restarts + 1)
    }

    #[track_caller]
    pub fn wait_recovered(&self, restarts: u32) -> Status {
        self.wait_until("recovery", |now| now.state == "running" && now.restarts >= restarts)
    }

    /// Signals `belay` itself.
    pub fn signal(&self, signal: Signal) {
        assert!(self.process.signal(signal), "the job has already ended");
    }

    pub fn descendants(&self) -> Vec<Process> {
        Process::all(|pid| process::descends_from(pid, self.process.pid))
    }

    #[track_caller]
    pub fn agent(&self) -> Process {
        let is_agent =
            |process: &Process| process.command_line().split(' ').nth(1) == Some("agent");
        self.wait_for("an agent", || self.descendants().into_iter().find(is_agent))
    }

    /// `belay stop`; go on with [`Site::resume`].
    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.wait_running();
        self.site.ask("stop", &[]).success();
        self.finish().code(Self::STOPPED)
    }

    /// Waits for the end, whatever the exit code.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.finish_within(PATIENCE)
    }

    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Outcome {
        if !self.process.ends_within(limit) {
            self.fail("the command did not end");
        }
        let status = self.child.wait().expect("it has ended");
        Outcome { status, stdout: self.stdout(), stderr: self.stderr(), log: self.site.log() }
    }

    /// Fails the test with all that is known about the job.
    #[track_caller]
    pub fn fail(&self, reason: &str) -> ! {
        panic!("{reason}\n{}", self.transcript())
    }

    /// The ends of its output and of its log.
    pub fn transcript(&self) -> String {
        transcript(&self.stdout(), &self.stderr(), &self.site.log())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Once the child is reaped, its id may be a stranger's.
        if let Ok(None) = self.child.try_wait() {
            let descendants = self.descendants();
            for process in [&self.process].into_iter().chain(&descendants) {
                process.signal(Signal::KILL);
            }
            self.child.wait().ok();
        }
    }
}

fn read(capture: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(capture).expect("the site is readable")).into_owned()
}
