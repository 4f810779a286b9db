//! Keeps a dying rank's last words from hiding what it prints after the rollback.
//!
//! A backtrace, or a shell's "Killed", is not printed again, so skipping as many lines as were shown
//! would swallow real ones in its place. So a skipped line of standard error is compared with the
//! line that it stands in for, and shown if it says something else.

use std::collections::BTreeMap;

use super::tape::Position;

/// How far back lines are compared. Last words are at the end.
const REMEMBERED_LINES: usize = 1000;
/// Longer lines are not compared.
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct LastWords {
    /// What the latest lines said, by line number.
    gists: BTreeMap<u64, u64>,
    line: Vec<u8>,
}

impl LastWords {
    /// Follows `bytes` from `position`. Gives the lines before `shown` that must not be skipped.
    pub fn rescue(&mut self, bytes: &[u8], mut position: Position, shown: Position) -> Vec<u8> {
        let mut rescued = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let number = position.lines;
            let is_whole = self.line.len() as u64 == position.bytes
                && self.line.len() + piece.len() <= MAX_LINE_BYTES;
            position.advance(piece);
            if is_whole {
                self.line.extend_from_slice(piece);
            }
            if position.lines == number {
                continue;
            }
            if is_whole {
                let gist = gist(&self.line);
                let differs = self.gists.insert(number, gist).is_some_and(|old| old != gist);
                if differs && number < shown.lines {
                    rescued.append(&mut self.line);
                }
                if self.gists.len() > REMEMBERED_LINES {
                    self.gists.pop_first();
                }
            }
            self.line.clear();
        }
        rescued
    }

    pub fn rewind(&mut self) {
        self.line.clear();
    }
}

/// The same for lines that differ only in their numbers and spacing.
fn gist(line: &[u8]) -> u64 {
    let letters: Vec<u8> = line
        .iter()
        .copied()
        .filter(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
        .collect();
    xxhash_rust::xxh3::xxh3_64(&letters)
}
