//! Files that stand for several nodes' equal files, or whose writers are now on several nodes.
//!
//! The ranks cannot tell while the file stays as it is. A change would reach too many of them, or
//! too few, so the job must neither commit nor finish after one. It may delete the file.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use super::inventory::Item;
use crate::error::{Error, Result};
use crate::facts::Facts;
use crate::format::Kind;
use crate::journal::{Core, Journal};

impl Journal {
    /// Fails if the job has changed such a file since the last cut. Not during a recovery, whose
    /// wrapper scripts may write them again.
    pub fn check_sealed_files(&self) -> Result<()> {
        self.core.check_sealed_files()
    }
}

impl Core {
    pub(super) fn check_sealed_files(&self) -> Result<()> {
        let (sealed, store): (Vec<Item>, _) = {
            let books = self.books();
            let items = books.packed.pieces.values().map(|piece| &piece.item);
            (items.filter(|item| !item.homes.is_empty()).cloned().collect(), books.local.clone())
        };
        let Some(store) = store.filter(|_| !sealed.is_empty()) else { return Ok(()) };
        let by_path: HashMap<_, _> = sealed.iter().map(|item| (item.path(), item)).collect();
        // The records show a change to a file that has been deleted since; they may have a gap.
        let segment = store.read(self.shared.epoch.load(SeqCst));
        let mut records = segment.iter().flat_map(|segment| &segment.records);
        let recorded = records.find_map(|record| match record.header.kind {
            Kind::State | Kind::Map | Kind::Create => by_path.get(&*record.path),
            Kind::Rename | Kind::Exchange => by_path.get(&*record.second),
            _ => None,
        });
        let differs =
            |item: &&Item| matches!(Facts::of(item.path()), Ok(Some(now)) if !item.describes(&now));
        match recorded.copied().or_else(|| sealed.iter().find(differs)) {
            Some(item) => Err(Error::Sealed { path: item.path().into() }),
            None => Ok(()),
        }
    }
}
