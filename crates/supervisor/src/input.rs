//! Standard input, spooled in the job directory so that rank 0 can read it again after a rollback.
//!
//! It is read only when the agent asks for more than the spool holds, one piece at a time.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use belay_control::Problem;
use belay_control::node::Order;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use serde::{Deserialize, Serialize};

use crate::directory::records::{Text, private_file};
use crate::directory::{INPUT, INPUT_END, JobDirectory};
use crate::driver::{Inbox, Message};
use crate::words::cannot;

const PIECE_BYTES: usize = 64 << 10;
const BACKGROUND_POLL: Duration = Duration::from_millis(200);

/// The file behind `belay run < FILE`, so that `resume` can read the rest of it.
#[derive(Serialize, Deserialize)]
pub struct InputFile {
    path: Text,
    start: u64,
    bytes: u64,
    modified_s: i64,
}

impl InputFile {
    pub fn of_standard_input() -> Option<Self> {
        let mut file = standard_input().ok()?;
        let found = file.metadata().ok().filter(|found| found.is_file() && found.nlink() > 0)?;
        Some(Self {
            path: Text::new(fs::read_link("/proc/self/fd/0").ok()?),
            start: file.stream_position().ok()?,
            bytes: found.len(),
            modified_s: found.mtime(),
        })
    }

    fn reopen(&self, spooled_bytes: u64) -> Result<File, Problem> {
        let path = self.path.to_os();
        let open = || {
            let mut file = File::open(&path)?;
            let found = file.metadata()?;
            if (found.len(), found.mtime()) != (self.bytes, self.modified_s) {
                return Err(io::Error::other("it has changed"));
            }
            file.seek(SeekFrom::Start(self.start + spooled_bytes))?;
            Ok(file)
        };
        open().map_err(|error| {
            let name = path.display();
            Problem::new(format!("cannot read the rest of the job's input from {name}: {error}"))
                .hint("put the file back as it was, or start over with `belay run --fresh`")
        })
    }
}

pub struct Spool {
    directory: JobDirectory,
    file: File,
    spooled_bytes: u64,
    /// The latest piece that the disk had no room for, and its offset.
    unspooled: Option<(u64, Vec<u8>)>,
    ended: bool,
    wanted: Option<u64>,
    /// Each message makes the reading thread post one piece.
    reader: Sender<()>,
    reading: bool,
}

impl Spool {
    /// What follows the spool comes from `resumed_file`, or else from standard input.
    pub fn open(
        directory: &JobDirectory,
        resumed_file: Option<&InputFile>,
        inbox: Inbox,
    ) -> Result<Self, Problem> {
        let path = directory.file(INPUT);
        let file = private_file().read(true).open(&path).map_err(cannot("write", &path))?;
        let spooled_bytes = file.metadata().map_err(cannot("read", &path))?.len();
        let ended = directory.file(INPUT_END).exists()
            || resumed_file.is_some_and(|file| file.start + spooled_bytes >= file.bytes);
        let source = match resumed_file {
            Some(file) if !ended => Some(file.reopen(spooled_bytes)?),
            _ => standard_input().ok(),
        };
        let (reader, wishes) = mpsc::channel();
        thread::spawn(move || {
            for () in wishes {
                inbox.post(Message::Input(source.as_ref().map(read_piece).unwrap_or_default()));
            }
        });
        let directory = directory.clone();
        let (unspooled, wanted, reading) = (None, None, false);
        Ok(Self { directory, file, spooled_bytes, unspooled, ended, wanted, reader, reading })
    }

    /// Whether part of the input has been read and more may follow.
    pub fn is_partial(&self) -> bool {
        self.spooled_bytes > 0 && !self.ended
    }

    pub fn want(&mut self, offset: Option<u64>) {
        self.wanted = offset;
    }

    /// An empty piece ends the input. If the piece cannot be spooled it is still served, once.
    pub fn add(&mut self, piece: Vec<u8>) -> Result<(), Problem> {
        self.reading = false;
        if piece.is_empty() {
            self.ended = true;
            if self.unspooled.is_none() {
                let _ = private_file().open(self.directory.file(INPUT_END));
            }
        } else if self.unspooled.is_some() {
            self.unspooled = Some((self.end(), piece));
        } else if let Err(error) = self.file.write_all_at(&piece, self.spooled_bytes) {
            let _ = self.file.set_len(self.spooled_bytes);
            self.unspooled = Some((self.spooled_bytes, piece));
            let problem = cannot("keep standard input for rollbacks in", self.directory.path());
            return Err(problem(error));
        } else {
            self.spooled_bytes += piece.len() as u64;
        }
        Ok(())
    }

    fn end(&self) -> u64 {
        self.unspooled.as_ref().map_or(self.spooled_bytes, |(at, piece)| at + piece.len() as u64)
    }

    /// The answer to the agent's wish, if there is one by now.
    pub fn answer(&mut self) -> Result<Option<Order>, Problem> {
        let Some(offset) = self.wanted else { return Ok(None) };
        if offset == self.end() && !self.ended {
            if !std::mem::replace(&mut self.reading, true) {
                let _ = self.reader.send(());
            }
            return Ok(None);
        }
        self.wanted = None;
        let bytes = self.piece_at(offset).map_err(|error| {
            Problem::new(format!("cannot replay standard input from byte {offset}: {error}"))
                .hint("start over with `belay run --fresh`")
        })?;
        Ok(Some(Order::Input { offset, bytes }))
    }

    fn piece_at(&self, offset: u64) -> io::Result<Vec<u8>> {
        let length = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        if offset < self.spooled_bytes {
            let mut piece = vec![0; length(self.spooled_bytes - offset).min(PIECE_BYTES)];
            return self.file.read_exact_at(&mut piece, offset).map(|()| piece);
        }
        let (start, piece) =
            self.unspooled.as_ref().map_or((self.spooled_bytes, &[][..]), |(at, it)| (*at, it));
        let rest = offset.checked_sub(start).and_then(|skip| piece.get(length(skip)..));
        rest.map(<[u8]>::to_vec).ok_or_else(|| io::Error::other("that part is not in the spool"))
    }
}

/// How much of its input the job has been given.
pub fn spooled_bytes(directory: &JobDirectory) -> u64 {
    fs::metadata(directory.file(INPUT)).map_or(0, |found| found.len())
}

/// Takes what an earlier run of the same command took.
pub fn skip(bytes: u64) {
    let _ = standard_input().and_then(|input| io::copy(&mut input.take(bytes), &mut io::sink()));
}

fn standard_input() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// Blocks until there is input. An input that cannot be read counts as ended.
fn read_piece(mut source: &File) -> Vec<u8> {
    let mut piece = vec![0; PIECE_BYTES];
    loop {
        let _ = poll(&mut [PollFd::new(source, PollFlags::IN)], None);
        // Reading the terminal from the background would stop the whole supervisor with SIGTTIN.
        if source.is_terminal() && tcgetpgrp(source).is_ok_and(|group| group != getpgrp()) {
            thread::sleep(BACKGROUND_POLL);
            continue;
        }
        match source.read(&mut piece).map_err(|error| error.kind()) {
            Err(io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {}
            outcome => {
                piece.truncate(outcome.unwrap_or(0));
                return piece;
            }
        }
    }
}
