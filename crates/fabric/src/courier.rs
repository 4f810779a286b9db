//! A thread that sees sent messages off while the program computes.
//!
//! MPI takes a short message for sent as soon as the provider has it, and may not call again for
//! hours. The message may yet wait for a connection, for room in a socket or a mailbox or for its
//! batch, be asked for later because it had no credit, or have to be sent again after a break or a
//! restore. The courier sleeps until one of those happens. While the engine has errands it also
//! polls, ever more rarely if that finds nothing. It does so too while peers may reach a window of
//! this rank, whose program need not call MPI for that.
//!
//! It takes signals only inside its waits. So it is never parked for a snapshot with the lock
//! held, and a descriptor that it learnt before a restore is not used after one.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use belay_control::rank::SNAPSHOT_SIGNAL;
use rustix::event::epoll::{Event, EventFlags};
use rustix::thread::futex;

use crate::link::{Bell, Source, now};
use crate::node::{self, Node};

/// Room for a snapshot, which any thread may come to lead.
const STACK_BYTES: usize = 1 << 20;
/// How long it waits when the program's own thread is inside the provider.
const RETRY: Duration = Duration::from_micros(100);
const SHORTEST_TICK: Duration = Duration::from_micros(50);
const LONGEST_TICK: Duration = Duration::from_millis(16);
const RELIEF_INTERVAL: Duration = Duration::from_millis(50);
/// While the program probably polls by itself.
const IDLE_TICK: Duration = Duration::from_millis(2);
const ALARMS_PER_WAIT: usize = 64;
/// All but the snapshot's signal and the C library's two.
const WAITING_MASK: u64 = !(1 << (SNAPSHOT_SIGNAL - 1) | 1 << 31 | 1 << 32);

static IS_STARTED: AtomicBool = AtomicBool::new(false);
/// What the courier sleeps on while the rank has no connections.
static CALLS: AtomicU32 = AtomicU32::new(0);

/// Wakes the courier of a rank that has no connections. The provider alone starts it only now.
pub fn call() {
    if !IS_STARTED.load(Ordering::Relaxed)
        && let Err(error) = start()
    {
        crate::give_up(format_args!(
            "a rank cannot start a thread: {error}\nhint: raise the limit on processes (`ulimit -u`)"
        ));
    }
    recall();
}

/// Has the courier look again at what it waits for. Does not allocate.
pub fn recall() {
    CALLS.fetch_add(1, Ordering::SeqCst);
    let _ = futex::wake(&CALLS, futex::Flags::PRIVATE, 1);
}

/// Every rank has one, since a restore may give it connections and cannot start a thread.
pub fn start() -> io::Result<()> {
    IS_STARTED.store(true, Ordering::Relaxed);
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
    let mut round = Round::default();
    loop {
        let calls = CALLS.load(Ordering::SeqCst);
        let post = |node: &mut Node| Some((node.link.sockets.watch()?.alarms(), node.link.bell()));
        match node::try_with(|node| node.run_errands(alarms, &mut round), post) {
            None if alarms.is_empty() => await_call(calls, Some(round.retry())),
            None => await_call(calls, Some(RETRY)),
            Some(None) => {
                alarms = &[];
                await_call(calls, round.tick);
            }
            Some(Some((set, bell))) => alarms = await_alarms(set, bell, round.tick, &mut events),
        }
    }
}

#[derive(Default)]
struct Round {
    /// The time until the next poll, while the engine has errands.
    tick: Option<Duration>,
    relieved_at: Duration,
}

impl Round {
    /// The program is in the provider, and so runs the errands itself for now.
    fn retry(&self) -> Duration {
        self.tick.map_or(RETRY, |tick| tick.max(IDLE_TICK))
    }
}

impl Node {
    fn run_errands(&mut self, alarms: &[Event], round: &mut Round) {
        self.attend_sockets(alarms);
        let mut moved = false;
        if self.engine.has_errands() {
            moved = !std::mem::take(&mut self.was_polled) && self.progress_unasked();
            let now = now();
            if round.tick.is_none() || now.abs_diff(round.relieved_at) >= RELIEF_INTERVAL {
                round.relieved_at = now;
                moved |= round.tick.is_some() && self.engine.relieve(&mut self.link);
            }
        }
        moved |= self.stand_in_for_target();
        self.link.has_called_courier = self.engine.has_errands();
        round.tick = (self.link.has_called_courier || self.rma.regions.is_any_exposed()).then(
            || match round.tick {
                _ if moved => SHORTEST_TICK,
                Some(tick) => LONGEST_TICK.min(2 * tick),
                None => IDLE_TICK,
            },
        );
        if moved {
            self.link.wake_own_threads();
        }
    }

    /// A poll that says nothing of how idle the program is.
    pub fn progress_unasked(&mut self) -> bool {
        self.engine.progress(&mut self.link)
            | (self.link.sockets.watch().is_some() && self.serve_sockets(false))
            | self.serve_rma()
    }

    fn attend_sockets(&mut self, alarms: &[Event]) {
        if self.link.sockets.watch().is_none() {
            // After a restore this sends the saved frames again.
            self.engine.transmit(&mut self.link);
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
        if self.link.sockets.offload.is_used() {
            self.run_offload_errands();
        }
        self.link.wake_own_threads();
    }
}

/// Returns no alarms after a signal or `limit`. Traffic is only relayed to the threads that sleep.
fn await_alarms(
    set: RawFd,
    bell: Bell,
    limit: Option<Duration>,
    events: &mut [MaybeUninit<Event>],
) -> &[Event] {
    let limit_ms = limit.map_or(-1, |limit| limit.subsec_micros().div_ceil(1000).cast_signed());
    loop {
        let (room, mask) = (events.as_mut_ptr(), &WAITING_MASK);
        // SAFETY: the kernel fills in as many events as it says, and reads the mask's eight bytes.
        let alarms = unsafe {
            let count =
                libc::syscall(libc::SYS_epoll_pwait, set, room, events.len(), limit_ms, mask, 8);
            std::slice::from_raw_parts(room.cast::<Event>(), count.try_into().unwrap_or(0))
        };
        if limit.is_some() || !matches!(alarms, [only] if Source::of(only) == Source::Traffic) {
            return alarms;
        }
        // SAFETY: no signal has come, so there has been no restore.
        unsafe { bell.ring() };
    }
}

/// Sleeps until there have been more than `calls`, or for `limit`. A restore counts as a call.
fn await_call(calls: u32, limit: Option<Duration>) {
    let limit = limit.and_then(|limit| limit.try_into().ok());
    set_mask(WAITING_MASK);
    let _ = futex::wait(&CALLS, futex::Flags::PRIVATE, calls, limit.as_ref());
    set_mask(u64::MAX);
}

/// Returns the old mask. The C library's call would leave out some signals.
fn set_mask(mask: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: both masks have eight bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut old, 8_usize) };
    old
}
