//! The user's and the group's disk quota, where the kernel knows them (`quotactl_fd`, Linux 5.14).

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::process::{getegid, geteuid};

use super::Room;

const USER_QUOTA: i32 = 0;
const GROUP_QUOTA: i32 = 1;
/// Limits are counted in these; use is counted in bytes.
const QUOTA_BLOCK_BYTES: u64 = 1024;

pub fn limits(path: &Path) -> Vec<Room> {
    let Ok(directory) = File::open(path) else { return Vec::new() };
    let owners = [(USER_QUOTA, geteuid().as_raw()), (GROUP_QUOTA, getegid().as_raw())];
    owners.into_iter().filter_map(|(kind, id)| limit(&directory, kind, id)).collect()
}

fn limit(directory: &File, kind: i32, id: u32) -> Option<Room> {
    // SAFETY: `dqblk` is all integers, for which zero is valid.
    let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
    let command = libc::QCMD(libc::Q_GETQUOTA, kind);
    // SAFETY: Q_GETQUOTA writes one `dqblk` to the address, which points to one.
    let outcome = unsafe {
        libc::syscall(libc::SYS_quotactl_fd, directory.as_raw_fd(), command, id, &raw mut quota)
    };
    // A soft limit turns hard when its grace period ends, so it counts too.
    let limits = [quota.dqb_bsoftlimit, quota.dqb_bhardlimit];
    let blocks = limits.into_iter().filter(|&blocks| outcome == 0 && blocks > 0).min()?;
    let total_bytes = blocks.saturating_mul(QUOTA_BLOCK_BYTES);
    Some(Room { free_bytes: total_bytes.saturating_sub(quota.dqb_curspace), total_bytes })
}
