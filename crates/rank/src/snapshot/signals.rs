//! Signal masks, handlers and pending signals, by raw system calls: glibc's are interposed.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::rank::SNAPSHOT_SIGNAL;

use crate::raw::{self, Table};
use crate::x86_64::syscall;
use crate::{clocks, identity, interpose, thread};

const SET_BYTES: usize = 8;
const OURS: u64 = bit(SNAPSHOT_SIGNAL) | bit(SETXID_SIGNAL);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

pub fn send_to_thread(id: i32, signal: c_int) {
    let process = thread::real_process_id();
    // SAFETY: touches no memory, and can reach only a thread of this process.
    unsafe { syscall(libc::SYS_tgkill, [process as usize, id as usize, signal as usize]) };
}

fn change_mask(how: c_int, set: u64) -> u64 {
    let mut old = 0_u64;
    let sets = [(&raw const set).addr(), (&raw mut old).addr()];
    // SAFETY: reads one set and writes the other.
    unsafe { syscall(libc::SYS_rt_sigprocmask, [how as usize, sets[0], sets[1], SET_BYTES]) };
    old
}

/// Puts the earlier mask back when dropped.
pub struct Blocked(u64);

pub fn block_all() -> Blocked {
    Blocked(change_mask(libc::SIG_SETMASK, u64::MAX))
}

impl Drop for Blocked {
    fn drop(&mut self) {
        change_mask(libc::SIG_SETMASK, self.0);
    }
}

pub fn handle_snapshot_signal(handler: Handler) {
    super::thread_state::find_rseq_area();
    // SAFETY: all zeros is a valid action, and the handler has the signature for `SA_SIGINFO`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        // Not `sigfillset`, which leaves out glibc's own signals.
        (&raw mut action.sa_mask).cast::<u64>().write(u64::MAX);
        interpose::real_sigaction(SNAPSHOT_SIGNAL, &action, std::ptr::null_mut());
    }
    change_mask(libc::SIG_UNBLOCK, bit(SNAPSHOT_SIGNAL));
}

/// Pending for this thread or its process, but for the signals that park threads.
fn pending() -> u64 {
    let mut set = 0_u64;
    // SAFETY: writes one set.
    unsafe { syscall(libc::SYS_rt_sigpending, [(&raw mut set).addr(), SET_BYTES]) };
    set & !OURS
}

/// Whether a handler of the program's will run as soon as `mask` is back, in which case it
/// expects its interrupted call to fail.
pub fn another_handler_is_due(mask: &libc::sigset_t) -> bool {
    // SAFETY: a set starts with the kernel's word.
    let due = pending() & !unsafe { std::ptr::from_ref(mask).cast::<u64>().read() };
    (1..=64).any(|signal| due & bit(signal) != 0 && action_of(signal)[0] > libc::SIG_IGN)
}

/// The kernel's `struct sigaction`, whose first word is the handler.
type Action = [usize; 4];

fn action_of(signal: c_int) -> Action {
    let mut action = Action::default();
    // SAFETY: writes one action.
    unsafe {
        syscall(libc::SYS_rt_sigaction, [signal as usize, 0, (&raw mut action).addr(), SET_BYTES])
    };
    action
}

/// glibc's signal for changing user ids: the only one that its own helper threads take.
const SETXID_SIGNAL: c_int = 33;
static GLIBC_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Reaches a thread that glibc started with every public signal blocked, as for asynchronous I/O.
pub fn send_past_mask(id: i32) {
    let mut action = action_of(SNAPSHOT_SIGNAL);
    action[0] = (on_setxid as *const ()).addr();
    let present = action_of(SETXID_SIGNAL)[0];
    // Signal, error and code. glibc's own use of the signal has another code.
    let mut info = [0; 32];
    (info[0], info[2]) = (SETXID_SIGNAL, libc::SI_QUEUE);
    let (process, signal) = (thread::real_process_id() as usize, SETXID_SIGNAL as usize);
    // SAFETY: reads the action and the 128 bytes of a `siginfo_t`.
    unsafe {
        if present != action[0] {
            GLIBC_HANDLER.store(present, SeqCst);
            syscall(libc::SYS_rt_sigaction, [signal, (&raw const action).addr(), 0, SET_BYTES]);
        }
        syscall(libc::SYS_rt_tgsigqueueinfo, [process, id as usize, signal, info.as_ptr().addr()]);
    }
}

