//! The parked rank's side of its talk with the agent, which does all the planning.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use belay_control::parked::{BATCH, Instruction, Introduction, MESSAGE_BYTES, Piece};
use belay_control::rank::Request;
use belay_control::{Epoch, packet, staging};
use belay_fabric::{Owns, Wiring};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::parking;
use crate::{clocks, identity, link, wiring, x86_64};

/// The staging area stays mapped between snapshots: mapping it costs more than filling it.
static STAGING_IDENTITY: AtomicU64 = AtomicU64::new(0);
static STAGING_ADDRESS: AtomicUsize = AtomicUsize::new(0);
static STAGING_LENGTH: AtomicUsize = AtomicUsize::new(0);

/// Tells the agent that this epoch has no snapshot.
pub fn decline(epoch: Epoch, reason: &str) {
    // Without an agent nobody is waiting.
    let _ = link::call(Request::NotParked { epoch }).and_then(|agent| {
        packet::send(&agent, &mut [0; MESSAGE_BYTES], &reason, &[])?;
        // If the rank's exit overtook this news, the epoch would commit without the rank.
        packet::receive::<()>(&agent, &mut [0], drop)
    });
}

/// Follows the agent's instructions until it lets the rank go on, or hangs up.
pub fn be_imaged(epoch: Epoch, started: i64, provider_owns: Owns<'_>) {
    // The agent notices a broken conversation itself, and the rank is unharmed by one.
    let _ = converse(epoch, started, provider_owns);
    // Under `ulimit -v` the area would take the place of the program's next allocation.
    if getrlimit(Resource::As).current.is_some() {
        let _ = unmap();
    }
}

fn converse(epoch: Epoch, started: i64, provider_owns: Owns<'_>) -> io::Result<()> {
    let agent = link::call(Request::Parked { epoch })?;
    let mut buffer = [0; MESSAGE_BYTES];
    let introduction = Introduction {
        entry: (parking::revive as *const ()).addr() as u64,
        // SAFETY: asking for break zero changes nothing and returns the present one.
        heap_break: unsafe { x86_64::syscall(libc::SYS_brk, [0]) } as u64,
        believed_id: identity::process_id(),
        connection: agent.as_raw_fd(),
        parking_nanoseconds: (clocks::real(libc::CLOCK_MONOTONIC) - started) as u64,
    };
    packet::send(&agent, &mut buffer, &introduction, &[])?;
    loop {
        let mut attached = None;
        match packet::receive(&agent, &mut buffer, |descriptor| attached = Some(descriptor))? {
            Instruction::Lend(numbers) => {
                let numbers = numbers.map(|number| number.filter(|&it| !provider_owns(it)));
                let (mut lent, mut count) = ([agent.as_fd(); BATCH], 0);
                for number in numbers.into_iter().flatten() {
                    // SAFETY: the agent has seen it open, and no thread runs that could close it.
                    lent[count] = unsafe { BorrowedFd::borrow_raw(number) };
                    count += 1;
                }
                packet::send(&agent, &mut buffer, &numbers.map(|it| it.is_some()), &lent[..count])?;
            }
            Instruction::Map { identity, length } => {
                let is_mapped = attached.is_some_and(|area| map(&area, identity, length).is_ok());
                packet::send(&agent, &mut buffer, &is_mapped, &[])?;
            }
            Instruction::Copy(pieces) => pieces.iter().try_for_each(copy)?,
            Instruction::Confirm => packet::send(&agent, &mut buffer, &true, &[])?,
            Instruction::Resume => return Ok(()),
        }
    }
}

fn size(bytes: u64) -> rustix::io::Result<usize> {
    usize::try_from(bytes).map_err(|_| Errno::RANGE)
}

fn map(area: &OwnedFd, identity: u64, length: u64) -> rustix::io::Result<()> {
    let length = size(length)?;
    if (STAGING_IDENTITY.load(Relaxed), STAGING_LENGTH.load(Relaxed)) == (identity, length) {
        return Ok(());
    }
    unmap()?;
    STAGING_ADDRESS.store(staging::map(area, length)?.addr(), Relaxed);
    STAGING_LENGTH.store(length, Relaxed);
    STAGING_IDENTITY.store(identity, Relaxed);
    Ok(())
}

fn unmap() -> rustix::io::Result<()> {
    if let length @ 1.. = STAGING_LENGTH.swap(0, Relaxed) {
        // SAFETY: only `copy` uses this mapping.
        unsafe { rustix::mm::munmap(STAGING_ADDRESS.load(Relaxed) as _, length)? };
    }
    Ok(())
}

fn copy(piece: &Piece) -> rustix::io::Result<()> {
    let (offset, length) = (size(piece.offset)?, size(piece.length)?);
    if offset + length > STAGING_LENGTH.load(Relaxed) {
        return Err(Errno::RANGE);
    }
    if length > 0 {
        let to = STAGING_ADDRESS.load(Relaxed) + offset;
        // SAFETY: the agent names only readable pages, and the target was just checked.
        unsafe { x86_64::copy_pages(size(piece.address)?, to, length) };
    }
    Ok(())
}

/// Tells the agent that the rank is restored, and learns its place in the new incarnation.
pub fn rejoin() -> Wiring<'static> {
    STAGING_LENGTH.store(0, Relaxed);
    wiring::ask(true).unwrap_or_else(|_| link::die())
}
