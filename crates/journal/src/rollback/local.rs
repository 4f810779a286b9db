//! Rolls back the files that only this node sees.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Epoch;

use super::{Presence, Station};
use crate::error::Result;
use crate::format::Member;
use crate::journal::{Core, make_directory};
use crate::locality::Scope;
use crate::segment::Store;
use crate::sighting::Witnesses;
use crate::states::{self, Found};
use crate::undo::{self, Custody, Kept, Plan};

impl Core {
    pub fn local_store(&self, host: u64) -> Store {
        let directory = self.common.directory.join(format!("{host:016x}.local"));
        Store { scope: Scope::Local, directory, job: self.common.job.clone() }
    }

    pub(super) fn roll_back_local(&self, epoch: Epoch) -> Result<Vec<Kept>> {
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
    pub(super) fn open_local(
        &self,
        epoch: Epoch,
        station: &Station,
        all: &[Presence],
    ) -> Result<()> {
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
}
