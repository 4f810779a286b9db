//! Changes which function a loaded library calls by a name.

use std::ffi::c_void;
use std::path::Path;
use std::{fs, io};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustix::mm::{MprotectFlags, mprotect};

/// Points the entries for `name` in the offset table of the library at `path` to `replacement`.
///
/// # Safety
/// `inside` is an address in that library, none of whose code is running. `replacement` has the
/// function's signature.
pub unsafe fn replace(
    path: &Path,
    inside: *const c_void,
    name: &str,
    replacement: *const (),
) -> io::Result<()> {
    let offsets = entries(&fs::read(path)?, name).filter(|offsets| !offsets.is_empty());
    let offsets =
        offsets.ok_or_else(|| io::Error::other(format!("it does not import `{name}`")))?;
    // SAFETY: `dladdr` fills in plain pointers. A relocation names an aligned word of the library's
    // data, which may have been made read-only since.
    unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(inside, &mut library) == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        for entry in offsets.into_iter().map(|offset| library.dli_fbase.add(offset)) {
            let page = entry.map_addr(|address| address & !(rustix::param::page_size() - 1));
            mprotect(page, 1, MprotectFlags::READ | MprotectFlags::WRITE)?;
            entry.cast::<*const ()>().write(replacement);
        }
    }
    Ok(())
}

fn entries(library: &[u8], name: &str) -> Option<Vec<usize>> {
    let library = ElfFile64::<LittleEndian>::parse(library).ok()?;
    let symbols = library.dynamic_symbol_table()?;
    let is_wanted = |target| match target {
        RelocationTarget::Symbol(index) => {
            symbols.symbol_by_index(index).is_ok_and(|symbol| symbol.name() == Ok(name))
        }
        _ => false,
    };
    let wanted = library.dynamic_relocations()?.filter(|(_, entry)| is_wanted(entry.target()));
    wanted.map(|(offset, _)| offset.try_into().ok()).collect()
}
