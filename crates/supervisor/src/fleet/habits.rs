//! Carries to other hosts what the job's processes would have inherited from the user's shell.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use procfs::process::Process;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use super::wire::Habits;

const RESOURCES: [Resource; 3] = [Resource::Stack, Resource::Core, Resource::Nofile];

impl Habits {
    /// As they were when this was first called. The limit on open files is then raised, because
    /// each login takes two.
    pub fn own() -> Self {
        static FIRST: LazyLock<Habits> = LazyLock::new(|| {
            let (habits, maximum) = (Habits::read(), getrlimit(Resource::Nofile).maximum);
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
            habits
        });
        FIRST.clone()
    }

    /// Of the variables, only those that controllers and agents read: ranks get the job's own.
    fn read() -> Self {
        let mut variables: Vec<_> = env::vars_os().collect();
        variables.retain(|(name, _)| {
            name.as_bytes().starts_with(b"BELAY_") || name == "LD_LIBRARY_PATH"
        });
        Self {
            variables,
            umask: Process::myself().and_then(|it| it.status()).ok().and_then(|it| it.umask),
            soft_limits: RESOURCES.map(|resource| getrlimit(resource).current).into(),
        }
    }

    /// # Safety
    /// The process has no other thread.
    #[allow(unsafe_code, reason = "it sets variables")]
    pub unsafe fn adopt(&self) {
        for (name, value) in &self.variables {
            // SAFETY: no other thread reads the environment.
            unsafe { env::set_var(name, value) };
        }
        self.umask.map(|mask| umask(Mode::from_raw_mode(mask)));
        for (resource, &wanted) in RESOURCES.into_iter().zip(&self.soft_limits) {
            let maximum = getrlimit(resource).maximum;
            let current = wanted.into_iter().chain(maximum).min();
            let _ = setrlimit(resource, Rlimit { current, maximum });
        }
    }
}
