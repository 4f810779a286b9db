//! One supervisor a job directory, on file systems that have no locks and hosts whose clocks differ.
//!
//! A contender makes an empty file whose name identifies it, then lists the directory. If it finds
//! another living contender it withdraws, so two can never both win. One on another host cannot be
//! known to be dead, so it is evicted: its file is renamed, which ends its right to renew its lease,
//! and the winner waits until that lease is over.

mod holder;
mod tenure;

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use belay_control::Problem;
use belay_control::lease::{FENCE_MARGIN, LEASE};
use rustix::process::{Pid, getpid};

pub use self::holder::{Holder, Pulse};
use self::holder::{Role, last_touch};
pub use self::tenure::Tenure;
use super::{JobDirectory, LOCK};
use crate::driver::Inbox;
use crate::words::cannot;

/// A holder that has not touched its file for this long has no lease left, nor have its nodes.
pub const FENCE: Duration = LEASE.saturating_add(FENCE_MARGIN);
/// Covers a holder that is just leaving, and contenders that withdrew in each other's favour.
const SUPERVISOR_PATIENCE: Duration = Duration::from_millis(300);
/// The agent of a killed supervisor needs a moment to end the ranks.
const AGENT_PATIENCE: Duration = Duration::from_secs(20);

/// Held until dropped.
pub struct Lock {
    directory: PathBuf,
    own: Holder,
    agent: Option<PathBuf>,
    tenure: Tenure,
    /// The thread that touches the file ends when this is dropped.
    keeper: Option<Sender<()>>,
    predecessor_seen: Option<SystemTime>,
}

impl Lock {
    /// Tenure, or its loss, is posted from now on.
    pub fn acquire(job: &JobDirectory, inbox: Inbox) -> Result<Self, Problem> {
        let started = Instant::now();
        loop {
            let mut lock = Self::enter(job).map_err(cannot("write to", job.path()))?;
            let mut others = Holder::all(&lock.directory);
            others.retain(|holder| holder.path != lock.own.path);
            let rival = match others.iter().filter(|it| it.runs_here()).max_by_key(|it| it.role) {
                Some(rival) if rival.role >= Role::Agent && !rival.is_superseded() => rival.clone(),
                _ => match lock.outlast(&others).map_err(cannot("write to", job.path()))? {
                    Some(rival) => rival,
                    None => {
                        let keeper = lock.tenure.keep(inbox);
                        lock.keeper = Some(keeper.map_err(cannot("hold", job.path()))?);
                        return lock.tenure.confirm().map(|()| lock);
                    }
                },
            };
            drop(lock);
            let is_agent = rival.role == Role::Agent;
            if started.elapsed() > if is_agent { AGENT_PATIENCE } else { SUPERVISOR_PATIENCE } {
                return Err(in_use(job, &rival));
            }
            let jitter =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % 9973;
            thread::sleep(Duration::from_micros(5000 + u64::from(jitter)));
        }
    }

    fn enter(job: &JobDirectory) -> io::Result<Self> {
        let directory = job.file(LOCK);
        let own = Holder::enter(&directory, Role::Supervisor, getpid())?;
        let name = own.path.file_name().unwrap_or_default().into();
        let tenure = Tenure::new(File::open(&directory)?, name);
        Ok(Self { directory, own, agent: None, tenure, keeper: None, predecessor_seen: None })
    }

    /// Waits until none of these can write any more, and removes their files; or else gives one
    /// that is alive.
    fn outlast(&mut self, others: &[Holder]) -> io::Result<Option<Holder>> {
        let started = Instant::now();
        let mut quiet_from = None;
        for other in others {
            let is_dead = other.is_local && !other.runs_here();
            let last_lease_began = match other.role {
                Role::Agent => None,
                Role::Supervisor if is_dead => None,
                Role::Supervisor => {
                    let watched_from = Instant::now();
                    let pulse = (!other.is_superseded()).then(|| other.pulse(FENCE).ok()).flatten();
                    if pulse.is_some_and(|it| it == Pulse::Beating || other.is_suspended()) {
                        return Ok(Some(other.clone()));
                    }
                    let evicted = other.path_as(Role::Evicted);
                    match fs::rename(&other.path, &evicted).and_then(|()| last_touch(&evicted)) {
                        Ok(last) if pulse == Some(Pulse::SilentSince(last)) => Some(watched_from),
                        // It has left in good order, or another contender has evicted it.
                        Err(error) if error.kind() == io::ErrorKind::NotFound => (evicted.exists()
                            || other.path_as(Role::Nodes).exists())
                        .then(Instant::now),
                        outcome => outcome.map(|_| Some(Instant::now()))?,
                    }
                }
                Role::Nodes | Role::Evicted => Some(started),
            };
            quiet_from = quiet_from.max(last_lease_began.map(|began| began + FENCE));
        }
        if let Some(quiet_from) = quiet_from {
            thread::sleep(quiet_from.saturating_duration_since(Instant::now()));
        }
        for other in others {
            let seen = last_touch(&other.path_as(Role::Evicted)).ok();
            self.predecessor_seen = self.predecessor_seen.max(seen);
            let _ = [other.path.clone(), other.path_as(Role::Evicted)].map(fs::remove_file);
        }
        Ok(None)
    }

