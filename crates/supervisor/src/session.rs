//! From a job that is ready to launch to its driver.

use std::io;

use belay_control::Problem;
use belay_control::node::Job;

use crate::batch::{Step, Watch};
use crate::directory::history::History;
use crate::directory::lock::Lock;
use crate::directory::records::{self, Durability, JobRecord, StatusRecord, Text};
use crate::directory::store::Store;
use crate::directory::{JobDirectory, SHOWN, STATUS};
use crate::driver::{Driver, Mail, Parts};
use crate::fleet::Fleet;
use crate::input::Spool;
use crate::machine::{Counters, Machine, Plan};
use crate::output::{Console, Output, Remains};
use crate::words::cannot;
use crate::{remote, signals};

/// What makes this process the job's supervisor.
pub struct Charge {
    pub directory: JobDirectory,
    pub lock: Lock,
    pub mail: Mail,
    pub step: Option<Step>,
}

pub struct Session {
    pub record: JobRecord,
    pub store: Store,
    pub history: History,
    pub counters: Counters,
    pub notices: Vec<String>,
    pub fleet: Fleet,
    pub remains: Remains,
}

impl Session {
    pub fn supervise(self, charge: Charge) -> Result<u8, Problem> {
        let Self { record, store, mut history, counters, mut notices, fleet, remains } = self;
        let Charge { directory, lock, mail, step } = charge;
        let failed_to = |what: &'static str| {
            move |error: io::Error| Problem::new(format!("cannot {what}: {error}"))
        };
        let transcript = step.as_ref().map(|it| it.begin(&directory, record.token)).transpose()?;
        // A script that runs again gives its `belay run` the same input again.
        let has_own_input = step.as_ref().map_or(counters.incarnation == 0, |it| !it.is_resume);
        let resumed_file = record.input_file.as_ref().filter(|_| !has_own_input);
        let spool = Spool::open(&directory, resumed_file, mail.inbox())?;
        if spool.is_partial() && resumed_file.is_none() && !has_own_input {
            notices.push("the input that the job had read is replayed; what follows comes from this command's standard input".to_owned());
        }
        let shown = directory.file(SHOWN);
        let mut console =
            Console::open(&shown, transcript, mail.inbox()).map_err(cannot("write", &shown))?;
        remote::listen(&directory, &record, &lock, mail.inbox())
            .map_err(failed_to("open the control socket"))?;
        if step.is_none() {
            signals::forward(mail.inbox())?;
        }

        let has_nodes = !fleet.members().is_empty();
        if has_nodes {
            lock.share_with_nodes()?;
        }
        let watch = Watch::start(mail.inbox(), lock.tenure().clone(), has_nodes);

        let kept = store.checkpoints();
        let Counters { last_epoch, incarnation, restarts } = counters;
        let checkpoint = kept.last().map_or(0, |newest| newest.epoch);
        // The one write of the status that must work: it claims the room for all later ones.
        let status =
            StatusRecord { checkpoint, restarts, last_epoch, incarnation, ..Default::default() };
        let path = directory.file(STATUS);
        records::write(&path, &status, Durability::Cached).map_err(cannot("write", &path))?;

        let job = agent_job(&record, &directory);
        let words: Vec<_> = job.command.iter().map(|word| word.to_string_lossy()).collect();
        history.log(&format!("-n {} -- {}", job.ranks, words.join(" ")));
        for notice in notices {
            history.log(&notice);
            console.say(&notice);
        }
        let JobRecord { ranks, every, max_restarts, keep, .. } = record;
        let nodes = u32::try_from(fleet.members().len().max(1)).unwrap_or(u32::MAX);
        let has_local_storage = job.local_directory.is_some();
        let output = Output::new(console, ranks, remains);
        let parts = Parts {
            directory,
            lock,
            job,
            fleet,
            keep,
            store,
            history,
            output,
            spool,
            mail,
            step,
            watch,
        };
        Driver::new(
            parts,
            Machine::start(Plan { nodes, has_local_storage, every, max_restarts, kept, counters }),
        )
        .run()
    }
}

pub fn agent_job(record: &JobRecord, directory: &JobDirectory) -> Job {
    Job {
        token: record.token,
        secret: record.secret,
        directory: directory.path().to_owned(),
        local_directory: record.local_directory.as_ref().map(|it| it.to_os().into()),
        payload: record.payload.to_os().into(),
        ranks: record.ranks,
        link: record.link.clone(),
        command: record.command.iter().map(Text::to_os).collect(),
        working_directory: record.working_directory.to_os(),
        environment: record
            .environment
            .iter()
            .map(|(name, it)| (name.to_os(), it.to_os()))
            .collect(),
        protocol: record.protocol,
        shared_windows: record.shared_windows,
        bind: record.bind,
        may_move: record.local_directory.is_some() || std::env::var_os("SLURM_JOB_ID").is_some(),
        own_output: ["/proc/self/fd/1", "/proc/self/fd/2"]
            .into_iter()
            .filter_map(|link| std::fs::canonicalize(link).ok().filter(|path| path.is_file()))
            .collect(),
    }
}
