//! How the job left its files, which tells its own changes from those of others.

use std::collections::{HashMap, HashSet};

use belay_control::Epoch;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::facts::{Facts, NANOSECONDS};
use crate::format::Author;
use crate::locality::Scope;

/// How long after its start a write that was cut short may have stamped the file.
const INTERRUPTED_SLACK_S: i64 = 1;
/// How long a client may keep a write from its file server.
const REMOTE_SLACK_S: i64 = 120;

pub const REMOTE: u32 = 1;
pub const MAPPED: u32 = 2;
pub const INTERRUPTED: u32 = 4;
pub const LEFT_OVER: u32 = 8;
pub const LOCAL: u32 = 16;
/// Nodes disagree on the file, so a difference proves nothing.
pub const UNSURE: u32 = 32;
/// The node has done more to the file's size than append to it.
pub const UNCOUNTED: u32 = 64;

/// How one node left a file.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Sighting {
    pub identity: u64,
    pub size: u64,
    pub modified_ns: i64,
    pub begun_s: i64,
    pub flags: u32,
    /// A change by someone else was noticed in the epoch before this one; zero for none.
    pub foreign_until: u32,
    /// The node last looked in the epoch before this one.
    pub seen_until: u64,
    /// At least as many bytes as the node has ever appended, if it has peers.
    pub appended: u64,
}

impl Sighting {
    /// Of a directory that a rollback would have removed, had it been empty.
    pub fn left_over(identity: u64) -> Self {
        Self { identity, flags: LEFT_OVER, ..Self::new_zeroed() }
    }

    /// Whether the job's own changes account for the file as it is now.
    pub fn explains(&self, now: &Facts) -> bool {
        let has = |flag| self.flags & flag != 0;
        let slack_s = if has(REMOTE) { REMOTE_SLACK_S } else { INTERRUPTED_SLACK_S };
        // A rollback that only links or copies the file moves its change time on.
        let written_s = if has(UNSURE) { now.modified_ns / NANOSECONDS } else { now.changed_s };
        let recent = written_s.min(now.changed_s) <= self.begun_s.saturating_add(slack_s);
        let same_time = now.modified_ns == self.modified_ns || has(MAPPED) || has(REMOTE) && recent;
        now.size == self.size && (same_time || !now.is_file()) || has(INTERRUPTED) && recent
    }

    pub fn scope(&self) -> Scope {
        if self.flags & LOCAL == 0 { Scope::Common } else { Scope::Local }
    }
}

#[derive(Clone, Copy)]
struct Testimony {
    author: Author,
    sighting: Sighting,
    /// It has dropped out of its author's table, and no later record has been compared with it.
    is_evicted: bool,
}

/// A file's size at its first record, and what each node had appended at its own first.
struct Count {
    epoch: Epoch,
    size: u64,
    appended: HashMap<Author, u64>,
}

/// What all nodes say about the files, by their identities.
#[derive(Default)]
pub struct Witnesses {
    files: HashMap<u64, Vec<Testimony>>,
    /// The last sign of life from a lost node whose table did not reach the file server whole.
    silent_since_s: Option<i64>,
    counts: HashMap<u64, Count>,
    /// What was appended before this cut has not been counted.
    pub counts_since: Epoch,
}

impl Witnesses {
    pub fn add(&mut self, author: Author, sighting: Sighting) {
        let testimony = Testimony { author, sighting, is_evicted: false };
        self.files.entry(sighting.identity).or_default().push(testimony);
    }

    pub fn add_evicted(&mut self, author: Author, sighting: Sighting) {
        let testimony = Testimony { author, sighting, is_evicted: true };
        self.files.entry(sighting.identity).or_default().push(testimony);
    }

    pub fn add_silent(&mut self, since_s: i64) {
        self.silent_since_s = self.silent_since_s.max(Some(since_s));
    }

    /// `author` has come back to a file, and found it thus.
    pub fn compare(&mut self, author: Author, facts: &Facts) {
        let all = self.files.get_mut(&facts.identity).into_iter().flatten();
        for Testimony { sighting, is_evicted, .. } in all.filter(|one| one.author == author) {
            if std::mem::take(is_evicted) && !sighting.explains(facts) {
                sighting.foreign_until = sighting.seen_until.try_into().unwrap_or(Epoch::MAX);
            }
        }
    }

