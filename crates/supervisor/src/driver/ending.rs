//! From the machine's last decision to the supervisor's exit code.

use std::iter;
use std::time::{Duration, Instant};

use belay_control::Problem;
use belay_control::node::Order;
use belay_crew::News;

use super::{Driver, Mail, Message, Parts};
use crate::EXIT_STOPPED;
use crate::directory::records::StatusRecord;
use crate::machine::{Ending, State};
use crate::output::Console;

/// Longer than the controllers give their agents to clean up.
const DISMISSAL_LIMIT: Duration = Duration::from_secs(15);
/// How long a slow reader of the output may hold up those who wait for the job to end.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) fn finish(mut self, ending: &Ending) -> Result<u8, Problem> {
        self.confirm_tenure()?;
        self.parts.output.flush_all();
        let is_terminating = self.machine.is_terminating();
        let is_interrupted = self
            .parts
            .step
            .as_ref()
            .is_some_and(|step| step.is_interrupted(ending, is_terminating));
        let (state, code, reason) = self.announce(ending, is_interrupted);
        let recorded = self.parts.step.as_ref().filter(|_| !is_interrupted).map(|step| {
            self.parts.output.secure();
            step.finish(&self.parts.directory, self.machine.newest().epoch, code)
        });
        if let Some(Err(problem)) = recorded {
            self.say(&problem.to_string());
        }
        if *ending == Ending::Finished && !self.parts.keep {
            self.crew.order(Order::Keep { epochs: Vec::new() });
        }
        self.dismiss_crew();
        self.parts.lock.tenure().confirm()?;
        self.parts.lock.nodes_have_halted();
        self.parts.store.finish_deleting();
        self.drain_briefly();
        let (ranks, exit_code) = (self.ranks.statuses(true), Some(code));
        self.publish(StatusRecord { state, ranks, exit_code, reason, ..self.live_status() });
        if state == State::Finished
            && !self.parts.keep
            && let Err(problem) = self.parts.directory.remove_recovery_data()
        {
            self.say(&problem.to_string());
        }
        self.parts.history.log(&format!("{state}, with exit code {code}"));

        // Whoever asked for the stop may resume the job as soon as they have their answer.
        let Parts { lock, mail, output, .. } = self.parts;
        drop(lock);
        self.answers.into_iter().for_each(|(caller, answer)| caller.answer(&answer));
        if !matches!(ending, Ending::Signalled(_)) && !is_terminating {
            drain_fully(&output.console, &mail);
        }
        Ok(if code == 0 && output.console.has_lost_output() { 1 } else { code })
    }

    /// Once evicted, ends the job's processes and writes nothing more, not even their output.
    pub(super) fn confirm_tenure(&self) -> Result<(), Problem> {
        self.parts.lock.tenure().confirm().inspect_err(|_| {
            self.parts.output.console.mute();
            self.crew.dismiss();
            let deadline = Instant::now() + DISMISSAL_LIMIT;
            iter::from_fn(|| self.parts.mail.receive(deadline))
                .find(|message| matches!(message, Message::Crew(News::Dismissed)));
        })
    }

    fn dismiss_crew(&mut self) {
        self.crew.dismiss();
        let deadline = Instant::now() + DISMISSAL_LIMIT;
        while let Some(message) = self.parts.mail.receive(deadline) {
            match message {
                Message::Crew(News::Dismissed) => break,
                message => self.on_message(message),
            }
        }
    }

    fn drain_briefly(&mut self) {
        let deadline = Instant::now() + DRAIN_PATIENCE;
        // A writer posts its failure before it counts the piece as written.
        loop {
            let until =
                if self.parts.output.console.is_drained() { Instant::now() } else { deadline };
            let Some(message) = self.parts.mail.receive(until) else { return };
            self.on_message(message);
        }
    }

    /// Tells the user how the job ended and how to go on. Gives the state, exit code and reason.
    /// How an interrupted step goes on is Slurm's to say, later.
    fn announce(&mut self, ending: &Ending, is_interrupted: bool) -> (State, u8, Option<String>) {
        let epoch = self.machine.newest().epoch;
        let advice = format!("go on with `belay resume {}`", self.parts.directory.name());
        let resume =
            |joint| if is_interrupted { String::new() } else { format!("{joint} {advice}") };
        let byte = |code: i32| u8::try_from(code).unwrap_or(1);
        match *ending {
            Ending::Finished => (State::Finished, 0, None),
            Ending::Stopped => {
                self.say(&format!("stopped at checkpoint {epoch}{}", resume(';')));
                (State::Stopped, EXIT_STOPPED, None)
            }
            Ending::Signalled(signal) => {
                let reason = if signal == libc::SIGINT { "interrupted" } else { "terminated" };
                if epoch == 0 {
                    self.say(&format!("{reason} before the first checkpoint"));
                    return (State::Failed, byte(128 + signal), Some(reason.to_owned()));
                }
                self.say(&format!("{reason}; checkpoint {epoch} is kept{}", resume(':')));
                let code = if signal == libc::SIGINT { byte(128 + signal) } else { EXIT_STOPPED };
                (State::Stopped, code, Some(reason.to_owned()))
            }
            Ending::Failed { code, ref problem } => {
                self.say(&problem.to_string());
                if epoch > 0 && !is_interrupted {
                    let name = self.parts.directory.name();
                    self.say(&format!(
                        "checkpoint {epoch} is kept for `belay resume {name}`; `belay clean {name}` frees it"
                    ));
                }
                (State::Failed, byte(code), Some(problem.cause.clone()))
            }
        }
    }
}

/// Waits for a pager, say, to take the rest, unless a signal says not to.
fn drain_fully(console: &Console, mail: &Mail) {
    while !console.is_drained() {
        let message = mail.receive(Instant::now() + DRAIN_PATIENCE);
        if matches!(message, Some(Message::Signal(libc::SIGINT | libc::SIGTERM | libc::SIGHUP))) {
            return;
        }
    }
}
