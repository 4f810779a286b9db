//! A lock that a signal handler may try, and that records no thread id, which a restore would change.
//!
//! An atomic exchange waits for the program's outstanding cache misses, which halves the speed of
//! one that polls between scattered updates (HPCC's RandomAccess). So one thread, the favourite,
//! locks with plain stores, and any other pays for both sides' ordering with `membarrier`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};

use rustix::thread::{MembarrierCommand, MembarrierQuery, membarrier, membarrier_query};

use crate::processor::thread_mark;

/// After this many looks the holder is probably waiting for the same core.
const SPINS_BEFORE_YIELD: u32 = 64;
const NOBODY: usize = 0;

pub struct Lock<T> {
    is_held: AtomicBool,
    favourite: AtomicUsize,
    favourite_is_inside: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// The flag by which it is held.
    flag: &'a AtomicBool,
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            is_held: AtomicBool::new(false),
            favourite: AtomicUsize::new(NOBODY),
            favourite_is_inside: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.enter_as_favourite().or_else(|| self.enter_as_other())
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.enter_as_favourite().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
    fn enter_as_favourite(&self) -> Option<Guard<'_, T>> {
        let me = thread_mark();
        if self.favourite.load(Relaxed) != me || self.favourite_is_inside.load(Relaxed) {
            return None;
        }
        self.favourite_is_inside.store(true, Relaxed);
        let guard = Guard { lock: self, flag: &self.favourite_is_inside };
        compiler_fence(SeqCst);
        // Another thread may have come, ended the favour and gone since the first look.
        (!self.is_held.load(Acquire) && self.favourite.load(Relaxed) == me).then_some(guard)
    }

    fn enter_as_other(&self) -> Option<Guard<'_, T>> {
        if self.is_held.swap(true, Acquire) {
            return None;
        }
        let guard = Guard { lock: self, flag: &self.is_held };
        let favourite = self.favourite.load(Relaxed);
        let is_clear = favourite == NOBODY
            || (favourite == thread_mark() || order_all_threads())
                && !self.favourite_is_inside.load(Acquire);
        is_clear.then_some(guard)
    }

    #[inline(never)]
    fn wait(&self) -> Guard<'_, T> {
        loop {
            for _ in 0..SPINS_BEFORE_YIELD {
                if !self.is_held.load(Relaxed)
                    && let Some(guard) = self.enter_as_other()
                {
                    // A second thread that calls the provider will do so again.
                    if self.favourite.load(Relaxed) != thread_mark() {
                        self.favourite.store(NOBODY, Relaxed);
                    }
                    return guard;
                }
                std::hint::spin_loop();
            }
            rustix::thread::sched_yield();
        }
    }
}

/// Afterwards the favourite has either seen `is_held`, or its own flag can be seen.
#[cold]
fn order_all_threads() -> bool {
    // Registering is quick when it has been done, and a restored process has not done it.
    membarrier(MembarrierCommand::RegisterPrivateExpedited)
        .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited))
        .is_ok()
}

impl<T> Guard<'_, T> {
    /// Makes the calling thread the favourite, until another has to wait for the lock.
    pub fn favour_this_thread(&self) {
        if membarrier_query().contains(MembarrierQuery::PRIVATE_EXPEDITED) {
            self.lock.favourite.store(thread_mark(), Relaxed);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the only guard that was handed out.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard that was handed out.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn the_favourite_cannot_enter_twice() {
        let lock = Lock::new(());
        lock.lock().favour_this_thread();
        let inside = lock.lock();
        assert!(lock.try_lock().is_none() && lock.try_lock().is_none());
        drop(inside);
        assert!(lock.try_lock().is_some());
    }

    #[test]
    fn no_update_is_lost_between_the_favourite_and_another_thread() {
        let add = |mut count: Guard<'_, u64>| *count = black_box(*count) + 1;
        let (lock, is_done) = (Lock::new(0), AtomicBool::new(false));
        lock.lock().favour_this_thread();
        let mut own = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // As a signal handler would, and then as a thread that ends the favour.
                std::iter::repeat_with(|| lock.try_lock()).flatten().take(2000).for_each(add);
                (0..2000).for_each(|_| add(lock.lock()));
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                add(lock.lock());
                own += 1;
            }
        });
        assert_eq!(*lock.lock(), own + 4000);
    }
}
