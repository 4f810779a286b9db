//! Decides, for each mapping, how to make it again and which of its pages to save.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use belay_image::PAGE_BYTES;
use belay_image::process::{Backing, MappedFile, Mapping};
use zerocopy::IntoBytes;

use super::data::Source;
use super::{Claim, Description, Refusal};
use crate::proc::Region;
use crate::{size, stamps};

// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
const GUARD: u64 = 1 << 58;

const ADVICE: [(&str, i32); 8] = [
    ("hg", libc::MADV_HUGEPAGE),
    ("nh", libc::MADV_NOHUGEPAGE),
    ("dc", libc::MADV_DONTFORK),
    ("wf", libc::MADV_WIPEONFORK),
    ("dd", libc::MADV_DONTDUMP),
    ("mg", libc::MADV_MERGEABLE),
    ("sr", libc::MADV_SEQUENTIAL),
    ("rr", libc::MADV_RANDOM),
];

const FLAGS: [(&str, i32); 2] = [("gd", libc::MAP_GROWSDOWN), ("nr", libc::MAP_NORESERVE)];

impl Description<'_> {
    pub(super) fn add_memory(&mut self) -> Result<(), Refusal> {
        let pagemap = File::open(self.rank.process.path("pagemap"))?;
        let mut files = HashMap::new();
        for region in self.rank.process.detailed_regions()? {
            if region.is_vdso() {
                self.add_vdso(region)?;
            } else if !self.surroundings.is_ours(&region.name)
                && !["[vsyscall]", "[uprobes]"].iter().any(|name| region.name == *name)
            {
                let mapping = self.describe_region(&region, &pagemap, &mut files)?;
                self.process.mappings.push(mapping);
            }
        }
        Ok(())
    }

    fn add_vdso(&mut self, region: Region) -> io::Result<()> {
        let vdso = &mut self.process.vdso;
        if region.name == "[vdso]" {
            vdso.code = vec![0; size(region.length())];
            self.data.memory.read_exact_at(&mut vdso.code, region.addresses.start)?;
        }
        vdso.parts.push((region.name, region.addresses));
        Ok(())
    }

    fn describe_region(
        &mut self,
        region: &Region,
        pagemap: &File,
        files: &mut HashMap<OsString, (usize, fs::Metadata)>,
    ) -> Result<Mapping, Refusal> {
        let selected = |table: &'static [(&str, i32)]| {
            table.iter().filter(|entry| region.has_flag(entry.0)).map(|entry| entry.1)
        };
        let sharing = if region.is_shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
        let mut mapping = Mapping {
            addresses: region.addresses.clone(),
            protection: region.protection,
            flags: sharing | selected(&FLAGS).sum::<i32>(),
            backing: Backing::Anonymous,
            advice: selected(&ADVICE).collect(),
            is_locked: region.has_flag("lo"),
            saved: Vec::new(),
            guards: Vec::new(),
        };
        let name = region.name.as_bytes();
        let start = region.addresses.start;
        if !region.is_shared && (region.file.1 == 0 || name == b"/dev/zero") {
            self.save_own_pages(region, pagemap, &mut mapping)?;
        } else if region.has_flag("io") || region.has_flag("pf") || name.starts_with(b"anon_inode:")
        {
            return Err(device(region));
        } else if region.is_deleted
            || name.starts_with(b"[")
            || self.surroundings.is_fleeting(&region.name)
        {
            let readable = start..start + self.length_within_file(region);
            if region.is_shared {
                let index = self.unnamed.add_mapping(region, readable);
                mapping.backing = Backing::Unnamed { index, offset: region.offset };
            } else {
                mapping.saved.push(self.data.add(Source::Kernel, readable, start));
            }
        } else {
            if !files.contains_key(&region.name) {
                let found = fs::metadata(&region.name).map_err(|error| {
                    io::Error::other(format!("it maps {}: {error}", region.name.display()))
                })?;
                self.assumptions.named.push((region.name.clone().into(), found.ino()));
                files.insert(region.name.clone(), (self.process.files.len(), found));
                self.process.files.push(MappedFile { path: region.name.clone(), stamp: None });
            }
            let (index, file) = &files[&region.name];
            if !file.is_file() {
                return Err(device(region));
            }
            let is_writable = region.has_flag("sh");
            mapping.backing = Backing::File { index: *index, offset: region.offset, is_writable };
            if !region.is_shared {
                self.process.files[*index].stamp = Some(stamps::of(file));
                self.save_own_pages(region, pagemap, &mut mapping)?;
            } else if region.protection & libc::PROT_WRITE != 0 {
                // Stores to a mapping pass the journal by.
                let length = file.len().saturating_sub(region.offset).min(region.length());
                mapping.saved.push(self.data.add(Source::Kernel, start..start + length, start));
                self.assumptions.private.push(Claim {
                    name: region.name.clone().into(),
                    file: region.file,
                    bytes: region.offset..region.offset + length,
                    is_writable,
                });
            }
        }
        Ok(mapping)
    }

    /// How much of a mapping lies before the end of its file, which cannot be asked for its size.
    fn length_within_file(&self, region: &Region) -> u64 {
        let is_readable = |page: u64| {
            self.data.memory.read_at(&mut [0], region.addresses.start + page * PAGE_BYTES).is_ok()
        };
        let (mut readable, mut beyond) = (0, region.length() / PAGE_BYTES);
        while readable < beyond {
            let middle = (readable + beyond) / 2;
            if is_readable(middle) { readable = middle + 1 } else { beyond = middle }
        }
        readable * PAGE_BYTES
    }

    /// Saves the pages of a private mapping that neither its file nor fresh memory would give.
    fn save_own_pages(
        &mut self,
        region: &Region,
        pagemap: &File,
        mapping: &mut Mapping,
    ) -> io::Result<()> {
        const ENTRIES: u64 = 1 << 15;
        if !region.has_pages && !region.has_flag("gu") {
            return Ok(());
        }
        let (first, end) = (region.addresses.start / PAGE_BYTES, region.addresses.end / PAGE_BYTES);
        let mut entries = vec![0_u64; size(ENTRIES.min(end - first))];
        let mut own = Vec::new();
        for batch in (first..end).step_by(size(ENTRIES)) {
            let entries = &mut entries[..size(ENTRIES.min(end - batch))];
            pagemap.read_exact_at(entries.as_mut_bytes(), batch * 8)?;
            for (page, &entry) in (batch..).zip(&*entries) {
                if entry & GUARD != 0 {
                    add_page(&mut mapping.guards, page);
                } else if entry & (PRESENT | SWAPPED) != 0 && entry & FROM_FILE == 0 {
                    add_page(&mut own, page);
                }
            }
        }
        let is_readable = region.protection & libc::PROT_READ != 0;
        let source = if is_readable { Source::Rank } else { Source::Kernel };
        for run in own {
            mapping.saved.push(self.data.add(source.clone(), run.clone(), run.start));
        }
        Ok(())
    }
}

fn add_page(runs: &mut Vec<Range<u64>>, page: u64) {
    let address = page * PAGE_BYTES;
    match runs.last_mut() {
        Some(run) if run.end == address => run.end += PAGE_BYTES,
        _ => runs.push(address..address + PAGE_BYTES),
    }
}

fn device(region: &Region) -> Refusal {
    Refusal::lasting(
        format!("it maps {}, whose state is in a device or the kernel", region.name.display()),
        "run the program without GPUs, io_uring or other devices that it maps",
    )
}
