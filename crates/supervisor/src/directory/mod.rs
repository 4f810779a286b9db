//! The job directory: where it is, and the files in it. docs/job-directory.md has the formats.

pub mod build;
pub mod history;
pub mod lock;
pub mod records;
pub mod store;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{io, process};

use belay_control::{Problem, layout};
use belay_slurm::Allocation;
use rustix::process::geteuid;

use self::records::JobRecord;
use crate::words::{cannot, quoted};

pub const JOB: &str = "job.json";
pub const STATUS: &str = "status.json";
pub const HISTORY: &str = "history.jsonl";
pub const LOG: &str = "belay.log";
pub const LOCK: &str = "belay.lock";
pub const BUILD: &str = "belay.build";
pub const INPUT: &str = "stdin.spool";
pub const INPUT_END: &str = "stdin.end";
pub const SHOWN: &str = "output.position";
/// A link to the ledger of the batch job that last ran the job.
pub const LEDGER: &str = "slurm.ledger";
/// With a Slurm job's id, the name of that ledger.
pub const LEDGER_PREFIX: &str = ".slurm-";

/// Where a job's files go when the directory that the user named holds other things.
const NESTED: &str = "belay-job";

#[derive(Clone, Debug)]
pub struct JobDirectory {
    path: PathBuf,
    /// What the user calls it.
    name: PathBuf,
}

impl JobDirectory {
    /// The job in the given directory, or else the newest under `./belay`.
    pub fn find(given: Option<&Path>) -> Result<Self, Problem> {
        Self::find_all(given).map(|mut jobs| jobs.swap_remove(0))
    }

    /// The job in the given directory, or all the jobs directly under it, newest first. Not empty.
    pub fn find_all(given: Option<&Path>) -> Result<Vec<Self>, Problem> {
        let usual = default_parent(Path::new(""));
        let place = given.unwrap_or(&usual);
        if let Some(job) = Self::existing(place) {
            return Ok(vec![job]);
        }
        let no_job = |why: String| {
            Problem::new(format!("there is no job in {}{why}", place.display()))
                .hint("name the directory that `belay run` was given with --dir")
        };
        let entries = fs::read_dir(place).map_err(|error| no_job(format!(": {error}")))?;
        let mut jobs: Vec<_> =
            entries.flatten().filter_map(|entry| Self::existing(&entry.path())).collect();
        jobs.sort_by_cached_key(|job| std::cmp::Reverse(job.record().ok().map(|it| it.created)));
        if jobs.is_empty() { Err(no_job(String::new())) } else { Ok(jobs) }
    }

    fn existing(name: &Path) -> Option<Self> {
        // A job.json alone could be anyone's.
        let is_job = |path: &PathBuf| path.join(JOB).exists() && path.join(LOG).exists();
        let path = [name.join(NESTED), name.to_owned()].into_iter().find(is_job)?;
        Some(Self { path: path.canonicalize().ok()?, name: name.to_owned() })
    }

    /// Makes the directory for a new job, or finds the old job that is in the way.
    pub(crate) fn create(given: Option<&Path>, working_directory: &Path) -> Result<Self, Problem> {
        let name = given.map_or_else(make_default, |given| Ok(given.to_owned()))?;
        if let Some(job) = Self::existing(&name) {
            return Ok(job);
        }
        let make = || -> io::Result<PathBuf> {
            name.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut private = DirBuilder::new();
            private.recursive(true).mode(0o700).create(&name)?;
            let mut path = name.canonicalize()?;
            if path == working_directory || !is_unused(&path)? {
                path.push(NESTED);
                private.create(&path)?;
                if !is_unused(&path)? {
                    return Err(io::Error::other(format!("{NESTED} in it holds other files")));
                }
            }
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
            Ok(path)
        };
        let path = make().map_err(cannot("make the job directory", &name))?;
        Ok(Self { path, name })
    }

    /// Whoever owns the directory decides what a resumed job runs, and can read its memory.
    pub(crate) fn check_owner(&self) -> Result<(), Problem> {
        if fs::metadata(&self.path).is_ok_and(|found| found.uid() != geteuid().as_raw()) {
            return Err(Problem::new(format!("{} holds another user's job", self.name()))
                .hint("choose a directory of your own with --dir"));
        }
        Ok(())
    }

    /// Where the job's files are; absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory as the user would type it.
    pub fn name(&self) -> String {
        quoted(&self.name)
    }

    pub(crate) fn given_name(&self) -> &Path {
        &self.name
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(crate) fn record(&self) -> Result<JobRecord, Problem> {
        records::read(&self.file(JOB))
    }

    /// Everything that only a rollback or a resume needs.
    fn recovery_data(&self) -> [PathBuf; 7] {
        [
            layout::checkpoints(&self.path),
            layout::journal(&self.path),
            layout::scratch(&self.path),
            self.file(BUILD),
            self.file(INPUT),
            self.file(INPUT_END),
            self.file(SHOWN),
        ]
    }

    pub(crate) fn recovery_bytes(&self) -> u64 {
        self.recovery_data().iter().map(|path| disk_use(path)).sum()
    }

    pub(crate) fn remove_recovery_data(&self) -> Result<(), Problem> {
        // If this is cut short, nothing may be left that looks resumable.
        store::withdraw_all(self).map_err(cannot("remove the checkpoints in", &self.path))?;
        self.recovery_data()
            .iter()
            .try_for_each(|path| remove(path).map_err(cannot("remove", path)))
    }
}

/// `belay` in this directory, unless that is a file, such as the program itself.
pub(crate) fn default_parent(within: &Path) -> PathBuf {
    let usual = within.join("belay");
    if usual.exists() && !usual.is_dir() { within.join("belay-jobs") } else { usual }
}

/// Under Slurm the job's id, then `<id>-2` and so on; elsewhere the time and the process.
fn make_default() -> Result<PathBuf, Problem> {
    let parent = default_parent(Path::new(""));
    let id = Allocation::current().map_or_else(
        || format!("{}-{}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"), process::id()),
        |allocation| allocation.job.to_string(),
    );
    let path =
        |number| parent.join(if number == 1 { id.clone() } else { format!("{id}-{number}") });
    (fs::create_dir_all(&parent).and_then(|()| make_numbered(1, path)))
        .map_err(cannot("make the job directory", &path(1)))
}

/// Makes the first of these directories that nobody else has made.
pub(crate) fn make_numbered(mut number: u32, path: impl Fn(u32) -> PathBuf) -> io::Result<PathBuf> {
    loop {
        match DirBuilder::new().mode(0o700).create(path(number)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            outcome => return outcome.map(|()| path(number)),
        }
    }
}

/// Whether the directory is the user's own and holds at most what a job makes before its record.
fn is_unused(path: &Path) -> io::Result<bool> {
    const STICKY: u32 = 0o1000;
    let metadata = fs::metadata(path)?;
    let ours = |entry: fs::DirEntry| {
        let name = entry.file_name();
        name == LOCK
            || name == LOG
            || name.to_string_lossy().starts_with(LEDGER_PREFIX)
            || crate::fleet::is_probe(&entry)
    };
    Ok(metadata.uid() == geteuid().as_raw()
        && metadata.mode() & STICKY == 0
        && metadata.mode() & 0o200 != 0
        && fs::read_dir(path)?.flatten().all(ours))
}

/// Removes a file or a whole directory, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// The disk space that the files at or under `path` take.
pub fn disk_use(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => {
            fs::read_dir(path).into_iter().flatten().flatten().map(|it| disk_use(&it.path())).sum()
        }
        Ok(found) => found.blocks() * 512,
        Err(_) => 0,
    }
}
