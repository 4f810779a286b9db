//! The vdso, into which glibc keeps pointers.
//!
//! Its code finds its data pages by their distance, so all its parts move by one offset. The old
//! and new places may overlap, so they go by way of a shelter beside the restorer.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use belay_image::process::Vdso;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol, SymbolKind};

use super::program::{Program, word};
use crate::proc::{Proc, Region};
use crate::size;

/// The running kernel's vdso, at the shelter.
pub struct Sheltered {
    address: u64,
    vdso: Vdso,
}

fn move_parts(program: &mut Program, parts: &mut [(OsString, Range<u64>)], to: u64) {
    program.in_order_to("move the vdso");
    let from = parts.first().map_or(0, |part| part.1.start);
    for (_, range) in parts {
        let (length, target) = (range.end - range.start, to + (range.start - from));
        let flags = word(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        program.call(libc::SYS_mremap, [range.start, length, length, flags, target], target);
        *range = target..target + length;
    }
}

fn code_start(vdso: &Vdso) -> Option<u64> {
    vdso.parts.iter().find(|part| part.0 == "[vdso]").map(|part| part.1.start)
}

fn shape(vdso: &Vdso) -> impl Iterator<Item = (&OsString, u64, u64)> {
    let first = vdso.parts.first().map_or(0, |part| part.1.start);
    vdso.parts.iter().map(move |(name, range)| (name, range.start - first, range.end - first))
}

pub fn shelter(
    program: &mut Program,
    target: Proc,
    present: &[Region],
    address: u64,
) -> io::Result<Sheltered> {
    let mut vdso = Vdso::default();
    for region in present.iter().filter(|region| region.is_vdso()) {
        vdso.parts.push((region.name.clone(), region.addresses.clone()));
        if region.name == "[vdso]" {
            vdso.code = vec![0; size(region.length())];
            File::open(target.path("mem"))?
                .read_exact_at(&mut vdso.code, region.addresses.start)?;
        }
    }
    move_parts(program, &mut vdso.parts, address);
    Ok(Sheltered { address, vdso })
}

impl Sheltered {
    pub fn end(&self) -> u64 {
        self.vdso.parts.last().map_or(self.address, |part| part.1.end)
    }

    /// Makes the image's pointers good again.
    pub fn settle(mut self, program: &mut Program, old: &Vdso) -> io::Result<()> {
        let Some(old_start) = code_start(old) else { return Ok(()) };
        if self.vdso.code == old.code && shape(&self.vdso).eq(shape(old)) {
            move_parts(program, &mut self.vdso.parts, old.parts[0].1.start);
            return Ok(());
        }
        // Another kernel: its vdso stays here, and a copy of the old one passes calls on.
        let new_start =
            code_start(&self.vdso).ok_or(io::Error::other("this kernel has no vdso"))?;
        let code = forwarding(&old.code, &self.vdso.code, new_start).map_err(io::Error::other)?;
        program.in_order_to("stand in for the old kernel's vdso");
        let both = word(libc::PROT_READ | libc::PROT_WRITE);
        let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        // Zeros where the data was, for a thread that is parked inside the old code.
        for (_, range) in &old.parts {
            let arguments = [range.start, range.end - range.start, both, flags, word(-1), 0];
            program.call(libc::SYS_mmap, arguments, range.start);
        }
        let length = code.len() as u64;
        program.copy(&code, old_start);
        let executable = word(libc::PROT_READ | libc::PROT_EXEC);
        program.call(libc::SYS_mprotect, [old_start, length, executable], 0);
        Ok(())
    }
}

/// `old` with each function replaced by a jump to its namesake in `new`, which is at `new_start`.
fn forwarding(old: &[u8], new: &[u8], new_start: u64) -> object::Result<Vec<u8>> {
    let (before, after) =
        (ElfFile64::<LittleEndian>::parse(old)?, ElfFile64::<LittleEndian>::parse(new)?);
    let mut code = old.to_vec();
    for function in before.dynamic_symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let namesake = after.dynamic_symbols().find(|symbol| symbol.name() == function.name());
        let jump = namesake.map_or(belay_restorer::NOT_IMPLEMENTED, |namesake| {
            belay_restorer::jump_to(new_start + namesake.address())
        });
        code[size(function.address())..][..jump.len()].copy_from_slice(&jump);
    }
    Ok(code)
}
