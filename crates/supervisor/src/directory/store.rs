//! The epochs on disk. An epoch counts exactly while its manifest is in place.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use belay_control::{Epoch, Problem, Rank, layout};
use serde::{Deserialize, Serialize};

use super::records::{self, Durability, private_file, sync};
use super::{INPUT, JOB, JobDirectory, build, remove};
use crate::machine::Checkpoint;
use crate::output::Positions;
use crate::words::cannot;

const WITHDRAWN: &str = "manifest.withdrawn";
/// Stands in for the manifest of epoch 0: it exists while the journal reaches back to the start.
const START: &str = "start";

#[derive(Serialize, Deserialize)]
struct Manifest {
    token: u64,
    epoch: Epoch,
    incarnation: u32,
    exited: Vec<Rank>,
    progress_us: u64,
    pause_us: u64,
    processor_us: u64,
    bytes: u64,
    output: Positions,
    /// Whether the images were written to the nodes' own disks first.
    went_to_nodes: bool,
}

/// A manifest with a checksum, since damage can leave valid JSON.
#[derive(Serialize, Deserialize)]
struct Sealed {
    manifest: Manifest,
    checksum: u64,
}

impl Manifest {
    fn checksum(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).expect("it is plain data"))
    }

    fn checkpoint(&self, job: &Path) -> Checkpoint {
        let is_missing = |rank| {
            self.exited.binary_search(&rank).is_err()
                && !layout::image(job, self.epoch, rank).exists()
        };
        Checkpoint {
            is_local: self.went_to_nodes && (0..).take(self.output.len()).any(is_missing),
            epoch: self.epoch,
            exited: self.exited.clone(),
            progress: Duration::from_micros(self.progress_us),
            bytes: self.bytes,
            pause: Duration::from_micros(self.pause_us),
            processor_time: Duration::from_micros(self.processor_us),
        }
    }
}

pub struct Store {
    directory: JobDirectory,
    token: u64,
    manifests: BTreeMap<Epoch, Manifest>,
    /// Deleting gigabytes takes a while, and must not hold up a recovery.
    deleting: Vec<JoinHandle<()>>,
}

impl Store {
    pub fn create(directory: &JobDirectory, token: u64) -> Result<Self, Problem> {
        let start = marker(directory, 0);
        make_directory(&layout::checkpoints(directory.path()))?;
        private_file().open(&start).map_err(cannot("write", &start))?;
        Ok(Self::open(directory, token).0)
    }

    /// Also gives the epochs whose manifests are damaged.
    pub fn open(directory: &JobDirectory, token: u64) -> (Self, Vec<(Epoch, Problem)>) {
        let (mut manifests, mut damaged) = (BTreeMap::new(), Vec::new());
        for epoch in committed(directory).into_iter().filter(|&epoch| epoch > 0) {
            let path = marker(directory, epoch);
            match records::read(&path) {
                Ok(Sealed { manifest, checksum })
                    if (manifest.checksum(), manifest.token, manifest.epoch)
                        == (checksum, token, epoch) =>
                {
                    manifests.insert(epoch, manifest);
                }
                Ok(_) => {
                    let cause = format!("{} is damaged, or another job's", path.display());
                    damaged.push((epoch, Problem::new(cause)));
                }
                Err(problem) => damaged.push((epoch, problem)),
            }
        }
        (Self { directory: directory.clone(), token, manifests, deleting: Vec::new() }, damaged)
    }

