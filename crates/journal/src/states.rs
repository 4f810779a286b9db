//! The state files of this agent and of others, living or not.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use crate::error::{At, Error, Result};
use crate::format::{Author, VERSION};
use crate::locality::Scope;
use crate::shared::{STATE_MAGIC, Shared};
use crate::sighting::Witnesses;
use crate::system::SharedPages;

const EXTENSION: &str = "state";
const BYTES: u64 = size_of::<Shared>() as u64;

/// Not zero.
pub fn random() -> u64 {
    let mut number = 0_u64;
    let filled = || getrandom(number.as_mut_bytes(), GetRandomFlags::empty());
    rustix::io::retry_on_intr(filled).expect("the kernel gives a few random bytes");
    number.max(1)
}

/// Makes the state of a new agent in `directory`.
pub fn create(directory: &Path) -> Result<(PathBuf, SharedPages<Shared>)> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    let (author, path, file) = loop {
        let author = Author::try_from(random() >> Author::BITS).unwrap_or_default();
        let path = directory.join(format!("{author:08x}.{EXTENSION}"));
        match options.open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            opened => break (author, path.clone(), opened.at(&path)?),
        }
    };
    // Touching a hole on a full disk would kill the job with `SIGBUS`.
    let allocated = match fallocate(&file, FallocateFlags::empty(), 0, BYTES) {
        Err(Errno::OPNOTSUPP) => file.write_all_at(&vec![0; size_of::<Shared>()], 0).at(&path),
        allocated => allocated.at(&path),
    };
    allocated.inspect_err(|_| drop(fs::remove_file(&path)))?;
    let shared = SharedPages::<Shared>::map(file.as_fd()).at(&path)?;
    shared.author.store(author, SeqCst);
    shared.version.store(VERSION, SeqCst);
    shared.magic.store(STATE_MAGIC, SeqCst);
    Ok((path, shared))
}

/// The files in `directory` that have `extension`.
pub fn with_extension(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).at(directory)? {
        let path = entry.at(directory)?.path();
        paths.extend(path.extension().is_some_and(|found| found == extension).then_some(path));
    }
    Ok(paths)
}

pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    with_extension(directory, EXTENSION)
}

/// Another agent's state, as far as it has reached the file system.
pub struct Found {
    pub shared: SharedPages<Shared>,
    /// When it last changed, by the file system's clock.
    pub changed_s: i64,
}

impl Found {
    /// `None` if its agent got no further than making the file.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let mut file = File::options().read(true).write(true).open(path).at(path)?;
        let (mut magic, mut found) = (0_u64, 0_u32);
        let is_ours = file.read_exact(magic.as_mut_bytes()).is_ok()
            && file.read_exact(found.as_mut_bytes()).is_ok()
            && magic == STATE_MAGIC;
        if is_ours && found != VERSION {
            return Err(Error::Version { path: path.into(), found });
        }
        let status = file.metadata().at(path)?;
        if !is_ours || status.len() != BYTES {
            return Ok(None);
        }
        let shared = SharedPages::<Shared>::map(file.as_fd()).at(path)?;
        Ok(Some(Self { shared, changed_s: status.ctime() }))
    }
}

impl Shared {
    pub fn testify(&self, scope: Scope, witnesses: &mut Witnesses) {
        witnesses.counts_since = witnesses.counts_since.max(self.counts_since.load(SeqCst));
        let sightings = self.table.entries().map(|entry| entry.sighting());
        for sighting in sightings.filter(|sighting| sighting.scope() == scope) {
            witnesses.add(self.author.load(SeqCst), sighting);
        }
    }
}
