//! Starts the nodes of a roster, has them run their checks, and names all that fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{env, thread};

use belay_control::Problem;
use belay_control::node::Job;
use belay_hosts::{Host, names};
use tempfile::TempPath;

use super::call::{self, Call};
use super::roster::{Roster, Source};
use super::wire::{self, Cue, Greeting, Habits, Invitation, Report, Tag, Work};
use super::{rsh, srun};

pub const START_LIMIT_VARIABLE: &str = "BELAY_START_TIMEOUT";
/// Logins that are under way at once.
const MAX_LOGINS: usize = 128;
/// For a node's checks, which may load a large program's libraries from a cold file system.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// Beyond this many, hosts are listed as ranges.
const MAX_NAMES: usize = 8;
/// For nodes that have nothing to clean up.
const PARTING_LIMIT: Duration = Duration::from_secs(1);

/// What nodes are started for.
pub struct Summons {
    build: String,
    invitation: Invitation,
    pub is_called_off: Arc<AtomicBool>,
}

impl Summons {
    pub fn new(payload_hash: &str, work: Option<Work>) -> Self {
        let invitation = Invitation { habits: Habits::own(), work };
        Self { build: wire::build(payload_hash), invitation, is_called_off: Arc::default() }
    }

    /// The job directory holds a probe until its path is dropped.
    pub fn for_job(job: &Job) -> Result<(Self, TempPath), Problem> {
        let (work, probe) = Work::pack(job)?;
        let hash = job.payload.file_name().unwrap_or_default().to_string_lossy();
        Ok((Self::new(&hash, Some(work)), probe))
    }
}

/// Why a host is not there.
#[derive(Clone)]
pub enum Absence {
    /// It may be down.
    Silent(Problem),
    /// It is up, and the user must mend something.
    Unfit(Problem),
}

pub struct Attendee {
    /// Among [`Muster::calls`].
    pub call: usize,
    pub tag: Tag,
    pub greeting: Greeting,
}

/// Dropping it lets the nodes go.
pub struct Muster {
    pub calls: Vec<Call>,
    /// In the roster's order.
    pub hosts: Vec<Result<Attendee, Absence>>,
}

/// `default`, unless the user has allowed more.
pub fn start_limit(default: Duration) -> Duration {
    let seconds = env::var(START_LIMIT_VARIABLE).ok().and_then(|text| text.parse::<u16>().ok());
    seconds.map_or(default, |seconds| Duration::from_secs(seconds.into()))
}

impl Muster {
    pub fn call(roster: &Roster, summons: &Summons) -> Self {
        let mut muster = Self { calls: Vec::new(), hosts: Vec::new() };
        let hosts = &roster.list.hosts;
        if roster.uses_srun {
            let nodes: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
            let (call, hellos) = srun::reach(&nodes, roster.source == Source::Slurm);
            muster.add(invite(call, hellos, summons), &nodes);
            return muster;
        }
        let log_in = |host: &Host| {
            let (call, hello) = match rsh::reach(host, roster.rsh.as_deref(), summons) {
                Ok((call, hello)) => (Some(call), Ok(hello)),
                Err(absence) => (None, Err(absence)),
            };
            invite(call, [(Tag::new(), hello)].into(), summons)
        };
        thread::scope(|scope| {
            let lanes = hosts.chunks(hosts.len().div_ceil(MAX_LOGINS));
            let lanes = lanes.map(|lane| scope.spawn(|| Vec::from_iter(lane.iter().map(log_in))));
            for lane in Vec::from_iter(lanes) {
                lane.join()
                    .expect("it does not panic")
                    .into_iter()
                    .for_each(|it| muster.add(it, &[""]));
            }
        });
        muster
    }

    fn add(&mut self, (call, mut answers): Answers, tags: &[&str]) {
        let index = self.calls.len();
        self.calls.extend(call);
        self.hosts.extend(tags.iter().map(|&tag| {
            let greeting = answers.remove(tag).unwrap_or(Err(Absence::Silent(Problem::new(""))))?;
            Ok(Attendee { call: index, tag: tag.into(), greeting })
        }));
    }

