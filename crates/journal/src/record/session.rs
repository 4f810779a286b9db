//! Decides which records a change needs.
//!
//! Changes to names are made with the lock and the turn held, so records are in the order of their
//! changes, and a record's path is right again once all later records have been undone.

use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{CWD, FileType};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::name::Name;
use super::writer::Writer;
use super::{Call, Change, Outcome, Span, account, watch};
use crate::facts::{Facts, Medium, Target};
use crate::format::{Header, Kind};
use crate::path::PathBuffer;
use crate::shared::Shared;
use crate::table::{Entry, pieces};

pub struct Session<'a> {
    shared: &'a Shared,
    writer: Writer<'a>,
    names: &'a [Name; 2],
    link: &'a mut PathBuffer,
    medium: Medium,
    generation: u64,
}

impl<'a> Session<'a> {
    pub fn new(
        shared: &'a Shared,
        writer: Writer<'a>,
        names: &'a [Name; 2],
        link: &'a mut PathBuffer,
        medium: Medium,
    ) -> Self {
        Self { shared, writer, names, link, medium, generation: shared.generation.load(SeqCst) }
    }

    pub fn run(mut self, change: Change<'_>, call: Call<'_>) -> Outcome {
        Outcome::Done(match change {
            Change::Content(target, span) => self.alter(target, span, call),
            Change::Attributes(target) => self.alter(target, Span::Nothing, call),
            Change::Open { target, create, truncate } => match target.facts() {
                Ok(facts) if facts.may_block_open() => return Outcome::Untracked,
                Ok(facts) if truncate && facts.is_file() => {
                    self.alter(target, Span::From { offset: 0 }, call)
                }
                Err(Errno::NOENT) if create => self.create(true, call),
                _ => call(),
            },
            Change::Create(_) => self.create(true, call),
            Change::MakeDirectory(_) => self.make_directory(call),
            Change::Link { from, .. } => match from.facts() {
                Ok(facts) if facts.links > 0 => {
                    self.know(from, &facts);
                    self.create(false, call)
                }
                // An `O_TMPFILE` gets its first name.
                _ => self.create(true, call),
            },
            Change::Remove(_) => self.remove(call),
            Change::Rename { .. } => self.rename(Kind::Rename, call),
            Change::Exchange(..) => self.rename(Kind::Exchange, call),
        })
    }

    fn alter(mut self, target: Target<'_>, span: Span, call: Call<'_>) -> Result<usize> {
        let name = &self.names[0];
        let Some(facts) = target.facts().ok().filter(|f| f.links > 0 && f.is_journalled_kind())
        else {
            return call();
        };
        if !facts.is_file() {
            // Each time, since undoing what happened inside a directory needs its mode of then.
            let start = self.writer.position();
            self.append(Header::new(Kind::State, facts), name, b"");
            return self.finish(start, call);
        }
        let entry = self.know(target, &facts);
        self.save(entry, target, name, span, false);
        let shared = self.shared;
        account(shared, entry, self.writer.rank(), target, span);
        if target.is_open_file() {
            // A write may be long, and does not depend on names.
            drop(self);
            return watch(shared, entry, target, &facts, call);
        }
        let result = watch(shared, entry, target, &facts, call);
        // Overlay file systems give a file another identity at its first change.
        if let Some(after) = target.facts().ok().filter(|after| after.key() != facts.key()) {
            self.adopt(&after);
        }
        result
    }

    /// Records what of a regular file's state and `span` is not saved yet, or `afresh` all of it.
    fn save(
        &mut self,
        entry: Entry<'_>,
        target: Target<'_>,
        name: &Name,
        span: Span,
        afresh: bool,
    ) {
        let Ok(facts) = target.facts() else { return };
        let known_size = entry.old_size(self.generation).filter(|_| !afresh);
        let old_size = known_size.unwrap_or(facts.size);
        let touched = pieces(old_size, span.range(target, old_size));
        let unsaved = touched.filter(|piece| known_size.is_none() || !entry.is_saved(piece));
        let is_mapped = matches!(span, Span::Mapped { .. });
        if is_mapped {
            entry.set_mapped();
        } else if known_size.is_some() && unsaved.clone().next().is_none() {
            return;
        }

        let mut header = Header::new(Kind::State, facts);
        header.length = entry.sighting().appended;
        let mut path = name.stored(self.shared);
        if !name.target().facts().is_ok_and(|named| named.key() == facts.key()) {
            // It was opened under a name that has gone. Without a link it counts as deleted.
            let Some(held) = self.writer.hold(target) else {
                return self.distrust_name();
            };
            (header.held, path) = (held, b"");
        }
        if known_size.is_none() {
            self.writer.append(header, [path, b""], b"");
        }
        self.writer.save(target, header, path, unsaved.clone().map(|piece| piece.bytes));
        if is_mapped {
            header.kind = Kind::Map;
            self.writer.append(header, [path, b""], b"");
        }
        self.writer.commit(path, self.medium);
        // Only now may other processes rely on the records.
        if known_size.is_none() {
            entry.set_old_size(self.generation, old_size);
        }
        unsaved.for_each(|piece| entry.set_saved(&piece));
    }

    fn create(&mut self, is_new_file: bool, call: Call<'_>) -> Result<usize> {
        let name = &self.names[0];
        if name.target().facts().err() != Some(Errno::NOENT) {
            return call();
        }
        let start = self.declare(name, 0);
        self.append(Header::new(Kind::Create, Facts::default()), name, b"");
        let result = self.finish(start, call)?;
        match name.target().facts() {
            Ok(facts) if is_new_file && !facts.is_directory() => {
                self.adopt(&facts).set_new(self.generation);
            }
            Ok(_) => {}
            Err(_) => self.distrust_name(),
        }
        Ok(result)
    }

