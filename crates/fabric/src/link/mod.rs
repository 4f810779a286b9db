//! The links: who the peers are, and where their segments lie or that they are behind sockets.

mod ancestry;
mod board;
mod chooser;
mod machine;
mod offload;
mod process;
mod standalone;
mod tcp;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use belay_protocol::{Address, Geometry, Layout, Peer, Port};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

pub use board::{Bell, Nap};
pub use offload::dock;
pub use process::now;
pub use tcp::{Change, Source};

use self::board::Board;
use crate::tables::Tables;
use crate::{Wiring, idle, settings};

pub struct Link {
    /// Where completions go.
    pub tables: Tables,
    pub sockets: tcp::Sockets,
    /// Set while the courier looks in by itself.
    pub has_called_courier: bool,
    layout: Layout,
    me: Peer,
    /// The same for all who can reach each other: a job's token, or a digest of the host.
    realm: u64,
    contacts: Vec<Contact>,
    /// Present when there is no job.
    standalone: Option<standalone::Standalone>,
    allows_direct_copy: bool,
    /// Absent if the user has chosen.
    chooser: Option<chooser::Chooser>,
    tracer: ancestry::Tracer,
}

/// What is known of a peer. None of it outlasts an incarnation.
#[derive(Clone, Copy, Default)]
struct Contact {
    /// What an endpoint's name calls it: its rank, or with no job its process id.
    number: u32,
    /// Then it has no segment here.
    is_remote: bool,
    segment: Address,
    /// The number under which it knows this process.
    knows_us_as: u32,
    is_admitted: bool,
    /// Until then its process id need not be checked again.
    trusted_until_ns: u64,
}

/// An endpoint's address, as MPI passes it round. In a job it stays true when the rank is restored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Name {
    pub realm: u64,
    pub number: u32,
    /// With no job, the owner's descriptor for its segment.
    descriptor: i32,
    pub endpoint: u32,
    version: u32,
}

/// Changes with the layout of the shared memory.
pub const PROTOCOL_VERSION: u32 = 3;

pub fn job_layout(ranks: u32) -> Layout {
    Layout::new(Geometry::new(ranks as usize))
}

impl Link {
    fn new(layout: Layout, me: Peer, realm: u64, contacts: Vec<Contact>) -> Self {
        Self {
            tables: Tables::default(),
            sockets: tcp::Sockets::new(contacts.len()),
            has_called_courier: false,
            layout,
            me,
            realm,
            contacts,
            standalone: None,
            allows_direct_copy: settings::allows_direct_copy(),
            chooser: settings::times_direct_copy().then(Default::default),
            tracer: ancestry::Tracer::default(),
        }
    }

    pub fn join(wiring: Wiring<'_>) -> io::Result<Self> {
        let contacts = vec![Contact::default(); wiring.placement.ranks as usize];
        let layout = job_layout(wiring.placement.ranks);
        let mut link = Self::new(layout, wiring.rank as usize, wiring.placement.token, contacts);
        link.rewire(wiring)?;
        Ok(link)
    }

    /// Moves to the shared memory of a new incarnation. The old mapping is not in an image, so it
    /// is not unmapped. Does not allocate.
    pub fn rewire(&mut self, wiring: Wiring<'_>) -> Result<(), Errno> {
        let Wiring { placement, rank, neighbours, shared_memory, line, .. } = wiring;
        if placement.ranks as usize != self.contacts.len() || !neighbours.contains(&rank) {
            return Err(Errno::INVAL);
        }
        let segment_bytes = self.layout.segment_bytes();
        let start = map(&shared_memory, segment_bytes * neighbours.len())?;
        for (number, contact) in (0..).zip(&mut self.contacts) {
            let shares = placement.shares_memory || number == rank;
            let place = neighbours.binary_search(&number).ok().filter(|_| shares);
            let segment = place.map_or(0, |place| start + place * segment_bytes);
            let is_remote = place.is_none();
            *contact =
                Contact { number, is_remote, segment, knows_us_as: rank, ..Contact::default() };
        }
        self.sockets.rewire(line)?;
        self.tracer = ancestry::Tracer::default();
        idle::set_shares_cores(placement.shares_cores);
        let place = u64::from(placement.incarnation) << 32 | u64::from(rank);
        self.board(self.me).publish(process::introduce(placement.token ^ place));
        Ok(())
    }

