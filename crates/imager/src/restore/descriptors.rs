//! The restorer's steps that put each descriptor back under its number.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use belay_image::process::{Lock, LockKind, Object, Open, Process};
use rustix::fs::OFlags;
use zerocopy::IntoBytes;

use super::program::{Program, word};
use crate::proc::Proc;

/// The numbers, in the process being taken over, of what the agent has handed to it.
pub struct Held {
    pub connection: i32,
    pub pages: i32,
    pub unnamed: Vec<i32>,
    pub opens: Vec<Option<i32>>,
}

/// Replaces the process's descriptors by the image's. Returns where the others have moved to.
pub fn place(program: &mut Program, process: &Process, target: Proc, mut held: Held) -> Held {
    for (open, source) in process.opens.iter().zip(&mut held.opens) {
        if let Object::Path(path) = &open.object {
            *source = inherited(open, path, target);
        }
    }
    program.in_order_to("arrange its descriptors");
    let descriptors = process.opens.iter().flat_map(|open| &open.descriptors);
    let wanted: HashSet<_> = descriptors.map(|descriptor| descriptor.number).collect();
    let before = program.open.clone();
    let mut spare = 0;
    let singles = [&mut held.connection, &mut held.pages];
    for number in
        singles.into_iter().chain(&mut held.unnamed).chain(held.opens.iter_mut().flatten())
    {
        spare = program.free_descriptor(spare, |free| !wanted.contains(&free));
        program.duplicate(*number, spare);
        *number = spare;
    }
    program.connection = held.connection;
    before.into_iter().for_each(|number| program.close(number));

    for (open, source) in process.opens.iter().zip(&held.opens) {
        let flags = OFlags::from_bits_retain(open.flags);
        let source = match (&open.object, *source) {
            (_, Some(source)) => source,
            (Object::Path(path), None) => program.open(path, (flags - OFlags::TMPFILE).bits()),
            _ => unreachable!("the agent makes everything that has no path"),
        };
        if matches!(open.object, Object::Path(_)) && !flags.contains(OFlags::PATH) {
            program.attempt(libc::SYS_lseek, [word(source), open.offset, word(libc::SEEK_SET)]);
        }
        for descriptor in &open.descriptors {
            if descriptor.number != source {
                program.duplicate(source, descriptor.number);
            }
            if descriptor.closes_on_exec {
                let arguments = [descriptor.number, libc::F_SETFD, libc::FD_CLOEXEC];
                program.call(libc::SYS_fcntl, arguments.map(word), 0);
            }
        }
        if open.descriptors.iter().all(|descriptor| descriptor.number != source) {
            program.close(source);
        }
    }
    held
}

/// The descriptor through which a wrapper script has passed the same file again. Sharing that
/// description keeps the script's later output after the rank's.
fn inherited(open: &Open, path: &OsStr, target: Proc) -> Option<i32> {
    let identity = |file: fs::Metadata| file.is_file().then(|| (file.dev(), file.ino()));
    let wanted = identity(fs::metadata(path).ok()?)?;
    let mode = (OFlags::RWMODE | OFlags::APPEND).bits();
    open.descriptors.iter().map(|descriptor| descriptor.number).find(|number| {
        let info = target.text(&format!("fdinfo/{number}")).unwrap_or_default();
        crate::capture::open_flags(&info).is_some_and(|flags| flags & mode == open.flags & mode)
            && fs::metadata(target.path(&format!("fd/{number}"))).ok().and_then(identity)
                == Some(wanted)
    })
}

/// The last steps. Locks come this late because closing any descriptor of a file drops them.
pub fn finish(program: &mut Program, process: &Process, held: &Held) {
    held.unnamed.iter().chain([&held.pages]).for_each(|&number| program.close(number));
    program.in_order_to(format!("enter {}", process.working_directory.display()));
    let directory = program.data(process.working_directory.as_bytes());
    program.call(libc::SYS_chdir, [directory], 0);
    for open in &process.opens {
        let number = word(open.descriptors[0].number);
        if let Object::Epoll { watches } = &open.object {
            program.in_order_to("fill an epoll set");
            // A watch outlives its descriptor while a duplicate is open; it cannot be named again.
            for watch in watches {
                if program.open.contains(&watch.descriptor) {
                    let event =
                        program.data(&[watch.events.as_bytes(), watch.data.as_bytes()].concat());
                    let add = word(libc::EPOLL_CTL_ADD);
                    program.call(
                        libc::SYS_epoll_ctl,
                        [number, add, word(watch.descriptor), event],
                        0,
                    );
                }
            }
        }
        for lock in &open.locks {
            let name =
                if let Object::Path(path) = &open.object { path } else { OsStr::new("a file") };
            program.in_order_to(format!("lock {} again", name.display()));
            take_lock(program, number, lock);
        }
    }
    program.close(held.connection);
}

fn take_lock(program: &mut Program, descriptor: u64, lock: &Lock) {
    let command = match lock.kind {
        LockKind::Posix => libc::F_SETLK,
        LockKind::OpenFile => libc::F_OFD_SETLK,
        LockKind::Flock => {
            let how = if lock.is_exclusive { libc::LOCK_EX } else { libc::LOCK_SH };
            return program.call(libc::SYS_flock, [descriptor, word(how | libc::LOCK_NB)], 0);
        }
    };
    // A `struct flock`, whose first word has the type and, as zero, `SEEK_SET`.
    let kind = word(if lock.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK });
    let request = program.data([kind, lock.start, lock.length, 0].as_bytes());
    program.call(libc::SYS_fcntl, [descriptor, word(command), request], 0);
}
