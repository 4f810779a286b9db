//! The crash-loop rule: whether another restart can help.
//!
//! Places in a job are compared by its *progress*, the time it would have taken to get there
//! without failures. That is all there is to go by, since the program is a black box.

use std::time::Duration;

use belay_control::Problem;

/// The signals that a program brings on itself.
const CRASH_SIGNALS: [i32; 10] = [
    libc::SIGSEGV,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGPIPE,
    libc::SIGXCPU,
    libc::SIGXFSZ,
];
/// How often a job may crash at one place while new checkpoints creep up on that place.
const MAX_CRASHES_AT_ONE_PLACE: u32 = 5;
/// How often a job is restarted after outside kills with no progress between them.
const MAX_FRUITLESS_RESTARTS: u32 = 12;
/// Runs differ in speed, so a job is past a place only beyond this and a tenth of the way there.
const TIMING_NOISE: Duration = Duration::from_millis(250);

pub enum Verdict {
    RollBack,
    /// The newest checkpoint may hold the cause of the crash.
    FallBack,
    GiveUp {
        why: Problem,
        stacks: bool,
    },
}

/// Failures that the job has not got past.
struct Streak {
    past_at: Duration,
    count: u32,
    checkpointed_since: bool,
    fell_back: bool,
}

impl Streak {
    fn new(progress: Duration, launched_at: Duration) -> Self {
        let past_at = progress + (progress - launched_at) / 10 + TIMING_NOISE;
        Self { past_at, count: 1, checkpointed_since: false, fell_back: false }
    }
}

pub struct Strikes {
    max_restarts: Option<u32>,
    restarts: u32,
    crashes: Option<Streak>,
    kills: Option<Streak>,
}

impl Strikes {
    pub fn new(max_restarts: Option<u32>) -> Self {
        Self { max_restarts, restarts: 0, crashes: None, kills: None }
    }

    pub fn note_checkpoint(&mut self) {
        self.kills = None;
        self.crashes.iter_mut().for_each(|streak| streak.checkpointed_since = true);
    }

    pub fn judge(
        &mut self,
        signal: Option<i32>,
        progress: Duration,
        launched_at: Duration,
        has_older: bool,
    ) -> Verdict {
        let crashed = signal.is_some_and(|signal| CRASH_SIGNALS.contains(&signal));
        if let Some(limit) = self.max_restarts.filter(|&limit| self.restarts >= limit) {
            let why = Problem::new(format!("--max-restarts {limit} allows no further restart"));
            return Verdict::GiveUp { why, stacks: crashed };
        }
        self.restarts += 1;
        let first = Streak::new(progress, launched_at);
        if crashed {
            self.judge_crash(first, progress, has_older)
        } else {
            self.judge_kill(first, progress)
        }
    }

    fn judge_crash(&mut self, first: Streak, progress: Duration, has_older: bool) -> Verdict {
        let streak = match &mut self.crashes {
            Some(streak) if !(streak.checkpointed_since && progress > streak.past_at) => streak,
            crashes => {
                *crashes = Some(first);
                return Verdict::RollBack;
            }
        };
        streak.count += 1;
        let checkpointed = std::mem::take(&mut streak.checkpointed_since);
        if !streak.fell_back && checkpointed && streak.count < MAX_CRASHES_AT_ONE_PLACE {
            Verdict::RollBack
        } else if !streak.fell_back && has_older {
            streak.fell_back = true;
            Verdict::FallBack
        } else {
            let why = Problem::new(format!("the job has crashed {} times in a row", streak.count))
                .hint(
                    "restarting does not help; this looks like a fault in the program or its input",
                );
            Verdict::GiveUp { why, stacks: true }
        }
    }

    fn judge_kill(&mut self, first: Streak, progress: Duration) -> Verdict {
        match &mut self.kills {
            Some(streak) if progress <= streak.past_at => {
                streak.count += 1;
                if streak.count > MAX_FRUITLESS_RESTARTS {
                    let cause = format!("that makes {} kills with no progress", streak.count);
                    let why = Problem::new(cause).hint(
                        "the out-of-memory killer may be at work; check `dmesg` and the memory limit",
                    );
                    return Verdict::GiveUp { why, stacks: false };
                }
            }
            kills => *kills = Some(first),
        }
        Verdict::RollBack
    }
}

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), Into::into)
}
