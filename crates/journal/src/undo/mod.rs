//! Plays the journal backwards.
//!
//! Records are cut off the journal once their undoing is durable, so an interrupted rollback
//! repeats only its last batch, and batches are chosen so that repeating one does no harm.

mod custody;
mod renewal;
mod step;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belay_control::Epoch;
use zerocopy::FromBytes;

pub(crate) use custody::Custody;
pub use custody::Kept;
pub(crate) use renewal::renew;
pub(crate) use step::set_attributes;

use crate::error::{At, Error, Result};
use crate::facts::Facts;
use crate::format::{Header, Kind, MAX_DATA_BYTES, Member, PREAMBLE_BYTES};
use crate::journal::Fence;
use crate::segment::{Record, Segment, Store};
use crate::sighting::{Sighting, Witnesses};
use crate::sync::Dirty;

/// The verified records since a cut.
pub struct Plan {
    epoch: Epoch,
    segments: Vec<(Epoch, Segment)>,
}

impl Plan {
    /// Adds to `witnesses` what the records say about files that a table had no room for.
    pub fn read(store: &Store, epoch: Epoch, witnesses: &mut Witnesses) -> Result<Self> {
        let missing = |lost| Error::Missing { path: store.path(Member::Segment(lost)), epoch };
        let mut epochs = store.epochs()?;
        epochs.retain(|&later| later >= epoch);
        if epochs.first() != Some(&epoch) {
            return Err(missing(epoch));
        }
        let mut plan = Self { epoch, segments: Vec::new() };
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
                let Header { kind, author, facts, .. } = &record.header;
                match (kind, Sighting::read_from_bytes(data)) {
                    (Kind::Sighting, Ok(sighting)) => witnesses.add_evicted(*author, sighting),
                    (Kind::State, _) => {
                        witnesses.compare(*author, facts);
                        witnesses.begin_count(*author, facts, number, record.header.length);
                    }
                    (Kind::Remove, _) => witnesses.compare(*author, facts),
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

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.segments.iter().flat_map(|(_, segment)| &segment.records)
    }

    pub fn carry_out(self, store: &Store, custody: &mut Custody<'_>) -> Result<()> {
        let Self { epoch, segments } = self;
        let fence = custody.fence;
        let mut buffer = vec![0; MAX_DATA_BYTES];
        for (number, segment) in segments.iter().rev() {
            let spared = spared_creations(&segment.records, &custody.open_files);
            let file = segment.open()?;
            let dirty = Dirty::default();
            let mut batch = Batch { segment, file: &file, fence, dirty, start: None };
            for record in segment.records.iter().rev().filter(|r| !spared.contains(&r.position)) {
                // Later records, if repeated, would take this one's file for theirs.
                let is_move = matches!(record.header.kind, Kind::Rename | Kind::Exchange);
                if is_move || record.displaced().any(|path| batch.dirty.contains(path)) {
                    batch.finish()?;
                }
                fence.wait();
                if record.header.kind == Kind::Exchange {
                    step::exchange_back(record, |header| segment.amend(&file, record, header))?;
                } else {
                    step::undo(record, segment.data(&file, record, &mut buffer)?, custody)?;
                }
                batch.add(record);
                if is_move {
                    batch.finish()?;
                }
            }
            batch.start = batch.start.map(|_| PREAMBLE_BYTES);
            batch.finish()?;
            if *number != epoch {
                fence.wait();
                store.remove(Member::Segment(*number))?;
            }
        }
        let held = store.members()?.into_iter().filter(|m| matches!(m, Member::Held(..)));
        for link in held.filter(|link| link.epoch() >= epoch) {
            fence.wait();
            store.remove(link)?;
        }
        custody.relinked.clear();
        if segments.len() > 1 {
            store.sync()?;
        }
        Ok(())
    }
}

/// Records that have been undone but are still in the journal.
struct Batch<'a> {
    segment: &'a Segment,
    file: &'a File,
    fence: Fence<'a>,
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
        self.fence.wait();
        self.file.set_len(start).and_then(|()| self.file.sync_data()).at(&self.segment.path)
    }
}

/// The positions of the creations that are better not undone, because the thing replaced another
/// and can be turned back into it.
///
/// A wrapper script that has rerun `rm -r d; mkdir d; cd d` or `rm f; exec >f` is still alive, and
/// would be left with a deleted directory or file.
fn spared_creations(records: &[Record], open_files: &BTreeSet<PathBuf>) -> HashSet<u64> {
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

/// Of the files that were made in the place of others, those that a process on this node has open.
pub fn open_successors(segments: &[Segment]) -> BTreeSet<PathBuf> {
    let mut removed = HashSet::new();
    let mut successors = BTreeSet::new();
    for Record { header, path, .. } in segments.iter().flat_map(|segment| &segment.records) {
        match header.kind {
            Kind::Remove if header.facts.is_file() => _ = removed.insert(path),
            Kind::Create if removed.contains(path) => _ = successors.insert(path.clone()),
            _ => {}
        }
    }
    if successors.is_empty() { successors } else { &successors & &open_files() }
}

/// The files that this user's processes have open.
fn open_files() -> BTreeSet<PathBuf> {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let descriptors = list("/proc".into()).flat_map(|process| list(process.path().join("fd")));
    descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect()
}
