//! From the flags and surroundings of `belay run` or `belay resume` to the job's record.

use std::env;
use std::ffi::OsString;
use std::path::{self, PathBuf};

use belay_control::Problem;
use belay_control::link::Link;
use belay_control::node::{Protocol, Secret};

use crate::directory::records::{JobRecord, Text};
use crate::fleet::Placing;
use crate::input::InputFile;
use crate::machine::Every;
use crate::payload::Payload;
use crate::windows;

/// The flags of `run` and `resume`. What is left out keeps its default, or the job's earlier value.
#[derive(Default)]
pub struct Options {
    pub directory: Option<PathBuf>,
    pub ranks: Option<u32>,
    pub link: Option<Link>,
    pub protocol: Option<Protocol>,
    pub shared_windows: Option<bool>,
    pub every: Option<Every>,
    pub max_restarts: Option<u32>,
    pub mpi_prefix: Option<PathBuf>,
    pub keep: bool,
    pub fresh: bool,
    pub no_bind: bool,
    pub local_directory: Option<PathBuf>,
    pub placing: Placing,
}

/// Also gives what the user should be told.
pub fn describe_job(
    command: &[OsString],
    options: &Options,
    payload: &Payload,
) -> Result<(JobRecord, Vec<String>), Problem> {
    let working_directory = env::current_dir().map_err(|error| {
        Problem::new(format!("cannot find the working directory: {error}"))
            .hint("change to a directory that exists")
    })?;
    let payload_directory = payload.extract()?;
    let mpi_prefix = absolute_mpi_prefix(options);
    let mut environment: Vec<_> = env::vars_os().collect();
    let launch = belay_mpi_abi::plan_launch(
        command,
        &environment,
        &working_directory,
        mpi_prefix.as_deref(),
        &crate::payload::substitutes_directory(&payload_directory),
    )?;
    let windows = windows::choose(options, launch.maker_of_shared_windows.as_deref())?;
    launch.change(&mut environment);
    let record = JobRecord {
        created: jiff::Timestamp::now(),
        belay: env!("CARGO_PKG_VERSION").to_owned(),
        payload: Text::new(payload_directory),
        payload_hash: payload.hash.to_owned(),
        token: u64::from_le_bytes(random()?),
        secret: random::<{ size_of::<Secret>() }>()?,
        ranks: 0,
        command: command.iter().map(Text::new).collect(),
        working_directory: Text::new(working_directory),
        environment: environment
            .iter()
            .map(|(name, it)| (Text::new(name), Text::new(it)))
            .collect(),
        mpi_prefix: mpi_prefix.map(Text::new),
        input_file: InputFile::of_standard_input(),
        link: options.link.clone().unwrap_or_default(),
        protocol: windows.protocol,
        shared_windows: windows.shared_windows,
        every: options.every.unwrap_or_default(),
        max_restarts: options.max_restarts,
        keep: options.keep,
        bind: !options.no_bind,
        local_directory: absolute_local_directory(options),
    };
    Ok((record, launch.notice.into_iter().chain(windows.notice).collect()))
}

fn absolute_mpi_prefix(options: &Options) -> Option<PathBuf> {
    options.mpi_prefix.as_ref().map(|it| path::absolute(it).unwrap_or_else(|_| it.clone()))
}

fn absolute_local_directory(options: &Options) -> Option<Text> {
    options.local_directory.as_ref().and_then(|it| path::absolute(it).ok()).map(Text::new)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], Problem> {
    belay_control::system::random()
        .map_err(|error| Problem::new(format!("cannot get random numbers: {error}")))
}

pub fn override_settings(record: &mut JobRecord, options: &Options) -> Result<(), Problem> {
    if options.fresh {
        return Err(Problem::new("--fresh would discard the job that is to be resumed")
            .hint("to start over, use `belay run --fresh`"));
    }
    if options.ranks.is_some_and(|ranks| ranks != record.ranks) {
        return Err(Problem::new(format!(
            "the job has {} ranks, and that cannot change",
            record.ranks
        ))
        .hint("leave out -n"));
    }
    if absolute_mpi_prefix(options).is_some_and(|it| Some(Text::new(it)) != record.mpi_prefix) {
        return Err(Problem::new("a job's MPI is part of its checkpoints, and cannot change")
            .hint("leave out --mpi"));
    }
    record.link = options.link.as_ref().unwrap_or(&record.link).clone();
    windows::revise(record, options)?;
    record.every = options.every.unwrap_or(record.every);
    record.max_restarts = options.max_restarts.or(record.max_restarts);
    record.local_directory = absolute_local_directory(options).or(record.local_directory.take());
    record.keep |= options.keep;
    record.bind &= !options.no_bind;
    Ok(())
}
