//! Builds a `belay run` command line.

use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};

use super::{Job, Outcome, Site};

#[must_use]
pub struct Launch {
    site: Site,
    belay: Command,
    ranks: u32,
    every: String,
    program: Vec<OsString>,
}

impl Launch {
    pub(super) fn new(site: Site, program: &OsStr) -> Self {
        let mut belay = site.belay();
        belay.args(["run", "--dir"]).arg(site.job_directory());
        Self { site, belay, ranks: 2, every: "never".into(), program: vec![program.into()] }
    }

    pub fn ranks(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    /// Runs on pretended hosts such as `a:2,b:2`, which are all this machine. Set `ranks` too.
    pub fn hosts(self, list: &str) -> Self {
        let rsh = self.site.local_rsh();
        self.flags(["--hosts", list, "--rsh", &rsh])
    }

    pub fn every(self, interval: &str) -> Self {
        Self { every: interval.into(), ..self }
    }

    /// More arguments for `belay run`.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.belay.args(flags);
        self
    }

    /// More arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.program.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.belay.env(name, value);
        self
    }

    /// With [`Stdio::piped`], write to [`Job::stdin`].
    pub fn stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.belay.stdin(input);
        self
    }

    /// Starts `belay` as the last arguments of another command, such as `unshare`.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        let mut outer = Command::new(wrapper[0]);
        outer.args(&wrapper[1..]).arg(self.belay.get_program()).args(self.belay.get_args());
        outer.envs(self.belay.get_envs().filter_map(|(name, value)| Some((name, value?))));
        outer.stdin(Stdio::null());
        self.belay = outer;
        self
    }

    pub fn start(mut self) -> Job {
        self.belay.args(["-n", &self.ranks.to_string(), "--every", &self.every, "--"]);
        self.site.spawn(self.belay.args(self.program))
    }

    /// Runs the job undisturbed.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.start().finish()
    }
}
