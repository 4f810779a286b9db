//! The changes that a process can make, as the journal sees them.

use std::ops::Range;

use rustix::fs::{OFlags, fcntl_getfl, tell};
use rustix::io::Errno;

use crate::facts::{Facts, Target};

/// Threads that share a descriptor may move its cursor between our look and the write.
const CURSOR_MARGIN_BYTES: u64 = 64 << 10;

/// The bytes of a file that a change may destroy.
#[derive(Clone, Copy, Debug)]
pub enum Span {
    Nothing,
    /// None, but it takes up to `length` more on disk.
    Reserved {
        length: u64,
    },
    /// From the descriptor's position, or at the end if it appends.
    Cursor {
        length: u64,
    },
    At {
        offset: u64,
        length: u64,
    },
    From {
        offset: u64,
    },
    /// Like `At`, and the bytes go on changing.
    Mapped {
        offset: u64,
        length: u64,
    },
}

impl Span {
    /// How much the change adds at the end of the file; `None` if it may grow in another way.
    pub(super) fn appended(self, target: Target<'_>) -> Option<u64> {
        match self {
            Self::Nothing | Self::From { offset: 0 } => Some(0),
            Self::Cursor { length } if appends(target) => Some(length),
            _ => None,
        }
    }

    pub(super) fn range(self, target: Target<'_>, old_size: u64) -> Range<u64> {
        match self {
            _ if old_size == 0 => 0..0,
            Self::Nothing | Self::Reserved { .. } => 0..0,
            Self::At { offset, length } | Self::Mapped { offset, length } => {
                offset..offset.saturating_add(length)
            }
            Self::From { offset } => offset..u64::MAX,
            Self::Cursor { length } => {
                let offset = tell(target.descriptor).unwrap_or(0);
                if offset >= old_size || appends(target) {
                    return 0..0;
                }
                offset..offset.saturating_add(length).saturating_add(CURSOR_MARGIN_BYTES)
            }
        }
    }
}

fn appends(target: Target<'_>) -> bool {
    fcntl_getfl(target.descriptor).is_ok_and(|flags| flags.contains(OFlags::APPEND))
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Content(Target<'a>, Span),
    /// Of mode or times.
    Attributes(Target<'a>),
    Open {
        target: Target<'a>,
        create: bool,
        truncate: bool,
    },
    /// Of a symbolic link, a pipe or an empty file.
    Create(Target<'a>),
    MakeDirectory(Target<'a>),
    Link {
        from: Target<'a>,
        to: Target<'a>,
    },
    Remove(Target<'a>),
    Rename {
        from: Target<'a>,
        to: Target<'a>,
    },
    Exchange(Target<'a>, Target<'a>),
}

/// A change that may concern the journal.
pub struct Examined<'a> {
    pub(super) change: Change<'a>,
    /// Of the file, for a change to an open file's content.
    pub(super) facts: Facts,
}

impl<'a> Change<'a> {
    /// `None` for a change that plainly needs no record, such as a write to a pipe.
    pub fn examine(self) -> Option<Examined<'a>> {
        let facts = match self {
            Self::Content(target, _) if target.is_open_file() => {
                target.cached_facts().ok().filter(|facts| facts.is_file() && facts.links > 0)?
            }
            Self::Open { target, .. }
                if target.cached_facts().is_ok_and(|f| f.may_block_open()) =>
            {
                return None;
            }
            // Until the lock is held, another process may change what a path names.
            _ => Facts::default(),
        };
        Some(Examined { change: self, facts })
    }

    /// Whether the kernel will refuse one of the paths for its length.
    pub(super) fn is_too_long(self) -> bool {
        let targets = match self {
            Self::Content(target, _)
            | Self::Attributes(target)
            | Self::Open { target, .. }
            | Self::Create(target)
            | Self::MakeDirectory(target)
            | Self::Remove(target) => [target; 2],
            Self::Link { from, to } | Self::Rename { from, to } | Self::Exchange(from, to) => {
                [from, to]
            }
        };
        targets.iter().any(|target| target.facts().err() == Some(Errno::NAMETOOLONG))
    }

    /// The room on disk that the change needs, as far as is known.
    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Content(
                _,
                Span::Cursor { length } | Span::At { length, .. } | Span::Reserved { length },
            ) => length,
            _ => 0,
        }
    }
}
