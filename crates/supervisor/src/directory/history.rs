//! What has happened to a job: a log for people, and a list of events for `belay report`.

use std::fs::{self, File};
use std::io::Write;

use belay_control::{Epoch, Problem};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::records::private_file;
use super::{HISTORY, JobDirectory, LOG};
use crate::words::cannot;

#[derive(Debug, Serialize, Deserialize)]
pub struct CheckpointEntry {
    pub epoch: Epoch,
    pub time: Timestamp,
    /// The longest time that any rank stood still.
    pub pause_ms: f64,
    /// The most processor time that went into saving any one image.
    pub processor_ms: f64,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RecoveryEntry {
    /// The checkpoint that the job went on from.
    pub epoch: Epoch,
    pub time: Timestamp,
    pub cause: String,
    /// From the failure until every rank computed again.
    pub downtime_ms: f64,
    /// The work that had to be done again.
    pub lost_s: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Entry {
    Checkpoint(CheckpointEntry),
    Recovery(RecoveryEntry),
}

/// Writing is best effort: a full disk must not end the job for the sake of its log.
pub struct History {
    log: File,
    entries: File,
}

impl History {
    pub fn open(directory: &JobDirectory) -> Result<Self, Problem> {
        let open = |name| {
            let path = directory.file(name);
            private_file().append(true).open(&path).map_err(cannot("write", &path))
        };
        Ok(Self { log: open(LOG)?, entries: open(HISTORY)? })
    }

    pub fn log(&mut self, line: &str) {
        let _ = self.log.write_all(format!("{:.3} {line}\n", Timestamp::now()).as_bytes());
    }

    pub fn add(&mut self, entry: &Entry) {
        if let Ok(line) = serde_json::to_string(entry) {
            let _ = self.entries.write_all((line + "\n").as_bytes());
        }
    }
}

/// Skips lines that were cut off.
pub fn entries(directory: &JobDirectory) -> Vec<Entry> {
    let bytes = fs::read(directory.file(HISTORY)).unwrap_or_default();
    bytes
        .split(|&byte| byte == b'\n')
        .filter_map(|line| serde_json::from_slice(line).ok())
        .collect()
}
