//! The words at the head of a segment through which processes find and wake its owner.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::Duration;

use belay_protocol::{Address, Layout, News};
use rustix::thread::futex;

use super::process::Identity;
use crate::idle;

const AWAKE: u32 = 0;
const WANTS_FRAMES: u32 = 1;
const WANTS_ANY_NEWS: u32 = 2;

#[repr(C)]
struct Owner {
    /// Zero until the owner has arrived in this incarnation.
    pid: AtomicU32,
    proof: AtomicU64,
    proof_address: AtomicUsize,
    callers: AtomicU32,
}

#[derive(Clone, Copy)]
pub struct Board<'a> {
    owner: &'a Owner,
    sleep: &'a AtomicU32,
}

impl Board<'_> {
    /// # Safety
    /// A segment is mapped at `segment` for as long as the board is used.
    #[inline]
    pub unsafe fn at(segment: Address) -> Self {
        let [owner, sleep] = Layout::MACHINE_LINES.map(|offset| segment + offset);
        // SAFETY: the layout gives us these two aligned lines, and any bits are valid atomics.
        unsafe { Self { owner: &*(owner as *const Owner), sleep: &*(sleep as *const AtomicU32) } }
    }

    pub fn publish(self, identity: Identity) {
        self.owner.proof.store(identity.proof, Ordering::Relaxed);
        self.owner.proof_address.store(identity.proof_address, Ordering::Relaxed);
        self.owner.pid.store(identity.pid, Ordering::Release);
    }

    pub fn identity(self) -> Option<Identity> {
        let pid = self.owner.pid.load(Ordering::Acquire);
        (pid != 0).then(|| Identity {
            pid,
            proof: self.owner.proof.load(Ordering::Relaxed),
            proof_address: self.owner.proof_address.load(Ordering::Relaxed),
        })
    }

    /// Hands out numbers where there are no ranks to go by.
    pub fn take_number(self) -> u32 {
        self.owner.callers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn announce_sleep(self, for_acknowledgements: bool, longest: Duration) -> Nap {
        let wish = if for_acknowledgements { WANTS_ANY_NEWS } else { WANTS_FRAMES };
        let wish = self.sleep.fetch_max(wish, Ordering::SeqCst).max(wish);
        fence(Ordering::SeqCst);
        Nap { word: self.sleep.as_ptr().expose_provenance(), wish, longest }
    }

    #[inline]
    pub fn wake(self, news: News) {
        // Either the sleeper sees the news or we see its wish. Ranks with cores of their own sleep
        // only while closing, and briefly, so they spare themselves the fence.
        if idle::shares_cores() {
            fence(Ordering::SeqCst);
        }
        let least = if news == News::Frames { WANTS_FRAMES } else { WANTS_ANY_NEWS };
        if self.sleep.load(Ordering::Relaxed) >= least {
            self.wake_now();
        }
    }

    #[cold]
    fn wake_now(self) {
        if self.sleep.swap(AWAKE, Ordering::SeqCst) != AWAKE {
            let _ = futex::wake(self.sleep, futex::Flags::empty(), i32::MAX.cast_unsigned());
        }
    }
}

/// Wakes the threads of a segment's owner, without the provider's lock.
#[derive(Clone, Copy)]
pub struct Bell(pub(super) Address);

impl Bell {
    /// # Safety
    /// The process has not been restored since the bell was made.
    pub unsafe fn ring(self) {
        // SAFETY: segments stay mapped until a restore.
        unsafe { Board::at(self.0) }.wake_now();
    }
}

/// A sleep that has been announced, to be taken without the provider's lock.
pub struct Nap {
    word: Address,
    wish: u32,
    longest: Duration,
}

impl Nap {
    pub fn take(self) {
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: self.longest.subsec_nanos().into() };
        // SAFETY: only the kernel reads the word. If a restore has taken its mapping away since the
        // lock was dropped, the call fails or times out.
        unsafe { libc::syscall(libc::SYS_futex, self.word, libc::FUTEX_WAIT, self.wish, &timeout) };
    }
}
