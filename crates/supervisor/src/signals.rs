//! Turns the signals that a supervisor answers into messages.

use std::thread;

use belay_control::Problem;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::driver::{Inbox, Message};

pub fn forward(inbox: Inbox) -> Result<(), Problem> {
    // `nohup` ignores SIGHUP so that the job outlives its terminal.
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().chain(hangup))
        .map_err(|error| Problem::new(format!("cannot catch signals: {error}")))?;
    thread::spawn(move || signals.forever().for_each(|signal| inbox.post(Message::Signal(signal))));
    Ok(())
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
