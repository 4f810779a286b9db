//! The holder's side of the lock: each touch of its file earns it the directory for one lease.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use belay_control::Problem;
use belay_control::lease::{self, LEASE};
use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, openat, utimensat};
use rustix::io::Errno;

use crate::driver::{Inbox, Message};

pub const TOUCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum Hold {
    /// A time of `lease::now`.
    Until(Duration),
    Lost(Problem),
}

/// A supervisor's hold on its directory, for any of its threads.
#[derive(Clone)]
pub struct Tenure(Arc<Shared>);

struct Shared {
    /// `belay.lock/`, even after the job directory has been moved.
    directory: File,
    name: PathBuf,
    hold: Mutex<Hold>,
}

impl Tenure {
    pub(super) fn new(directory: File, name: PathBuf) -> Self {
        Self(Arc::new(Shared { directory, name, hold: Mutex::new(Hold::Until(Duration::ZERO)) }))
    }

    /// Fails if the supervisor has been evicted, which it may not have heard yet if it was stopped.
    pub fn confirm(&self) -> Result<(), Problem> {
        if matches!(*self.hold(), Hold::Until(end) if end < lease::now() + TOUCH_INTERVAL) {
            self.renew();
        }
        match &*self.hold() {
            Hold::Until(_) => Ok(()),
            Hold::Lost(problem) => Err(problem.clone()),
        }
    }

    /// The time of `lease::now` until which nobody else can take the directory.
    pub fn end(&self) -> Duration {
        match *self.hold() {
            Hold::Until(end) => end,
            Hold::Lost(_) => Duration::ZERO,
        }
    }

    /// Evicts the supervisor. Its file stays, untouched, as if it had died.
    pub fn resign(&self, why: Problem) {
        let mut hold = self.hold();
        if matches!(*hold, Hold::Until(_)) {
            *hold = Hold::Lost(why);
        }
    }

    fn hold(&self) -> MutexGuard<'_, Hold> {
        self.0.hold.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn renew(&self) -> Hold {
        if let lost @ Hold::Lost(_) = self.hold().clone() {
            return lost;
        }
        let started = lease::now();
        let outcome = self.touch();
        // Nobody can take a directory that has been deleted.
        let is_deleted = || self.0.directory.metadata().is_ok_and(|found| found.nlink() == 0);
        if matches!(outcome, Err(Errno::NOENT | Errno::STALE)) && !is_deleted() {
            self.resign(Problem::new("another `belay` has taken the job over"));
        } else if matches!(outcome, Ok(()) | Err(Errno::NOENT))
            && let Hold::Until(end) = &mut *self.hold()
        {
            *end = (started + LEASE).max(*end);
        }
        self.hold().clone()
    }

    fn touch(&self) -> Result<(), Errno> {
        let Shared { directory, name, .. } = &*self.0;
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        utimensat(directory, name, &times, AtFlags::empty())?;
        // If the name is still there, whoever takes it away will see this touch. NFS keeps names
        // for a while, and checks them when their directory is opened.
        let open = |name| openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        open(".".as_ref()).and_then(|_| open(name.as_path())).map(drop)
    }

    /// Touches the file now, and then every second until the sender is dropped.
    pub(super) fn keep(&self, inbox: Inbox) -> io::Result<Sender<()>> {
        self.renew();
        // A busy main loop must not hold up the touches, so another thread waits for it.
        let (news, to_post) = mpsc::sync_channel::<Hold>(1);
        thread::Builder::new()
            .spawn(move || to_post.iter().for_each(|it| inbox.post(it.into())))?;
        let (keeper, released) = mpsc::channel();
        let tenure = self.clone();
        thread::Builder::new().spawn(move || {
            while released.recv_timeout(TOUCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                match tenure.renew() {
                    lost @ Hold::Lost(_) => return drop(news.send(lost)),
                    renewed => drop(news.try_send(renewed)),
                }
            }
        })?;
        Ok(keeper)
    }
}

impl From<Hold> for Message {
    fn from(hold: Hold) -> Self {
        match hold {
            Hold::Until(end) => Self::Tenure(end),
            Hold::Lost(_) => Self::Evicted,
        }
    }
}
