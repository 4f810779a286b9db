//! Tells the agent where a rank is: when it crashes, and when the job is about to end for good.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use belay_control::packet;
use belay_control::parked::MESSAGE_BYTES;
use belay_control::rank::Request;

use crate::{interpose, link};

const MAX_FRAMES: usize = 48;
const CRASHES: [c_int; 5] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGABRT];

/// Reports the stack on each kind of crash that the program does not handle itself.
pub fn report_crashes() {
    // The first `backtrace` loads the unwinder, which a signal handler must not.
    return_addresses(&mut [null_mut()]);
    for signal in CRASHES {
        // SAFETY: all zeros is a valid action, and the handler has the plain signature.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            interpose::real_sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_DFL {
                action.sa_sigaction = (on_crash as *const ()).addr();
                action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
                interpose::real_sigaction(signal, &action, null_mut());
            }
        }
    }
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
pub fn report() {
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
