//! `belay node`: the process that `ssh` or `srun` starts on each host.

use std::io::{self, Write};
use std::time::Duration;
use std::{env, process, thread};

use belay_control::{Problem, processor, stream};
use belay_crew::{Controller, Parting};
use belay_measure::speed::Speed;
use belay_net::Reach;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::wire::{self, Cue, Greeting, Report, Work};
use crate::Payload;

/// For a controller to finish by itself. After that its agent ends the ranks, as it does whenever
/// its controller has gone.
const QUIT_GRACE: Duration = Duration::from_millis(500);

/// Serves one job. `is_step` under `srun`. Call it before any thread is started.
pub fn serve_node(is_step: bool, payload: &Payload) {
    let tag = env::var("SLURMD_NODENAME").ok().filter(|_| is_step).unwrap_or_default();
    say(&tag, &Report::Hello { build: wire::build(payload.hash) });
    let Some(Cue::Invite(invitation)) = next_cue() else { return };
    #[allow(unsafe_code, reason = "it sets variables")]
    // SAFETY: no thread has been started yet.
    unsafe {
        invitation.habits.adopt();
    }
    let prepare = || {
        outlive_signals(is_step.then(|| tag.clone()))
            .map_err(|error| Problem::new(format!("it cannot catch signals: {error}")))?;
        invitation.work.as_ref().map(|work| open(work, payload)).transpose()
    };
    let controller = match prepare() {
        Ok(controller) => controller,
        Err(problem) => return say(&tag, &Report::Refusal(problem)),
    };
    let greeting = Greeting {
        address: controller.as_ref().map(|it| it.address().clone()),
        cores: belay_measure::usable_cores(),
        instruction_sets: processor::instruction_sets(),
    };
    say(&tag, &Report::Greeting(greeting));
    loop {
        match next_cue() {
            Some(Cue::Measure(tags)) if tags.contains(&tag) => {
                say(&tag, &Report::Speed(Speed::measure()));
            }
            Some(Cue::Measure(_)) => {}
            Some(Cue::Serve) => break,
            _ => return,
        }
    }
    thread::spawn(|| {
        if let Some(Cue::Quit) = next_cue() {
            thread::sleep(QUIT_GRACE);
            process::exit(0);
        }
    });
    if let Some((controller, work)) = controller.zip(invitation.work)
        && controller.serve() == Parting::Abandoned
    {
        crate::abandoned(&work.job);
    }
}

fn open(work: &Work, payload: &Payload) -> Result<Controller, Problem> {
    work.unpack(payload)?;
    Controller::open(work.job.clone(), Reach::Network)
        .map_err(|error| Problem::new(format!("it cannot listen for the job's nodes: {error}")))
}

/// Slurm signals every process of a job, and the last checkpoint needs this one. On preemption
/// with a grace time it signals only the steps, so a step's `tag` passes the news on.
fn outlive_signals(tag: Option<String>) -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2])?;
    thread::spawn(move || {
        for _ in signals.forever().filter(|&signal| signal == SIGTERM) {
            tag.iter().for_each(|tag| say(tag, &Report::Terminated));
        }
    });
    Ok(())
}

fn next_cue() -> Option<Cue> {
    stream::receive(&mut io::stdin()).ok()
}

/// The connection may have broken, which is no reason to end.
fn say(tag: &str, report: &Report) {
    let mut output = io::stdout().lock();
    let _ = wire::lines(tag, report).iter().try_for_each(|line| output.write_all(line.as_bytes()));
}
