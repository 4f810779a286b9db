//! Files that the reader of standard output appends it to, as `| tee -a log` does, or `| tee log`
//! with `--open-mode=append`. The reader needs all the output again after a requeue; such a file
//! does not, so what the replay adds to it is taken off again.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use xxhash_rust::xxh3::Xxh3;

/// How much others may have written between two pieces of the output.
const MAX_GAP_BYTES: usize = 1 << 20;
const READER_LIMIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Each with its size.
pub fn appended_files() -> Vec<(PathBuf, u64)> {
    let pipe = |link: &Path| {
        let found = fs::metadata(link).ok().filter(|found| found.file_type().is_fifo())?;
        Some((found.dev(), found.ino()))
    };
    let Some(own) = pipe(Path::new("/proc/self/fd/1")) else { return Vec::new() };
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let processes = entries(Path::new("/proc")).map(|entry| entry.path());
    let mut files = Vec::new();
    for reader in processes.filter(|process| pipe(&process.join("fd/0")) == Some(own)) {
        files.extend(entries(&reader.join("fd")).filter_map(|entry| {
            let facts = fs::read_to_string(reader.join("fdinfo").join(entry.file_name())).ok()?;
            let flags = facts.lines().find_map(|line| line.strip_prefix("flags:"))?;
            let appends = u32::from_str_radix(flags.trim(), 8).ok()? & OFlags::APPEND.bits() != 0;
            let found = fs::metadata(entry.path()).ok().filter(|it| appends && it.is_file())?;
            Some((fs::read_link(entry.path()).ok()?, found.len()))
        }));
    }
    files.sort_unstable();
    files.dedup_by(|one, other| one.0 == other.0);
    files
}

/// One such file, during a replay.
pub struct Echo {
    file: File,
    /// Its size before the replay.
    pub size: u64,
    /// Where the next piece should be; nowhere once one was missing.
    cursor: Option<u64>,
    held_bytes: u64,
    replayed_bytes: u64,
    replayed: Xxh3,
}

impl Echo {
    /// The output had begun at `start`.
    pub fn open(path: &Path, start: u64) -> io::Result<Self> {
        let file = File::options().read(true).append(true).open(path)?;
        let (size, cursor) = (file.metadata()?.len(), Some(start));
        Ok(Self { file, size, cursor, held_bytes: 0, replayed_bytes: 0, replayed: Xxh3::new() })
    }

    /// This text has gone to the reader again.
    pub fn follow(&mut self, text: &[u8]) {
        self.replayed.update(text);
        self.replayed_bytes += text.len() as u64;
        self.cursor = self.cursor.and_then(|at| {
            let end =
                |gap| find(&self.file, at..self.size.min(at + (text.len() + gap) as u64), text);
            end(0).or_else(|| end(MAX_GAP_BYTES))
        });
        self.held_bytes += self.cursor.map_or(0, |_| text.len() as u64);
    }

    pub fn had_any(&self) -> bool {
        self.held_bytes > 0
    }

    /// Leaves the file alone unless it has grown by exactly the replay.
    pub fn take_back(&self) -> io::Result<()> {
        let (end, deadline) = (self.size + self.replayed_bytes, Instant::now() + READER_LIMIT);
        while self.file.metadata()?.len() < end && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
        let (mut added, mut new, mut sum) = (BufReader::new(&self.file), Vec::new(), Xxh3::new());
        added.seek(SeekFrom::Start(self.size))?;
        io::copy(&mut added.by_ref().take(self.held_bytes), &mut sum)?;
        added.take(self.replayed_bytes - self.held_bytes).read_to_end(&mut new)?;
        sum.update(&new);
        if sum.digest() == self.replayed.digest() && self.file.metadata()?.len() == end {
            self.file.set_len(self.size)?;
            (&self.file).write_all(&new)?;
        }
        Ok(())
    }
}

/// Where the text ends, if it is within that part of the file.
pub fn find(file: &File, within: std::ops::Range<u64>, text: &[u8]) -> Option<u64> {
    let mut found = vec![0; usize::try_from(within.end.saturating_sub(within.start)).ok()?];
    file.read_exact_at(&mut found, within.start).ok()?;
    memchr::memmem::find(&found, text).map(|at| within.start + (at + text.len()) as u64)
}
