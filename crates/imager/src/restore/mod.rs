//! Turns a waiting process into an imaged rank, by writing the restorer's program for it.

mod descriptors;
mod memory;
mod objects;
mod program;
mod vdso;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use belay_control::Problem;
use belay_control::parked::{BATCH, TakeoverStep};
use belay_control::rank::Reply;
use belay_image::process::{Process, Role, Segment};
use belay_image::{Contents, DATA_START, Image};
use belay_restorer::Failure;
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::FromBytes;

use self::program::Program;
use crate::peer::Peer;
use crate::proc::Proc;
use crate::{Staging, stamps};

/// An image whose pages have been checked, and where to read them.
pub struct Verified {
    contents: Contents,
    pages: File,
    pages_start: u64,
}

impl Verified {
    /// Prefers `staging`, which may still hold the pages and is quicker to fill than the page cache.
    pub fn new(image: Image, staging: Option<&mut Staging>) -> Result<Self, belay_image::Error> {
        if let Some(staging) = staging
            && staging.load(&image)
        {
            let pages = staging.as_fd().try_clone_to_owned()?.into();
            return Ok(Self { contents: image.contents, pages, pages_start: 0 });
        }
        image.verify()?;
        Ok(Self { contents: image.contents, pages: image.file, pages_start: DATA_START })
    }

    pub fn process(&self) -> &Process {
        &self.contents.process
    }

    /// Makes the shared memory again whose contents are in this image.
    pub fn make_segments(&self) -> io::Result<Vec<(Segment, File)>> {
        let kept = self.process().segments.iter();
        kept.map(|(segment, saved)| Ok((segment.clone(), objects::unnamed_file(self, saved)?)))
            .collect()
    }

    /// Whether `candidate` has the imaged program and arguments.
    pub fn resembles(&self, candidate: Proc) -> bool {
        candidate.link("exe").is_ok_and(|(path, _)| path == self.process().executable)
            && fs::read(candidate.path("cmdline"))
                .is_ok_and(|found| found == self.process().arguments)
    }

    /// Checks that the files whose pages the image leaves out are as they were.
    pub fn check_files(&self) -> Result<(), Problem> {
        for file in &self.process().files {
            let is_same = match file.stamp {
                Some(stamp) => stamps::matches(&file.path, stamp),
                None => fs::metadata(&file.path).map(|_| true),
            };
            let what = match is_same {
                Ok(true) => continue,
                Ok(false) => "has been replaced or changed since the checkpoint".to_owned(),
                Err(error) => format!("cannot be read: {error}"),
            };
            let cause = format!("it needs {}, which {what}", file.path.display());
            return Err(Problem::new(cause).hint(
                "put the file back as it was and run `belay resume`, or start over with \
                 `belay run --fresh`",
            ));
        }
        Ok(())
    }

    /// Restores the image into `target`, which waits on `connection`. Returns once the restorer
    /// has finished, or the process has gone. After an error it waits on until it is killed.
    pub fn restore(
        &self,
        connection: &OwnedFd,
        target: Proc,
        supply: &dyn Fn(Role) -> io::Result<OwnedFd>,
    ) -> io::Result<()> {
        let peer = Peer(connection.try_clone()?);
        peer.tell(&Reply::TakeOver, &[])?;
        peer.tell(&TakeoverStep::NameConnection, &[])?;
        let connection = peer.hear()?.0;
        let objects = objects::make(self, supply)?;
        let opens = hand_over(&peer, objects.opens.iter().flatten().map(AsFd::as_fd))?;
        let unnamed = hand_over(&peer, objects.unnamed.iter().map(AsFd::as_fd))?;
        let pages = hand_over(&peer, [self.pages.as_fd()])?[0];
        let mut opens = opens.into_iter();
        let opens = objects.opens.iter().map(|made| made.as_ref().and_then(|_| opens.next()));
        let held = descriptors::Held { connection, pages, unnamed, opens: opens.collect() };
        drop(objects);

        let present = target.regions()?;
        let address = memory::free_address(self.process(), &present);
        let mut program = Program::new(address, connection, target.descriptors()?);
        let held = descriptors::place(&mut program, self.process(), target, held);
        memory::replace(&mut program, self, target, &present, &held)?;
        descriptors::finish(&mut program, self.process(), &held);

        let bytes = program.assemble(self.process().entry);
        let mut file = File::from(memfd_create("belay-restorer", MemfdFlags::CLOEXEC)?);
        file.write_all(&bytes)?;
        peer.tell(&TakeoverStep::Run { address, length: bytes.len() as u64 }, &[file.as_fd()])?;
        let mut report = [0; size_of::<Failure>()];
        let count = rustix::io::retry_on_intr(|| rustix::io::read(&peer.0, &mut report))?;
        Failure::read_from_bytes(&report[..count])
            .map_or(Ok(()), |failure| Err(program.explain(failure)))
    }
}

/// Gives descriptors to the process, and returns their numbers there.
fn hand_over<'a>(
    peer: &Peer,
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> io::Result<Vec<i32>> {
    let mut numbers = Vec::new();
    for batch in descriptors.into_iter().collect::<Vec<_>>().chunks(BATCH) {
        peer.tell(&TakeoverStep::Keep, batch)?;
        numbers.extend(peer.hear::<Vec<i32>>()?.0);
    }
    Ok(numbers)
}