extern "C" fn on_setxid(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let theirs = GLIBC_HANDLER.load(SeqCst);
    // SAFETY: the kernel passes a valid `siginfo_t`, and glibc's handler has this signature.
    unsafe {
        if (*info).si_code == libc::SI_QUEUE {
            super::on_signal(signal, info, context);
        } else if theirs > libc::SIG_IGN {
            std::mem::transmute::<usize, Handler>(theirs)(signal, info, context);
        }
    }
}

static ACTIONS: Table<Action> = Table::new();

pub fn save_actions() -> bool {
    ACTIONS.clear();
    (1..=64).all(|signal| ACTIONS.push(action_of(signal)))
}

pub fn restore_actions() {
    for (signal, action) in (1..).zip(ACTIONS.iter()) {
        // SAFETY: the handlers are back in place. The kernel refuses SIGKILL and SIGSTOP.
        unsafe {
            syscall(libc::SYS_rt_sigaction, [signal, (&raw const action).addr(), 0, SET_BYTES])
        };
    }
}

/// Pending signals can be read only by taking them. Dropping this queues them again.
pub struct Taken {
    owner: i32,
    is_empty: bool,
}

/// The owner of a signal that any thread may handle.
const WHOLE_PROCESS: i32 = -1;

#[derive(Clone, Copy)]
struct Pending {
    owner: i32,
    info: libc::siginfo_t,
}

static PENDING: Table<Pending> = Table::new();

/// Before a round of parking, when every signal taken in the last one has been queued again.
pub fn forget_taken() {
    PENDING.clear();
}

pub fn take_pending_of_thread() -> Taken {
    take(identity::thread_id(), || {
        let mut own = 0;
        let _ = raw::for_each_line(c"/proc/thread-self/status", |line| {
            if let Some(digits) = line.strip_prefix("SigPnd:") {
                own = u64::from_str_radix(digits.trim(), 16).unwrap_or(0);
            }
        });
        own
    })
}

/// Once this thread has taken its own.
pub fn take_pending_of_process() -> Taken {
    take(WHOLE_PROCESS, || u64::MAX)
}

fn take(owner: i32, eligible: impl Fn() -> u64) -> Taken {
    let mut taken = Taken { owner, is_empty: true };
    while pending() != 0 {
        let set = eligible() & !OURS;
        let no_time = clocks::timespec_of(0);
        // SAFETY: plain numbers, which the call then fills.
        let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
        let arguments = [
            (&raw const set).addr(),
            (&raw mut info).addr(),
            (&raw const no_time).addr(),
            SET_BYTES,
        ];
        // SAFETY: the three pointers are to values of the types that the call expects.
        if unsafe { syscall(libc::SYS_rt_sigtimedwait, arguments) } < 0 {
            break;
        }
        // After a restore nothing would show who had sent it.
        if info.si_signo == libc::SIGTERM && interpose::batch_signals::is_notice(&info) {
            continue;
        }
        taken.is_empty = false;
        if !PENDING.push(Pending { owner, info }) {
            queue(&Pending { owner, info });
            break;
        }
    }
    taken
}

fn queue(Pending { owner, info }: &Pending) {
    let (process, me) = (thread::real_process_id() as usize, thread::real_id() as usize);
    let (signal, info) = (info.si_signo as usize, std::ptr::from_ref(info).addr());
    // SAFETY: reads the `siginfo_t`. The kernel lets a thread keep the sender's details only if it
    // names itself, and the first call still reaches the whole process then.
    unsafe {
        match *owner {
            WHOLE_PROCESS => syscall(libc::SYS_rt_sigqueueinfo, [me, signal, info]),
            _ => syscall(libc::SYS_rt_tgsigqueueinfo, [process, me, signal, info]),
        }
    };
}

impl Drop for Taken {
    fn drop(&mut self) {
        if !self.is_empty {
            PENDING.iter().filter(|pending| pending.owner == self.owner).for_each(|p| queue(&p));
        }
    }
}
