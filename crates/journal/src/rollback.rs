//! A rollback, in three steps. No node takes a step before all have taken the one before.
//!
//! 1. Each node pauses its processes, and rolls back its own files.
//! 2. The first node rolls back the common files, whoever changed them.
//! 3. Each node lets its processes go on.
//!
//! Any step may be cut short, and the whole repeated by other nodes.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Epoch;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::error::{At, Error, Result};
use crate::facts::Facts;
use crate::format::{Author, Kind, Member};
use crate::journal::{Core, Journal, make_directory};
use crate::locality::{Scope, View};
use crate::segment::{Record, Store};
use crate::shared::{Shared, Stage};
use crate::sighting::{LEFT_OVER, Sighting, Witnesses};
use crate::states::{self, Found};
use crate::system;
use crate::turn::TURN_EXTENSION;
use crate::undo::{self, Custody, Kept, Plan};

/// An agent's place in one incarnation of the job.
#[derive(Clone, Debug, Default)]
pub struct Station {
    pub host: String,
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
        self.resume(epoch, &restart.expect("a node that is alone leads"));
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
            File::open(&core.state).and_then(|state| state.sync_data()).at(&core.state)?;
        }
        let view = || View::of(&core.common.directory, &core.working_directory);
        let presence = Presence {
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
    pub fn resume(&self, epoch: Epoch, restart: &Restart) {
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
        let mut books = core.books();
        (books.newest, books.stale) = ([epoch; 2], BTreeSet::new());
        books.backlogs.iter_mut().for_each(|backlog| backlog.synced = epoch);
        core.shared.turn.restart(restart.turn);
        core.write_to(epoch);
        self.release();
    }
}

impl Core {
    fn local_store(&self, host: u64) -> Store {
        let directory = self.common.directory.join(format!("{host:016x}.local"));
        Store { scope: Scope::Local, directory, job: self.common.job.clone() }
    }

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

    fn roll_back_local(&self, epoch: Epoch) -> Result<Vec<Kept>> {
        let host = self.shared.host.load(SeqCst);
        let store = self.local_store(host);
        if !store.directory.exists() {
            return Ok(Vec::new());
        }
        self.check_complete(epoch)?;
        // A node that was not seated at the cut undoes what it did after its last one.
        let epochs = store.epochs()?;
        let Some(&from) = epochs.iter().find(|&&own| own >= epoch).or(epochs.last()) else {
            return Ok(Vec::new());
        };
        let mut witnesses = Witnesses::default();
        let plan = Plan::read(&store, from, &mut witnesses)?;
        self.shared.testify(Scope::Local, &mut witnesses);
        let mut former = states::list(&store.directory)?;
        if self.books().local.is_none() && plan.records().next().is_some() {
            former.extend(states::list(&self.common.directory)?);
        }
        for path in former.iter().filter(|path| **path != self.state) {
            if let Some(found) = Found::open(path)?
                && found.shared.host.load(SeqCst) == host
            {
                found.shared.testify(Scope::Local, &mut witnesses);
            }
        }
        let mut custody = Custody::new(self, Scope::Local, from, witnesses);
        custody.open_files = undo::open_successors(&store.readable(from..)?.0);
        plan.carry_out(&store, &mut custody)?;
        if from > epoch {
            store.remove(Member::Segment(from))?;
        }
        states::list(&store.directory)?.iter().for_each(|path| drop(fs::remove_file(path)));
        Ok(custody.finish())
    }

    /// Decides which files are this node's own from now on.
    fn open_local(&self, epoch: Epoch, station: &Station, all: &[Presence]) -> Result<()> {
        let shared = &self.shared;
        let own = all.iter().find(|presence| presence.author == shared.author.load(SeqCst));
        let views: Vec<_> = all.iter().flat_map(|presence| &presence.view).collect();
        if let Some(own) = own.and_then(|own| own.view.as_ref()) {
            shared.locality.decide(own, &views, &self.common.directory, station.may_move);
        }
        let store = self.local_store(shared.host.load(SeqCst));
        if shared.locality.has_local_files() {
            self.fence().wait();
            make_directory(&store.directory)?;
            store.restart(epoch)?;
            shared.stream(Scope::Local).directory.set(store.directory.as_os_str().as_bytes());
        }
        self.books().local = shared.locality.has_local_files().then_some(store);
        Ok(())
    }

