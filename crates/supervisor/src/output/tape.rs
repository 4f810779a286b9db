//! One stream of one rank, across rollbacks.
//!
//! What was shown is skipped by lines, not bytes: a line with a timing in it comes out at another
//! length when it is printed again.

use belay_control::node::Stream;
use serde::{Deserialize, Serialize};

use super::last_words::LastWords;

/// A line longer than this is shown in pieces.
const MAX_HELD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub lines: u64,
    /// Into the next line.
    pub bytes: u64,
}

impl Position {
    pub fn advance(&mut self, bytes: &[u8]) {
        let rest = bytes.len() - whole_lines(bytes);
        if rest < bytes.len() {
            self.lines += memchr::memchr_iter(b'\n', bytes).count() as u64;
            self.bytes = 0;
        }
        self.bytes += rest as u64;
    }
}

pub struct Tape {
    /// How far the present run of the rank has got.
    produced: Position,
    /// How far any run's output has been shown.
    shown: Position,
    /// Half a line that follows `shown`.
    held: Vec<u8>,
    last_words: Option<LastWords>,
}

impl Tape {
    pub fn new(stream: Stream, shown: Position) -> Self {
        let last_words = (stream == Stream::Stderr).then(LastWords::default);
        Self { produced: Position::default(), shown, held: Vec::new(), last_words }
    }

    pub fn holding(self, held: Vec<u8>) -> Self {
        Self { held, ..self }
    }

    pub fn held(&self) -> &[u8] {
        &self.held
    }

    pub fn produced(&self) -> Position {
        self.produced
    }

    pub fn shown(&self) -> Position {
        self.shown
    }

    /// Gives what is to be shown now.
    pub fn add(&mut self, bytes: &[u8]) -> Vec<u8> {
        let rescue = |words: &mut LastWords| words.rescue(bytes, self.produced, self.shown);
        let mut showing = self.last_words.as_mut().map(rescue).unwrap_or_default();
        let new = self.skip_shown(bytes);
        self.produced.advance(new);
        let oversized = self.held.len() + new.len() > MAX_HELD_BYTES;
        let (ready, rest) = match whole_lines(new) {
            0 if oversized => (new, &[][..]),
            length => new.split_at(length),
        };
        if !ready.is_empty() {
            self.held.extend_from_slice(ready);
            showing.append(&mut self.flush());
        }
        self.held.extend_from_slice(rest);
        showing
    }

    fn skip_shown<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        while self.produced < self.shown && !bytes.is_empty() {
            let newline = memchr::memchr(b'\n', bytes);
            let length = if self.produced.lines < self.shown.lines {
                newline.map_or(bytes.len(), |at| at + 1)
            } else if newline == Some(0) {
                // The line is shorter this time; it still needs its end.
                break;
            } else {
                let seen = usize::try_from(self.shown.bytes - self.produced.bytes);
                newline.unwrap_or(bytes.len()).min(seen.unwrap_or(usize::MAX))
            };
            self.produced.advance(&bytes[..length]);
            bytes = &bytes[length..];
        }
        bytes
    }

    /// Gives the half line that was held back.
    pub fn flush(&mut self) -> Vec<u8> {
        self.shown.advance(&self.held);
        std::mem::take(&mut self.held)
    }

    pub fn rewind(&mut self, position: Position) {
        self.produced = position;
        self.last_words.iter_mut().for_each(LastWords::rewind);
        // Only what came before the snapshot will not come again.
        let before = if position.lines == self.shown.lines {
            position.bytes.saturating_sub(self.shown.bytes)
        } else {
            0
        };
        self.held.truncate(usize::try_from(before).unwrap_or(usize::MAX));
        if self.held.is_empty() {
            // A killed supervisor may have died with output that it had not shown.
            self.shown = self.shown.max(position);
        }
    }
}

/// The length up to and including the last newline.
fn whole_lines(bytes: &[u8]) -> usize {
    memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn add(tape: &mut Tape, text: &str) -> String {
        String::from_utf8(tape.add(text.as_bytes())).unwrap()
    }

    #[test]
    fn repeated_lines_are_skipped_whatever_their_length() {
        let mut tape = Tape::new(Stream::Stdout, Position::default());
        assert_eq!(add(&mut tape, "one\ntw"), "one\n");
        let snapshot = tape.produced();
        assert_eq!(add(&mut tape, "o 0.5 s\nthree 0."), "two 0.5 s\n");
        tape.rewind(snapshot);
        assert_eq!(add(&mut tape, "o 10.25 s\nthree 7 s\n"), "three 7 s\n");
    }

    #[test]
    fn a_half_line_that_was_shown_is_ended_even_if_it_is_shorter_now() {
        let mut tape = Tape::new(Stream::Stdout, Position::default());
        add(&mut tape, "a long prompt");
        assert_eq!(tape.flush(), b"a long prompt");
        tape.rewind(Position::default());
        assert_eq!(add(&mut tape, "short\nnext\n"), "\nnext\n");
    }

    #[test]
    fn last_words_on_standard_error_hide_nothing() {
        let mut tape = Tape::new(Stream::Stderr, Position::default());
        add(&mut tape, "took 5 s\nKilled\n");
        for news in ["a warning\ndone\n", ""] {
            tape.rewind(Position::default());
            let shown = add(&mut tape, "took 12.5 s\na war") + &add(&mut tape, "ning\ndone\n");
            assert_eq!(shown, news);
        }
    }

    #[test]
    fn output_without_newlines_is_not_held_without_bound() {
        let mut tape = Tape::new(Stream::Stdout, Position::default());
        assert_eq!(add(&mut tape, &"x".repeat(MAX_HELD_BYTES)), "");
        assert_eq!(add(&mut tape, "x").len(), MAX_HELD_BYTES + 1);
    }

    proptest! {
        #[test]
        fn any_rollbacks_show_the_same_bytes_once(
            text in prop::collection::vec(prop::sample::select(&b"\n\0\xffa"[..]), 0..200),
            steps in prop::collection::vec((0..5, 0..20_usize), 0..60),
            stream in prop::sample::select(&[Stream::Stdout, Stream::Stderr][..]),
        ) {
            let mut tape = Tape::new(stream, Position::default());
            let (mut shown, mut offset) = (Vec::new(), 0);
            let mut snapshots = vec![(0, Position::default())];
            for (kind, size) in steps {
                match kind {
                    0 => snapshots.push((offset, tape.produced())),
                    1 => {
                        snapshots.truncate(snapshots.len().saturating_sub(size % 2).max(1));
                        let (then, position) = snapshots[snapshots.len() - 1];
                        offset = then;
                        tape.rewind(position);
                    }
                    2 => shown.extend(tape.flush()),
                    _ => {
                        let end = text.len().min(offset + size);
                        shown.extend(tape.add(&text[offset..end]));
                        offset = end;
                    }
                }
            }
            shown.extend(tape.add(&text[offset..]));
            shown.extend(tape.flush());
            prop_assert_eq!(shown, text);
        }
    }
}
