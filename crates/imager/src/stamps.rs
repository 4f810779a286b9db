//! Tells whether a file that an image relies on still has the same contents.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader};
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};

use belay_image::process::{Backing, Process, Stamp};
use xxhash_rust::xxh3::Xxh3;

/// A larger file that holds no code is known by its size and time alone.
const MAX_DATA_BYTES: u64 = 256 << 20;

pub(crate) fn of(file: &Metadata) -> Stamp {
    Stamp { bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()), checksum: None }
}

fn checksum(file: File) -> io::Result<u64> {
    let mut hasher = Xxh3::new();
    io::copy(&mut BufReader::with_capacity(256 << 10, file), &mut hasher)?;
    Ok(hasher.digest())
}

/// The same size and time will do, and so will the same contents: the file may have been copied
/// again, or be one that each node makes for itself, such as glibc's archive of locales.
pub fn matches(path: &OsStr, saved: Stamp) -> io::Result<bool> {
    let found = of(&fs::metadata(path)?);
    Ok(found.bytes == saved.bytes
        && (found.modified == saved.modified
            || saved.checksum.is_some() && saved.checksum == Some(checksum(File::open(path)?)?)))
}

/// The checksums of mapped files, each worked out once.
#[derive(Default)]
pub struct Checksums(Mutex<HashMap<(u64, Stamp), u64>>);

impl Checksums {
    /// Adds them to a description, once the rank no longer waits.
    pub fn add_to(&self, process: &mut Process) {
        for mapping in &process.mappings {
            if let Backing::File { index, .. } = mapping.backing
                && let file = &mut process.files[index]
                && let Some(stamp) = file.stamp.as_mut().filter(|stamp| stamp.checksum.is_none())
                && (mapping.protection & libc::PROT_EXEC != 0 || stamp.bytes <= MAX_DATA_BYTES)
            {
                stamp.checksum = self.find(&file.path, *stamp);
            }
        }
    }

    /// `None` if the file can be run but not read, or has changed since it was stamped.
    fn find(&self, path: &OsStr, stamp: Stamp) -> Option<u64> {
        let file = File::open(path).ok()?;
        let key = (file.metadata().ok().filter(|found| of(found) == stamp)?.ino(), stamp);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_unchanged = |_: &u64| fs::metadata(path).is_ok_and(|now| of(&now) == stamp);
        let sum = known.get(&key).copied().or_else(|| checksum(file).ok().filter(is_unchanged))?;
        known.insert(key, sum);
        Some(sum)
    }
}