    fn roll_back_common(
        &self,
        epoch: Epoch,
        station: &Station,
        all: &[Presence],
    ) -> Result<Vec<Kept>> {
        let store = &self.common;
        let mut others = self.survey(all)?;
        self.check_complete(epoch)?;
        if epoch == 0 && store.epochs()?.is_empty() {
            self.fence().wait();
            store.restart(0)?;
        }
        let plan = Plan::read(store, epoch, &mut others.witnesses)?;
        let mut custody = Custody::new(self, Scope::Common, epoch, others.witnesses);
        custody.open_files = all.iter().flat_map(|it| &it.open_files).map(Into::into).collect();
        let pinned = station.pinned.iter().filter_map(|path| Facts::of(path).ok().flatten());
        custody.pinned = pinned.map(|facts| facts.identity).collect();
        let is_lost = |author| others.lost_a_leader || others.lost.contains(&author);
        let by_lost = plan.records().filter(|Record { header, .. }| is_lost(header.author));
        let writes = by_lost.filter(|record| record.header.kind == Kind::State);
        custody.exposed = writes.map(|record| record.header.facts.identity).collect();

        self.set_stage(Stage::RollingBack);
        if !others.lost.is_empty() {
            // A record that is on its way must not reach the journal either.
            plan.segment_paths().for_each(|path| drop(undo::renew(path, self.fence(), |_| ())));
        }
        plan.carry_out(store, &mut custody)?;
        self.fence().wait();
        store.restart(epoch)?;
        let kept = custody.finish();
        self.set_stage(Stage::Running);

        self.fence().wait();
        for (path, host) in &others.gone {
            // The node may come back, and then needs to know how it left its own files.
            let home = self.local_store(*host).directory.join(path.file_name().unwrap_or_default());
            let is_away = !others.hosts.contains(host);
            if !(is_away && fs::rename(path, home).is_ok()) {
                let _ = fs::remove_file(path);
            }
        }
        let turns = states::with_extension(&store.directory, TURN_EXTENSION)?;
        turns.iter().for_each(|path| drop(fs::remove_file(path)));
        Ok(kept)
    }

    fn set_stage(&self, stage: Stage) {
        self.shared.enter(stage);
        if self.is_remote {
            system::sync_page(&self.shared.magic);
        }
    }

    /// Reads every agent's state, and takes over any gap in the journal that it knows of.
    fn survey(&self, all: &[Presence]) -> Result<Survey> {
        let mut survey = Survey::default();
        self.shared.testify(Scope::Common, &mut survey.witnesses);
        survey.hosts.insert(self.shared.host.load(SeqCst));
        for path in states::list(&self.common.directory)?.into_iter().filter(|it| *it != self.state)
        {
            let Some(Found { shared, changed_s }) = Found::open(&path)? else {
                survey.gone.push((path, 0));
                continue;
            };
            self.shared.inherit_failure(&shared);
            shared.testify(Scope::Common, &mut survey.witnesses);
            let (author, host) = (shared.author.load(SeqCst), shared.host.load(SeqCst));
            if all.iter().any(|presence| presence.author == author) {
                survey.hosts.insert(host);
                continue;
            }
            survey.gone.push((path, host));
            if is_lost(&shared, all) {
                survey.lost.insert(author);
                survey.lost_a_leader |= shared.is_at(Stage::RollingBack);
                if self.is_remote {
                    survey.witnesses.add_silent(changed_s);
                }
            }
        }
        Ok(survey)
    }
}

/// What the states of all agents say.
#[derive(Default)]
struct Survey {
    witnesses: Witnesses,
    /// The nodes that are seated.
    hosts: HashSet<u64>,
    /// The states of former agents, with their nodes.
    gone: Vec<(PathBuf, u64)>,
    /// Those of them whose writes may still arrive.
    lost: HashSet<Author>,
    /// Whether one of those was rolling back, and so writing to any file.
    lost_a_leader: bool,
}

/// A former agent's processes are gone for certain if it said so, or if its machine has a new one.
fn is_lost(former: &Shared, all: &[Presence]) -> bool {
    let machine = former.machine.load(SeqCst);
    !former.is_at(Stage::Closed) && all.iter().all(|presence| presence.machine != machine)
}
