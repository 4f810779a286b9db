//! What a supervisor and a `belay node` say over the standard input and output of `ssh` or `srun`.
//!
//! A node speaks first, so nothing is sent to a start-up script that reads its input, or to another
//! build. Its reports are marked lines, because shells and launchers add lines of their own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use belay_control::Problem;
use belay_control::node::Job;
use belay_control::processor::InstructionSets;
use belay_measure::speed::Speed;
use belay_net::Address;
use serde::{Deserialize, Serialize};

const MARK: &str = "@belay-node ";
/// Slurm mixes the tasks' lines once they are longer than 1024 bytes.
const PIECE_CHARACTERS: usize = 160;
const MAX_REPORT_BYTES: usize = 1 << 20;

/// Slurm's name for the node under `srun`, where all nodes share the streams. Otherwise empty.
pub type Tag = String;

#[derive(Serialize, Deserialize)]
pub enum Cue {
    /// Answered by [`Report::Greeting`] or [`Report::Refusal`].
    Invite(Box<Invitation>),
    /// Answered by [`Report::Speed`], from these nodes.
    Measure(Vec<Tag>),
    /// From now on the node outlives its input.
    Serve,
    Quit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub habits: Habits,
    /// None if the nodes are only to be measured.
    pub work: Option<Work>,
}

/// What a child inherits, and a login does not.
#[derive(Clone, Serialize, Deserialize)]
pub struct Habits {
    pub variables: Vec<(OsString, OsString)>,
    pub umask: Option<u32>,
    pub soft_limits: Vec<Option<u64>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Work {
    pub job: Job,
    /// A file with a random name, just made in the job directory.
    pub probe: PathBuf,
    /// The files that offer a substitute MPI.
    pub substitutes: Vec<(PathBuf, Vec<u8>)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Every build must be able to read this one.
    Hello {
        build: String,
    },
    Greeting(Greeting),
    Refusal(Problem),
    Speed(Speed),
    /// Slurm has sent the node SIGTERM.
    Terminated,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Greeting {
    /// None without [`Work`].
    pub address: Option<Address>,
    pub cores: f64,
    pub instruction_sets: InstructionSets,
}

/// Tells builds apart without reading the whole program.
pub fn build(payload_hash: &str) -> String {
    let length = fs::metadata("/proc/self/exe").map_or(0, |program| program.len());
    format!("{}-{payload_hash}-{length:x}", env!("CARGO_PKG_VERSION"))
}

/// Each but the last ends in `+`.
pub fn lines(tag: &str, report: &Report) -> Vec<String> {
    let text: Vec<_> = serde_json::to_string(report).expect("it is plain data").chars().collect();
    let mut pieces = text.chunks(PIECE_CHARACTERS).map(String::from_iter).peekable();
    let line = || {
        let piece = pieces.next()?;
        Some(format!("{MARK}{tag} {piece}{}\n", if pieces.peek().is_some() { '+' } else { '.' }))
    };
    std::iter::from_fn(line).collect()
}

#[derive(Debug, PartialEq)]
pub enum Line {
    Noise,
    Piece,
    Report(Tag, Report),
}

/// Puts reports together again.
#[derive(Default)]
pub struct Decoder(HashMap<Tag, String>);

impl Decoder {
    pub fn read(&mut self, line: &str) -> Line {
        let marked = line.trim_end().split_once(MARK).and_then(|(_, rest)| rest.split_once(' '));
        let Some((tag, piece)) = marked else { return Line::Noise };
        let mut text = self.0.remove(tag).unwrap_or_default();
        text.push_str(piece);
        match text.pop() {
            Some('+') if text.len() < MAX_REPORT_BYTES => {
                self.0.insert(tag.into(), text);
                Line::Piece
            }
            _ => serde_json::from_str(&text).map_or(Line::Noise, |it| Line::Report(tag.into(), it)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_reports_survive_each_other_and_noise() {
        let report = |word: &str| Report::Refusal(Problem::new(word.repeat(300)));
        let (one, other) = (lines("n1", &report("🧗 ")), lines("", &report("a\n")));
        assert!(one.iter().all(|line| line.len() < 1024));
        let mut decoder = Decoder::default();
        let mut heard = Vec::new();
        for turn in 0..one.len().max(other.len()) {
            assert_eq!(decoder.read("Welcome!\n"), Line::Noise);
            for line in [one.get(turn), other.get(turn)].into_iter().flatten() {
                if let Line::Report(tag, report) = decoder.read(&format!("$ {line}")) {
                    heard.push((tag, report));
                }
            }
        }
        assert_eq!(heard, [("n1".into(), report("🧗 ")), (String::new(), report("a\n"))]);
    }
}
