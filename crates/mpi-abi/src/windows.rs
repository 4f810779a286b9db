//! Shared windows: which programs make them, and how the MPIs do.

use std::fs::File;
use std::path::Path;

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache, elf};

/// What an MPI gets on top of its [other settings](crate::settings), once it knows its neighbours.
pub const SETTINGS: [(&str, &str); 6] = [
    ("MPIR_CVAR_NOLOCAL", "0"),
    // Both reach a neighbour by the process id that it had before a restore.
    ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
    ("MPIR_CVAR_CH4_XPMEM_ENABLE", "0"),
    // Files elsewhere would not be known for segments.
    ("OMPI_MCA_osc_sm_backing_directory", "/dev/shm"),
    ("OMPI_MCA_osc_rdma_backing_directory", "/dev/shm"),
    ("OMPI_MCA_shmem_mmap_relocate_backing_file", "0"),
];

/// Whether an MPI makes a file at `path` only to share memory through it.
pub fn is_segment(path: &[u8]) -> bool {
    const PREFIXES: [&str; 6] =
        ["Intel_MPI_", "osc_sm.", "osc_rdma.", "mpich_shar_", "mpich_shm_", "mpich_vci_"];
    let name = path.strip_prefix(b"/dev/shm/").unwrap_or_default();
    PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Whether a program or library calls `MPI_Win_allocate_shared`, by any of its C and Fortran names.
/// A binding or a profiling tool, which only passes the call on, defines one of those names too.
pub(crate) fn are_made_by(path: &Path) -> bool {
    const NAME: &[u8] = b"mpi_win_allocate_shared";
    let examine = || {
        let data = &ReadCache::new(File::open(path).ok()?);
        let sections = elf::FileHeader64::<LE>::parse(data).ok()?.sections(LE, data).ok()?;
        let symbols = sections.symbols(LE, data, elf::SHT_DYNSYM).ok()?;
        let names = sections.section(symbols.string_section()).ok()?.data(LE, data).ok()?;
        let mut spellings = symbols.iter().filter(|symbol| {
            let name = names.get(symbol.st_name(LE) as usize..).and_then(|it| it.get(..NAME.len()));
            name.is_some_and(|name| name.eq_ignore_ascii_case(NAME))
        });
        Some(spellings.clone().next().is_some() && spellings.all(|it| it.is_undefined(LE)))
    };
    examine().unwrap_or(false)
}
