//! Puts a step's files back when the script comes to it again, so that the script's next lines, or
//! the step itself, find what they would have found without a requeue.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use belay_control::Problem;

use super::claim;
use super::copies::{Copies, Entry, MAX_BYTES, Stamp};
use super::ledger::{Ledger, make};
use crate::directory::JobDirectory;
use crate::words::Bytes;

/// The script's present run.
pub struct Rerun {
    /// By the file system's clock.
    pub started: SystemTime,
}

impl Rerun {
    fn has_touched(&self, file: &Metadata) -> bool {
        let seconds = Duration::from_secs(file.ctime().try_into().unwrap_or(0));
        SystemTime::UNIX_EPOCH + seconds >= self.started
    }

    /// For a step that has finished.
    pub fn restore_results(
        &self,
        copies: &Copies,
        ledger: &Ledger,
        kept: &Path,
    ) -> Result<(), Problem> {
        let mut later = None;
        for entry in copies.list().entries {
            let (path, Some(stamp)) = (entry.path(), entry.stamp) else { continue };
            if entry.is_at(&path) {
                continue;
            }
            let found = fs::metadata(&path).ok();
            let later: &Vec<_> = later.get_or_insert_with(|| later_files(ledger));
            let mut later = later.iter().filter(|(other, _)| *other == path).peekable();
            let (comes_again, can_return) = (later.peek().is_some(), later.all(|(_, can)| *can));
            let is_touched = found.as_ref().is_some_and(|found| self.has_touched(found));
            let (copy, link) = (copies.copy(&entry), copies.link(&entry));
            let Some(source) = copy.clone().or(link.filter(|link| entry.is_at(link))) else {
                if is_touched && !comes_again {
                    return Err(overwritten(&path));
                } else if found.is_none() && !comes_again {
                    say(&format!("{}, which a finished step wrote, is gone", path.display()));
                }
                continue;
            };
            let restore = || {
                // What has been added may be another job's, as in a table that an array fills.
                if !can_return
                    || !comes_again && found.is_some() && copy.is_some() && extends(&path, &source)?
                {
                    return Ok(());
                }
                if found.is_some() && !is_touched && !comes_again {
                    keep_aside(&path, kept)?;
                }
                replace(&path, |draft| match copy {
                    Some(_) => fill(draft, &source, &entry, stamp),
                    None => fs::hard_link(&source, draft),
                })
            };
            restore().map_err(|error| cannot_restore(&path, &error))?;
        }
        Ok(())
    }

    /// For a step that goes on: undoes only what this run of the script has done, and leaves the
    /// rest to the journal. `last_seen` is when an evicted supervisor last touched its lock.
    pub fn restore_work(
        &self,
        copies: &Copies,
        job: &JobDirectory,
        last_seen: Option<SystemTime>,
    ) -> Result<(), Problem> {
        let list = copies.list();
        let recent = belay_journal::changed_files(job.path(), list.epoch);
        for entry in list.entries {
            let (path, Some(stamp)) = (entry.path(), entry.stamp) else { continue };
            let found = fs::metadata(&path).ok();
            let is_as_left = match &found {
                Some(found) if found.ino() == entry.inode && Stamp::of(found) == stamp => true,
                Some(found) if self.has_touched(found) => false,
                // An earlier step's version, if an allocation ended between that step and this.
                Some(found) => {
                    found.ino() == entry.inode || Stamp::of(found).modified >= stamp.modified
                }
                None => recent.iter().any(|it| it.is_moved && path.starts_with(&it.path)),
            };
            if is_as_left {
                continue;
            }
            // The ranks of a node that is cut off write on, until their supervisor is evicted.
            let ran_on = last_seen.is_some_and(|seen| seen >= self.started)
                && recent.iter().any(|it| it.path == path);
            let is_the_jobs = |now: Stamp| {
                now.modified >= stamp.modified
                    && (now.modified < self.started || ran_on && now.bytes >= stamp.bytes)
            };
            let held = |path: &Path| fs::metadata(path).ok().map(|it| Stamp::of(&it));
            // The journal knows a file by its inode.
            let relink = |link: &Path| replace(&path, |draft| fs::hard_link(link, draft));
            match (copies.copy(&entry), copies.link(&entry)) {
                (_, Some(link)) if entry.is_at(&link) => relink(&link),
                (Some(copy), Some(link)) => {
                    fill(&link, &copy, &entry, stamp).and_then(|()| relink(&link))
                }
                (Some(copy), None) if found.is_some() => fill(&path, &copy, &entry, stamp),
                (Some(copy), None) => replace(&path, |draft| fill(draft, &copy, &entry, stamp)),
                (None, Some(link)) if held(&link).is_some_and(is_the_jobs) => relink(&link),
                (None, None) if held(&path).is_none_or(is_the_jobs) => Ok(()),
                (None, _) => return Err(overwritten(&path)),
            }
            .map_err(|error| cannot_restore(&path, &error))?;
        }
        Ok(())
    }
}

