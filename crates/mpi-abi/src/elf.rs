//! What an ELF file says about how it is loaded. Reads only the parts that it needs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache, elf};

type Header = elf::FileHeader64<LE>;

#[cfg(target_arch = "x86_64")]
pub const MACHINE: elf::Machine = elf::EM_X86_64;

/// A 64-bit ELF file for this processor.
pub struct Elf {
    file: File,
    /// The dynamic loader; a static program and a library have none.
    pub interpreter: Option<PathBuf>,
    pub needed: Vec<String>,
    pub runpath: Vec<PathBuf>,
    /// Each dynamic symbol, with its offset in the file if it is defined here.
    symbols: HashMap<Vec<u8>, Option<u64>>,
}

impl Elf {
    /// `None` for any other kind of file.
    pub fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let data = &ReadCache::new(file.try_clone().ok()?);
        let header = Header::parse(data).ok()?;
        if header.e_machine(LE) != MACHINE {
            return None;
        }
        let mut segments = header.program_headers(LE, data).ok()?.iter();
        let interpreter = segments.find_map(|segment| segment.interpreter(LE, data).ok()?);
        let mut this = Self {
            file,
            interpreter: interpreter.map(|name| OsStr::from_bytes(name).into()),
            needed: Vec::new(),
            runpath: Vec::new(),
            symbols: HashMap::new(),
        };

        let sections = header.sections(LE, data).ok()?;
        let Some((entries, names)) = sections.dynamic(LE, data).ok()? else { return Some(this) };
        let names = sections.section(names).ok()?.data(LE, data).ok()?;
        let name_at = |offset| name_in(names, offset);
        let origin = path.canonicalize().ok()?.parent()?.to_string_lossy().into_owned();
        for entry in entries {
            let text = || name_at(entry.d_val(LE)).map(String::from_utf8_lossy);
            match entry.d_tag(LE) {
                elf::DT_NEEDED => this.needed.push(text()?.into_owned()),
                elf::DT_RPATH | elf::DT_RUNPATH => this.runpath = directories(&text()?, &origin),
                _ => {}
            }
        }
        for symbol in sections.symbols(LE, data, elf::SHT_DYNSYM).ok()?.iter() {
            let offset = symbol.st_shndx(LE).index().and_then(|index| {
                let section = sections.section(object::SectionIndex(index.into())).ok()?;
                let within = symbol.st_value(LE).wrapping_sub(section.sh_addr(LE));
                Some(section.sh_offset(LE).wrapping_add(within))
            });
            this.symbols.insert(name_at(symbol.st_name(LE).into())?.to_vec(), offset);
        }
        Some(this)
    }

    pub fn exports(&self, symbol: &str) -> bool {
        matches!(self.symbols.get(symbol.as_bytes()), Some(Some(_)))
    }

    pub fn imports(&self, symbol: &str) -> bool {
        matches!(self.symbols.get(symbol.as_bytes()), Some(None))
    }

    /// Whether it defines `symbol`, exported or not, as far as stripping has left a trace of that.
    pub fn contains(&self, symbol: &str) -> bool {
        let in_full_table =
            || {
                let data = &ReadCache::new(self.file.try_clone().ok()?);
                let sections = Header::parse(data).ok()?.sections(LE, data).ok()?;
                let table = sections.symbols(LE, data, elf::SHT_SYMTAB).ok()?;
                let names = sections.section(table.string_section()).ok()?.data(LE, data).ok()?;
                let mut defined = table.iter().filter(|entry| !entry.is_undefined(LE));
                Some(defined.any(|entry| {
                    name_in(names, entry.st_name(LE).into()) == Some(symbol.as_bytes())
                }))
            };
        self.exports(symbol) || in_full_table() == Some(true)
    }

    /// Whether it needs some version of `library`, given as `libfabric.so`.
    pub fn needs(&self, library: &str) -> bool {
        self.needed.iter().any(|name| name.starts_with(library))
    }

    /// The read-only data, which holds the strings.
    pub fn constants(&self) -> Option<Vec<u8>> {
        let data = &ReadCache::new(self.file.try_clone().ok()?);
        let sections = Header::parse(data).ok()?.sections(LE, data).ok()?;
        let (offset, length) = sections.section_by_name(LE, b".rodata")?.1.file_range(LE)?;
        let mut bytes =
            vec![0; usize::try_from(length.min(self.file.metadata().ok()?.len())).ok()?];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }

    /// The start of an exported character array.
    pub fn exported_text(&self, symbol: &str) -> Option<String> {
        let mut bytes = [0; 32];
        self.file.read_at(&mut bytes, (*self.symbols.get(symbol.as_bytes())?)?).ok()?;
        String::from_utf8(bytes.split(|&byte| byte == 0).next()?.to_vec()).ok()
    }
}

fn name_in(names: &[u8], offset: u64) -> Option<&[u8]> {
    names.get(usize::try_from(offset).ok()?..)?.split(|&byte| byte == 0).next()
}

fn directories(list: &str, origin: &str) -> Vec<PathBuf> {
    let list = list.replace("${ORIGIN}", origin).replace("$ORIGIN", origin);
    list.split(':').map(PathBuf::from).collect()
}
