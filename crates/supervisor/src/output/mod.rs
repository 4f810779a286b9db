//! The ranks' output: live, in whole lines, and shown once however often the job rolls back.

mod console;
mod echo;
mod last_words;
mod sink;
mod tape;
mod transcript;

use std::time::{Duration, Instant};

use belay_control::Rank;
use belay_control::node::Stream;

pub use self::console::Console;
use self::tape::{Position, Tape};
pub use self::transcript::{Remains, Transcript};

/// How long half a line waits for its other half.
const LINGER: Duration = Duration::from_millis(500);

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// For each rank, how far its standard output and standard error have got.
pub type Positions = Vec<[Position; 2]>;

pub struct Output {
    pub console: Console,
    tapes: Vec<[Tape; 2]>,
    /// Where each rank was at its latest snapshot.
    marks: Positions,
    /// No half line is due before this.
    next_flush: Option<Instant>,
}

impl Output {
    pub fn new(console: Console, ranks: u32, mut remains: Remains) -> Self {
        let mut tape = |rank, stream| match remains.remove(&(rank, stream as usize)) {
            Some((shown, held)) => Tape::new(stream, shown).holding(held),
            None => Tape::new(stream, console.shown(rank, stream)),
        };
        let tapes = (0..ranks).map(|rank| STREAMS.map(|stream| tape(rank, stream))).collect();
        Self {
            console,
            tapes,
            marks: vec![Default::default(); ranks as usize],
            next_flush: Some(Instant::now() + LINGER),
        }
    }

    pub fn add(&mut self, rank: Rank, stream: Stream, bytes: &[u8]) {
        let tape = &mut self.tapes[rank as usize][stream as usize];
        let now = Instant::now();
        let lines = tape.add(bytes, now);
        self.console.show(rank, stream, lines, tape.shown());
        if tape.waiting_since().is_some() {
            self.next_flush.get_or_insert(now + LINGER);
        }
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

    pub fn next_flush(&self) -> Option<Instant> {
        self.next_flush
    }

    /// Shows the half lines that have waited long enough.
    pub fn flush_lingering(&mut self, now: Instant) {
        if self.next_flush.is_some_and(|due| due <= now) {
            self.flush_where(|since| since + LINGER <= now);
        }
    }

    pub fn flush_all(&mut self) {
        self.flush_where(|_| true);
    }

    fn flush_where(&mut self, is_due: impl Fn(Instant) -> bool) {
        for (rank, tapes) in (0..).zip(&mut self.tapes) {
            for (stream, tape) in STREAMS.into_iter().zip(tapes) {
                if tape.waiting_since().is_some_and(&is_due) {
                    let bytes = tape.flush();
                    self.console.show(rank, stream, bytes, tape.shown());
                }
            }
        }
        let waiting = self.tapes.iter().flatten().filter_map(Tape::waiting_since);
        self.next_flush = waiting.min().map(|since| since + LINGER);
    }
}
