//! What a node needs before it can run a job's ranks: packed by the supervisor, checked by the node.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, io, thread};

use belay_control::Problem;
use belay_control::node::Job;
use belay_mpi_abi::{plan_launch, write_once};
use tempfile::TempPath;

use super::wire::Work;
use crate::Payload;
use crate::payload::substitutes_directory;
use crate::words::cannot;

/// How the names of probes begin.
const PROBE: &str = "belay.probe.";
/// A network file system may remember for a while that a directory was not there.
const PROBE_TRIES: u32 = 10;
const PROBE_PAUSE: Duration = Duration::from_millis(100);
/// For a mount that hangs.
const PROBE_LIMIT: Duration = Duration::from_secs(8);

impl Work {
    /// The probe goes when its path is dropped.
    pub fn pack(job: &Job) -> Result<(Self, TempPath), Problem> {
        let probe =
            tempfile::Builder::new().prefix(PROBE).rand_bytes(16).tempfile_in(&job.directory);
        let probe = probe.map_err(cannot("write in", &job.directory))?.into_temp_path();
        let offers = substitutes_directory(&job.payload);
        let searched = job.environment.iter().filter(|(name, _)| name == "LD_LIBRARY_PATH");
        let substitutes = (searched.flat_map(|(_, list)| env::split_paths(list)))
            .filter(|directory| directory.starts_with(&offers))
            .flat_map(|directory| fs::read_dir(directory).into_iter().flatten().flatten())
            .filter_map(|entry| Some((entry.path(), fs::read(entry.path()).ok()?)))
            .collect();
        let job = Job { may_move: true, ..job.clone() };
        Ok((Self { job, probe: probe.to_path_buf(), substitutes }, probe))
    }

    /// Makes this node ready, or says why it cannot be.
    pub fn unpack(&self, payload: &Payload) -> Result<(), Problem> {
        let Job { directory, working_directory, local_directory, command, environment, .. } =
            &self.job;
        find_probe(self.probe.clone()).map_err(|error| {
            let why = match error.kind() {
                io::ErrorKind::NotFound if directory.is_dir() => {
                    "it has another by that name".into()
                }
                _ => error.to_string(),
            };
            Problem::new(format!("it cannot see the job directory {}: {why}", directory.display()))
                .hint("choose a directory that all hosts share with --dir")
        })?;
        let here = Path::new(working_directory);
        env::set_current_dir(here).map_err(|error| {
            Problem::new(format!(
                "it cannot enter the working directory {}: {error}",
                here.display()
            ))
            .hint("start the job in a directory that all hosts have")
        })?;
        let cache = self.job.payload.parent().unwrap_or(Path::new("/"));
        let unpack = || {
            payload.extract_into(cache)?;
            self.substitutes.iter().try_for_each(|(path, contents)| write_once(path, contents))
        };
        unpack().map_err(|error| {
            Problem::new(format!(
                "it cannot unpack Belay's library into {}: {error}",
                cache.display()
            ))
            .hint("set BELAY_CACHE_DIR to a path that you can write to on every host")
        })?;
        let offers = substitutes_directory(&self.job.payload);
        let check = |_| plan_launch(command, environment, here, None, &offers);
        command.first().map(check).transpose().map_err(|problem| {
            problem.hint("every host needs the program and its libraries, at the same paths")
        })?;
        local_directory.iter().try_for_each(|local| {
            let usable = fs::create_dir_all(local).and_then(|()| tempfile::tempfile_in(local));
            usable.map(drop).map_err(|error| {
                Problem::new(format!("it cannot write in {}: {error}", local.display()))
                    .hint("give --local-dir a path that you can write to on every host")
            })
        })
    }
}

pub fn is_probe(entry: &fs::DirEntry) -> bool {
    entry.file_name().to_string_lossy().starts_with(PROBE)
}

/// Those of a supervisor that was killed.
pub fn remove_probes(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(is_probe).for_each(|probe| drop(fs::remove_file(probe.path())));
}

fn find_probe(probe: PathBuf) -> io::Result<()> {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || {
        let open = || fs::File::options().write(true).open(&probe).map(drop);
        let retry = |outcome: io::Result<()>, _| {
            outcome.or_else(|_| {
                thread::sleep(PROBE_PAUSE);
                // Opening a directory makes NFS ask the server whether it has changed.
                probe.ancestors().skip(1).for_each(|directory| drop(fs::read_dir(directory)));
                open()
            })
        };
        sender.send((1..PROBE_TRIES).fold(open(), retry))
    });
    outcome.recv_timeout(PROBE_LIMIT).unwrap_or(Err(io::ErrorKind::TimedOut.into()))
}
