//! Writes to standard output and standard error from threads of their own, so that a reader who
//! has stalled or left holds up nothing else.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use belay_control::Rank;
use belay_control::node::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::Position;
use crate::directory::records::private_file;
use crate::driver::{Inbox, Message};

/// With more than this waiting to be written, the ranks' output is no longer collected.
const BACKLOG_LIMIT_BYTES: usize = 4 << 20;
/// Every snapshot collects some all the same. Beyond this, timed checkpoints wait as well.
const SWAMPED_BYTES: usize = 64 << 20;
/// Counted for each piece besides its bytes, so that tiny pieces are bounded too.
const PIECE_OVERHEAD_BYTES: usize = 64;
const RECORD_BYTES: usize = 16;

enum Piece {
    Output { rank: Rank, stream: Stream, bytes: Vec<u8>, end: Position },
    Message(String),
}

impl Piece {
    fn weight(&self) -> usize {
        PIECE_OVERHEAD_BYTES
            + match self {
                Self::Output { bytes, .. } => bytes.len(),
                Self::Message(text) => text.len(),
            }
    }
}

struct Shared {
    backlog_bytes: AtomicUsize,
    /// Whether a write has failed for another reason than that the reader had left.
    lost_output: AtomicBool,
    is_muted: AtomicBool,
    /// How far each stream has really been written, for a later `resume`.
    positions: File,
    inbox: Inbox,
}

pub struct Console {
    shared: Arc<Shared>,
    writers: [Sender<Piece>; 2],
}

impl Console {
    pub fn open(positions: &Path, inbox: Inbox) -> io::Result<Self> {
        let positions = private_file().read(true).open(positions)?;
        let shared = Arc::new(Shared {
            backlog_bytes: 0.into(),
            lost_output: false.into(),
            is_muted: false.into(),
            positions,
            inbox,
        });
        let spawn = || {
            let (sender, pieces) = mpsc::channel();
            let mut writer = Writer { shared: shared.clone(), mid_line: false, failed: [false; 2] };
            thread::spawn(move || pieces.into_iter().for_each(|piece| writer.write(&piece)));
            sender
        };
        let identity = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let first = spawn();
        // After `2>&1` one writer keeps the two streams in order.
        let second = if identity(stdout()) == identity(stderr()) { first.clone() } else { spawn() };
        Ok(Self { shared, writers: [first, second] })
    }

    /// How far earlier supervisors of this job have shown the stream.
    pub(super) fn shown(&self, rank: Rank, stream: Stream) -> Position {
        let mut record = [[0; 8]; 2];
        let offset = record_offset(rank, stream);
        match self.shared.positions.read_exact_at(record.as_flattened_mut(), offset) {
            Ok(()) => {
                let [lines, bytes] = record.map(u64::from_le_bytes);
                Position { lines, bytes }
            }
            Err(_) => Position::default(),
        }
    }

    pub(super) fn show(&self, rank: Rank, stream: Stream, bytes: Vec<u8>, end: Position) {
        if !bytes.is_empty() {
            self.send(stream, Piece::Output { rank, stream, bytes, end });
        }
    }

    /// One of Belay's own messages.
    pub fn say(&self, text: &str) {
        self.send(Stream::Stderr, Piece::Message(format!("belay: {text}\n")));
    }

    /// Drops what is still waiting, and whatever follows.
    pub fn mute(&self) {
        self.shared.is_muted.store(true, Ordering::SeqCst);
    }

    pub fn is_watched(&self) -> bool {
        io::stderr().is_terminal()
    }

    pub fn is_congested(&self) -> bool {
        self.shared.backlog_bytes.load(Ordering::SeqCst) > BACKLOG_LIMIT_BYTES
    }

    pub fn is_swamped(&self) -> bool {
        self.shared.backlog_bytes.load(Ordering::SeqCst) > SWAMPED_BYTES
    }

    pub fn is_drained(&self) -> bool {
        self.shared.backlog_bytes.load(Ordering::SeqCst) == 0
    }

    pub fn has_lost_output(&self) -> bool {
        self.shared.lost_output.load(Ordering::SeqCst)
    }

    fn send(&self, stream: Stream, piece: Piece) {
        self.shared.backlog_bytes.fetch_add(piece.weight(), Ordering::SeqCst);
        self.writers[stream as usize].send(piece).expect("writers outlive the console");
    }
}

struct Writer {
    shared: Arc<Shared>,
    mid_line: bool,
    failed: [bool; 2],
}

impl Writer {
    fn write(&mut self, piece: &Piece) {
        match piece {
            _ if self.shared.is_muted.load(Ordering::SeqCst) => {}
            Piece::Message(text) => {
                let lead = if std::mem::take(&mut self.mid_line) { "\n" } else { "" };
                let _ = write_all(stderr(), format!("{lead}{text}").as_bytes());
            }
            &Piece::Output { rank, stream, ref bytes, end } => {
                let fd = if stream == Stream::Stdout { stdout() } else { stderr() };
                if let Err(error) = write_all(fd, bytes)
                    && !std::mem::replace(&mut self.failed[stream as usize], true)
                {
                    self.shared.lost_output.fetch_or(error != Errno::PIPE, Ordering::SeqCst);
                    self.shared.inbox.post(Message::OutputFailed(stream, error.into()));
                }
                self.mid_line = end.bytes > 0;
                let record = [end.lines, end.bytes].map(u64::to_le_bytes);
                let offset = record_offset(rank, stream);
                let _ = self.shared.positions.write_all_at(record.as_flattened(), offset);
            }
        }
        let before = self.shared.backlog_bytes.fetch_sub(piece.weight(), Ordering::SeqCst);
        let after = before - piece.weight();
        if after == 0 || (after <= BACKLOG_LIMIT_BYTES && before > BACKLOG_LIMIT_BYTES) {
            self.shared.inbox.post(Message::OutputDrained);
        }
    }
}

fn record_offset(rank: Rank, stream: Stream) -> u64 {
    (u64::from(rank) * 2 + stream as u64) * RECORD_BYTES as u64
}

/// Also for descriptors that whoever shares them has made non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
