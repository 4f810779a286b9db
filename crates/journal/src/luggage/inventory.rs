//! The stored list of one node's files.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use belay_control::Rank;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{At, Error, Result};
use crate::facts::Facts;
use crate::format::VERSION;

const MAGIC: &[u8; 8] = b"BELAYINV";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub host: u64,
    pub ranks: BTreeSet<Rank>,
    /// The machine that may have more files than these, since the journal had a gap there.
    pub gap_on: Option<u64>,
    /// Directories come before what they hold. A file's copy is named by its place in this list.
    pub items: Vec<Item>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Item {
    pub path: OsString,
    pub writers: BTreeSet<Rank>,
    /// Whether the job made it, and not just changed it.
    pub is_made: bool,
    pub identity: u64,
    pub mode: u32,
    pub size: u64,
    pub modified_ns: i64,
    /// Of a file's content.
    pub checksum: Option<u64>,
    /// A symbolic link's content.
    pub target: OsString,
    /// An earlier item that is another name for the same file.
    pub twin: Option<OsString>,
    /// If the file is [sealed](super::sealed): the ranks of each node that had it as its own.
    pub homes: BTreeSet<BTreeSet<Rank>>,
}

impl Item {
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub fn facts(&self) -> Facts {
        let &Self { mode, size, modified_ns, .. } = self;
        Facts { mode, size, modified_ns, ..Facts::default() }
    }

    /// What is at its path on this node, if that looks the same.
    pub fn find(&self) -> Option<Facts> {
        Facts::of(self.path()).ok().flatten().filter(|now| self.describes(now))
    }

    pub fn describes(&self, now: &Facts) -> bool {
        self.mode == now.mode
            && (now.is_directory() || (self.size, self.modified_ns) == (now.size, now.modified_ns))
    }
}

impl Inventory {
    /// Replaces the file at once, and leaves its directory to be synced.
    pub fn write(&self, path: &Path) -> Result<()> {
        let body = postcard::to_stdvec(self).expect("it is plain data");
        let parts = [&MAGIC[..], &VERSION.to_le_bytes(), &xxh3_64(&body).to_le_bytes(), &body];
        let draft = path.with_extension("new");
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft).at(&draft)?;
        file.write_all(&parts.concat()).and_then(|()| file.sync_data()).at(&draft)?;
        fs::rename(&draft, path).at(path)
    }

    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.at(path)?,
        };
        let damaged = || Error::DamagedLuggage { path: path.into() };
        let versioned = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let (found, rest) = versioned.ok_or_else(damaged)?;
        let found = u32::from_le_bytes(*found);
        if found != VERSION {
            return Err(Error::Version { path: path.into(), found });
        }
        let is_sound = |(sum, body): &(&[u8; 8], &[u8])| u64::from_le_bytes(**sum) == xxh3_64(body);
        let (_, body) = rest.split_first_chunk().filter(is_sound).ok_or_else(damaged)?;
        postcard::from_bytes(body).map(Some).map_err(|_| damaged())
    }
}
