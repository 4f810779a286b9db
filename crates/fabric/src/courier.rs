//! A thread that sees sent messages off while the program computes.
//!
//! MPI takes a short message for sent as soon as the provider has it, and may not call again for
//! hours. The message may yet wait for a connection, for room in a socket or for its batch, or have
//! to be sent again after a break or a restore. The courier sleeps until one of those happens. It
//! reads no message, and so touches no receive buffer.
//!
//! It takes signals only inside its two waits. So it is never parked for a snapshot with the lock
//! held, and a descriptor that it learnt before a restore is not used after one.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::{null, null_mut};

use belay_control::rank::SNAPSHOT_SIGNAL;
use rustix::event::epoll::{Event, EventFlags};

use crate::link::{Bell, Source};
use crate::node::{self, Node};

/// Room for a snapshot, which any thread may come to lead.
const STACK_BYTES: usize = 1 << 20;
/// How long it waits when the program's own thread is inside the provider.
const RETRY: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
const ALARMS_PER_WAIT: usize = 64;
/// All but the snapshot's signal and the C library's two.
const WAITING_MASK: u64 = !(1 << (SNAPSHOT_SIGNAL - 1) | 1 << 31 | 1 << 32);

/// Every rank has one, since a restore may give it connections and cannot start a thread.
pub fn start() -> io::Result<()> {
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // The thread inherits this, so that none of the program's handlers ever runs on it.
    let mask = set_mask(WAITING_MASK);
    // SAFETY: the attributes are initialised first, and `run` ignores its argument. The standard
    // library's threads allocate as they start, which would cost each rank another heap.
    let code = unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        // The program's thread-local data comes out of the stack, and may need the default size.
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
        match libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, null_mut()) {
            libc::EINVAL => libc::pthread_create(thread.as_mut_ptr(), null(), run, null_mut()),
            code => code,
        }
    };
    set_mask(mask);
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    set_mask(u64::MAX);
    let _ = rustix::thread::set_name(c"belay-courier");
    let mut events = [MaybeUninit::uninit(); ALARMS_PER_WAIT];
    let mut alarms: &[Event] = &[];
    loop {
        let post = |node: &mut Node| Some((node.link.sockets.watch()?.alarms(), node.link.bell()));
        match node::try_with(|node| node.run_errands(alarms), post) {
            None => pause(Some(&RETRY)),
            Some(None) => {
                alarms = &[];
                pause(None);
            }
            Some(Some((set, bell))) => alarms = await_alarms(set, bell, &mut events),
        }
    }
}

impl Node {
    fn run_errands(&mut self, alarms: &[Event]) {
        if self.link.sockets.watch().is_none() {
            return;
        }
        for alarm in alarms {
            let is_grave = { alarm.flags }.intersects(EventFlags::ERR | EventFlags::HUP);
            if let (Source::Socket(peer), true) = (Source::of(alarm), is_grave) {
                self.link.sockets.examine(peer);
            }
        }
        self.link.sockets.place_calls();
        self.apply_changes(true);
        self.write_sockets();
        self.link.wake_own_threads();
    }
}

/// Returns no alarms after a signal. Traffic is only relayed to the threads that sleep.
fn await_alarms(set: RawFd, bell: Bell, events: &mut [MaybeUninit<Event>]) -> &[Event] {
    loop {
        let (room, mask) = (events.as_mut_ptr(), &WAITING_MASK);
        // SAFETY: the kernel fills in as many events as it says, and reads the mask's eight bytes.
        let alarms = unsafe {
            let count = libc::syscall(libc::SYS_epoll_pwait, set, room, events.len(), -1, mask, 8);
            std::slice::from_raw_parts(room.cast::<Event>(), count.try_into().unwrap_or(0))
        };
        if !matches!(alarms, [only] if Source::of(only) == Source::Traffic) {
            return alarms;
        }
        // SAFETY: no signal has come, so there has been no restore.
        unsafe { bell.ring() };
    }
}

/// Sleeps until a signal comes, or for `limit`.
fn pause(limit: Option<&libc::timespec>) {
    let mut limit = limit.copied();
    let limit = limit.as_mut().map_or(null_mut(), std::ptr::from_mut);
    // SAFETY: there are no descriptors; the limit is null or valid, and the mask has eight bytes.
    unsafe { libc::syscall(libc::SYS_ppoll, 0_usize, 0_usize, limit, &WAITING_MASK, 8_usize) };
}

/// Returns the old mask. The C library's call would leave out some signals.
fn set_mask(mask: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: both masks have eight bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut old, 8_usize) };
    old
}
