//! Decides, for each descriptor, how to make it again, or that it cannot be.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use belay_control::parked::{BATCH, Instruction};
use belay_image::process::{Descriptor, Object, Open};
use rustix::fs::{Access, FileType, OFlags, Stat, access, fcntl_getfl, fcntl_setfl, fstat};
use rustix::io::Errno;

use super::{Description, Refusal, fdinfo};

/// Devices with no state of their own.
const PLAIN_DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// One of the rank's open file descriptions, on loan.
pub struct Lent {
    pub file: OwnedFd,
    pub descriptors: Vec<Descriptor>,
    pub name: OsString,
    pub status: Stat,
    pub flags: OFlags,
    is_deleted: bool,
    info: String,
}

impl Lent {
    pub fn number(&self) -> i32 {
        self.descriptors[0].number
    }

    /// A file may have lost the permissions with which it was opened, or have been made without.
    fn check_access(&self) -> Result<(), Refusal> {
        let needed = match self.flags & (OFlags::RWMODE | OFlags::PATH) {
            OFlags::RDONLY => Access::READ_OK,
            OFlags::WRONLY => Access::WRITE_OK,
            OFlags::RDWR => Access::READ_OK | Access::WRITE_OK,
            _ => Access::EXISTS,
        };
        if access(&self.name, needed) == Err(Errno::ACCESS) {
            return Err(Refusal::lasting(
                format!("the permissions of {} forbid opening it again", self.name.display()),
                "checkpoints go on once the program has closed it",
            ));
        }
        Ok(())
    }

    /// Status flags belong to the description, so a change to one shows in its duplicates. This
    /// works where `kcmp` is filtered out, as it is in containers.
    fn is_duplicate_of(&self, other: &Self) -> io::Result<bool> {
        if self.flags != other.flags || self.flags.contains(OFlags::PATH) {
            return Ok(false);
        }
        let before = fcntl_getfl(&self.file)?;
        fcntl_setfl(&self.file, before ^ OFlags::NONBLOCK)?;
        let seen = fcntl_getfl(&other.file);
        fcntl_setfl(&self.file, before)?;
        Ok(seen? != before)
    }
}

impl Description<'_> {
    pub(super) fn add_descriptors(&mut self) -> Result<(), Refusal> {
        let all = self.borrow_descriptors()?;
        let mut channels = Vec::new();
        for lent in &all {
            match self.describe_object(lent)? {
                Some(object) => self.add_open(lent, object),
                None => channels.push(lent),
            }
        }
        self.add_channels(&channels)
    }

    pub(super) fn add_open(&mut self, lent: &Lent, object: Object) {
        self.process.opens.push(Open {
            descriptors: lent.descriptors.clone(),
            flags: lent.flags.bits(),
            offset: fdinfo::offset(&lent.info).unwrap_or(0),
            locks: fdinfo::locks(&lent.info),
            object,
        });
    }

    fn borrow_descriptors(&self) -> io::Result<Vec<Lent>> {
        let (process, peer) = (self.rank.process, &self.rank.peer);
        let mut numbers = process.descriptors()?;
        numbers.retain(|&number| number != self.rank.introduction.connection);
        let mut all: Vec<Lent> = Vec::new();
        let mut by_inode: HashMap<_, Vec<usize>> = HashMap::new();
        for batch in numbers.chunks(BATCH) {
            peer.tell(&Instruction::Lend(std::array::from_fn(|at| batch.get(at).copied())), &[])?;
            let (is_lent, files) = peer.hear::<[bool; BATCH]>()?;
            let lent = batch.iter().zip(is_lent).filter(|(_, is_lent)| *is_lent);
            for ((&number, _), file) in lent.zip(files) {
                let (name, is_deleted) = process.link(&format!("fd/{number}"))?;
                if self.surroundings.is_ours(&name) {
                    continue;
                }
                let info = process.text(&format!("fdinfo/{number}"))?;
                let flags = fdinfo::flags(&info).ok_or(io::ErrorKind::InvalidData)?;
                let flags = OFlags::from_bits_retain(flags);
                let lent = Lent {
                    descriptors: vec![Descriptor {
                        number,
                        closes_on_exec: flags.contains(OFlags::CLOEXEC),
                    }],
                    status: fstat(&file)?,
                    flags: flags - OFlags::CLOEXEC,
                    file,
                    name,
                    is_deleted,
                    info,
                };
                let candidates =
                    by_inode.entry((lent.status.st_dev, lent.status.st_ino)).or_default();
                let mut original = None;
                for &index in &*candidates {
                    if all[index].name == lent.name && all[index].is_duplicate_of(&lent)? {
                        original = Some(index);
                        break;
                    }
                }
                if let Some(index) = original {
                    all[index].descriptors.extend(lent.descriptors);
                } else {
                    candidates.push(all.len());
                    all.push(lent);
                }
            }
        }
        Ok(all)
    }

    /// `None` for a pipe or a socket, which is judged together with its other end.
    fn describe_object(&mut self, lent: &Lent) -> Result<Option<Object>, Refusal> {
        if let Some(role) = (self.surroundings.role_of)(lent.file.as_fd()) {
            return Ok(Some(Object::Agent(role)));
        }
        let name = lent.name.to_string_lossy();
        if let Some(kind) = name.strip_prefix("anon_inode:") {
            return fdinfo::kernel_object(kind, &lent.info)
                .map(Some)
                .ok_or_else(|| unsavable(lent));
        }
        let file = (lent.status.st_dev, lent.status.st_ino);
        let is_unnamed = lent.is_deleted || self.surroundings.is_fleeting(&lent.name);
        Ok(Some(match FileType::from_raw_mode(lent.status.st_mode) {
            FileType::Fifo if name.starts_with("pipe:") => return Ok(None),
            FileType::Socket => return Ok(None),
            FileType::CharacterDevice if PLAIN_DEVICES.contains(&&*name) => {
                Object::Path(lent.name.clone())
            }
            FileType::RegularFile | FileType::Directory if name.starts_with("/proc/") => {
                Object::Path(self.portable_proc_path(&lent.name, lent)?)
            }
            FileType::RegularFile if is_unnamed => Object::Unnamed {
                index: self.unnamed.add_descriptor(&lent.name, file, lent.file.as_fd())?,
            },
            FileType::RegularFile | FileType::Directory if !is_unnamed => {
                lent.check_access()?;
                self.assumptions.named.push((lent.name.clone().into(), lent.status.st_ino));
                Object::Path(lent.name.clone())
            }
            // Whoever removes a tree holds its directories for a moment longer.
            FileType::Directory => return Err(Refusal { passing: true, ..unsavable(lent) }),
            _ => return Err(unsavable(lent)),
        }))
    }

    /// The path by which a restored process finds the same entry of `/proc`.
    fn portable_proc_path(&self, path: &OsStr, lent: &Lent) -> Result<OsString, Refusal> {
        let own = Path::new(path).strip_prefix(self.rank.process.path(""));
        let path = own.map_or_else(|_| path.into(), |rest| Path::new("/proc/self").join(rest));
        let is_id = |part: &OsStr| part.to_str().is_some_and(|part| part.parse::<i32>().is_ok());
        if path.iter().any(is_id) {
            return Err(Refusal { passing: true, ..unsavable(lent) });
        }
        Ok(path.into())
    }
}

fn unsavable(lent: &Lent) -> Refusal {
    Refusal::lasting(
        format!(
            "its descriptor {} is {}, whose state is outside the rank",
            lent.number(),
            lent.name.display()
        ),
        "checkpoints go on once the program has closed it",
    )
}