    /// A directory that a rollback had to leave must not fail the job's second `mkdir`.
    fn make_directory(&mut self, call: Call<'_>) -> Result<usize> {
        let name = &self.names[0];
        let existing = name.target().facts().ok().filter(Facts::is_directory);
        match existing.and_then(|facts| self.shared.table.find(&facts)) {
            Some(entry) if entry.is_left_over() => {
                self.append(Header::new(Kind::Create, Facts::default()), name, b"");
                self.writer.commit(name.path.bytes(), self.medium);
                entry.remove();
                Ok(0)
            }
            _ => self.create(true, call),
        }
    }

    fn remove(&mut self, call: Call<'_>) -> Result<usize> {
        let name = &self.names[0];
        let Ok(facts) = name.target().facts() else { return self.expect_failure(call) };
        let (start, gone) = self.record_removal(name, facts, name, facts.identity);
        let result = self.finish(start, call)?;
        gone.into_iter().for_each(Entry::remove);
        Ok(result)
    }

    /// Records that `name` loses its file, in a change that takes `identity` from `source`.
    /// Returns where the records start that a failure takes back, and the entry that success ends.
    fn record_removal(
        &mut self,
        name: &Name,
        facts: Facts,
        source: &Name,
        identity: u64,
    ) -> (u64, Option<Entry<'a>>) {
        let mut header = Header::new(Kind::Remove, facts);
        let mut is_needed = facts.is_journalled_kind();
        let mut gone = None;
        self.link.truncate(0);
        if is_needed && !facts.is_directory() {
            let entry = self.know(name.target(), &facts);
            gone = (facts.links == 1).then_some(entry);
            if entry.is_new(self.generation) {
                is_needed = false;
            } else if let Some(held) = self.writer.hold(name.target()) {
                (header.held, gone) = (held, None);
            } else if facts.is_file() {
                self.save(entry, name.target(), name, Span::From { offset: 0 }, true);
            } else if facts.kind() == FileType::Symlink
                && let Err(cause) = self.link.read_link(CWD, name.path.c_str())
            {
                self.writer.give_up(name.path.bytes(), cause);
            }
        }
        let start = self.declare(source, identity);
        if is_needed {
            self.writer.append(header, [name.stored(self.shared), self.link.bytes()], b"");
        }
        (start, gone)
    }

    /// Returns where the records of the change start.
    fn declare(&self, name: &Name, identity: u64) -> u64 {
        let start = self.writer.position();
        self.shared.intent.declare(self.writer.scope(), start, name.path.bytes(), identity);
        start
    }

    fn rename(&mut self, kind: Kind, call: Call<'_>) -> Result<usize> {
        let [from, to] = self.names;
        let Ok(moved) = from.target().facts() else { return self.expect_failure(call) };
        let other = to.target().facts().ok();
        // Between two names of one file, nothing happens.
        if other.map_or(kind == Kind::Exchange, |other| other.key() == moved.key()) {
            return call();
        }
        if !moved.is_directory() {
            self.know(from.target(), &moved);
        }
        let (start, gone) = match other {
            Some(replaced) if kind == Kind::Rename => {
                self.record_removal(to, replaced, from, moved.identity)
            }
            _ => (self.declare(from, moved.identity), None),
        };
        let mut header = Header::new(kind, moved);
        header.other = other.map_or(0, |other| other.identity);
        self.append(header, from, to.stored(self.shared));
        let result = self.finish(start, call)?;
        gone.into_iter().for_each(Entry::remove);
        Ok(result)
    }

    fn append(&mut self, header: Header, name: &Name, second: &[u8]) {
        self.writer.append(header, [name.stored(self.shared), second], b"");
    }

    /// Makes the change that the records from `start` on describe.
    fn finish(&mut self, start: u64, call: Call<'_>) -> Result<usize> {
        if self.writer.position() != start {
            self.writer.commit(self.names[0].path.bytes(), self.medium);
        }
        let result = call().inspect_err(|_| self.writer.retract(start));
        self.shared.intent.clear();
        result
    }

    /// Makes a change to a name that is not there.
    fn expect_failure(&mut self, call: Call<'_>) -> Result<usize> {
        call().inspect(|_| self.distrust_name())
    }

    /// The path does not lead to the file that is changed. A file server does not tell a node the
    /// name that another has given to what it has open.
    fn distrust_name(&mut self) {
        if self.medium == Medium::Remote && self.shared.turn.is_needed() {
            self.writer.give_up(self.names[0].path.bytes(), Errno::STALE);
        }
    }

    /// The file's entry, with any foreign change up to now noted in it.
    fn know(&mut self, target: Target<'_>, facts: &Facts) -> Entry<'a> {
        let Some(entry) = self.shared.table.find(facts) else { return self.adopt(facts) };
        let _ = watch(self.shared, entry, target, facts, &mut || Ok(0));
        entry
    }

    fn adopt(&mut self, facts: &Facts) -> Entry<'a> {
        let place = (self.medium, self.writer.scope());
        self.shared.table.adopt(facts, place, self.shared.moment(), |evicted| {
            let header = Header::new(Kind::Sighting, Facts::default());
            self.writer.append(header, [b"", b""], evicted.as_bytes());
            // Nothing depends on this record's being durable.
            self.writer.commit(b"", Medium::Memory);
        })
    }
}
