//! Sees a measuring job to its end, which it may need help to reach.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::Problem;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::ranks::{Record, VERDICT_MARK, Verdict};

/// Beyond a slow start, and many of the leader's heartbeats.
const SILENCE_LIMIT: Duration = Duration::from_secs(90);
/// For a launcher to end its ranks.
const PARTING_LIMIT: Duration = Duration::from_secs(10);
/// Seldom, since each look takes a core from a rank.
const LOOK: Duration = Duration::from_millis(250);
/// So much of a launcher's complaint is quoted.
const QUOTED_CHARACTERS: usize = 300;

pub struct Watch {
    is_interrupted: Arc<AtomicBool>,
    silence_limit: Duration,
}

impl Watch {
    /// From now on SIGINT and SIGTERM end the job, and leave this process to clean up after it.
    pub fn start() -> Self {
        let is_interrupted = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            // It fails only for a signal that cannot be caught.
            let _ = signal_hook::flag::register(signal, Arc::clone(&is_interrupted));
        }
        Self { is_interrupted, silence_limit: SILENCE_LIMIT }
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    /// Also gives what `belay run` had to say.
    pub fn run(&self, command: &mut Command) -> Result<(Record, Vec<String>), Problem> {
        let name = command.get_program().display().to_string();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().map_err(|error| Problem::new(format!("cannot run {name}: {error}")))?;
        let (sender, lines) = mpsc::channel();
        forward(child.stdout.take().expect("it is piped"), sender.clone());
        forward(child.stderr.take().expect("it is piped"), sender);

        let (mut said, mut verdict, mut heard) = (Vec::new(), None::<Verdict>, Instant::now());
        while !self.is_interrupted() && heard.elapsed() < self.silence_limit {
            match lines.recv_timeout(LOOK) {
                Ok(line) => match line.split_once(VERDICT_MARK) {
                    Some((_, json)) => verdict = serde_json::from_str(json).ok(),
                    None if line.is_empty() => heard = Instant::now(),
                    None => said.push(line),
                },
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let is_stuck = heard.elapsed() >= self.silence_limit;
        let ending = end(&mut child, is_stuck || self.is_interrupted());
        let notices = said.iter().filter_map(|line| Some(line.strip_prefix("belay: ")?.to_owned()));
        match verdict {
            Some(verdict) => Ok((verdict?, notices.collect())),
            None if is_stuck => {
                let seconds = self.silence_limit.as_secs();
                Err(explain(&format!("the job made no headway for {seconds} s"), &said))
            }
            None => Err(own_problem(&said).unwrap_or_else(|| {
                explain(&format!("{name} ended without a result ({ending})"), &said)
            })),
        }
    }
}

fn forward(stream: impl Read + Send + 'static, lines: Sender<String>) {
    thread::spawn(move || {
        let mut read = BufReader::new(stream).split(b'\n').map_while(Result::ok);
        read.try_for_each(|line| {
            lines.send(String::from_utf8_lossy(&line).replace(char::is_control, " "))
        })
    });
}

/// Gives how it ended. Every launcher takes SIGINT as the order to end its ranks.
fn end(child: &mut Child, at_once: bool) -> String {
    if at_once {
        let _ = kill_process(Pid::from_child(child), Signal::INT);
    }
    let deadline = Instant::now() + PARTING_LIMIT;
    while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
}

/// The problem that `belay run` or a rank printed: the first with a hint, or else the last.
fn own_problem(said: &[String]) -> Option<Problem> {
    let hinted = said.iter().position(|line| line.starts_with("hint: "));
    let before = &said[..hinted.unwrap_or(said.len())];
    let start = before.iter().rposition(|line| line.starts_with("belay: "))?;
    Some(match hinted {
        Some(hint) => Problem::new(gist(&before[start..])["belay:".len()..].trim_start())
            .hint(&said[hint]["hint: ".len()..]),
        None => explain(&before[start]["belay: ".len()..], &before[..start]),
    })
}

fn explain(what: &str, said: &[String]) -> Problem {
    match gist(said) {
        words if words.is_empty() => Problem::new(what),
        words => Problem::new(format!("{what}: {words}")),
    }
}

/// On one line, and without the rules that Open MPI draws around its messages.
fn gist(lines: &[String]) -> String {
    let worded = lines.iter().filter(|line| line.contains(char::is_alphanumeric));
    let text = Vec::from_iter(worded.flat_map(|line| line.split_whitespace())).join(" ");
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(script: &str, silence_limit: Duration) -> String {
        let watch = Watch { is_interrupted: Arc::default(), silence_limit };
        watch.run(Command::new("sh").args(["-c", script])).err().unwrap().to_string()
    }

    #[test]
    fn a_failure_is_told_in_the_launchers_own_words() {
        let told = |script| failure(script, SILENCE_LIMIT);
        assert_eq!(
            told(r"printf -- '-----\nno\033 slots\n  left\n-----\n' >&2; exit 3"),
            "sh ended without a result (exit status: 3): no slots left"
        );
        assert_eq!(
            told(r"printf 'belay: notice\nbelay: no libfabric\nhint: install it\nbelay: over\n'"),
            "no libfabric\nhint: install it"
        );
    }

    #[test]
    fn a_job_that_hangs_is_ended() {
        assert!(failure("exec sleep 1000", LOOK).starts_with("the job made no headway"));
    }
}
