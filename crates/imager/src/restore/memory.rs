//! The restorer's steps that replace the address space.

use std::io;
use std::ops::Range;

use belay_image::process::{Backing, Extent, Mapping, Process};
use rustix::fs::OFlags;
use zerocopy::IntoBytes;

use super::descriptors::Held;
use super::program::{Program, RESERVED_BYTES, word};
use super::{Verified, vdso};
use crate::HUGE_PAGE_BYTES;
use crate::proc::{Proc, Region};

/// The end of the addresses that the kernel gives out unasked.
const ADDRESS_LIMIT: u64 = 0x7fff_ffff_f000;
/// One `pread` moves less than 2 GiB.
const READ_BYTES: u64 = 1 << 30;
const MADV_GUARD_INSTALL: u64 = 102;

/// The middle of the widest gap that the old and the new address space have in common.
pub fn free_address(process: &Process, present: &[Region]) -> u64 {
    let mut used: Vec<&Range<u64>> = (process.mappings.iter().map(|mapping| &mapping.addresses))
        .chain(process.vdso.parts.iter().map(|part| &part.1))
        .chain(present.iter().map(|region| &region.addresses))
        .filter(|range| range.end <= ADDRESS_LIMIT)
        .collect();
    used.sort_by_key(|range| range.start);
    let (mut widest, mut end) = (0..0, 0);
    for range in used {
        if range.start.saturating_sub(end) > widest.end - widest.start {
            widest = end..range.start;
        }
        end = end.max(range.end);
    }
    widest.start.midpoint(widest.end).next_multiple_of(HUGE_PAGE_BYTES)
}

pub fn replace(
    program: &mut Program,
    image: &Verified,
    target: Proc,
    present: &[Region],
    held: &Held,
) -> io::Result<()> {
    let process = image.process();
    let shelter = program.address + RESERVED_BYTES;
    let sheltered = vdso::shelter(program, target, present, shelter)?;
    program.in_order_to("unmap the new process");
    program.call(libc::SYS_munmap, [0, program.address], 0);
    program.call(libc::SYS_munmap, [sheltered.end(), ADDRESS_LIMIT - sheltered.end()], 0);
    sheltered.settle(program, &process.vdso)?;

    for mapping in &process.mappings {
        map(program, image, mapping, held);
    }

    program.in_order_to("move the heap (the kernel needs CONFIG_CHECKPOINT_RESTORE)");
    let vector = program.data(&process.auxiliary_vector);
    // A `struct prctl_mm_map`, ending with the vector's length and -1 for "the same executable".
    let ending = [vector, process.auxiliary_vector.len() as u64 | u64::from(u32::MAX) << 32];
    let request = [process.landmarks.as_bytes(), ending.as_bytes()].concat();
    let (address, length) = (program.data(&request), request.len() as u64);
    let [option, part] = [libc::PR_SET_MM, libc::PR_SET_MM_MAP].map(word);
    program.call(libc::SYS_prctl, [option, part, address, length], 0);
    Ok(())
}

fn map(program: &mut Program, image: &Verified, mapping: &Mapping, held: &Held) {
    let (start, length) =
        (mapping.addresses.start, mapping.addresses.end - mapping.addresses.start);
    let (flags, descriptor, offset) = match mapping.backing {
        Backing::Anonymous => (libc::MAP_ANONYMOUS, -1, 0),
        Backing::Unnamed { index, offset } => (0, held.unnamed[index], offset),
        Backing::File { index, offset, is_writable } => {
            let access = if is_writable { OFlags::RDWR } else { OFlags::RDONLY };
            (0, program.open(&image.process().files[index].path, access.bits()), offset)
        }
    };
    program.in_order_to(format!("map {length} bytes at {start:#x}"));
    let filling = if mapping.saved.is_empty() { 0 } else { libc::PROT_READ | libc::PROT_WRITE };
    let protection = if filling == 0 { mapping.protection } else { filling };
    let [how, flags, file] =
        [protection, flags | mapping.flags | libc::MAP_FIXED, descriptor].map(word);
    program.call(libc::SYS_mmap, [start, length, how, flags, file, offset], start);
    if matches!(mapping.backing, Backing::File { .. }) {
        program.close(descriptor);
    }

    let is_anonymous = mapping.backing == Backing::Anonymous;
    let zeros = if is_anonymous { &image.contents.zeros[..] } else { &[] };
    let extents: Vec<_> = mapping.saved.iter().flat_map(|extent| without(*extent, zeros)).collect();
    for &advice in &mapping.advice {
        program.attempt(libc::SYS_madvise, [start, length, word(advice)]);
    }
    for extent in extents {
        if is_anonymous {
            // One call is cheaper than a fault a page. Forcing huge pages would be cheaper still on
            // some machines, but small ones reuse what the dead rank has just freed, and a virtual
            // machine takes far longer to get untouched memory from its host.
            let populate = word(libc::MADV_POPULATE_WRITE);
            program.attempt(libc::SYS_madvise, [extent.position, extent.length, populate]);
        }
        for done in (0..extent.length).step_by(crate::size(READ_BYTES)) {
            let count = READ_BYTES.min(extent.length - done);
            let (to, from) = (extent.position + done, image.pages_start + extent.offset + done);
            program.call(libc::SYS_pread64, [word(held.pages), to, count, from], count);
        }
    }
    for guard in &mapping.guards {
        program
            .attempt(libc::SYS_madvise, [guard.start, guard.end - guard.start, MADV_GUARD_INSTALL]);
    }
    if protection != mapping.protection {
        program.call(libc::SYS_mprotect, [start, length, word(mapping.protection)], 0);
    }
    if mapping.is_locked {
        program.attempt(libc::SYS_mlock2, [start, length, libc::MLOCK_ONFAULT.into()]);
    }
}

/// The parts of `extent` outside `zeros`, which fresh memory holds already.
fn without(extent: Extent, zeros: &[Range<u64>]) -> Vec<Extent> {
    let (mut parts, mut next, end) = (Vec::new(), extent.offset, extent.offset + extent.length);
    let mut keep = |from: u64, to: u64| {
        if from < to {
            let position = extent.position + (from - extent.offset);
            parts.push(Extent { position, length: to - from, offset: from });
        }
    };
    let first = zeros.partition_point(|run| run.end <= extent.offset);
    for run in zeros[first..].iter().take_while(|run| run.start < end) {
        keep(next, run.start);
        next = run.end;
    }
    keep(next, end);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_are_cut_out_of_an_extent() {
        let extent = |position, length, offset| Extent { position, length, offset };
        let whole = extent(1000, 100, 50);
        assert_eq!(without(whole, &[0..50, 150..160]), [whole]);
        assert_eq!(without(whole, &[0..10, 20..200]), []);
        assert_eq!(
            without(whole, &[40..60, 70..80, 140..170]),
            [extent(1010, 10, 60), extent(1030, 60, 80)]
        );
    }
}
