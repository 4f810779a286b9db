//! Cuts the journal: every node pauses, and only when all have does any go on in the new epoch.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Epoch;

use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::sync::Unsynced;

impl Journal {
    /// Holds every process of this node until [`Self::finish_cut`] or [`Self::release`].
    pub fn begin_cut(&self, epoch: Epoch) -> Result<()> {
        let core = &self.core;
        core.pause()?;
        if epoch <= core.shared.epoch.load(SeqCst) {
            return Err(Error::Reused { path: core.common.directory.clone(), epoch });
        }
        // The first node to change a file after the cut must see all that came before.
        if core.is_remote && core.shared.turn.is_needed() {
            core.sync(&core.common, epoch)?;
        }
        for store in core.own_stores() {
            core.fence().wait();
            let previous = core.books().newest[store.scope as usize];
            store.start_segment(epoch, previous)?;
            core.books().newest[store.scope as usize] = epoch;
        }
        let packing = core.pack(epoch)?;
        core.books().packing = packing;
        Ok(())
    }

    /// Makes the present state of the files that of `epoch`, once every node has begun the cut.
    pub fn finish_cut(&self, epoch: Epoch) -> Unsynced {
        let mut books = self.core.books();
        books.packed = std::mem::take(&mut books.packing);
        self.core.write_to(epoch);
        self.release();
        Unsynced { core: Arc::clone(&self.core), epoch }
    }
}
