//! Copies a node's own files at a cut.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::ops::Bound;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use belay_control::{Epoch, Rank};
use rustix::fs::FileType;

use super::INVENTORY;
use super::inventory::{Inventory, Item};
use crate::content;
use crate::error::{At, Result};
use crate::facts::Facts;
use crate::format::Kind;
use crate::journal::{Core, make_directory};
use crate::locality::Scope;
use crate::segment::Record;
use crate::sighting::{MAPPED, Sighting};
use crate::sync::Dirty;

/// The files that the job has written on this node.
#[derive(Clone, Default)]
pub struct Packed {
    pub(super) pieces: BTreeMap<PathBuf, Piece>,
    pub(super) gap_on: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Piece {
    pub item: Item,
    /// Where its content is, unless it has changed since.
    pub copy: Option<PathBuf>,
}

impl Packed {
    fn note(&mut self, Record { header, path, second, .. }: &Record) {
        match header.kind {
            Kind::Create => {
                self.pieces.remove(path);
                self.touch(path, header.rank).is_made = true;
            }
            Kind::State | Kind::Map => _ = self.touch(path, header.rank),
            Kind::Remove => _ = self.pieces.remove(path),
            Kind::Rename => {
                let moved = self.take_tree(path, second);
                self.take_tree(second, path);
                self.pieces.extend(moved);
                self.touch(second, header.rank);
            }
            Kind::Exchange => {
                let moved = [self.take_tree(path, second), self.take_tree(second, path)];
                self.pieces.extend(moved.into_iter().flatten());
                [path, second].into_iter().for_each(|path| _ = self.touch(path, header.rank));
            }
            Kind::Bytes | Kind::Zeros | Kind::End | Kind::Sighting => {}
        }
    }

    fn touch(&mut self, path: &Path, rank: Rank) -> &mut Item {
        let piece = self.pieces.entry(path.into()).or_default();
        piece.copy = None;
        piece.item.writers.insert(rank);
        &mut piece.item
    }

    /// Removes `top` and what it holds, and gives them the names that they would have under `to`.
    fn take_tree(&mut self, top: &Path, to: &Path) -> Vec<(PathBuf, Piece)> {
        let from_top = self.pieces.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let paths = from_top.map(|(path, _)| path).take_while(|path| path.starts_with(top));
        let paths: Vec<_> = paths.cloned().collect();
        let renamed = |path: &PathBuf| {
            Some((
                to.iter().chain(path.strip_prefix(top).ok()?).collect(),
                self.pieces.remove(path)?,
            ))
        };
        paths.iter().filter_map(renamed).collect()
    }

    pub(super) fn inventory(&self, core: &Core) -> Inventory {
        Inventory {
            host: core.shared.host.load(SeqCst),
            ranks: core.books().ranks.clone(),
            gap_on: self.gap_on,
            items: self.pieces.values().map(|piece| piece.item.clone()).collect(),
        }
    }
}

impl Core {
    fn own_luggage(&self, epoch: Epoch) -> PathBuf {
        self.luggage(epoch).join(format!("{:08x}", self.shared.author.load(SeqCst)))
    }

    /// The node's processes are paused. A file that has not changed shares its last copy.
    pub fn pack(&self, epoch: Epoch) -> Result<Packed> {
        let Some(store) = self.books().local.clone() else { return Ok(Packed::default()) };
        self.check_sealed_files()?;
        let (mut packed, ranks) = {
            let books = self.books();
            (books.packed.clone(), books.ranks.clone())
        };
        let current = self.shared.epoch.load(SeqCst);
        let is_recent = |it: Sighting| it.scope() == Scope::Local && it.seen_until > current.into();
        if self.shared.is_complete_since(current) {
            store.read(current)?.records.iter().for_each(|record| packed.note(record));
        } else if self.shared.table.entries().any(|entry| is_recent(entry.sighting())) {
            packed.gap_on = Some(self.shared.machine.load(SeqCst));
        }

        let (directory, mut first_names) = (self.own_luggage(epoch), HashMap::new());
        let mut present = Packed { gap_on: packed.gap_on, ..Packed::default() };
        for (path, Piece { mut item, mut copy }) in packed.pieces {
            let found = Facts::of(&path).at(&path)?.filter(Facts::is_journalled_kind);
            let Some(facts) = found else { continue };
            let entry = self.shared.table.find(&facts);
            if entry.is_some_and(|entry| entry.has_several_writers()) {
                item.writers.extend(&ranks);
            }
            // It may have been changed under another name, or through a mapping.
            let is_changed = |it: Sighting| it.flags & MAPPED != 0 || is_recent(it);
            if !item.describes(&facts) || entry.is_some_and(|entry| is_changed(entry.sighting())) {
                copy = None;
            }
            (item.mode, item.size, item.modified_ns) = (facts.mode, facts.size, facts.modified_ns);
            (item.path, item.identity, item.twin) = (path.clone().into(), facts.identity, None);
            if facts.kind() == FileType::Symlink {
                item.target = fs::read_link(&path).at(&path)?.into();
            } else if facts.is_file() {
                let first = first_names.entry(facts.key()).or_insert_with(|| item.path.clone());
                item.twin = Some(first.clone()).filter(|first| *first != item.path);
                let new = directory.join(present.pieces.len().to_string());
                self.fence().wait();
                make_directory(&directory)?;
                if copy.as_ref().is_none_or(|old| fs::hard_link(old, &new).is_err()) {
                    item.checksum = None;
                    let copied = copy_file(&path, &new);
                    copied.inspect_err(|_| drop(fs::remove_dir_all(&directory)))?;
                }
                copy = Some(new);
            }
            present.pieces.insert(path, Piece { item, copy });
        }
        Ok(present)
    }

    /// Makes durable what [`Self::pack`] has copied, while the job goes on.
    pub fn seal_luggage(&self, epoch: Epoch) -> Result<()> {
        let mut packed = self.books().packed.clone();
        if packed.pieces.is_empty() && packed.gap_on.is_none() {
            return Ok(());
        }
        let (directory, mut dirty) = (self.own_luggage(epoch), Dirty::default());
        for Piece { item, copy } in packed.pieces.values_mut() {
            let Some(copy) = copy else { continue };
            if item.checksum.is_none() {
                let checksum = File::open(&*copy).and_then(|file| content::checksum(&file));
                item.checksum = Some(checksum.at(copy)?);
            }
            dirty.add(copy);
        }
        let inventory = packed.inventory(self);
        self.fence().wait();
        make_directory(&directory)?;
        inventory.write(&directory.join(INVENTORY))?;
        inventory.write(&self.last_inventory(inventory.host))?;
        for link in inventory.ranks.iter().map(|&rank| self.luggage_of(epoch, rank)) {
            symlink(directory.file_name().unwrap_or_default(), &link).at(&link)?;
        }
        dirty.add(&directory);
        dirty.add(&self.common.directory);
        dirty.sync()?;
        self.books().packed = packed;
        Ok(())
    }
}

fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let source = File::open(from).at(from)?;
    let copy = File::options().write(true).create_new(true).mode(0o600).open(to).at(to)?;
    content::copy(&source, &copy).at(to)
}