    /// `author` had `appended` so much when it recorded the file in the segment of `epoch`.
    pub fn begin_count(&mut self, author: Author, facts: &Facts, epoch: Epoch, appended: u64) {
        let first = Count { epoch, size: facts.size, appended: HashMap::new() };
        let count = self.counts.entry(facts.identity).or_insert(first);
        // The node that made a file appends to it without a record until the next cut.
        let before = if epoch == count.epoch { appended } else { 0 };
        count.appended.entry(author).or_insert(before);
    }

    /// A node cannot tell its peers' changes from foreign ones, but together they know how much
    /// they have appended to a log.
    fn has_grown_too_much(&self, all: &[Testimony], facts: &Facts, epoch: Epoch) -> bool {
        let Some(count) = self.counts.get(&facts.identity) else { return false };
        let writers = all.iter().filter(|one| one.sighting.seen_until > epoch.into());
        let authors: HashSet<_> = writers.clone().map(|one| one.author).collect();
        let is_each_heard_once = writers.clone().count() == authors.len()
            && count.appended.keys().all(|author| authors.contains(author));
        let share = |Testimony { author, sighting, .. }: &Testimony| {
            let before = count.appended.get(author).copied().unwrap_or(0);
            sighting.appended.checked_sub(before).filter(|_| sighting.flags & UNCOUNTED == 0)
        };
        let total: Option<u64> = writers.map(share).sum();
        authors.len() > 1
            && epoch >= self.counts_since
            && is_each_heard_once
            && total.is_some_and(|total| facts.size > count.size.saturating_add(total))
    }

    /// The file `old` lives on as its copy `new`.
    pub fn transfer(&mut self, old: &Facts, new: &Facts) {
        if let Some(mut all) = self.files.remove(&old.identity) {
            all.iter_mut().for_each(|one| one.sighting.identity = new.identity);
            self.files.insert(new.identity, all);
        }
    }

    pub fn know(&self, facts: &Facts) -> bool {
        self.files.contains_key(&facts.identity)
    }

    /// Whether the job alone has changed the file since the cut of `epoch`.
    pub fn explain(&self, facts: &Facts, epoch: Epoch) -> bool {
        let all = self.files.get(&facts.identity).map_or(&[][..], Vec::as_slice);
        let is_unseen = |since_s: i64| facts.changed_s <= since_s.saturating_add(REMOTE_SLACK_S);
        self.silent_since_s.is_some_and(is_unseen)
            || foreign_until(all) <= epoch
                && is_explained(all, facts)
                && !self.has_grown_too_much(all, facts, epoch)
    }

    /// Forgets a file. Returns the epoch after the last in which it had a foreign change.
    pub fn dismiss(&mut self, facts: &Facts) -> Epoch {
        self.files.remove(&facts.identity).map_or(0, |all| foreign_until(&all))
    }

    /// One sighting of each file, for the time after a rollback to `epoch`.
    pub fn merged(&self, epoch: Epoch) -> impl Iterator<Item = Sighting> {
        self.files.values().filter_map(move |all| {
            let sightings = all.iter().map(|one| one.sighting);
            let mut last = sightings.clone().max_by_key(|it| (it.seen_until, it.modified_ns))?;
            for other in sightings.filter(|other| other.seen_until == last.seen_until) {
                last.begun_s = last.begun_s.max(other.begun_s);
                if other.size != last.size || other.flags & INTERRUPTED != 0 {
                    last.flags |= UNSURE | INTERRUPTED;
                }
            }
            last.foreign_until = foreign_until(all).min(epoch);
            last.seen_until = last.seen_until.min(epoch.into());
            last.flags &= !UNCOUNTED;
            Some(last)
        })
    }
}

/// The last node to look saw the file as it is, unless nodes look at their own caches.
fn is_explained(all: &[Testimony], facts: &Facts) -> bool {
    let is_shared = all.iter().any(|one| one.author != all[0].author);
    all.iter().any(|&Testimony { mut sighting, .. }| {
        if is_shared && sighting.flags & REMOTE != 0 {
            sighting.flags |= INTERRUPTED;
        }
        sighting.explains(facts)
    })
}

/// What one node took for a foreign change is none if another has been at the file since.
fn foreign_until(all: &[Testimony]) -> Epoch {
    let stands = |one: &&Testimony| {
        let since = u64::from(one.sighting.foreign_until);
        !all.iter().any(|other| other.author != one.author && other.sighting.seen_until >= since)
    };
    let claims = all.iter().filter(|one| one.sighting.foreign_until != 0);
    claims.filter(stands).map(|one| one.sighting.foreign_until).max().unwrap_or(0)
}
