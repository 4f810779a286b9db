//! Another process, as `/proc` shows it.
//!
//! Paths there are arbitrary bytes, and the memory map is read while a rank waits, so it is
//! parsed here rather than by a general library.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::{fs, io};

const DELETED: &[u8] = b" (deleted)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proc(pub i32);

/// One mapping. Its flags and `has_pages` are known only from [`Proc::detailed_regions`].
#[derive(Debug, Default)]
pub struct Region {
    pub addresses: Range<u64>,
    pub protection: i32,
    pub is_shared: bool,
    pub offset: u64,
    /// Device and inode.
    pub file: (u64, u64),
    pub name: OsString,
    pub is_deleted: bool,
    /// Whether any page of it is the process's own, in memory or in swap.
    pub has_pages: bool,
    flags: String,
}

impl Region {
    pub fn length(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// Takes a name from `VmFlags`.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|present| present == flag)
    }

    pub fn is_vdso(&self) -> bool {
        self.name == "[vdso]" || self.name.as_bytes().starts_with(b"[vvar")
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let (access, offset) = (field()?, hex(field()?)?);
        let (major, minor) = field()?.split_once(':')?;
        let device = libc::makedev(hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
        let inode = field()?.parse().ok()?;
        let name = unescape(fields.next().unwrap_or_default().trim_ascii_start());
        let (name, is_deleted) = split_deleted(OsStr::from_bytes(&name));
        let bits = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            protection: bits.iter().filter(|bit| access.contains(bit.0)).map(|bit| bit.1).sum(),
            is_shared: access.ends_with('s'),
            offset,
            file: (device, inode),
            name,
            is_deleted,
            ..Self::default()
        })
    }
}

/// The kernel writes a newline in a name as `\012`.
fn unescape(mut name: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(name.len());
    while let Some((&first, rest)) = name.split_first() {
        let (byte, rest) = name.strip_prefix(b"\\012").map_or((first, rest), |rest| (b'\n', rest));
        plain.push(byte);
        name = rest;
    }
    plain
}

fn split_deleted(name: &OsStr) -> (OsString, bool) {
    let kept = name.as_bytes().strip_suffix(DELETED);
    (OsString::from_vec(kept.unwrap_or(name.as_bytes()).to_vec()), kept.is_some())
}

fn parse_regions(text: &[u8]) -> io::Result<Vec<Region>> {
    let mut regions: Vec<Region> = Vec::new();
    for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        match regions.last_mut().filter(|_| line[0].is_ascii_uppercase()) {
            None => regions.push(Region::parse(line).ok_or(io::ErrorKind::InvalidData)?),
            Some(region) => {
                if let Some(flags) = line.strip_prefix(b"VmFlags:") {
                    region.flags = String::from_utf8_lossy(flags).into_owned();
                } else if [&b"Anonymous:"[..], b"Swap:"].iter().any(|key| line.starts_with(key)) {
                    region.has_pages |= !line.ends_with(b" 0 kB");
                }
            }
        }
    }
    Ok(regions)
}

/// The value on the line of `text` that starts with `key` and a colon.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// A [`field`] that counts kibibytes, in bytes.
pub fn bytes_field(text: &str, key: &str) -> Option<u64> {
    Some(field(text, key)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

impl Proc {
    pub fn path(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    pub fn text(self, entry: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.path(entry))?).into_owned())
    }

    /// Where a link such as `exe` points, and whether that has been deleted.
    pub fn link(self, entry: &str) -> io::Result<(OsString, bool)> {
        Ok(split_deleted(fs::read_link(self.path(entry))?.as_os_str()))
    }

    pub fn regions(self) -> io::Result<Vec<Region>> {
        parse_regions(&fs::read(self.path("maps"))?)
    }

    pub fn detailed_regions(self) -> io::Result<Vec<Region>> {
        parse_regions(&fs::read(self.path("smaps"))?)
    }

    fn numbered(self, directory: &str) -> io::Result<Vec<i32>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(self.path(directory))? {
            numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn descriptors(self) -> io::Result<Vec<i32>> {
        self.numbered("fd")
    }

    pub fn children(self) -> io::Result<Vec<Self>> {
        let mut children = Vec::new();
        for thread in self.numbered("task")? {
            // A thread may end between the two reads.
            let list = self.text(&format!("task/{thread}/children")).unwrap_or_default();
            children.extend(list.split_whitespace().filter_map(|pid| pid.parse().ok().map(Self)));
        }
        Ok(children)
    }

    /// Whether the process has gone or is going, which shows well before its parent is told.
    pub fn is_dying(self) -> bool {
        const EXITING: u64 = 4;
        const KILL_PENDING: u64 = 1 << (libc::SIGKILL - 1);
        let is_well =
            |[flags, pending]: [u64; 2]| flags & EXITING == 0 && pending & KILL_PENDING == 0;
        !self.statistics([9, 31]).is_ok_and(is_well)
    }

    /// Fields of `stat`, by their numbers in proc(5).
    pub fn statistics<const N: usize>(self, numbers: [usize; N]) -> io::Result<[u64; N]> {
        let text = self.text("stat")?;
        let fields: Vec<_> = text.rsplit(')').next().unwrap_or("").split_whitespace().collect();
        let mut values = [0; N];
        for (value, number) in values.iter_mut().zip(numbers) {
            let parsed = fields.get(number - 3).and_then(|field| field.parse().ok());
            *value = parsed.ok_or(io::ErrorKind::InvalidData)?;
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_spaces_newlines_and_any_bytes_are_read() {
        let text = b"1000-3000 r-xp 00002000 fe:01 77      /a b\\012\xff (deleted)\n\
            Anonymous:  0 kB\nSwap:  4 kB\nVmFlags: rd ex hg \n\
            4000-5000 rw-s 00000000 00:00 0 \nAnonymous:  0 kB\n";
        let [file, anonymous] = &parse_regions(text).unwrap()[..] else { panic!("two regions") };
        assert_eq!(file.name.as_bytes(), b"/a b\n\xff");
        assert_eq!((file.offset, file.protection), (0x2000, libc::PROT_READ | libc::PROT_EXEC));
        assert!(file.is_deleted && file.has_pages && file.has_flag("hg") && !file.has_flag("h"));
        assert!(anonymous.name.is_empty() && anonymous.is_shared && !anonymous.has_pages);
    }
}
