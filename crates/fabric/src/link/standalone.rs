//! The link with no job and no agent, under an ordinary `mpirun`.
//!
//! Each process keeps its segment in a memfd, which its peers open through `/proc`. So nothing has
//! a name that could be left behind.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use belay_protocol::{Geometry, Layout, Machine, Peer};
use rustix::fs::{MemfdFlags, Mode, OFlags, ftruncate, memfd_create};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Contact, Link, map, process};
use crate::idle;

/// The fewest processes that there is room for; large nodes get two for each processor.
const LEAST_PEERS: usize = 256;

pub struct Standalone {
    _segment: OwnedFd,
    /// Each peer's own descriptor for its segment.
    descriptors: Vec<i32>,
    /// Who each of the numbers that this process has handed out stands for, once it has been heard.
    callers: Vec<Option<Peer>>,
    /// Where any of the peers may run.
    processors: CpuSet,
}

impl Standalone {
    pub fn descriptor(&self, peer: Peer) -> i32 {
        self.descriptors[peer]
    }
}

impl Link {
    pub fn alone() -> io::Result<Self> {
        // SAFETY: only asks. Unlike the affinity, the answer is the same for all on this host.
        let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) };
        let processors = usize::try_from(processors).unwrap_or(1);
        let layout = Layout::new(Geometry::new(LEAST_PEERS.max(2 * processors)));
        let file = memfd_create("belay-fabric", MemfdFlags::CLOEXEC)?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        ftruncate(&file, layout.segment_bytes() as u64)?;

        let mut host = DefaultHasher::new();
        fs::read("/proc/sys/kernel/random/boot_id")?.hash(&mut host);
        fs::read_link("/proc/self/ns/pid")?.hash(&mut host);
        let mut link = Self::new(layout, 0, host.finish(), Vec::new());
        let descriptor = file.as_raw_fd();
        link.standalone = Some(Standalone {
            _segment: file,
            descriptors: Vec::new(),
            callers: vec![None; layout.geometry.peers],
            processors: CpuSet::new(),
        });
        link.attach(process::own_pid(), descriptor).map_err(io::Error::other)?;
        (process::own_pid(), process::now()).hash(&mut host);
        link.board(link.me).publish(process::introduce(host.finish()));
        Ok(link)
    }

    /// Maps the segment of a process, unless that has been done, and takes a number there.
    pub(super) fn attach(&mut self, pid: u32, descriptor: i32) -> Result<Peer, String> {
        if let Some(peer) = self.peer_numbered(pid) {
            return Ok(peer);
        }
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let segment = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .and_then(|file| map(&file, self.layout.segment_bytes()))
            .map_err(|error| {
                format!(
                    "cannot map a peer's shared memory, {path}: {error}\n\
                     hint: all ranks must run as one user, and see each other in /proc"
                )
            })?;
        let peer = self.contacts.len();
        self.contacts.push(Contact { number: pid, segment, ..Contact::default() });
        let (number, most) = (self.board(peer).take_number(), self.layout.geometry.peers);
        if peer.max(number as usize) >= most {
            self.contacts.pop();
            return Err(format!(
                "the provider alone connects at most {most} processes on this node\n\
                 hint: start fewer, or use `belay run`"
            ));
        }
        self.contacts[peer].knows_us_as = number;

        let alone = self.standalone.as_mut().expect("a job's segments are mapped at the start");
        alone.descriptors.push(descriptor);
        if let Ok(allowed) = sched_getaffinity(Pid::from_raw(pid.cast_signed())) {
            let allowed = (0..CpuSet::MAX_CPU).filter(|processor| allowed.is_set(*processor));
            allowed.for_each(|processor| alone.processors.set(processor));
        }
        idle::set_shares_cores((alone.processors.count() as usize) < self.contacts.len());
        let own_descriptor = alone.descriptors[self.me].cast_unsigned();
        let signature = u64::from(self.contacts[self.me].number) << 32 | u64::from(own_descriptor);
        self.store(self.layout.signature(segment, number as usize), signature);
        Ok(peer)
    }

    /// The process that writes under `number`, whose address MPI may not have yet.
    pub(super) fn attach_caller(&mut self, number: usize) -> Option<Peer> {
        if let known @ Some(_) = self.standalone.as_ref()?.callers[number] {
            return known;
        }
        let signature = self.load(self.layout.signature(self.segment(self.me), number));
        let pid = u32::try_from(signature >> 32).ok()?;
        let descriptor = i32::try_from(signature & u64::from(u32::MAX)).ok()?;
        let peer = self.attach(pid, descriptor);
        let peer = peer.inspect_err(|why| crate::complain(format_args!("{why}"))).ok();
        self.standalone.as_mut()?.callers[number] = peer;
        peer
    }
}

#[cfg(test)]
mod tests {
    use belay_protocol::Port;

    use super::*;

    #[test]
    fn a_peer_on_another_host_is_refused_with_a_remedy() {
        let mut link = Link::alone().unwrap();
        let port = Port { peer: link.me, endpoint: 3 };
        let mut name = link.name(port);
        assert_eq!(link.resolve(name), Ok(port));
        name.realm ^= 1;
        let why = link.resolve(name).unwrap_err();
        assert!(why.contains("another host") && why.contains("hint:"), "{why}");
    }
}
