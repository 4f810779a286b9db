//! Turns the signals that a supervisor answers into messages.

use std::thread;

use belay_control::Problem;
use belay_slurm::Allocation;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, siginfo_t};
use rustix::process::geteuid;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::driver::{Inbox, Message};

pub fn forward(inbox: Inbox) -> Result<(), Problem> {
    // `nohup` ignores SIGHUP so that the job outlives its terminal.
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let wanted = [SIGINT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().chain(hangup);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted)
        .map_err(|error| Problem::new(format!("cannot catch signals: {error}")))?;
    thread::spawn(move || {
        let heeded = signals.forever().filter(|signal| !is_slurms_warning(signal));
        heeded.for_each(|signal| inbox.post(Message::Signal(signal.si_signo)));
    });
    Ok(())
}

/// As from `--signal=B:USR1` after `exec belay run`. Passed on, it would kill the ranks; when it is
/// meant for them, Slurm sends them their own.
#[allow(unsafe_code, reason = "the sender is in a union")]
fn is_slurms_warning(signal: &siginfo_t) -> bool {
    [SIGUSR1, SIGUSR2].contains(&signal.si_signo)
        && signal.si_code == libc::SI_USER
        // SAFETY: a signal from `kill` has this field.
        && unsafe { signal.si_uid() } != geteuid().as_raw()
        && Allocation::current().is_some()
}

/// Turns a write past `ulimit -f` into an error. Unlike ignoring the signal, this is not inherited.
pub fn survive_file_size_limit() {
    // It fails only for a signal that cannot be caught.
    let _ = signal_hook::flag::register(libc::SIGXFSZ, Default::default());
}

fn is_ignored(signal: i32) -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign & 1 << (signal - 1) != 0)
}