    /// Fails unless the job can start. Gives what the user should be told.
    pub fn check(&self, roster: &Roster) -> Result<Vec<String>, Problem> {
        let mut causes: Vec<(&Problem, Vec<&str>)> = Vec::new();
        let mut can_start = roster.can_do_without() && self.hosts.iter().any(Result::is_ok);
        for (host, outcome) in roster.list.hosts.iter().zip(&self.hosts) {
            let Err(absence @ (Absence::Silent(problem) | Absence::Unfit(problem))) = outcome
            else {
                continue;
            };
            can_start &= matches!(absence, Absence::Silent(_));
            match causes.iter_mut().find(|(known, _)| *known == problem) {
                _ if problem.cause.is_empty() => {}
                Some((_, hosts)) => hosts.push(&host.name),
                None => causes.push((problem, vec![&host.name])),
            }
        }
        let line = |(problem, hosts): &(&Problem, Vec<&str>)| {
            format!("{}: {}", list(hosts), problem.cause)
        };
        if causes.is_empty() || can_start {
            return Ok(causes.iter().map(|it| format!("going on without {}", line(it))).collect());
        }
        let mut hints: Vec<_> = causes.iter().filter_map(|it| it.0.hint.as_deref()).collect();
        hints.sort_unstable();
        hints.dedup();
        hints.extend((roster.source == Source::Earlier).then_some("--hosts names other hosts"));
        let lines: Vec<_> = causes.iter().map(line).collect();
        let cause = match &lines[..] {
            [only] => format!("cannot start on {only}"),
            _ => format!("cannot start on these hosts:\n  {}", lines.join("\n  ")),
        };
        Err(Problem { cause, hint: (!hints.is_empty()).then(|| hints.join("\nhint: ")) })
    }
}

impl Drop for Muster {
    fn drop(&mut self) {
        call::hang_up(self.calls.drain(..), PARTING_LIMIT);
    }
}

/// A node has no answer if it was given up for another's fault.
type Answers = (Option<Call>, BTreeMap<Tag, Result<Greeting, Absence>>);

fn invite(
    mut call: Option<Call>,
    hellos: BTreeMap<Tag, Result<Report, Absence>>,
    Summons { build, invitation, .. }: &Summons,
) -> Answers {
    let (mut answers, mut present) = (BTreeMap::new(), Vec::new());
    for (tag, hello) in hellos {
        match hello {
            Ok(Report::Hello { build: theirs }) if theirs == *build => present.push(tag),
            Ok(_) => {
                let problem = Problem::new("its `belay` is another build").hint(rsh::INSTALL);
                answers.insert(tag, Err(Absence::Unfit(problem)));
                call = None;
            }
            Err(absence) => drop(answers.insert(tag, Err(absence))),
        }
    }
    if let Some(call) = &mut call {
        call.cue(&Cue::Invite(Box::new(invitation.clone())));
        let limit = start_limit(ANSWER_LIMIT).max(ANSWER_LIMIT);
        let mut reports = call.collect(present.len(), limit, limit);
        for tag in present {
            let answer = match reports.remove(&tag) {
                Some(Report::Greeting(greeting)) => Ok(greeting),
                Some(Report::Refusal(problem)) => Err(Absence::Unfit(problem)),
                _ => {
                    let cause = format!("it did not finish its checks. {}", call.last_words());
                    let hint = "look there for a file system that hangs";
                    Err(Absence::Silent(
                        Problem::new(cause.trim_end_matches(['.', ' '])).hint(hint),
                    ))
                }
            };
            answers.insert(tag, answer);
        }
    }
    (call, answers)
}

pub fn list(hosts: &[&str]) -> String {
    if hosts.len() > MAX_NAMES { names::fold(hosts.iter().copied()) } else { hosts.join(", ") }
}
