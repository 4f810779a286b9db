//! The results so far, in a file that grows by a line a test, so that a run can go in pieces.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::harness::suite::{Test, Trial};

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub test: String,
    pub trial: Trial,
    pub limit_s: u64,
    /// For compiling and for all of its runs.
    pub spent_s: f64,
    /// When the `belay` that ran it was built.
    pub build: SystemTime,
}

pub struct Ledger {
    file: File,
    entries: HashMap<String, Entry>,
}

impl Ledger {
    pub fn open(path: &Path) -> Self {
        let file = File::options().create(true).append(true).open(path);
        let file = file.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let text = fs::read_to_string(path).expect("it was just opened");
        // A later line replaces an earlier one. The test of a torn line is simply run again.
        let entries = text.lines().filter_map(|line| serde_json::from_str::<Entry>(line).ok());
        Self { file, entries: entries.map(|entry| (entry.test.clone(), entry)).collect() }
    }

    pub fn get(&self, test: &Test) -> Option<&Entry> {
        self.entries.get(&test.name)
    }

    pub fn add(&mut self, entry: Entry) {
        let line = serde_json::to_string(&entry).expect("it is plain data") + "\n";
        self.file.write_all(line.as_bytes()).expect("the ledger is writable");
        self.entries.insert(entry.test.clone(), entry);
    }
}

pub fn this_build() -> SystemTime {
    let belay = fs::metadata(env!("CARGO_BIN_EXE_belay"));
    belay.and_then(|file| file.modified()).expect("Cargo has built it")
}