    /// What the job can return to, oldest first.
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let start = marker(&self.directory, 0).exists().then(Checkpoint::default);
        start
            .into_iter()
            .chain(self.manifests.values().map(|it| it.checkpoint(self.directory.path())))
            .collect()
    }

    pub fn last_incarnation(&self) -> u32 {
        self.manifests.values().map(|manifest| manifest.incarnation).max().unwrap_or(0)
    }

    /// How far each rank's output had got; nothing for the start.
    pub fn output_at(&self, epoch: Epoch) -> Option<&Positions> {
        self.manifests.get(&epoch).map(|manifest| &manifest.output)
    }

    pub fn begin(&self, epoch: Epoch) -> Result<(), Problem> {
        make_directory(&layout::epoch(self.directory.path(), epoch))
    }

    pub fn commit(
        &mut self,
        checkpoint: &Checkpoint,
        incarnation: u32,
        output: Positions,
    ) -> Result<(), Problem> {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let epoch = checkpoint.epoch;
        let manifest = Manifest {
            token: self.token,
            epoch,
            incarnation,
            exited: checkpoint.exited.clone(),
            progress_us: micros(checkpoint.progress),
            pause_us: micros(checkpoint.pause),
            processor_us: micros(checkpoint.processor_time),
            bytes: checkpoint.bytes,
            output,
            went_to_nodes: checkpoint.is_local,
        };
        let sealed = Sealed { checksum: manifest.checksum(), manifest };
        let path = marker(&self.directory, epoch);
        if let Err(error) = self.write_durably(&path, &sealed) {
            let _ = fs::remove_file(&path);
            return Err(cannot("write", &path)(error));
        }
        self.manifests.insert(epoch, sealed.manifest);
        // The checkpoint is good without it, and the next commit tries again.
        let _ = build::keep(&self.directory);
        Ok(())
    }

    fn write_durably(&self, path: &Path, sealed: &Sealed) -> io::Result<()> {
        let job = self.directory.path();
        // To start quickly, a job syncs nothing until it has something to lose.
        let needed = [job.join(JOB), job.join(INPUT), job.to_owned(), layout::checkpoints(job)];
        needed.iter().filter(|path| path.exists()).try_for_each(|path| sync(path))?;
        if self.manifests.is_empty() {
            job.parent().map(sync);
        }
        records::write(path, sealed, Durability::Synced)?;
        sync(&layout::epoch(job, sealed.manifest.epoch))
    }

    pub fn withdraw(&mut self, epoch: Epoch) -> Result<(), Problem> {
        self.manifests.remove(&epoch);
        withdraw(&self.directory, epoch)
            .and_then(|holder| holder.as_deref().map_or(Ok(()), sync))
            .map_err(cannot("withdraw", &marker(&self.directory, epoch)))
    }

    pub fn keep_only(&mut self, kept: &[Epoch]) -> Result<(), Problem> {
        let mut unwanted = present(&self.directory);
        unwanted.retain(|epoch| !kept.contains(epoch));
        if !kept.contains(&0) {
            self.withdraw(0)?;
        }
        unwanted.iter().try_for_each(|&epoch| self.withdraw(epoch))?;
        self.deleting.retain(|thread| !thread.is_finished());
        if !unwanted.is_empty() {
            let job = self.directory.path().to_owned();
            self.deleting.push(thread::spawn(move || {
                // Whatever stays is tried again next time.
                unwanted.into_iter().for_each(|epoch| drop(remove(&layout::epoch(&job, epoch))));
            }));
        }
        Ok(())
    }

    pub fn is_deleting(&self) -> bool {
        self.deleting.iter().any(|thread| !thread.is_finished())
    }

    pub fn finish_deleting(&mut self) {
        self.deleting.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// The epochs that have a directory, in order.
pub fn present(directory: &JobDirectory) -> Vec<Epoch> {
    let entries = fs::read_dir(layout::checkpoints(directory.path())).into_iter().flatten();
    let mut epochs: Vec<Epoch> =
        entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    epochs.sort_unstable();
    epochs
}

/// The epochs that count, in order, the start among them.
pub fn committed(directory: &JobDirectory) -> Vec<Epoch> {
    let epochs = [0].into_iter().chain(present(directory));
    epochs.filter(|&epoch| marker(directory, epoch).exists()).collect()
}

pub fn withdraw_all(directory: &JobDirectory) -> io::Result<()> {
    committed(directory).into_iter().try_for_each(|epoch| withdraw(directory, epoch).map(drop))
}

/// Gives the directory that changed, if the epoch did count.
fn withdraw(directory: &JobDirectory, epoch: Epoch) -> io::Result<Option<PathBuf>> {
    let path = marker(directory, epoch);
    let outcome = match epoch {
        0 => fs::remove_file(&path),
        _ => fs::rename(&path, path.with_file_name(WITHDRAWN)),
    };
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(|()| path.parent().map(Path::to_owned)),
    }
}

/// The file whose presence makes the epoch count.
fn marker(directory: &JobDirectory, epoch: Epoch) -> PathBuf {
    match epoch {
        0 => layout::checkpoints(directory.path()).join(START),
        _ => layout::manifest(directory.path(), epoch),
    }
}

fn make_directory(path: &Path) -> Result<(), Problem> {
    DirBuilder::new().mode(0o700).create(path).map_err(cannot("make", path))
}
