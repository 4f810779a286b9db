//! One supervisor a job directory, on file systems that have no locks.
//!
//! A contender makes an empty file whose name identifies it, then lists the directory. If it finds
//! another living contender it withdraws, so two can never both win. Dead ones are simply ignored:
//! there is no lock to break, and so no race to break it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use belay_control::Problem;
use rustix::process::{Pid, getpid};

use super::records::private_file;
use super::{JobDirectory, LOCK};
use crate::process;
use crate::words::cannot;

/// A holder whose process cannot be seen from here is dead once it has not touched its file for
/// this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Covers a holder that is just leaving, and contenders that withdrew in each other's favour.
const SUPERVISOR_PATIENCE: Duration = Duration::from_millis(300);
/// The agent of a killed supervisor needs a moment to end the ranks.
const AGENT_PATIENCE: Duration = Duration::from_secs(20);

const SUPERVISOR: &str = "supervisor";
const AGENT: &str = "agent";

pub struct Holder {
    pub pid: Pid,
    pub host: String,
    /// Whether its pid means the same here.
    pub is_local: bool,
    is_supervisor: bool,
    path: PathBuf,
}

/// Held until dropped.
pub struct Lock {
    directory: PathBuf,
    own: PathBuf,
    agent: Option<PathBuf>,
}

impl Lock {
    pub fn acquire(job: &JobDirectory) -> Result<Self, Problem> {
        let directory = job.file(LOCK);
        let started = Instant::now();
        loop {
            let own =
                enter(&directory, SUPERVISOR, getpid()).map_err(cannot("write to", job.path()))?;
            let lock = Self { directory: directory.clone(), own, agent: None };
            let rivals = living(&directory).into_iter().filter(|holder| holder.path != lock.own);
            let Some(rival) = rivals.max_by_key(|holder| holder.is_supervisor) else {
                lock.remove_the_dead();
                return Ok(lock);
            };
            drop(lock);
            let patience = if rival.is_supervisor { SUPERVISOR_PATIENCE } else { AGENT_PATIENCE };
            if started.elapsed() > patience {
                return Err(in_use(job, &rival));
            }
            let jitter =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % 9973;
            thread::sleep(Duration::from_micros(5000 + u64::from(jitter)));
        }
    }

    /// Keeps the directory locked while this agent lives, even if the supervisor is killed.
    pub fn share_with_agent(&mut self, pid: Pid) {
        self.agent.take().map(fs::remove_file);
        self.agent = enter(&self.directory, AGENT, pid).ok();
    }

    /// Tells other hosts that the holder is alive.
    pub fn touch(&self) {
        let _ = private_file().open(&self.own).and_then(|it| it.set_modified(SystemTime::now()));
    }

    fn remove_the_dead(&self) {
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if holder_if_alive(entry.path()).is_none() {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.agent.take().map(fs::remove_file);
        let _ = fs::remove_file(&self.own);
    }
}

/// The living supervisor of a job.
pub fn supervisor(job: &JobDirectory) -> Option<Holder> {
    living(&job.file(LOCK)).into_iter().find(|holder| holder.is_supervisor)
}

fn in_use(job: &JobDirectory, holder: &Holder) -> Problem {
    let (name, pid, host) = (job.name(), holder.pid.as_raw_pid(), &holder.host);
    let hint = if holder.is_local {
        format!("end that job with `belay stop {name}`, or choose another directory with --dir")
    } else {
        format!("stop that job on {host}; if it is dead, try again in {SILENCE_LIMIT:?}")
    };
    Problem::new(format!("{name} is in use by a running job (process {pid} on {host})")).hint(hint)
}

fn enter(directory: &Path, role: &str, pid: Pid) -> io::Result<PathBuf> {
    let started = process::start_time(pid).ok_or_else(|| io::Error::other("/proc is missing"))?;
    let host = process::host_name().replace('/', "_");
    let path =
        directory.join(format!("{role},{},{started},{},{host}", pid.as_raw_pid(), pid_space()));
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    private_file().open(&path)?;
    Ok(path)
}

fn living(directory: &Path) -> Vec<Holder> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| holder_if_alive(entry.path())).collect()
}

fn holder_if_alive(path: PathBuf) -> Option<Holder> {
    let fields: Vec<_> = path.file_name()?.to_str()?.splitn(5, ',').collect();
    let [role, pid, started, space, host] = fields[..] else { return None };
    let pid = Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?)?;
    let is_local = space == pid_space();
    let is_alive = if is_local {
        process::start_time(pid) == Some(started.parse().ok()?)
    } else {
        fs::metadata(&path).ok()?.modified().ok()?.elapsed().unwrap_or_default() < SILENCE_LIMIT
    };
    let (host, is_supervisor) = (host.to_owned(), role == SUPERVISOR);
    is_alive.then_some(Holder { pid, host, is_local, is_supervisor, path })
}

/// Names this boot of this machine, and the namespace in which our pids hold.
fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino());
    format!("{}-{namespace}", boot.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job_with_holder(name: &str) -> (tempfile::TempDir, JobDirectory, fs::File) {
        let place = tempfile::tempdir().unwrap();
        let job = JobDirectory::create(Some(place.path()), Path::new("/")).unwrap();
        fs::create_dir(job.file(LOCK)).unwrap();
        let file = fs::File::create(job.file(LOCK).join(name)).unwrap();
        (place, job, file)
    }

    #[test]
    fn a_reused_pid_does_not_hold_the_lock() {
        let parent = rustix::process::getppid().unwrap();
        let started = process::start_time(parent).unwrap();
        let name =
            |started| format!("supervisor,{},{started},{},here", parent.as_raw_pid(), pid_space());

        let (_place, job, _) = job_with_holder(&name(started));
        assert!(Lock::acquire(&job).err().unwrap().cause.contains("in use"));

        let (_place, job, _) = job_with_holder(&name(started + 1));
        let lock = Lock::acquire(&job).unwrap();
        assert_eq!(supervisor(&job).unwrap().pid, getpid());
        drop(lock);
        assert!(supervisor(&job).is_none());
    }

    #[test]
    fn a_holder_on_another_host_lives_until_it_falls_silent() {
        let (_place, job, file) = job_with_holder("supervisor,7,7,other-boot,far");
        assert!(Lock::acquire(&job).err().unwrap().cause.contains("process 7 on far"));
        file.set_modified(SystemTime::now() - 2 * SILENCE_LIMIT).unwrap();
        assert!(Lock::acquire(&job).is_ok());
    }
}
