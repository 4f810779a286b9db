//! Stand-ins for the standard library where `malloc` and locks are out of bounds.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::thread::futex::{self, Flags, Timespec};

/// A list that any thread may append to, in memory that costs nothing until it is used.
///
/// `T` must be valid as zeros, which is what a reader sees of an item that is being pushed.
pub struct Table<T> {
    items: AtomicPtr<T>,
    length: AtomicUsize,
    _items: PhantomData<fn(T) -> T>,
}

impl<T: Copy> Table<T> {
    const BYTES: usize = 1 << 20;
    const CAPACITY: usize = Self::BYTES / size_of::<T>();

    pub const fn new() -> Self {
        Self { items: AtomicPtr::new(null_mut()), length: AtomicUsize::new(0), _items: PhantomData }
    }

    /// False if it is full.
    pub fn push(&self, item: T) -> bool {
        let Some(items) = self.memory() else { return false };
        let has_room = |length| (length < Self::CAPACITY).then_some(length + 1);
        let Ok(index) = self.length.fetch_update(AcqRel, Acquire, has_room) else { return false };
        // SAFETY: the slot is inside the mapping, and only this call was given it.
        unsafe { items.add(index).write_volatile(item) };
        true
    }

    pub fn clear(&self) {
        self.length.store(0, Release);
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> {
        let length = self.length.load(Acquire);
        let items = self.items.load(Acquire);
        // SAFETY: the mapping was made before the length grew, and is never removed.
        (0..length).map(move |index| unsafe { items.add(index).read_volatile() })
    }

    /// # Safety
    /// The table is not changed while the slice is in use.
    pub unsafe fn as_slice(&self) -> &[T] {
        match self.length.load(Acquire) {
            0 => &[],
            // SAFETY: as in `iter`, with the caller's promise.
            length => unsafe { std::slice::from_raw_parts(self.items.load(Acquire), length) },
        }
    }

    fn memory(&self) -> Option<*mut T> {
        if self.items.load(Acquire).is_null() {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: a new mapping, removed again only if it was never shared.
            unsafe {
                let new =
                    mmap_anonymous(null_mut(), Self::BYTES, access, MapFlags::PRIVATE).ok()?;
                if self.items.compare_exchange(null_mut(), new.cast(), AcqRel, Acquire).is_err() {
                    munmap(new, Self::BYTES).ok()?;
                }
            }
        }
        Some(self.items.load(Acquire))
    }
}

/// Calls `visit` with each short line of a file in `/proc`; longer lines are cut.
pub fn for_each_line(path: &CStr, mut visit: impl FnMut(&str)) -> rustix::io::Result<()> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut chunk, mut line, mut length) = ([0; 512], [0; 96], 0);
    loop {
        let count = rustix::io::read(&file, &mut chunk)?;
        if count == 0 {
            return Ok(());
        }
        for &byte in &chunk[..count] {
            if byte == b'\n' {
                visit(str::from_utf8(&line[..length]).unwrap_or_default());
                length = 0;
            } else if length < line.len() {
                line[length] = byte;
                length += 1;
            }
        }
    }
}

/// Sleeps while `word` holds `value`, but no longer than `timeout`; it may also wake early.
pub fn sleep_on(word: &AtomicU32, value: u32, timeout: Option<&Timespec>) {
    let _ = futex::wait(word, Flags::PRIVATE, value, timeout);
}

pub fn wait_until(word: &AtomicU32, is_done: impl Fn(u32) -> bool) {
    loop {
        match word.load(Acquire) {
            value if is_done(value) => return,
            value => sleep_on(word, value, None),
        }
    }
}

/// Adds one to `word` and wakes those who wait on it.
pub fn advance(word: &AtomicU32) {
    word.fetch_add(1, AcqRel);
    let _ = futex::wake(word, Flags::PRIVATE, i32::MAX as u32);
}
