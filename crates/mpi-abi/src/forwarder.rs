//! A shared library that holds nothing, and only needs another one by its full path.
//!
//! It offers that library under a second name. A symbolic link would not do: the loader takes
//! `$ORIGIN` from the link, so the library's own dependencies would have to be offered too, and
//! would then be forced on every process of the job.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::pod::{bytes_of, bytes_of_slice};
use object::{I64, LittleEndian as LE, U16, U32, U64};

const HEADER_BYTES: u16 = 64;
const SEGMENT_BYTES: u16 = 56;
const SEGMENTS: u16 = 3;
const DYNAMIC_BYTES: u64 = 7 * size_of::<Dyn64<LE>>() as u64;
const SYMBOL_BYTES: u64 = size_of::<Sym64<LE>>() as u64;

/// The whole file: headers, the dynamic section, the null symbol, and the names.
pub fn forwarder(name: &str, target: &Path) -> Vec<u8> {
    let target = target.as_os_str().as_bytes();
    let names = [b"\0", target, b"\0", name.as_bytes(), b"\0"].concat();
    let dynamic_at = u64::from(HEADER_BYTES + SEGMENTS * SEGMENT_BYTES);
    let symbols_at = dynamic_at + DYNAMIC_BYTES;
    let names_at = symbols_at + SYMBOL_BYTES;

    let header = FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_SYSV,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_DYN),
        e_machine: U16::new(LE, crate::elf::MACHINE),
        e_version: U32::new(LE, 1),
        e_entry: U64::default(),
        e_phoff: U64::new(LE, HEADER_BYTES.into()),
        e_shoff: U64::default(),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, HEADER_BYTES),
        e_phentsize: U16::new(LE, SEGMENT_BYTES),
        e_phnum: U16::new(LE, SEGMENTS),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    };
    let segment = |kind, start: u64, bytes: u64, alignment: u64| ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, elf::PF_R | elf::PF_W),
        p_offset: U64::new(LE, start),
        p_vaddr: U64::new(LE, start),
        p_paddr: U64::new(LE, start),
        p_filesz: U64::new(LE, bytes),
        p_memsz: U64::new(LE, bytes),
        p_align: U64::new(LE, alignment),
    };
    let segments = [
        segment(elf::PT_LOAD, 0, names_at + names.len() as u64, 4096),
        segment(elf::PT_DYNAMIC, dynamic_at, DYNAMIC_BYTES, 8),
        // Without it the loader would make the stack executable.
        segment(elf::PT_GNU_STACK, 0, 0, 16),
    ];
    let dynamic = [
        (elf::DT_NEEDED, 1),
        // So that, once preloaded, it is taken for the library of that name.
        (elf::DT_SONAME, target.len() as u64 + 2),
        (elf::DT_STRTAB, names_at),
        (elf::DT_STRSZ, names.len() as u64),
        (elf::DT_SYMTAB, symbols_at),
        (elf::DT_SYMENT, SYMBOL_BYTES),
        (elf::DT_NULL, 0),
    ]
    .map(|(tag, value)| Dyn64 { d_tag: I64::new(LE, tag), d_val: U64::new(LE, value) });
    let symbol = Sym64::<LE>::default();
    [
        bytes_of(&header),
        bytes_of_slice(&segments),
        bytes_of_slice(&dynamic),
        bytes_of(&symbol),
        &names,
    ]
    .concat()
}
