//! `belay run` and `belay resume`: every check and preparation before the first launch.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_control::Problem;

use crate::batch::{Step, StepJob};
use crate::directory::history::History;
use crate::directory::lock::Lock;
use crate::directory::records::{self, Durability, JobRecord};
use crate::directory::store::{self, Store};
use crate::directory::{BUILD, HISTORY, JOB, JobDirectory, STATUS, build, remove};
use crate::driver::Mail;
use crate::fleet::Fleet;
use crate::inspect::recorded_status;
use crate::machine::{Counters, State};
use crate::output::Remains;
use crate::payload::Payload;
use crate::session::{Charge, Session, agent_job};
use crate::settings::{Options, describe_job, override_settings};
use crate::signals;
use crate::words::cannot;

pub fn run(
    command: &[OsString],
    options: &Options,
    payload: &Payload,
    step: Option<Step>,
) -> Result<u8, Problem> {
    let (mut record, notices) = describe_job(command, options, payload)?;
    let working_directory = PathBuf::from(record.working_directory.to_os());
    let directory = JobDirectory::create(options.directory.as_deref(), &working_directory)?;
    let (lock, mail) = take_charge(&directory, step.as_ref())?;
    let job = agent_job(&record, &directory);
    let fleet = Fleet::start(&options.placing, options.ranks, &job, mail.inbox())?;
    record.ranks = fleet.ranks();
    if directory.file(JOB).exists() {
        make_way(&directory, options.fresh)?;
    }
    let history = History::open(&directory)?;
    write_record(&directory, &record, Durability::Cached)?;
    let store = Store::create(&directory, record.token)?;
    let (counters, remains) = (Counters::default(), Remains::new());
    let charge = Charge { directory, lock, mail, step };
    Session { record, store, history, counters, notices, fleet, remains }.supervise(charge)
}

pub fn resume(options: &Options, payload: &Payload, step: Option<Step>) -> Result<u8, Problem> {
    go_on(JobDirectory::find(options.directory.as_deref())?, options, payload, step)
}

/// Resumes the job of a step that an earlier allocation left unfinished.
pub fn carry_on(
    job: &StepJob,
    options: &Options,
    payload: &Payload,
    step: Step,
) -> Result<u8, Problem> {
    let name = PathBuf::from(job.name.to_os());
    let is_same = |found: &JobDirectory| found.record().is_ok_and(|it| it.token == job.token);
    let directory = JobDirectory::find(Some(&name)).ok().filter(is_same).ok_or_else(|| {
        Problem::new(format!("the job that this step had begun is no longer in {}", name.display()))
            .hint("the script must not remove or replace it when it runs again; submit it anew")
    })?;
    go_on(directory, options, payload, Some(step))
}

fn go_on(
    directory: JobDirectory,
    options: &Options,
    payload: &Payload,
    step: Option<Step>,
) -> Result<u8, Problem> {
    let repeated = step.as_ref().filter(|step| step.is_repeat);
    let (lock, mail) = take_charge(&directory, step.as_ref())?;
    let mut record = directory.record()?;
    let status = recorded_status(&directory);
    if let Some(step) = repeated
        && (status.state == State::Finished || step.record()?.end.is_some())
    {
        return step.accept_finished(&directory);
    }
    if status.state == State::Finished {
        return Err(Problem::new(format!("the job in {} has finished", directory.name()))
            .hint("there is nothing to resume; `belay run` starts a new job"));
    }
    if record.payload_hash != payload.hash {
        drop(lock);
        step.iter().for_each(Step::release);
        let error = build::hand_over(&directory);
        return Err(Problem::new(format!(
            "the job was started by another build of Belay ({}), and its copy in {} cannot take \
             over: {error}",
            record.belay,
            directory.file(BUILD).display(),
        ))
        .hint("resume it with the build that started it, or start over with `belay run --fresh`"));
    }
    // The flags of a repeated step have had their effect.
    if repeated.is_none() {
        override_settings(&mut record, options)?;
    }
    let newest = store::committed(&directory).pop().unwrap_or(0);
    let remains = repeated
        .map(|step| step.catch_up(&directory, newest, &lock))
        .transpose()?
        .unwrap_or_default();
    restore_payload(&record, payload)?;
    let (store, notices) = open_checkpoints(&directory, &record)?;
    let job = agent_job(&record, &directory);
    let fleet = Fleet::start(&options.placing, Some(record.ranks), &job, mail.inbox())?;
    write_record(&directory, &record, Durability::Synced)?;
    let counters = Counters {
        last_epoch: store::present(&directory).into_iter().fold(status.last_epoch, u32::max),
        incarnation: status.incarnation.max(store.last_incarnation()).max(1),
        restarts: status.restarts,
    };
    let history = History::open(&directory)?;
    let charge = Charge { directory, lock, mail, step };
    Session { record, store, history, counters, notices, fleet, remains }.supervise(charge)
}

