//! What the kernel holds for the whole process, besides memory and descriptors.

use rustix::fs::Mode;
use rustix::process::umask;

use super::signals::{self, Taken};
use super::timers::Timers;
use crate::clocks::Readings;
use crate::identity;
use crate::x86_64::syscall;

const LIMITS: usize = 16;

/// The soft limit and the hard one.
type Limit = [u64; 2];

pub struct ProcessState {
    pub believed_id: i32,
    clocks: Readings,
    timers: Timers,
    limits: [Limit; LIMITS],
    umask: Mode,
    refuses_huge_pages: bool,
    _pending: Taken,
}

fn limit(resource: usize) -> Limit {
    let mut limit = Limit::default();
    // SAFETY: writes one limit.
    unsafe { syscall(libc::SYS_getrlimit, [resource, limit.as_mut_ptr().addr()]) };
    limit
}

impl ProcessState {
    pub fn save() -> Result<Self, &'static str> {
        if identity::id_address() == 0 {
            return Err("this kernel was built without CONFIG_CHECKPOINT_RESTORE");
        }
        if !signals::save_actions() {
            return Err("it has no memory left");
        }
        let mask = umask(Mode::all());
        umask(mask);
        Ok(Self {
            believed_id: identity::process_id(),
            clocks: Readings::save(),
            timers: Timers::save().ok_or("its timers cannot be read from /proc")?,
            limits: std::array::from_fn(limit),
            umask: mask,
            // SAFETY: touches no memory.
            refuses_huge_pages: unsafe {
                syscall(libc::SYS_prctl, [libc::PR_GET_THP_DISABLE as usize]) == 1
            },
            _pending: signals::take_pending_of_process(),
        })
    }

    pub fn restore(&self) {
        self.clocks.restore();
        signals::restore_actions();
        self.timers.restore();
        umask(self.umask);
        for (resource, saved) in self.limits.iter().enumerate() {
            // A hard limit cannot be raised, and the new one may be lower.
            let ceiling = limit(resource)[1];
            let allowed = saved.map(|value| value.min(ceiling));
            // SAFETY: reads one limit.
            unsafe { syscall(libc::SYS_setrlimit, [resource, allowed.as_ptr().addr()]) };
        }
        if self.refuses_huge_pages {
            // SAFETY: touches no memory.
            unsafe { syscall(libc::SYS_prctl, [libc::PR_SET_THP_DISABLE as usize, 1]) };
        }
    }
}
