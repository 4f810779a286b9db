//! One running `ssh`, `srun` or local `belay node`, and the reports of the nodes behind it.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::stream;
use rustix::process::{Pid, Signal, kill_process_group, setsid};

use super::wire::{Cue, Decoder, Line, Report, Tag};
use crate::driver::{Inbox, Message};

/// What Slurm prints for a task that it cannot start. `srun` then goes on waiting for the others.
pub const NO_PROGRAM: &str = "execve()";
const AFTER_NO_PROGRAM: Duration = Duration::from_secs(2);
const MAX_LINE_BYTES: u64 = 4096;
const LAST_LINES: usize = 3;
/// How often a silent command is checked for life. Its output need not close when it ends: a
/// shared ssh connection keeps it open.
const LIFE_CHECK: Duration = Duration::from_millis(50);
const EXIT_CHECK: Duration = Duration::from_micros(500);

/// Where news goes once a job runs.
#[derive(Clone)]
pub struct Audience {
    pub inbox: Inbox,
    pub log: PathBuf,
    pub knows_of_termination: Arc<AtomicBool>,
}

pub struct Call {
    child: Child,
    /// `srun` has a child that ends the step when `srun` is killed, and must be spared.
    kills_group: bool,
    cues: Sender<Vec<u8>>,
    heard: Receiver<Result<(Tag, Report), String>>,
    noise: VecDeque<String>,
    audience: Arc<OnceLock<Audience>>,
    is_called_off: Arc<AtomicBool>,
}

impl Call {
    /// `name` marks its lines in the log. Once `is_called_off`, no report is waited for.
    pub fn start(
        mut command: Command,
        name: String,
        kills_group: bool,
        is_called_off: Arc<AtomicBool>,
    ) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        leave_terminal(&mut command);
        let mut child = command.spawn()?;
        let mut input = child.stdin.take().expect("it was piped");
        let (cues, queue) = mpsc::channel::<Vec<u8>>();
        let (teller, heard) = mpsc::channel();
        let audience = Arc::new(OnceLock::new());
        let listeners = audience.clone();
        let call = Self {
            child,
            kills_group,
            cues,
            heard,
            noise: VecDeque::new(),
            audience,
            is_called_off,
        };
        thread::Builder::new()
            .spawn(move || queue.iter().try_for_each(|it| input.write_all(&it)))?;
        thread::Builder::new().spawn(move || listen(output, &name, &teller, &listeners))?;
        Ok(call)
    }

    pub fn cue(&self, cue: &Cue) {
        let mut bytes = Vec::new();
        stream::send(&mut bytes, cue).expect("it is plain data");
        let _ = self.cues.send(bytes);
    }

    pub fn serve(&self, audience: &Audience) {
        let _ = self.audience.set(audience.clone());
        self.cue(&Cue::Serve);
    }

    /// The next report of each of `count` nodes, or of those that spoke before the command ended or
    /// time ran out. After each report the others get `between` more.
    pub fn collect(
        &mut self,
        count: usize,
        first: Duration,
        mut between: Duration,
    ) -> BTreeMap<Tag, Report> {
        let (mut reports, mut deadline) = (BTreeMap::new(), Instant::now() + first);
        let mut has_ended = false;
        while reports.len() < count
            && Instant::now() < deadline
            && !self.is_called_off.load(Ordering::SeqCst)
        {
            match self.heard.recv_timeout(LIFE_CHECK) {
                Ok(Ok((_, Report::Terminated))) => {}
                Ok(Ok((tag, report))) => {
                    reports.insert(tag, report);
                    deadline = Instant::now() + between;
                }
                Ok(Err(_)) if self.noise.back().is_some_and(|it| it.contains(NO_PROGRAM)) => {}
                Ok(Err(line)) => {
                    if line.contains(NO_PROGRAM) {
                        self.noise.clear();
                        between = between.min(AFTER_NO_PROGRAM);
                        deadline = Instant::now() + between;
                    }
                    self.noise.drain(..(self.noise.len() + 1).saturating_sub(LAST_LINES));
                    self.noise.push_back(line);
                }
                Err(RecvTimeoutError::Timeout) if !has_ended => has_ended = self.status().is_some(),
                Err(_) => {
                    self.await_exit(Instant::now() + 10 * LIFE_CHECK);
                    break;
                }
            }
        }
        reports
    }

    /// None while the command runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// The last that it printed, besides reports.
    pub fn last_words(&self) -> String {
        Vec::from_iter(self.noise.iter().map(String::as_str)).join("; ")
    }

    pub fn await_exit(&mut self, deadline: Instant) {
        while self.status().is_none() && Instant::now() < deadline {
            thread::sleep(EXIT_CHECK);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // Until the child is reaped, its number is no one else's.
        if let Ok(None) = self.child.try_wait() {
            if self.kills_group {
                let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            }
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// Lets the nodes go, and kills the commands that have not ended within `patience`.
pub fn hang_up(calls: impl IntoIterator<Item = Call>, patience: Duration) {
    let calls: Vec<_> = calls.into_iter().inspect(|call| call.cue(&Cue::Quit)).collect();
    let deadline = Instant::now() + patience;
    calls.into_iter().for_each(|mut call| call.await_exit(deadline));
}

/// With no terminal it cannot ask for a password, and gets no signal that is meant for the job.
#[allow(unsafe_code, reason = "`CommandExt::setsid` is not stable")]
fn leave_terminal(command: &mut Command) {
    // SAFETY: the closure makes one system call, and does not allocate.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
}

fn listen(
    output: PipeReader,
    name: &str,
    teller: &Sender<Result<(Tag, Report), String>>,
    audience: &OnceLock<Audience>,
) {
    let (mut output, mut decoder) = (BufReader::new(output), Decoder::default());
    let mut bytes = Vec::new();
    while (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|n| n > 0) {
        let line = String::from_utf8_lossy(&bytes);
        match (decoder.read(&line), audience.get()) {
            (Line::Noise, _) if line.trim().is_empty() => {}
            (Line::Noise, None) => drop(teller.send(Err(line.trim().to_owned()))),
            (Line::Report(tag, report), None) => drop(teller.send(Ok((tag, report)))),
            (Line::Noise, Some(Audience { log, .. })) => {
                let text = format!("{name}: {}\n", line.trim_end());
                let log = File::options().append(true).open(log);
                let _ = log.and_then(|mut log| log.write_all(text.as_bytes()));
            }
            (Line::Report(_, Report::Terminated), Some(audience))
                if !audience.knows_of_termination.swap(true, Ordering::SeqCst) =>
            {
                audience.inbox.post(Message::Preempted);
            }
            _ => {}
        }
        bytes.clear();
    }
}
