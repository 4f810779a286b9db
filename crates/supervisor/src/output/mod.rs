//! The ranks' output: live, in whole lines, and shown once however often the job rolls back.

mod console;
mod echo;
mod last_words;
mod sink;
mod tape;
mod transcript;

use belay_control::Rank;
use belay_control::node::Stream;

pub use self::console::Console;
use self::tape::{Position, Tape};
pub use self::transcript::{Remains, Transcript};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// For each rank, how far its standard output and standard error have got.
pub type Positions = Vec<[Position; 2]>;

pub struct Output {
    pub console: Console,
    tapes: Vec<[Tape; 2]>,
    /// Where each rank was at its latest snapshot.
    marks: Positions,
}

impl Output {
    pub fn new(console: Console, ranks: u32, mut remains: Remains) -> Self {
        let mut tape = |rank, stream| match remains.remove(&(rank, stream as usize)) {
            Some((shown, held)) => Tape::new(stream, shown).holding(held),
            None => Tape::new(stream, console.shown(rank, stream)),
        };
        let tapes = (0..ranks).map(|rank| STREAMS.map(|stream| tape(rank, stream))).collect();
        Self { console, tapes, marks: vec![Default::default(); ranks as usize] }
    }

    /// With no bytes, shows the half line that is waiting.
    pub fn add(&mut self, rank: Rank, stream: Stream, bytes: &[u8]) {
        let tape = &mut self.tapes[rank as usize][stream as usize];
        let lines = if bytes.is_empty() { tape.flush() } else { tape.add(bytes) };
        self.console.show(rank, stream, lines, tape.shown());
    }

    pub fn mark(&mut self, rank: Rank) {
        self.marks[rank as usize] = self.tapes[rank as usize].each_ref().map(Tape::produced);
    }

    /// Makes sure that a later allocation can show all that has come so far.
    pub fn secure(&mut self) {
        for (rank, tapes) in (0..).zip(&self.tapes) {
            for (stream, tape) in
                STREAMS.into_iter().zip(tapes).filter(|it| !it.1.held().is_empty())
            {
                self.console.note_held(rank, stream, tape.held(), tape.shown());
            }
        }
        self.console.sync();
    }

    pub fn marks(&self) -> Positions {
        self.marks.clone()
    }

    /// The ranks go on from these positions, or else from the start.
    pub fn rewind(&mut self, positions: Option<&Positions>) {
        for (rank, tapes) in self.tapes.iter_mut().enumerate() {
            let positions = positions.and_then(|all| all.get(rank)).copied().unwrap_or_default();
            tapes.iter_mut().zip(positions).for_each(|(tape, position)| tape.rewind(position));
        }
    }

    pub fn flush_all(&mut self) {
        for (rank, tapes) in (0..).zip(&mut self.tapes) {
            for (stream, tape) in STREAMS.into_iter().zip(tapes) {
                self.console.show(rank, stream, tape.flush(), tape.shown());
            }
        }
    }
}
