//! A rollback, in three steps. No node takes a step before all have taken the one before.
//!
//! 1. Each node pauses its processes, and rolls back its own files.
//! 2. The first node rolls back the common files, whoever changed them.
//! 3. Each node takes in the local files of its ranks, and lets its processes go on.
//!
//! Any step may be cut short, and the whole repeated by other nodes.

mod common;
mod local;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::{Epoch, Rank};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::error::{Error, Result};
use crate::facts::Facts;
use crate::format::Author;
use crate::journal::{Core, Journal};
use crate::locality::{Scope, View};
use crate::sighting::{LEFT_OVER, Sighting};
use crate::states;
use crate::undo::{self, Kept};

/// An agent's place in one incarnation of the job.
#[derive(Clone, Debug, Default)]
pub struct Station {
    pub incarnation: u32,
    pub host: String,
    pub ranks: BTreeSet<Rank>,
    /// The files that the ranks had open for writing at the cut.
    pub written: Vec<(Rank, PathBuf)>,
    /// Whether other nodes are seated too.
    pub has_peers: bool,
    /// Whether another node is the first.
    pub follows: bool,
    /// Whether the job may go on elsewhere later.
    pub may_move: bool,
    /// Files that something outside the job writes to, so that they must keep their inodes.
    pub pinned: Vec<PathBuf>,
}

/// What a node tells the others after the first step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Presence {
    author: Author,
    machine: u64,
    view: Option<View>,
    open_files: Vec<OsString>,
    /// Of [`Station::written`], those of the ranks that come from another agent.
    written: BTreeSet<OsString>,
}

/// What the first node tells the others after the second step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restart {
    turn: u64,
    /// The identities of the directories that could not be removed.
    left_over: Vec<u64>,
}

impl Journal {
    /// All three steps, for a job that stays on one machine.
    pub fn roll_back(&self, epoch: Epoch) -> Result<Vec<Kept>> {
        let station = Station::default();
        let all = [self.withdraw(epoch, &station)?.0];
        let (restart, kept) = self.restore(epoch, &station, &all)?;
        self.resume(epoch, &station, &restart.expect("a node that is alone leads"))?;
        Ok(kept)
    }

    /// The first step of returning every file to the cut of `epoch`.
    pub fn withdraw(&self, epoch: Epoch, station: &Station) -> Result<(Presence, Vec<Kept>)> {
        let core = &*self.core;
        let shared = &*core.shared;
        // Its processes' idea of the journal is out of date if a rollback went on without them.
        if !core.state.exists() {
            return Err(Error::Missing { path: core.state.clone(), epoch });
        }
        core.pause()?;
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let host = xxh3_64(station.host.as_bytes());
        shared.host.store(host, SeqCst);
        shared.machine.store(xxh3_64_with_seed(&boot, host), SeqCst);
        core.books().leads = !station.follows;

        let kept = core.roll_back_local(epoch)?;
        let (segments, _) = core.common.readable(epoch..)?;
        if core.is_remote && station.has_peers {
            let records = segments.iter().flat_map(|segment| &segment.records);
            let paths = records.flat_map(|record| record.displaced().chain([&*record.path]));
            core.books().stale = paths.flat_map(Path::ancestors).map(Into::into).collect();
            // The first node must see what this one's scripts have written, and its table.
            core.sync(&core.common, Epoch::MAX)?;
            core.publish_state()?;
        }
        let view = || View::of(&core.common.directory, &core.working_directory);
        let before = core.books().ranks.clone();
        let written = station.written.iter().filter(|(rank, _)| !before.contains(rank));
        let presence = Presence {
            written: written.map(|(_, path)| path.into()).collect(),
            author: shared.author.load(SeqCst),
            machine: shared.machine.load(SeqCst),
            view: (station.has_peers || station.may_move).then(view),
            open_files: undo::open_successors(&segments).into_iter().map(Into::into).collect(),
        };
        Ok((presence, kept))
    }

    /// The second step. A journal that is damaged or incomplete is refused before any common file
    /// is touched.
    pub fn restore(
        &self,
        epoch: Epoch,
        station: &Station,
        all: &[Presence],
    ) -> Result<(Option<Restart>, Vec<Kept>)> {
        let core = &*self.core;
        core.open_local(epoch, station, all)?;
        if station.follows {
            return Ok((None, Vec::new()));
        }
        core.refresh();
        let kept = core.roll_back_common(epoch, station, all)?;
        let sightings = core.shared.table.entries().map(|entry| entry.sighting());
        let left_over =
            sightings.filter(|it| it.flags & LEFT_OVER != 0 && it.scope() == Scope::Common);
        let restart = Restart {
            turn: if station.has_peers { states::random() } else { 0 },
            left_over: left_over.map(|sighting| sighting.identity).collect(),
        };
        Ok((Some(restart), kept))
    }

    /// The third step.
    pub fn resume(&self, epoch: Epoch, station: &Station, restart: &Restart) -> Result<Vec<Kept>> {
        let core = &*self.core;
        let table = &core.shared.table;
        if !core.books().leads {
            core.refresh();
            // The first node has taken over all that this one knew.
            let common = table.entries().filter(|it| it.sighting().scope() == Scope::Common);
            common.for_each(|entry| entry.remove());
            for &identity in &restart.left_over {
                table.inherit(&Sighting::left_over(identity));
            }
        }
        // After wrapper scripts, the node's own records have done all that is needed.
        let is_first =
            core.books().incarnation.replace(station.incarnation) != Some(station.incarnation);
        let kept = if is_first { core.unpack(epoch, station)? } else { Vec::new() };
        let mut books = core.books();
        books.ranks.clone_from(&station.ranks);
        (books.newest, books.stale) = ([epoch; 2], BTreeSet::new());
        books.backlogs.iter_mut().for_each(|backlog| backlog.synced = epoch);
        core.shared.counts_since.store(epoch, SeqCst);
        core.shared.turn.restart(restart.turn);
        core.write_to(epoch);
        self.release();
        Ok(kept)
    }
}

impl Core {
    /// Drops what this node has cached about the files of the rollback.
    fn refresh(&self) {
        let stale = self.books().stale.clone();
        stale
            .iter()
            .chain([&self.common.directory])
            .for_each(|path| Facts::refresh(path.as_path()));
    }

    fn check_complete(&self, epoch: Epoch) -> Result<()> {
        let Self { shared, common, .. } = self;
        if shared.is_complete_since(epoch) {
            return Ok(());
        }
        let path = common.job.join(OsString::from_vec(shared.failed_path.bytes().collect()));
        let cause = io::Error::from_raw_os_error(shared.failure.load(SeqCst));
        Err(Error::Incomplete { path, epoch, cause })
    }
}
