//! Plays the journal backwards.
//!
//! Records are cut off the journal once their undoing is durable, so an interrupted rollback
//! repeats only its last batch, and batches are chosen so that repeating one does no harm.

mod custody;
mod step;

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belay_control::Epoch;
use zerocopy::FromBytes;

pub use custody::Kept;
use custody::{Custody, Evicted};

use crate::error::{At, Error, Result};
use crate::facts::Facts;
use crate::format::{Kind, MAX_DATA_BYTES, Member, PREAMBLE_BYTES};
use crate::segment::{Record, Segment, Store};
use crate::sync::Dirty;
use crate::table::{Sighting, Table};

/// The verified records since a cut.
pub struct Plan {
    epoch: Epoch,
    segments: Vec<(Epoch, Segment)>,
    evicted: Evicted,
}

impl Plan {
    pub fn read(store: &Store, epoch: Epoch) -> Result<Self> {
        let missing = |lost| Error::Missing { path: store.path(Member::Segment(lost)), epoch };
        let mut epochs = store.epochs()?;
        epochs.retain(|&later| later >= epoch);
        if epochs.first() != Some(&epoch) {
            return Err(missing(epoch));
        }
        let mut plan = Self { epoch, segments: Vec::new(), evicted: Evicted::default() };
        let mut buffer = vec![0; MAX_DATA_BYTES];
        for number in epochs {
            let segment = store.read(number)?;
            if let (Some((before, _)), Some(previous)) = (plan.segments.last(), segment.previous)
                && *before != previous
            {
                return Err(missing(previous));
            }
            let file = segment.open()?;
            for record in &segment.records {
                let data = segment.data(&file, record, &mut buffer)?;
                match (record.header.kind, Sighting::read_from_bytes(data)) {
                    (Kind::Sighting, Ok(sighting)) => plan.evicted.add(sighting, epoch),
                    (Kind::State | Kind::Remove, _) => plan.evicted.compare(&record.header.facts),
                    _ => {}
                }
                if let Some(path) =
                    record.held.clone().filter(|held| held.symlink_metadata().is_err())
                {
                    return Err(Error::Missing { path, epoch });
                }
            }
            plan.segments.push((number, segment));
        }
        Ok(plan)
    }

    pub fn carry_out(self, store: &Store, table: &Table, kept: &Path) -> Result<Vec<Kept>> {
        let Self { epoch, segments, evicted } = self;
        let mut custody = Custody::new(table, kept, epoch, evicted);
        let mut buffer = vec![0; MAX_DATA_BYTES];
        for (number, segment) in segments.iter().rev() {
            let spared = spared_creations(&segment.records);
            let file = segment.open()?;
            let mut batch = Batch { segment, file: &file, dirty: Dirty::default(), start: None };
            for record in segment.records.iter().rev().filter(|r| !spared.contains(&r.position)) {
                // Later records, if repeated, would take this one's file for theirs.
                let is_move = matches!(record.header.kind, Kind::Rename | Kind::Exchange);
                if is_move || record.displaced().any(|path| batch.dirty.contains(path)) {
                    batch.finish()?;
                }
                if record.header.kind == Kind::Exchange {
                    step::exchange_back(record, |header| segment.amend(&file, record, header))?;
                } else {
                    step::undo(record, segment.data(&file, record, &mut buffer)?, &mut custody)?;
                }
                batch.add(record);
                if is_move {
                    batch.finish()?;
                }
            }
            batch.start = batch.start.map(|_| PREAMBLE_BYTES);
            batch.finish()?;
            if *number != epoch {
                store.remove(Member::Segment(*number))?;
            }
        }
        let held = store.members()?.into_iter().filter(|m| matches!(m, Member::Held(..)));
        held.filter(|link| link.epoch() >= epoch).try_for_each(|link| store.remove(link))?;
        if segments.len() > 1 {
            store.sync()?;
        }
        Ok(custody.kept)
    }
}

/// Records that have been undone but are still in the journal.
struct Batch<'a> {
    segment: &'a Segment,
    file: &'a File,
    dirty: Dirty,
    start: Option<u64>,
}

impl Batch<'_> {
    fn add(&mut self, record: &Record) {
        if record.header.kind != Kind::Sighting {
            self.dirty.add(&record.path);
            record.displaced().for_each(|path| self.dirty.add(path));
        }
        self.start = Some(record.position);
    }

    fn finish(&mut self) -> Result<()> {
        let Some(start) = self.start.take() else { return Ok(()) };
        self.dirty.sync()?;
        self.file.set_len(start).and_then(|()| self.file.sync_data()).at(&self.segment.path)
    }
}

/// The positions of the creations that are better not undone, because the thing replaced another
/// and can be turned back into it.
///
/// A wrapper script that has rerun `rm -r d; mkdir d; cd d` or `rm f; exec >f` is still alive, and
/// would be left with a deleted directory or file.
fn spared_creations(records: &[Record]) -> HashSet<u64> {
    let open_files = LazyCell::new(open_files);
    let mut removed = BTreeMap::new();
    let mut spared = HashSet::new();
    for record in records {
        let (path, facts) = (record.path.as_path(), &record.header.facts);
        match record.header.kind {
            Kind::Remove => drop(removed.insert(path, facts)),
            Kind::Rename | Kind::Exchange => {
                record.displaced().for_each(|top| prune(&mut removed, top))
            }
            Kind::Create => {
                let is_reusable = |old: &Facts| {
                    old.is_directory()
                        || old.is_file() && old.links == 1 && open_files.contains(path)
                };
                if removed.remove(path).is_some_and(is_reusable) {
                    spared.insert(record.position);
                } else {
                    prune(&mut removed, path);
                }
            }
            _ => {}
        }
    }
    spared
}

fn prune<'a>(tree: &mut BTreeMap<&'a Path, &Facts>, top: &'a Path) {
    while let Some((&path, _)) = tree.range(top..).next().filter(|(path, _)| path.starts_with(top))
    {
        tree.remove(path);
    }
}

/// The files that this user's processes have open.
fn open_files() -> HashSet<PathBuf> {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let descriptors = list("/proc".into()).flat_map(|process| list(process.path().join("fd")));
    descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect()
}
