//! The memory that the MPI shares between the node's ranks.
//!
//! The MPI takes each segment for a file in /dev/shm. It is a memfd that the agent finds by that
//! name, so no kill leaves one behind, and the agent can save it once for all its users.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use belay_control::rank::SegmentCall;
use belay_control::{Problem, Rank, packet, system};
use belay_image::process::{Process, Role, Segment, UnnamedFile};
use belay_imager::capture::OpenSegment;
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use rustix::io::Errno;

use crate::calls::{Caller, has_hung_up};
use crate::cannot;
use crate::node::Node;

/// By id.
#[derive(Default)]
pub struct Segments(BTreeMap<u64, (Segment, Arc<File>)>);

impl Segments {
    pub fn add(&mut self, segment: Segment, file: File) {
        self.0.insert(segment.id, (segment, Arc::new(file)));
    }

    fn named(&mut self, name: &[u8]) -> Option<&mut (Segment, Arc<File>)> {
        self.0.values_mut().find(|(segment, _)| segment.name.as_deref() == Some(name))
    }

    fn open(&mut self, rank: Rank, name: &[u8], create: bool, is_new: bool) -> io::Result<OwnedFd> {
        match self.named(name) {
            Some(_) if create && is_new => return Err(Errno::EXIST.into()),
            None if create => {
                self.free_unused();
                let id = u64::from_ne_bytes(system::random()?);
                let file = memfd_create("mpi-shared", MemfdFlags::CLOEXEC)?.into();
                self.add(Segment { id, name: Some(name.into()), users: BTreeSet::new() }, file);
            }
            _ => {}
        }
        let (segment, file) = self.named(name).ok_or(Errno::NOENT)?;
        segment.users.insert(rank);
        lend(file)
    }

    fn unlink(&mut self, name: &[u8]) -> io::Result<()> {
        self.named(name).ok_or(Errno::NOENT)?.0.name = None;
        Ok(())
    }

    /// Lets go of those that have no name, and that no rank maps or has open.
    fn free_unused(&mut self) {
        self.0.retain(|_, (segment, file)| {
            segment.name.is_some() || flock(file, FlockOperation::NonBlockingLockExclusive).is_err()
        });
    }

    /// What a rank needs to map again the segments that its image names.
    pub fn supplies(&self, process: &Process) -> Result<Vec<(Role, OwnedFd)>, Problem> {
        let mut supplies = Vec::new();
        for unnamed in &process.unnamed_files {
            let &UnnamedFile::Segment { id } = unnamed else { continue };
            let (_, file) = self.0.get(&id).ok_or_else(|| {
                Problem::new("it shares memory with a rank that is not on its node")
                    .hint("run `belay resume` with the ranks grouped on hosts as they started")
            })?;
            let lent = lend(file).map_err(cannot("open shared memory"))?;
            supplies.push((Role::Segment { id }, lent));
        }
        Ok(supplies)
    }
}

/// A new description of the file, with a lock that lasts while any descriptor or mapping of it
/// does. That is how the agent learns that a window has been freed.
fn lend(file: &File) -> io::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let lent = File::options().read(true).write(true).open(path)?;
    flock(&lent, FlockOperation::NonBlockingLockShared)?;
    Ok(lent.into())
}

/// How much they add to the rank's image.
pub fn kept_bytes(segments: &[OpenSegment]) -> u64 {
    let kept = segments.iter().filter(|open| open.is_kept);
    kept.filter_map(|open| open.file.metadata().ok()).map(|it| it.blocks() * 512).sum()
}

impl Node<'_> {
    /// Answers [`belay_control::rank::Request::Segment`].
    pub fn serve_segment(&mut self, rank: Rank, call: SegmentCall, name: &[u8], caller: &Caller) {
        // A call may outlive its incarnation.
        if has_hung_up(&caller.socket) {
            return;
        }
        let outcome = match call {
            SegmentCall::Open { create, exclusive } => {
                self.segments.open(rank, name, create, exclusive).map(Some)
            }
            SegmentCall::Unlink => self.segments.unlink(name).map(|()| None),
        };
        let code = outcome.as_ref().err().map_or(0, |it| it.raw_os_error().unwrap_or(libc::EIO));
        let attached = outcome.as_ref().ok().and_then(Option::as_ref).map(AsFd::as_fd);
        let _ = packet::send(&caller.socket, &mut [0; 8], &code, attached.as_slice());
    }

    pub fn free_unused_segments(&mut self) {
        // Until their ranks are restored, none is in use.
        if self.recovery.is_none() {
            self.segments.free_unused();
        }
    }

    /// Those that `rank` has opened. Each is kept in the image of the first user that still runs.
    pub fn segments_of(&self, rank: Rank) -> Vec<OpenSegment> {
        let runs = |user: &&Rank| self.slots.get(user).is_some_and(|slot| !slot.has_ended);
        let used = self.segments.0.values().filter(|(segment, _)| segment.users.contains(&rank));
        used.map(|(segment, file)| OpenSegment {
            is_kept: segment.users.iter().find(runs) == Some(&rank),
            segment: segment.clone(),
            file: file.clone(),
        })
        .collect()
    }
}