    /// Keeps the directory locked while this agent lives, even if the supervisor is killed.
    pub fn share_with_agent(&mut self, pid: Pid) {
        self.agent.take().map(fs::remove_file);
        self.agent = Holder::enter(&self.directory, Role::Agent, pid).ok().map(|it| it.path);
    }

    /// Makes the next holder wait for a lease, unless [`Self::nodes_have_halted`] follows.
    pub fn share_with_nodes(&self) -> Result<(), Problem> {
        let entered = Holder::enter(&self.directory, Role::Nodes, getpid());
        entered.map(drop).map_err(cannot("write to", &self.directory))
    }

    /// No process of the job can change a file any more, on any node.
    pub fn nodes_have_halted(&self) {
        let _ = fs::remove_file(self.own.path_as(Role::Nodes));
    }

    /// When the supervisor that had to be evicted last touched its file.
    pub fn predecessor_seen(&self) -> Option<SystemTime> {
        self.predecessor_seen
    }

    pub fn tenure(&self) -> &Tenure {
        &self.tenure
    }

    pub fn holder(&self) -> &Holder {
        &self.own
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.tenure.confirm().is_ok() {
            self.agent.take().map(fs::remove_file);
            let _ = fs::remove_file(&self.own.path);
        }
    }
}

/// The supervisors that have not left in good order, alive or not.
pub fn claimants(job: &JobDirectory) -> impl Iterator<Item = Holder> + use<> {
    Holder::all(&job.file(LOCK)).into_iter().filter(|holder| holder.role == Role::Supervisor)
}

/// The living supervisor of a job. It takes some seconds to rule out one on another host.
pub fn supervisor(job: &JobDirectory) -> Option<Holder> {
    claimants(job).find(Holder::is_alive)
}

fn in_use(job: &JobDirectory, holder: &Holder) -> Problem {
    let (name, pid, host) = (job.name(), holder.pid.as_raw_pid(), &holder.host);
    Problem::new(format!("{name} is in use by a running job (process {pid} on {host})")).hint(
        format!("end that job with `belay stop {name}`, or choose another directory with --dir"),
    )
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::driver::{Mail, Message};
    use crate::process;

    fn job_with_holder(name: &str) -> (tempfile::TempDir, JobDirectory, File) {
        let place = tempfile::tempdir().unwrap();
        let job = JobDirectory::create(Some(place.path()), Path::new("/")).unwrap();
        fs::create_dir(job.file(LOCK)).unwrap();
        let file = File::create(job.file(LOCK).join(name)).unwrap();
        (place, job, file)
    }

    fn acquire(job: &JobDirectory) -> Result<Lock, Problem> {
        Lock::acquire(job, Mail::new().inbox())
    }

    #[test]
    fn a_reused_pid_does_not_hold_the_lock() {
        let parent = rustix::process::getppid().unwrap();
        let (started, space) = (process::start_time(parent).unwrap(), process::pid_space());
        let name = |started| format!("supervisor,{},{started},{space},,here", parent.as_raw_pid());

        let (_place, job, _) = job_with_holder(&name(started));
        assert!(acquire(&job).err().unwrap().cause.contains("in use"));

        let (_place, job, _) = job_with_holder(&name(started + 1));
        let lock = acquire(&job).unwrap();
        assert_eq!(supervisor(&job).unwrap().pid, getpid());
        drop(lock);
        assert!(supervisor(&job).is_none());
    }

    #[test]
    fn a_holder_on_another_host_lives_while_it_touches_whatever_its_clock_says() {
        let (_place, job, file) = job_with_holder("supervisor,7,7,other-boot,,far");
        thread::scope(|scope| {
            let contender = scope.spawn(|| acquire(&job).err().unwrap());
            for second in (0..).take_while(|_| !contender.is_finished()) {
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
                thread::sleep(Duration::from_millis(20));
            }
            assert!(contender.join().unwrap().cause.contains("process 7 on far"));
        });
        file.set_modified(SystemTime::now() + Duration::from_secs(3600)).unwrap();
        let started = Instant::now();
        let _lock = acquire(&job).unwrap();
        assert!(started.elapsed() >= FENCE);
        assert_eq!(Holder::all(&job.file(LOCK)).len(), 1);
    }

    #[test]
    fn the_nodes_of_a_dead_supervisor_are_waited_for() {
        let (_place, job, _) =
            job_with_holder(&format!("nodes,1,0,{},,here", process::pid_space()));
        let started = Instant::now();
        acquire(&job).unwrap();
        assert!(started.elapsed() >= FENCE);
    }

    #[test]
    fn a_holder_whose_file_is_taken_hears_that_it_is_evicted() {
        let ((_place, job, _), mail) = (job_with_holder("stray"), Mail::new());
        let lock = Lock::acquire(&job, mail.inbox()).unwrap();
        fs::rename(&lock.own.path, lock.own.path_as(Role::Evicted)).unwrap();
        let fenced_from = belay_control::lease::now() + LEASE;
        loop {
            match mail.receive(Instant::now() + Duration::from_secs(60)).unwrap() {
                Message::Tenure(end) => assert!(end <= fenced_from),
                message => break assert!(matches!(message, Message::Evicted)),
            }
        }
        assert!(lock.tenure().confirm().is_err());
    }
}
