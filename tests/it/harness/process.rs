//! Handles on processes that stay true when a process id is used again.

use std::fs;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal,
};

#[derive(Debug)]
pub struct Process {
    pub pid: i32,
    handle: OwnedFd,
}

impl Process {
    /// The process `pid`, if it passes `check`. The handle is taken first, so if it still reaches
    /// a process afterwards, that is the one which was checked.
    pub fn open(pid: i32, check: impl FnOnce(i32) -> bool) -> Option<Self> {
        let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        check(pid).then_some(Self { pid, handle })
    }

    /// Every living process that passes `check`.
    pub fn all(check: impl Fn(i32) -> bool) -> Vec<Self> {
        fs::read_dir("/proc")
            .expect("/proc is mounted")
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter_map(|pid| Self::open(pid, &check))
            .filter(|process| !process.ends_within(Duration::ZERO))
            .collect()
    }

    /// Whether the process was there to receive it.
    pub fn signal(&self, signal: Signal) -> bool {
        !self.ends_within(Duration::ZERO) && pidfd_send_signal(&self.handle, signal).is_ok()
    }

    pub fn ends_within(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).expect("the limit is reasonable");
        let mut watched = [PollFd::new(&self.handle, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&limit))) == Ok(1)
    }

    /// Duplicates of its descriptors.
    pub fn descriptors(&self) -> Vec<OwnedFd> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten();
        let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let duplicate = |number| pidfd_getfd(&self.handle, number, PidfdGetfdFlags::empty()).ok();
        numbers.filter_map(duplicate).collect()
    }

    pub fn command_line(&self) -> String {
        let bytes = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).replace('\0', " ")
    }
}

pub fn parent(pid: i32) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

pub fn descends_from(pid: i32, ancestor: i32) -> bool {
    std::iter::successors(parent(pid), |&pid| parent(pid)).any(|pid| pid == ancestor)
}

/// Whether the process started with this `NAME=value` in its environment.
pub fn inherited(pid: i32, setting: &[u8]) -> bool {
    fs::read(format!("/proc/{pid}/environ"))
        .is_ok_and(|all| all.split(|&byte| byte == 0).any(|entry| entry == setting))
}
