//! Gives a node the local files that its ranks had at a cut, wherever they ran then.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::{Epoch, Rank};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::INVENTORY;
use super::inventory::{Inventory, Item};
use super::pack::{Packed, Piece};
use crate::content;
use crate::error::{At, Error, Result};
use crate::facts::Facts;
use crate::journal::{Core, make_directory};
use crate::locality::Scope;
use crate::rollback::Station;
use crate::sighting::Witnesses;
use crate::undo::{Custody, Kept, set_attributes};

/// An item that one of the ranks here had on its node.
struct Wanted {
    item: Item,
    copy: PathBuf,
    /// The node that it was on.
    host: u64,
    rank: Rank,
    /// It was only a copy there, for ranks that might read what another had written.
    is_guest: bool,
    /// The ranks of the node that it was on.
    neighbours: Rc<BTreeSet<Rank>>,
}

impl Core {
    pub fn unpack(&self, epoch: Epoch, station: &Station) -> Result<Vec<Kept>> {
        let host = self.shared.host.load(SeqCst);
        let mut packed = Packed::default();
        let wanted = self.wanted(epoch, station, &mut packed.gap_on)?;
        let read = |path: PathBuf| Inventory::read(&path).ok().flatten().unwrap_or_default();
        let (last, mut arrivals) = (read(self.last_inventory(host)), read(self.arrivals(host)));
        if wanted.is_empty() && last.items.is_empty() && arrivals.items.is_empty() {
            self.books().packed = packed;
            return Ok(Vec::new());
        }
        let missing: Vec<_> = wanted.values().filter(|it| !it.is_in_place(host)).collect();
        missing.iter().try_for_each(|it| it.verify())?;

        let mut witnesses = Witnesses::default();
        self.shared.testify(Scope::Local, &mut witnesses);
        let mut custody = Custody::new(self, Scope::Local, epoch, witnesses);
        let is_local = |path: &Path| self.shared.locality.scope_of(path) == Scope::Local;
        let is_missing =
            |path: &Path| missing.binary_search_by(|it| it.item.path().cmp(path)).is_ok();
        let own =
            last.items.iter().filter(|it| it.find().is_some_and(|now| now.identity == it.identity));
        let arrived = arrivals.items.iter().filter(|item| item.find().is_some());
        let ours = own.map(|it| (it.path(), it.is_made)).chain(arrived.map(|it| (it.path(), true)));
        let ours: BTreeMap<_, _> = ours.filter(|(path, _)| is_local(path)).collect();
        for (path, is_made) in ours.into_iter().rev() {
            if is_missing(path) {
                custody.claim(path)?;
            } else if is_made && !wanted.contains_key(path) {
                // It has left with its ranks, and would confuse those that have come.
                self.fence().wait();
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
            }
        }
        if self.books().local.is_some() && !missing.is_empty() {
            arrivals
                .items
                .retain(|item| item.path().symlink_metadata().is_ok() && !is_missing(item.path()));
            let is_new = |it: &&Item| it.facts().is_file() || !it.path().is_dir();
            arrivals.items.extend(missing.iter().map(|it| &it.item).filter(is_new).cloned());
            self.fence().wait();
            arrivals.write(&self.arrivals(host))?;
        }
        for wanted in &missing {
            self.fence().wait();
            wanted.install(host, &mut custody)?;
        }
        // Only now, since a directory may forbid writing.
        let directories = missing.iter().rev().filter(|it| it.item.facts().is_directory());
        for Wanted { item, .. } in directories {
            set_attributes(item.path(), &item.facts())?;
        }

        for (path, Wanted { mut item, copy, .. }) in wanted {
            if is_local(&path) {
                item.identity = Facts::of(&path).at(&path)?.map_or(0, |now| now.identity);
                packed.pieces.insert(path, Piece { copy: item.checksum.map(|_| copy), item });
            }
        }
        if self.books().local.is_some() {
            self.fence().wait();
            packed.inventory(self).write(&self.last_inventory(host))?;
        }
        self.books().packed = packed;
        Ok(custody.finish())
    }