    pub fn me(&self) -> Peer {
        self.me
    }

    pub fn describe_me(&self) -> String {
        let kind = if self.standalone.is_some() { "process" } else { "rank" };
        format!("{kind} {}", self.contacts[self.me].number)
    }

    pub fn geometry(&self) -> Geometry {
        self.layout.geometry
    }

    pub fn name(&self, Port { peer, endpoint }: Port) -> Name {
        Name {
            realm: self.realm,
            number: self.contacts[peer].number,
            descriptor: self.standalone.as_ref().map_or(-1, |alone| alone.descriptor(peer)),
            endpoint: endpoint.into(),
            version: PROTOCOL_VERSION,
        }
    }

    /// The peer whose names bear `number`.
    pub fn peer_numbered(&self, number: u32) -> Option<Peer> {
        match self.standalone {
            Some(_) => self.contacts.iter().position(|contact| contact.number == number),
            None => Some(number as usize).filter(|rank| *rank < self.contacts.len()),
        }
    }

    /// Finds the endpoint that `name` stands for, or says why it cannot be reached.
    pub fn resolve(&mut self, name: Name) -> Result<Port, String> {
        let endpoint =
            u8::try_from(name.endpoint).ok().filter(|_| name.version == PROTOCOL_VERSION);
        let endpoint = endpoint.ok_or(
            "a peer's address is not from this version of the provider\n\
             hint: give every rank the same `belay env`",
        )?;
        let peer = match (&self.standalone, name.realm == self.realm) {
            (Some(_), true) => self.attach(name.number, name.descriptor)?,
            (Some(_), false) => Err("a peer is on another host or in another container, and the \
                provider alone works on one node only\n\
                hint: place all ranks on one node, or run without `belay env`")?,
            (None, true) if let Some(peer) = self.peer_numbered(name.number) => peer,
            (None, _) => Err("a peer is not a rank of this job, and Belay cannot connect jobs\n\
                hint: start all the ranks with one `belay run`")?,
        };
        Ok(Port { peer, endpoint })
    }

    pub fn announce_sleep(&mut self, for_acknowledgements: bool, longest: Duration) -> Nap {
        self.board(self.me).announce_sleep(for_acknowledgements, longest)
    }

    pub fn wake_own_threads(&mut self) {
        self.board(self.me).wake(belay_protocol::News::Frames);
    }

    pub fn bell(&self) -> Bell {
        Bell(self.contacts[self.me].segment)
    }

    #[inline]
    fn board(&self, peer: Peer) -> Board<'_> {
        // SAFETY: segments stay mapped until a restore, which needs the link mutably.
        unsafe { Board::at(self.contacts[peer].segment) }
    }
}

/// Maps shared memory for good.
fn map(file: &impl AsFd, bytes: usize) -> Result<Address, Errno> {
    if u64::try_from(rustix::fs::fstat(file)?.st_size) != Ok(bytes as u64) {
        return Err(Errno::INVAL);
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a free range, and the advice is for that range.
    unsafe {
        let start = mm::mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0)?;
        // A core dump would fill in all the untouched rings, and a child has no use for them.
        mm::madvise(start, bytes, Advice::LinuxDontDump)?;
        mm::madvise(start, bytes, Advice::LinuxDontFork)?;
        Ok(start.expose_provenance())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addresses::AddressVector;
    use crate::node::Node;

    fn heap_bytes() -> usize {
        // SAFETY: only asks.
        let heap = unsafe { libc::mallinfo2() };
        heap.uordblks + heap.hblkhd
    }

    /// With the two address vectors that Open MPI has.
    #[test]
    fn an_idle_peer_takes_well_under_256_bytes() {
        const RANKS: u32 = 100_000;
        let before = heap_bytes();
        let contacts = vec![Contact::default(); RANKS as usize];
        let mut node = Node::new(Link::new(job_layout(RANKS), 0, 0, contacts), None);
        for _ in 0..2 {
            let mut vector = AddressVector::default();
            for peer in 0..RANKS as usize {
                assert_eq!(vector.insert(Port { peer, endpoint: 2 }), peer as u64);
            }
            node.link.tables.address_vectors.push(vector);
        }
        let bytes_a_peer = (heap_bytes() - before) / RANKS as usize;
        assert!((64..=144).contains(&bytes_a_peer), "{bytes_a_peer}");
    }
}