fn take_charge(directory: &JobDirectory, step: Option<&Step>) -> Result<(Lock, Mail), Problem> {
    directory.check_owner()?;
    let mail = Mail::new();
    // A step that died of SIGTERM would let its script go on. Others may be interrupted at once.
    if step.is_some() {
        signals::forward(mail.inbox())?;
    }
    Ok((Lock::acquire(directory, mail.inbox())?, mail))
}

/// Clears out the job that was in the directory before, unless that would lose work.
fn make_way(directory: &JobDirectory, fresh: bool) -> Result<(), Problem> {
    let unfinished = match recorded_status(directory).state {
        State::Finished => false,
        State::Failed => !store::present(directory).is_empty(),
        _ => !store::present(directory).is_empty() || !store::committed(directory).is_empty(),
    };
    if unfinished && !fresh {
        let name = directory.name();
        return Err(Problem::new(format!("{name} holds an unfinished job")).hint(format!(
            "go on with `belay resume {name}`, or add --fresh to discard it and start over"
        )));
    }
    directory.remove_recovery_data()?;
    let old = [STATUS, HISTORY].map(|name| directory.file(name));
    old.iter().try_for_each(|path| remove(path).map_err(cannot("remove", path)))
}

fn write_record(
    directory: &JobDirectory,
    record: &JobRecord,
    durability: Durability,
) -> Result<(), Problem> {
    let path = directory.file(JOB);
    records::write(&path, record, durability).map_err(cannot("write", &path))
}

/// The images hold the library's code and data, so only the same library at the same path will do.
fn restore_payload(record: &JobRecord, payload: &Payload) -> Result<(), Problem> {
    let directory = PathBuf::from(record.payload.to_os());
    let cache = directory.parent().unwrap_or(Path::new("/"));
    payload.extract_into(cache).map(drop).map_err(|error| {
        Problem::new(format!("cannot unpack Belay's library into {}: {error}", cache.display()))
            .hint("the job's checkpoints need it at that path; make the directory usable")
    })
}

/// Also gives what the user should be told.
fn open_checkpoints(
    directory: &JobDirectory,
    record: &JobRecord,
) -> Result<(Store, Vec<String>), Problem> {
    let (mut store, damaged) = Store::open(directory, record.token);
    let mut notices: Vec<_> = (damaged.iter())
        .map(|(epoch, problem)| format!("checkpoint {epoch} is unusable: {}", problem.cause))
        .collect();
    let Some(newest) = store.checkpoints().pop() else {
        notices.insert(0, format!("there is no usable checkpoint in {}", directory.name()));
        return Err(Problem::new(notices.join("; ")).hint("start over with `belay run --fresh`"));
    };
    damaged.iter().try_for_each(|&(epoch, _)| store.withdraw(epoch))?;
    let recorded = recorded_status(directory).checkpoint;
    if recorded > newest.epoch && damaged.iter().all(|&(epoch, _)| epoch != recorded) {
        notices.push(format!("checkpoint {recorded} is missing"));
    }
    notices.push(match newest.epoch {
        0 => "there is no checkpoint to resume from; starting again from the beginning".to_owned(),
        epoch => format!("resuming from checkpoint {epoch}"),
    });
    Ok((store, notices))
}
