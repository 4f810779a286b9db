//! The process and thread ids that a restored program still believes in.
//!
//! The old ids cannot be had without a namespace. glibc has written them into the owners of held
//! mutexes, so they stay in its thread structures, and are translated on the way to the kernel.

use std::ffi::CStr;
use std::io::{Cursor, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use belay_control::packet;
use belay_control::rank::Request;

use crate::raw::Table;
use crate::x86_64::{syscall, thread_pointer};
use crate::{link, thread};

/// Above the kernel's largest id.
const FIRST_INVENTED_ID: i32 = 1 << 23;

#[derive(Clone, Copy)]
pub struct Alias {
    pub believed: i32,
    pub real: i32,
}

static THREADS: Table<Alias> = Table::new();
static BELIEVED_PROCESS: AtomicI32 = AtomicI32::new(0);
/// The process that the aliases hold in. A forked child has its real ids.
static REAL_PROCESS: AtomicI32 = AtomicI32::new(0);
/// Where glibc keeps a thread's id, from its `pthread_t`.
static ID_OFFSET: AtomicUsize = AtomicUsize::new(0);

fn has_aliases() -> bool {
    let restored = REAL_PROCESS.load(Relaxed);
    restored != 0 && restored == thread::real_process_id()
}

/// The word that the kernel clears when this thread ends. glibc keeps the thread's id there.
pub fn id_address() -> usize {
    let mut address = 0_usize;
    let request = libc::PR_GET_TID_ADDRESS as usize;
    // SAFETY: writes one address.
    unsafe { syscall(libc::SYS_prctl, [request, (&raw mut address).addr()]) };
    address
}

/// Finds out where glibc keeps a thread's id; false if the kernel will not tell.
pub fn measure_thread_layout() -> bool {
    ID_OFFSET.store(id_address().saturating_sub(thread_pointer()), Relaxed);
    ID_OFFSET.load(Relaxed) != 0
}

/// The id that glibc holds for a thread, once the layout has been measured.
///
/// # Safety
/// As for [`stale_thread`].
pub unsafe fn cached_id(thread: usize) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { id_of(thread) }.map_or(0, |id| id.load(Relaxed))
}

pub fn process_id() -> i32 {
    if has_aliases() { BELIEVED_PROCESS.load(Relaxed) } else { thread::real_process_id() }
}

pub fn thread_id() -> i32 {
    let real = thread::real_id();
    if !has_aliases() {
        return real;
    }
    // SAFETY: this is the calling thread.
    unsafe { id_of(thread_pointer()).map_or(real, |id| id.load(Relaxed)) }
}

/// The kernel's id for what the program calls `id`, be that a thread or the process.
pub fn real(id: i32) -> i32 {
    if id <= 0 || !has_aliases() {
        return id;
    }
    THREADS.iter().find(|alias| alias.believed == id).map_or(id, |alias| alias.real)
}

/// As [`real`], for an id that may be another rank's: a stale one must not reach a stranger.
pub fn real_in_job(id: i32) -> i32 {
    let own = real(id);
    if id <= 0 || own != id || id == thread::real_process_id() {
        return own;
    }
    let agent = link::call(Request::RealId { pid: id });
    agent.and_then(|agent| packet::receive(&agent, &mut [0; 8], drop)).unwrap_or(id)
}

/// What the program calls the thread that the kernel calls `id`.
pub fn believed(id: i32) -> i32 {
    THREADS.iter().find(|alias| alias.real == id).map_or(id, |alias| alias.believed)
}

/// The kernel's id for a thread, if glibc's is stale.
///
/// # Safety
/// `thread` is a `pthread_t` that has not been joined.
pub unsafe fn stale_thread(thread: usize) -> Option<i32> {
    // SAFETY: the caller's promise.
    let believed = unsafe { id_of(thread)? }.load(Relaxed);
    Some(real(believed)).filter(|&real| real != believed)
}

/// # Safety
/// As for [`stale_thread`].
unsafe fn id_of(thread: usize) -> Option<&'static AtomicI32> {
    let offset = Some(ID_OFFSET.load(Relaxed)).filter(|&offset| offset != 0)?;
    // SAFETY: the offset was measured on a thread of this glibc.
    Some(unsafe { &*((thread + offset) as *const AtomicI32) })
}

/// Starts the aliases of a restored process, while its other threads are parked.
pub fn restore(believed_process: i32, threads: impl Iterator<Item = Alias>) {
    BELIEVED_PROCESS.store(believed_process, Relaxed);
    REAL_PROCESS.store(thread::real_process_id(), Relaxed);
    THREADS.clear();
    threads.for_each(|alias| _ = THREADS.push(alias));
}

/// Gives a new thread another id if the kernel chose one that an older thread believes its own:
/// the two would otherwise own each other's mutexes.
pub fn avoid_clash() {
    let real_id = thread::real_id();
    let believed = real_id + FIRST_INVENTED_ID;
    if real(real_id) != real_id && THREADS.push(Alias { believed, real: real_id }) {
        // SAFETY: this is the calling thread.
        unsafe { id_of(thread_pointer()) }.inspect(|id| id.store(believed, Relaxed));
    }
}

/// `path` with real ids, written to `buffer`, if it names this process in `/proc` by stale ones.
pub fn translate_proc_path<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let rest = path.to_bytes().strip_prefix(b"/proc/").filter(|_| has_aliases())?;
    let mut out = Cursor::new(&mut *buffer);
    out.write_all(b"/proc").ok()?;
    let mut expects_id = true;
    for part in rest.split(|&byte| byte == b'/') {
        match str::from_utf8(part).ok().and_then(|text| text.parse().ok()) {
            Some(id) if expects_id => write!(out, "/{}", real(id)).ok()?,
            _ => out.write_all(b"/").and_then(|()| out.write_all(part)).ok()?,
        }
        expects_id = part == b"task";
    }
    out.write_all(b"\0").ok()?;
    CStr::from_bytes_until_nul(buffer).ok()
}
