//! Writes to standard output and standard error from threads of their own, so that a reader who
//! has stalled or left holds up nothing else.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use belay_control::Rank;
use belay_control::node::Stream;
use rustix::io::Errno;

use super::transcript::{Kind, Receipt, Transcript};
use super::{Position, STREAMS, sink};
use crate::batch;
use crate::directory::records::private_file;
use crate::driver::{Inbox, Message};

/// With more than this waiting to be written, the ranks' output is no longer collected.
const BACKLOG_LIMIT_BYTES: usize = 4 << 20;
/// Every snapshot collects some all the same. Beyond this, timed checkpoints wait as well.
const SWAMPED_BYTES: usize = 64 << 20;
/// Counted for each piece besides its bytes, so that tiny pieces are bounded too.
const PIECE_OVERHEAD_BYTES: usize = 64;
const RECORD_BYTES: usize = 16;

struct Piece {
    stream: Stream,
    bytes: Vec<u8>,
    /// Whose it is and how far that takes the stream, unless it is Belay's own.
    end: Option<(Rank, Position)>,
    receipt: Option<Receipt>,
}

impl Piece {
    fn weight(&self) -> usize {
        PIECE_OVERHEAD_BYTES + self.bytes.len()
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
    is_merged: bool,
    /// Whether half a line is the last that standard error shows.
    mid_line: bool,
    transcript: Option<Transcript>,
}

impl Console {
    pub fn open(
        positions: &Path,
        transcript: Option<Transcript>,
        inbox: Inbox,
    ) -> io::Result<Self> {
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
            let sizes = transcript.is_some().then(|| STREAMS.map(|it| sink::size(it).unwrap_or(0)));
            let mut writer = Writer { shared: shared.clone(), sizes, failed: [false; 2] };
            thread::spawn(move || pieces.into_iter().for_each(|piece| writer.write(&piece)));
            sender
        };
        let (first, is_merged) = (spawn(), sink::are_one());
        // After `2>&1` one writer keeps the two streams in order.
        let second = if is_merged { first.clone() } else { spawn() };
        Ok(Self { shared, writers: [first, second], is_merged, mid_line: false, transcript })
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

    pub(super) fn show(&mut self, rank: Rank, stream: Stream, bytes: Vec<u8>, end: Position) {
        if !bytes.is_empty() {
            if stream == Stream::Stderr || self.is_merged {
                self.mid_line = end.bytes > 0;
            }
            let receipt = self.transcribe(Kind::Output, (rank, stream), end, &bytes);
            self.send(Piece { stream, bytes, end: Some((rank, end)), receipt });
        }
    }

    /// One of Belay's own messages.
    pub fn say(&mut self, text: &str) {
        let lead = if std::mem::take(&mut self.mid_line) { "\n" } else { "" };
        let (stream, bytes) = (Stream::Stderr, format!("{lead}belay: {text}\n").into_bytes());
        let receipt = self.transcribe(Kind::Message, (0, stream), Position::default(), &bytes);
        self.send(Piece { stream, bytes, end: None, receipt });
    }

    pub(super) fn note_held(&mut self, rank: Rank, stream: Stream, bytes: &[u8], from: Position) {
        self.transcribe(Kind::Held, (rank, stream), from, bytes);
    }

    pub(super) fn sync(&mut self) {
        if let Some(Err(error)) = self.transcript.as_ref().map(Transcript::sync) {
            self.give_up_transcript(&error);
        }
    }

    fn transcribe(
        &mut self,
        kind: Kind,
        source: (Rank, Stream),
        position: Position,
        bytes: &[u8],
    ) -> Option<Receipt> {
        let added = self.transcript.as_mut()?.add(kind, source, position, bytes);
        added.map_err(|error| self.give_up_transcript(&error)).ok()
    }

    fn give_up_transcript(&mut self, error: &io::Error) {
        self.transcript = None;
        self.say(&format!(
            "cannot keep a copy of the output: {error}; a requeue will lose what follows, unless \
             it is appended to a file"
        ));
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

    fn send(&self, piece: Piece) {
        self.shared.backlog_bytes.fetch_add(piece.weight(), Ordering::SeqCst);
        self.writers[piece.stream as usize].send(piece).expect("writers outlive the console");
    }
}

struct Writer {
    shared: Arc<Shared>,
    /// In a batch script: how long the streams' files were after the last write.
    sizes: Option<[u64; 2]>,
    failed: [bool; 2],
}

impl Writer {
    fn write(&mut self, piece: &Piece) {
        if self.has_been_emptied(piece.stream) && !batch::is_still_in_charge() {
            self.shared.is_muted.store(true, Ordering::SeqCst);
        }
        if !self.shared.is_muted.load(Ordering::SeqCst) {
            self.put(piece);
        }
        let before = self.shared.backlog_bytes.fetch_sub(piece.weight(), Ordering::SeqCst);
        let after = before - piece.weight();
        if after == 0 || (after <= BACKLOG_LIMIT_BYTES && before > BACKLOG_LIMIT_BYTES) {
            self.shared.inbox.post(Message::OutputDrained);
        }
    }

    /// A later allocation empties the file even while this node, cut off, runs on.
    fn has_been_emptied(&self, stream: Stream) -> bool {
        !self.shared.is_muted.load(Ordering::SeqCst)
            && self.sizes.is_some_and(|sizes| {
                sink::size(stream).is_some_and(|size| size < sizes[stream as usize])
            })
    }

    fn put(&mut self, &Piece { stream, ref bytes, end, ref receipt }: &Piece) {
        match sink::write(stream, bytes) {
            Ok(span) => {
                self.sizes.iter_mut().for_each(|sizes| sizes[stream as usize] = span.end);
                receipt.iter().filter(|_| !span.is_empty()).for_each(|it| it.sign(span.clone()));
            }
            Err(error)
                if end.is_some() && !std::mem::replace(&mut self.failed[stream as usize], true) =>
            {
                self.shared.lost_output.fetch_or(error != Errno::PIPE, Ordering::SeqCst);
                self.shared.inbox.post(Message::OutputFailed(stream, error.into()));
            }
            Err(_) => {}
        }
        if let Some((rank, end)) = end {
            let record = [end.lines, end.bytes].map(u64::to_le_bytes);
            let _ = self
                .shared
                .positions
                .write_all_at(record.as_flattened(), record_offset(rank, stream));
        }
    }
}

fn record_offset(rank: Rank, stream: Stream) -> u64 {
    (u64::from(rank) * 2 + stream as u64) * RECORD_BYTES as u64
}
