//! What the kernel says about a file.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const NANOSECONDS: i64 = 1_000_000_000;

/// A file as the `*at` system calls name it. With an empty path it is the descriptor's own.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub descriptor: BorrowedFd<'a>,
    pub path: &'a CStr,
    /// Whether a symbolic link at the end of the path is followed.
    pub follow: bool,
}

impl<'a> Target<'a> {
    pub fn open_file(descriptor: BorrowedFd<'a>) -> Self {
        Self { descriptor, path: c"", follow: true }
    }

    pub(crate) fn name(path: &'a CStr) -> Self {
        Self { descriptor: CWD, path, follow: false }
    }

    pub(crate) fn is_open_file(self) -> bool {
        self.path.is_empty()
    }

    pub(crate) fn facts(self) -> Result<Facts> {
        Facts::read(self.descriptor, self.path, self.flags())
    }

    /// Asking NFS for a file's times would flush it, which would make every write synchronous.
    pub(crate) fn cached_facts(self) -> Result<Facts> {
        Facts::read(self.descriptor, self.path, self.flags() | AtFlags::STATX_DONT_SYNC)
    }

    /// Asks the file's server, if it has one. That also ends what this node has cached of the
    /// file's content, or of a directory's names, if another node has changed them.
    pub(crate) fn fresh_facts(self) -> Result<Facts> {
        Facts::read(self.descriptor, self.path, self.flags() | AtFlags::STATX_FORCE_SYNC)
    }

    fn flags(self) -> AtFlags {
        AtFlags::EMPTY_PATH | if self.follow { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW }
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Facts {
    /// A hash of the inode number and, since those are reused, the time of birth. Not zero.
    pub identity: u64,
    /// Means nothing on another node.
    pub device: u64,
    pub size: u64,
    pub modified_ns: i64,
    pub changed_s: i64,
    pub mode: u32,
    pub links: u32,
}

impl Facts {
    /// `None` if nothing has that name. A symbolic link is not followed.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        match Self::read(CWD, path, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            other => other.map(Some),
        }
    }

    /// See [`Target::fresh_facts`].
    pub fn refresh(path: impl Arg + Copy) {
        let _ = Self::read(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC);
    }

    fn read(directory: BorrowedFd<'_>, path: impl Arg + Copy, flags: AtFlags) -> Result<Self> {
        let identity = |parts: [u64; 2]| xxh3_64(parts.as_bytes()).max(1);
        let time_ns = |s: i64, ns: i64| s.saturating_mul(NANOSECONDS).saturating_add(ns);
        match fs::statx(directory, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME) {
            Ok(status) => {
                let born = match status.stx_mask & StatxFlags::BTIME.bits() {
                    0 => 0,
                    _ => time_ns(status.stx_btime.tv_sec, status.stx_btime.tv_nsec.into()),
                };
                Ok(Self {
                    identity: identity([status.stx_ino, born.cast_unsigned()]),
                    device: fs::makedev(status.stx_dev_major, status.stx_dev_minor),
                    size: status.stx_size,
                    modified_ns: time_ns(status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec.into()),
                    changed_s: status.stx_ctime.tv_sec,
                    mode: status.stx_mode.into(),
                    links: status.stx_nlink,
                })
            }
            // Some containers filter `statx` out.
            Err(Errno::NOSYS) => {
                let caching = AtFlags::STATX_DONT_SYNC | AtFlags::STATX_FORCE_SYNC;
                let status = fs::statat(directory, path, flags - caching)?;
                Ok(Self {
                    identity: identity([status.st_ino, 0]),
                    device: status.st_dev,
                    size: status.st_size.cast_unsigned(),
                    modified_ns: time_ns(status.st_mtime, status.st_mtime_nsec.cast_signed()),
                    changed_s: status.st_ctime,
                    mode: status.st_mode,
                    links: status.st_nlink.try_into().unwrap_or(u32::MAX),
                })
            }
            Err(error) => Err(error),
        }
    }

    /// Tells apart the files that one node sees.
    pub fn key(&self) -> (u64, u64) {
        (self.identity, self.device)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Sockets and devices are not rolled back.
    pub fn is_journalled_kind(&self) -> bool {
        use FileType::{Directory, Fifo, RegularFile, Symlink};
        matches!(self.kind(), RegularFile | Directory | Symlink | Fifo)
    }

    pub fn may_block_open(&self) -> bool {
        matches!(self.kind(), FileType::Fifo | FileType::CharacterDevice | FileType::BlockDevice)
    }

    pub fn permissions(&self) -> Mode {
        Mode::from_raw_mode(self.mode)
    }
}

/// What a file system's nature means for the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    /// Nothing outlives a crash, so nothing needs syncing.
    Memory,
    Local,
    /// A server sets the times of files, a while after the writes.
    Remote,
}

impl Medium {
    pub fn at(path: &Path) -> Self {
        Self::of(fs::statfs(path))
    }

    pub fn of(status: Result<fs::StatFs>) -> Self {
        const ZFS_MAGIC: fs::FsWord = 0x2fc1_2fc1;
        const RAMFS_MAGIC: fs::FsWord = 0x8584_58f6;
        const BCACHEFS_MAGIC: fs::FsWord = 0xca45_1a4e;
        match status.map(|status| status.f_type) {
            Ok(libc::TMPFS_MAGIC | RAMFS_MAGIC) => Self::Memory,
            Ok(
                libc::EXT4_SUPER_MAGIC
                | libc::XFS_SUPER_MAGIC
                | libc::BTRFS_SUPER_MAGIC
                | libc::F2FS_SUPER_MAGIC
                | libc::OVERLAYFS_SUPER_MAGIC
                | BCACHEFS_MAGIC
                | ZFS_MAGIC,
            ) => Self::Local,
            _ => Self::Remote,
        }
    }
}
