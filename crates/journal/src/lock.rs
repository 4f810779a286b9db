//! The lock that orders records, which survives its holder's death.
//!
//! `flock` is missing on some file systems and needs a descriptor; glibc's robust mutexes use a
//! cached thread id, which is wrong after `vfork` and after a restore.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, read};
use rustix::thread::{futex, gettid};
use zerocopy::FromBytes;

use crate::{path, system};

/// How long a waiter sleeps before it looks whether the holder is alive.
const PATIENCE_MS: u16 = 20;
const CONTENDED: u32 = 1 << 31;

/// Holds its owner's thread id, or zero.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Lock(AtomicU32);

pub struct Guard<'a>(&'a AtomicU32);

impl Lock {
    /// `None` if a living thread still holds it at `deadline_s`, which may have passed.
    pub fn acquire(&self, deadline_s: i64) -> Option<Guard<'_>> {
        let me = gettid().as_raw_pid().cast_unsigned();
        let replace = |old, new| self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok();
        if replace(0, me) {
            return Some(Guard(&self.0));
        }
        loop {
            let seen = self.0.load(SeqCst);
            let owner = seen & !CONTENDED;
            // The lock is never taken twice, so our own id is that of a dead namesake.
            if owner == 0 || owner == me || !is_alive(owner) {
                if replace(seen, me | CONTENDED) {
                    return Some(Guard(&self.0));
                }
            } else if system::now_s() >= deadline_s {
                return None;
            } else if replace(seen, seen | CONTENDED) {
                system::wait_on(self.0.as_ptr().addr(), seen | CONTENDED, PATIENCE_MS);
            }
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if self.0.swap(0, SeqCst) & CONTENDED != 0 {
            let _ = futex::wake(self.0, futex::Flags::empty(), 1);
        }
    }
}

/// A zombie counts as dead: its parent may be the one that waits.
pub fn is_alive(thread: u32) -> bool {
    let path = path::short(format_args!("/proc/{thread}/stat"));
    let mut text = [0; 64];
    let length = open(path.c_str(), OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| read(file, &mut text[..]));
    match length {
        Ok(length) => {
            let after_name = text[..length].rsplit(|&byte| byte == b')').next();
            !matches!(after_name, Some([b' ', b'Z' | b'X', ..]))
        }
        Err(error) => !matches!(error, Errno::NOENT | Errno::SRCH),
    }
}
