//! The versioned JSON files of a job directory.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use belay_control::link::Link;
use belay_control::node::{Protocol, Secret};
use belay_control::{Epoch, Problem, Rank};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::input::InputFile;
use crate::machine::{Every, State};

const FORMAT_VERSION: u32 = 1;

/// What the job is. It never changes, except for the settings that `resume` overrides.
#[derive(Serialize, Deserialize)]
pub struct JobRecord {
    pub created: jiff::Timestamp,
    pub belay: String,
    pub payload: Text,
    pub payload_hash: String,
    pub token: u64,
    pub secret: Secret,
    pub ranks: u32,
    pub command: Vec<Text>,
    pub working_directory: Text,
    pub environment: Vec<(Text, Text)>,
    pub mpi_prefix: Option<Text>,
    pub input_file: Option<InputFile>,
    pub link: Link,
    pub protocol: Protocol,
    pub shared_windows: bool,
    pub every: Every,
    pub max_restarts: Option<u32>,
    pub keep: bool,
    pub bind: bool,
    pub local_directory: Option<Text>,
}

/// How the job was doing when its supervisor last said.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StatusRecord {
    pub state: State,
    pub checkpoint: Epoch,
    pub restarts: u32,
    pub last_epoch: Epoch,
    pub incarnation: u32,
    pub ranks: Vec<RankStatus>,
    pub exit_code: Option<u8>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: Rank,
    pub pid: Option<i32>,
    pub host: String,
}

/// A string where it is UTF-8, and a list of bytes where not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Text {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl Text {
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        let text = text.as_ref();
        text.to_str()
            .map_or_else(|| Self::Bytes(text.as_bytes().into()), |it| Self::Unicode(it.into()))
    }

    pub fn to_os(&self) -> OsString {
        match self {
            Self::Unicode(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Problem> {
    let name = path.display();
    let bytes =
        fs::read(path).map_err(|error| Problem::new(format!("cannot read {name}: {error}")))?;
    let damaged = |error| {
        Problem::new(format!("{name} is damaged: {error}"))
            .hint("put the file back, or start over with `belay run --fresh`")
    };
    let Versioned { version, record: () } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version != FORMAT_VERSION {
        let cause = format!("{name} has format {version}, and this belay reads {FORMAT_VERSION}");
        return Err(Problem::new(cause).hint("use the belay that started the job"));
    }
    serde_json::from_slice(&bytes).map_err(damaged)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// Survives the supervisor, but maybe not the machine.
    Cached,
    /// The content is on disk; the name is once its directory has been synced.
    Synced,
}

/// Replaces the file in one step.
pub fn write(path: &Path, record: &impl Serialize, durability: Durability) -> io::Result<()> {
    let draft = path.with_extension("new");
    let replace = || {
        let mut file = private_file().truncate(true).open(&draft)?;
        file.write_all(&encode(record)?)?;
        if durability == Durability::Synced {
            file.sync_all()?;
        }
        // ext4 starts writing a file to disk when it is renamed over another (`auto_da_alloc`),
        // and the next replacement waits for that. It does not for an exchange.
        renameat_with(CWD, &draft, CWD, path, RenameFlags::EXCHANGE)
            .or_else(|_| fs::rename(&draft, path))
    };
    let outcome = replace();
    let _ = fs::remove_file(&draft);
    outcome
}

/// For a full disk: reuses the file's blocks, so a reader may see it half written.
pub fn overwrite(path: &Path, record: &impl Serialize) -> io::Result<()> {
    let bytes = encode(record)?;
    let mut file = private_file().open(path)?;
    file.write_all(&bytes)?;
    file.set_len(bytes.len() as u64)
}

fn encode(record: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, record })?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Opens for writing a file that only its owner can read.
pub fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

pub fn sync(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot sync a directory, and do not need to.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome,
    }
}
