//! A Slurm step that only listens, for a job on one node, which has no other.
//!
//! Slurm sends the SIGTERM that begins a grace time, and that of `--signal`, to steps alone. Under
//! proctrack/cgroup, the one that ends a job reaches the batch script but not its children.

use std::io::{self, BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, thread};

use belay_control::Problem;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::driver::{Inbox, Message};
use crate::fleet;

/// A script of many short commands need not cost Slurm a step for each.
const DELAY: Duration = Duration::from_millis(500);
const ALARM: &str = "terminated";

/// The step ends when this is dropped.
pub struct Sentinel {
    _alive: Sender<()>,
}

impl Sentinel {
    pub fn start(inbox: Inbox) -> Self {
        let (alive, dropped) = mpsc::channel();
        thread::spawn(move || {
            if dropped.recv_timeout(DELAY) == Err(RecvTimeoutError::Disconnected) {
                return None;
            }
            let mut srun = fleet::srun(&[&env::var("SLURMD_NODENAME").ok()?], &["sentinel"]);
            srun.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut srun = srun.spawn().ok()?;
            let heard = BufReader::new(srun.stdout.take()?).lines().map_while(Result::ok);
            // A site's task prologue may print other things.
            let alarms = heard.filter(|line| line == ALARM);
            thread::spawn(move || alarms.for_each(|_| inbox.post(Message::Signal(SIGTERM))));
            let _ = dropped.recv();
            srun.wait().ok()
        });
        Self { _alive: alive }
    }
}

/// `belay sentinel`: ends with its input, or with a line at SIGTERM. Slurm would wait for it.
pub fn stand_sentinel() -> Result<(), Problem> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2])
        .map_err(|error| Problem::new(format!("cannot catch signals: {error}")))?;
    let handle = signals.handle();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        handle.close();
    });
    if signals.forever().any(|signal| signal == SIGTERM) {
        let _ = writeln!(io::stdout(), "{ALARM}");
    }
    Ok(())
}
