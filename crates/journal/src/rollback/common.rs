//! Rolls back the files that all nodes see, and shuts out the nodes that were lost.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Epoch;

use super::{Presence, Station};
use crate::error::Result;
use crate::facts::Facts;
use crate::format::{Author, Kind, Member};
use crate::journal::Core;
use crate::locality::Scope;
use crate::segment::Record;
use crate::shared::{Shared, Stage};
use crate::sighting::Witnesses;
use crate::states::{self, Found};
use crate::system;
use crate::turn::TURN_EXTENSION;
use crate::undo::{self, Custody, Kept, Plan};

impl Core {
    pub(super) fn roll_back_common(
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
        self.set_stage(Stage::RollingBack);
        if !others.lost.is_empty() {
            // A record that is on its way must not reach the journal.
            for later in store.epochs()?.into_iter().filter(|&later| later >= epoch) {
                let _ = undo::renew(&store.path(Member::Segment(later)), self.fence(), |_| ());
            }
            store.sync()?;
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

        plan.carry_out(store, &mut custody)?;
        // Stores to a mapping leave no record, and nor does a write that passes Belay by.
        let written = all.iter().flat_map(|it| &it.written).filter(|_| !others.lost.is_empty());
        for path in written.map(Path::new) {
            if self.shared.locality.scope_of(path) == Scope::Common {
                custody.shield_unrecorded(path)?;
            }
        }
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
        self.drop_luggage(epoch.saturating_add(1)..)?;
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
            if shared.is_at(Stage::RollingBack) {
                self.fence().wait();
                let _ = fs::remove_file(OsString::from_vec(shared.draft.bytes().collect()));
            }
            if is_lost(&shared, all) {
                survey.lost.insert(author);
                survey.lost_a_leader |= shared.is_at(Stage::RollingBack);
            }
            let is_elsewhere = shared.machine.load(SeqCst) != self.shared.machine.load(SeqCst);
            if self.is_remote && is_elsewhere && !shared.is_at(Stage::Closed) {
                survey.witnesses.add_silent(changed_s);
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
