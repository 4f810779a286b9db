//! The node-local files that the job has written, which travel with its ranks.
//!
//! Each cut copies them to the journal's directory, with an inventory. A rank that runs elsewhere
//! after a rollback, or on a node that has lost its disk, finds them put back.

mod inventory;
mod pack;
mod sealed;
mod unpack;

use std::fs;
use std::io::ErrorKind;
use std::ops::RangeBounds;
use std::path::PathBuf;

use belay_control::{Epoch, Rank};
pub use pack::Packed;

use crate::error::{At, Result};
use crate::journal::Core;
use crate::states;

const EXTENSION: &str = "luggage";
const INVENTORY: &str = "inventory";

impl Core {
    /// Holds a directory for each node that has such files, and a link to it for each of its ranks.
    fn luggage(&self, epoch: Epoch) -> PathBuf {
        self.common.directory.join(format!("{epoch}.{EXTENSION}"))
    }

    fn luggage_of(&self, epoch: Epoch, rank: Rank) -> PathBuf {
        self.luggage(epoch).join(format!("rank-{rank}"))
    }

    /// The inventory of what the job last had on this node, which outlasts its epoch.
    fn last_inventory(&self, host: u64) -> PathBuf {
        self.local_store(host).directory.join(INVENTORY)
    }

    /// The inventory of what rollbacks have brought to this node, of which it has no records.
    fn arrivals(&self, host: u64) -> PathBuf {
        self.local_store(host).directory.join("arrivals")
    }

    pub fn drop_luggage(&self, epochs: impl RangeBounds<Epoch>) -> Result<()> {
        for path in states::with_extension(&self.common.directory, EXTENSION)? {
            let epoch = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            if epoch.is_some_and(|epoch| epochs.contains(&epoch)) {
                self.fence().wait();
                match fs::remove_dir_all(&path) {
                    // Another call is at it too.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    removed => removed.at(&path)?,
                }
            }
        }
        Ok(())
    }
}