    fn wanted(
        &self,
        epoch: Epoch,
        Station { ranks, written, .. }: &Station,
        gap: &mut Option<u64>,
    ) -> Result<BTreeMap<PathBuf, Wanted>> {
        let (mut wanted, mut served) = (BTreeMap::new(), BTreeSet::new());
        if !self.luggage(epoch).exists() {
            return Ok(wanted);
        }
        let open: BTreeSet<_> = written.iter().map(|(_, path)| path.as_path()).collect();
        for &rank in ranks {
            let directory = self.luggage_of(epoch, rank);
            if served.contains(&rank) || !directory.is_symlink() {
                continue;
            }
            let path = directory.join(INVENTORY);
            let Inventory { host, ranks: neighbours, gap_on, items } =
                Inventory::read(&path)?.ok_or(Error::DamagedLuggage { path })?;
            if gap_on.is_some_and(|machine| machine != self.shared.machine.load(SeqCst)) {
                return Err(Error::LeftBehind { rank });
            }
            *gap = gap.or(gap_on);
            let neighbours = Rc::new(neighbours);
            for (index, item) in items.into_iter().enumerate() {
                let writers = item.writers.intersection(&neighbours);
                let (here, away): (Vec<Rank>, Vec<Rank>) =
                    writers.partition(|it| ranks.contains(it));
                let (copy, is_guest) =
                    (directory.join(index.to_string()), here.is_empty() && away.is_empty());
                let rank = here.first().copied().unwrap_or(rank);
                let is_open = open.contains(item.path());
                let neighbours = neighbours.clone();
                let mut new = Wanted { item, copy, host, rank, is_guest, neighbours };
                if let (true, [here, ..], [away, ..]) = (new.item.facts().is_file(), &*here, &*away)
                {
                    if is_open {
                        let path = new.item.path.into();
                        return Err(Error::Parted { path, ranks: [*here, *away] });
                    }
                    new.seal();
                }
                match wanted.entry(new.item.path().to_owned()) {
                    Entry::Vacant(free) => _ = free.insert(new),
                    Entry::Occupied(mut taken) => taken.get_mut().merge(new, is_open)?,
                }
            }
            served.extend(neighbours.iter().copied());
        }
        for Wanted { item, .. } in wanted.values_mut().filter(|it| it.item.homes.contains(ranks)) {
            item.homes.clear();
            item.writers.retain(|rank| ranks.contains(rank));
        }
        // A seal is only watched where the file counts as local.
        for (path, Wanted { item, .. }) in &wanted {
            let mut firsts = item.homes.iter().filter_map(|home| home.first().copied());
            if let (Some(one), Some(other)) = (firsts.next(), firsts.next())
                && self.shared.locality.scope_of(path) != Scope::Local
            {
                return Err(Error::Collision { path: path.clone(), ranks: [one, other] });
            }
        }
        Ok(wanted)
    }
}

impl Wanted {
    fn seal(&mut self) {
        if self.item.homes.is_empty() {
            self.item.homes.insert((*self.neighbours).clone());
        }
    }

    /// Two nodes had something of this name. `is_open` if a rank has it open for writing.
    fn merge(&mut self, mut other: Self, is_open: bool) -> Result<()> {
        let (own, theirs) = (&self.item, &other.item);
        let is_copy =
            (self.is_guest || other.is_guest) && !own.writers.is_disjoint(&theirs.writers);
        let is_file = own.facts().is_file();
        let is_alike = own.facts().kind() == theirs.facts().kind()
            && own.target == theirs.target
            && (!is_file || (!is_open && own.checksum == theirs.checksum));
        if !is_copy && !is_alike {
            let ranks = [self.rank.min(other.rank), self.rank.max(other.rank)];
            return Err(Error::Collision { path: own.path().into(), ranks });
        }
        if (!other.is_guest, theirs.modified_ns) > (!self.is_guest, own.modified_ns) {
            std::mem::swap(self, &mut other);
        }
        if is_file && !is_copy {
            self.seal();
            other.seal();
            self.item.homes.extend(other.item.homes);
            self.item.writers.extend(other.item.writers);
        }
        Ok(())
    }

    fn is_in_place(&self, host: u64) -> bool {
        let (item, path) = (&self.item, self.item.path());
        let Some(now) = item.find() else { return false };
        match now.kind() {
            // Two nodes may have written files of one name and size in the same tick.
            FileType::RegularFile => self.host == host || checksum(path) == item.checksum,
            FileType::Symlink => fs::read_link(path).is_ok_and(|target| target == item.target),
            _ => true,
        }
    }

    fn verify(&self) -> Result<()> {
        if self.item.facts().is_file() && checksum(&self.copy) != self.item.checksum {
            return Err(Error::DamagedLuggage { path: self.copy.clone() });
        }
        Ok(())
    }

    fn install(&self, host: u64, custody: &mut Custody<'_>) -> Result<()> {
        let (item, path, old) = (&self.item, self.item.path(), self.item.facts());
        match Facts::of(path).at(path)? {
            Some(now) if now.is_directory() && old.is_directory() => return Ok(()),
            Some(now) => custody.vacate(path, &now)?,
            None => path.parent().map_or(Ok(()), make_directory)?,
        }
        // An attempt that was cut short has used the same name.
        let draft = path.with_file_name(format!(".belay-{host:016x}"));
        let _ = fs::remove_file(&draft);
        let made = match (old.kind(), &item.twin) {
            (FileType::Directory, _) => return make_directory(path),
            (FileType::RegularFile, Some(twin)) => fs::hard_link(twin, &draft),
            (FileType::RegularFile, None) => File::open(&self.copy).and_then(|copy| {
                let new = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
                content::copy(&copy, &new)
            }),
            (FileType::Symlink, _) => symlink(&item.target, &draft),
            (kind, _) => mknodat(CWD, &draft, kind, Mode::RUSR, 0).map_err(Into::into),
        };
        let installed = made
            .at(path)
            .and_then(|()| set_attributes(&draft, &old))
            .and_then(|()| fs::rename(&draft, path).at(path));
        installed.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        custody.claim(path)
    }
}

fn checksum(path: &Path) -> Option<u64> {
    File::open(path).and_then(|file| content::checksum(&file)).ok()
}