/// The files of the steps that are still to come, and whether each can put its own back.
fn later_files(ledger: &Ledger) -> Vec<(PathBuf, bool)> {
    let of_step = |(step, _): (PathBuf, _)| {
        let copies = Copies::of(&step);
        let entries = copies.list().entries.into_iter();
        entries.map(move |it| (it.path(), copies.copy(&it).or(copies.link(&it)).is_some()))
    };
    claim::steps_ahead(ledger).flat_map(of_step).collect()
}

/// It may be the work of the script's later lines, which will do it again, or of a person.
fn keep_aside(path: &Path, kept: &Path) -> io::Result<()> {
    make(kept)?;
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".");
    let (mut copy, name) = tempfile::Builder::new().prefix(&prefix).tempfile_in(kept)?.keep()?;
    io::copy(&mut File::open(path)?, &mut copy)?;
    let (path, name) = (path.display(), name.display());
    say(&format!("{path} is put back as a finished step left it; {name} is what it held"));
    Ok(())
}

fn say(notice: &str) {
    let _ = writeln!(io::stderr(), "belay: {notice}");
}

/// Gives `path` to the file that `create` makes, and leaves the old file as it is under other names.
fn replace(path: &Path, create: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    fs::create_dir_all(directory)?;
    let draft = tempfile::Builder::new().prefix(".belay-").make_in(directory, create)?;
    // Between two names of one file, `rename` does nothing; then dropping the draft removes it.
    fs::rename(draft.path(), path)
}

fn fill(path: &Path, copy: &Path, entry: &Entry, stamp: Stamp) -> io::Result<()> {
    let _ = fs::set_permissions(path, Permissions::from_mode(0o600));
    let mut file = File::create(path)?;
    io::copy(&mut File::open(copy)?, &mut file)?;
    file.sync_data()?;
    // Only a file's owner may set these.
    let _ = file.set_permissions(Permissions::from_mode(entry.mode));
    let _ = file.set_modified(stamp.modified);
    Ok(())
}

fn extends(path: &Path, copy: &Path) -> io::Result<bool> {
    let (beginning, mut found) = (fs::read(copy)?, Vec::new());
    File::open(path)?.take(beginning.len() as u64).read_to_end(&mut found)?;
    Ok(found == beginning)
}

fn overwritten(path: &Path) -> Problem {
    Problem::new(format!(
        "the batch script has overwritten {}, which the job had changed, and there is no copy",
        path.display()
    ))
    .hint(format!(
        "a requeue runs the script from the top, and Belay copies only {} of a step's files; \
         guard the line that writes it, as with `cp -n`, and submit the job again",
        Bytes(MAX_BYTES)
    ))
}

fn cannot_restore(path: &Path, error: &io::Error) -> Problem {
    Problem::new(format!("cannot put {} back as the job left it: {error}", path.display()))
}
