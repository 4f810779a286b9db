//! Tells the agent where a rank is: when it crashes, and when the job is about to end for good.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use belay_control::packet;
use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Request;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::x86_64::syscall;
use crate::{interpose, link, thread};

const MAX_FRAMES: usize = 48;
const CRASHES: [c_int; 5] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGABRT];
/// Enough for gfortran's own backtrace. Pages that are never used cost nothing.
const SPARE_STACK_BYTES: usize = 512 << 10;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Reports the stack on each kind of crash that the program does not handle itself.
pub fn report_crashes() {
    // The first `backtrace` loads the unwinder, which a signal handler must not.
    return_addresses(&mut [null_mut()]);
    add_spare_stack();
    IS_ON.store(true, Relaxed);
    for signal in CRASHES {
        // SAFETY: all zeros is a valid action, and it is put back with its own handler.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            interpose::real_sigaction(signal, std::ptr::null(), &mut action);
            if is_gfortrans(action.sa_sigaction) {
                action.sa_flags |= libc::SA_ONSTACK;
                interpose::real_sigaction(signal, &action, null_mut());
            }
            action_was_set(signal, action.sa_sigaction);
        }
    }
}

/// Stands in for the default action of a crash. The handlers of Fortran and Python print what
/// they know, put the default back and raise the signal again, which then comes here.
pub fn action_was_set(signal: c_int, handler: libc::sighandler_t) {
    if handler == libc::SIG_DFL && CRASHES.contains(&signal) && IS_ON.load(Relaxed) {
        // SAFETY: all zeros is a valid action, and the handler has the plain signature.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = (on_crash as *const ()).addr();
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            interpose::real_sigaction(signal, &action, null_mut());
        }
    }
}

/// Gives this thread somewhere to run a handler when it has overflowed its stack.
fn add_spare_stack() {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: zeros are a valid `stack_t`, and the new mapping is never removed.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        if stack.ss_flags == libc::SS_DISABLE
            && let Ok(ss_sp) =
                mmap_anonymous(null_mut(), SPARE_STACK_BYTES, access, MapFlags::PRIVATE)
        {
            libc::sigaltstack(
                &libc::stack_t { ss_sp, ss_flags: 0, ss_size: SPARE_STACK_BYTES },
                null_mut(),
            );
        }
    }
}

/// gfortran's handler never returns to the program, so any stack will do for it.
fn is_gfortrans(handler: libc::sighandler_t) -> bool {
    // SAFETY: `dladdr` takes any address, and on success gives the file's name as a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(handler as _, &mut found) != 0
            && CStr::from_ptr(found.dli_fname).to_string_lossy().contains("libgfortran")
    }
}

/// Answers the agent's request, which the kernel may have given to a helper thread.
pub fn report_main_thread(request: &libc::siginfo_t) {
    let process = thread::real_process_id();
    if thread::real_id() == process {
        return report();
    }
    let [process, signal] = [process, request.si_signo].map(|number| number as usize);
    let arguments = [process, process, signal, std::ptr::from_ref(request).addr()];
    // SAFETY: reads the `siginfo_t`, and can reach only a thread of this process.
    unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments) };
}

extern "C" fn on_crash(signal: c_int) {
    report();
    // SAFETY: the default action is back, and ends the process when this handler returns.
    unsafe { libc::raise(signal) };
}

fn return_addresses(frames: &mut [*mut c_void]) -> &[*mut c_void] {
    let room = c_int::try_from(frames.len()).unwrap_or(0);
    // SAFETY: writes at most `room` addresses.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), room) };
    &frames[..count as usize]
}

/// Sends the calling thread's stack; the agent, which can read files, finds the names.
fn report() {
    let _delay = crate::snapshot::delay();
    let mut frames = [null_mut(); MAX_FRAMES];
    let mut addresses = [0; MAX_FRAMES];
    let frames = return_addresses(&mut frames);
    addresses.iter_mut().zip(frames).for_each(|(address, frame)| *address = frame.addr() as u64);
    let _ = link::call(Request::Stack).and_then(|agent| {
        let mut buffer = [0; MESSAGE_BYTES];
        packet::send(&agent, &mut buffer, &&addresses[..frames.len()], &[])?;
        // The agent needs this process's memory map; it hangs up when it has read that.
        packet::receive::<bool>(&agent, &mut buffer, drop)
    });
}
