//! What the allocations of one batch job leave for each other: a directory for each step of the
//! script, and marks that say what happened in each allocation.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use belay_control::Problem;
use belay_slurm::Allocation;
use rustix::process::{geteuid, getpid};

use crate::directory::records::private_file;
use crate::directory::{JobDirectory, LEDGER, LEDGER_PREFIX, default_parent, disk_use, remove};
use crate::process::Process;
use crate::words::cannot;

const STEPS: &str = "steps";
/// One file for each step that is under way.
const ACTIVE: &str = "active";
/// One file for each finished step that has files without a copy.
const UNCOPIED: &str = "uncopied";
/// Names the job and the process of its first script.
const ORIGIN: &str = "origin";

#[derive(Clone, Copy)]
pub enum Mark {
    Begun,
    /// A checkpoint was committed, or a step finished.
    Progress,
    /// A step has stopped for the end of the allocation, so the others must too.
    Leaving,
    /// A step's files could not be put back, so nothing may go on from them.
    Spoilt,
}

#[derive(Clone)]
pub struct Ledger {
    path: PathBuf,
    pub allocation: Allocation,
}

impl Ledger {
    /// `given` is `--dir`.
    pub fn open(
        allocation: Allocation,
        script: Option<Process>,
        given: Option<&Path>,
    ) -> Result<Self, Problem> {
        let ledger = Self { path: place(allocation, given)?, allocation };
        let prepare = || {
            if allocation.restarts == 0 {
                ledger.begin(script)?;
            }
            [STEPS, ACTIVE, UNCOPIED].iter().try_for_each(|name| make(&ledger.path.join(name)))?;
            ledger.mark(Mark::Begun)
        };
        prepare().map_err(cannot("write to", &ledger.path))?;
        Ok(ledger)
    }

    /// Job ids come round again, so what is here may be another job's.
    fn begin(&self, script: Option<Process>) -> io::Result<()> {
        let script = script.map(|it| it.identity()).unwrap_or_default();
        let (path, origin) = (self.path.join(ORIGIN), format!("{} {script}", self.allocation));
        // A link is made whole or not at all, whichever of the script's steps comes first.
        match fs::read_link(&path) {
            Ok(found) if found == Path::new(&origin) || script.is_empty() => return Ok(()),
            // A step that `srun` started could not see the script.
            Ok(found) if found.to_string_lossy().ends_with(' ') => return Ok(()),
            Ok(_) => remove(&self.path).and_then(|()| make(&self.path))?,
            Err(_) => {}
        }
        match symlink(origin, path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Lets `belay clean` find the ledger.
    pub fn link_from(&self, job: &JobDirectory) {
        let _ = remove(&job.file(LEDGER)).and_then(|()| symlink(&self.path, job.file(LEDGER)));
    }

    pub fn steps(&self) -> PathBuf {
        self.path.join(STEPS)
    }

    pub fn note_uncopied(&self, step: &Path) -> io::Result<()> {
        let name = step.file_name().unwrap_or_default();
        private_file().open(self.path.join(UNCOPIED).join(name)).map(drop)
    }

    pub fn steps_with_uncopied(&self) -> impl Iterator<Item = PathBuf> {
        names(&self.path.join(UNCOPIED)).map(|name| self.steps().join(name))
    }

    pub fn mark(&self, mark: Mark) -> io::Result<()> {
        private_file().open(self.mark_path(mark, self.allocation.restarts)).map(drop)
    }

    pub fn has(&self, mark: Mark, restarts: u32) -> bool {
        self.mark_path(mark, restarts).exists()
    }

    fn mark_path(&self, mark: Mark, restarts: u32) -> PathBuf {
        let name = match mark {
            Mark::Begun => "begun",
            Mark::Progress => "progress",
            Mark::Leaving => "leaving",
            Mark::Spoilt => "spoilt",
        };
        self.path.join(format!("{name}-{restarts}"))
    }

    /// Whether the script runs again elsewhere, as it may while this node is cut off.
    pub fn is_superseded(&self) -> bool {
        let number = |name: String| name.strip_prefix("begun-")?.parse::<u32>().ok();
        names(&self.path).filter_map(number).any(|restarts| restarts > self.allocation.restarts)
    }

    pub fn set_active(&self, is_active: bool) {
        let Some(own) = Process::at(getpid()) else { return };
        let path = self.path.join(ACTIVE).join(own.identity());
        let _ = if is_active { private_file().open(path).map(drop) } else { fs::remove_file(path) };
    }

    pub fn active_steps(&self) -> Vec<Process> {
        names(&self.path.join(ACTIVE)).filter_map(|name| Process::identified(&name)).collect()
    }
}

/// Every step must find the same place, whatever its own directories are, and all nodes must see it.
fn place(allocation: Allocation, given: Option<&Path>) -> Result<PathBuf, Problem> {
    let name = format!("{LEDGER_PREFIX}{}", allocation.job);
    let here = env::current_dir().map_err(cannot("find", Path::new("the working directory")))?;
    let starts =
        env::var_os("SLURM_SUBMIT_DIR").map(PathBuf::from).into_iter().chain([here.clone()]);
    let usual: Vec<_> = starts.map(|start| default_parent(&start).join(&name)).collect();
    let is_own = |path: &Path| fs::metadata(path).is_ok_and(|it| it.uid() == geteuid().as_raw());
    if let Some(found) = usual.iter().find(|path| is_own(path)) {
        return Ok(found.clone());
    }
    // Only the job directory's file system is known to be shared.
    let device =
        |path: &Path| path.ancestors().find_map(|it| fs::metadata(it).ok()).map(|it| it.dev());
    let shared = device(&given.map_or_else(|| default_parent(&here), |it| here.join(it)));
    let is_usable = |path: &&PathBuf| {
        device(path) == shared
            && path.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok())
            && make(path).is_ok()
            && is_own(path)
    };
    if let Some(made) = usual.iter().find(is_usable) {
        return Ok(made.clone());
    }
    let path = JobDirectory::create(given, &here)?.path().join(name);
    make(&path).map_err(cannot("make", &path))?;
    Ok(path)
}

/// Removes the ledger of the batch job that this job was a step of, if Slurm has done with that.
/// Gives the space freed.
pub fn sweep(job: &JobDirectory) -> u64 {
    let remove_if_over = || {
        let path = fs::read_link(job.file(LEDGER)).ok()?;
        let origin = fs::read_link(path.join(ORIGIN)).ok()?;
        let allocation: Allocation = origin.to_str()?.split(' ').next()?.parse().ok()?;
        let bytes = disk_use(&path);
        (allocation.facts().ok()?.has_left_queue && remove(&path).is_ok()).then_some(bytes)
    };
    remove_if_over().unwrap_or(0)
}

pub fn make(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
