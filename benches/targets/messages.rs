//! Patterns of messages on one node, at every size, beside the fastest other transport.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use clap::ValueEnum;

use crate::harness::{Job, Site};
use crate::samples::Samples;
use crate::sides::{self, Side};
use crate::table::{self, Target};
use crate::{Options, source};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SIZES: [usize; 16] = {
    let (k, m) = (KIB, MIB);
    [
        0,
        8,
        64,
        256,
        k,
        4 * k,
        16 * k,
        32 * k,
        64 * k,
        128 * k,
        256 * k,
        512 * k,
        m,
        2 * m,
        4 * m,
        16 * m,
    ]
};
const HUGE_SIZES: [usize; 2] = [64 * MIB, 256 * MIB];
const QUICK_SIZES: [usize; 7] = [8, 256, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Pattern {
    Pingpong,
    Stream,
    BothWays,
    Allreduce,
    Broadcast,
    Alltoall,
}

impl Pattern {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn target(self, bytes: usize) -> Target {
        match self {
            Self::Pingpong if bytes == 8 => Target::RatioAtMost(1.0),
            Self::Pingpong if (64 * KIB..=16 * MIB).contains(&bytes) => Target::SpeedupAtLeast(2.0),
            Self::Stream if bytes == 8 => Target::SpeedupAtLeast(1.5),
            _ => Target::RatioAtMost(1.05),
        }
    }

    fn is_collective(self) -> bool {
        matches!(self, Self::Allreduce | Self::Broadcast | Self::Alltoall)
    }
}

pub fn size_label(bytes: usize) -> String {
    match bytes {
        MIB.. if bytes.is_multiple_of(MIB) => format!("{} MiB", bytes / MIB),
        KIB.. if bytes.is_multiple_of(KIB) => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

pub fn parse_size(text: &str) -> Result<usize, std::num::ParseIntError> {
    let in_unit = |suffix, unit| text.strip_suffix(suffix).map(|digits| (digits, unit));
    let (digits, unit) = in_unit('K', KIB).or(in_unit('M', MIB)).unwrap_or((text, 1));
    Ok(digits.parse::<usize>()? * unit)
}

/// A job of `traffic.c`, asleep until it is asked.
struct Runner {
    job: Job,
    ranks: Vec<BufReader<UnixStream>>,
}

impl Runner {
    fn start(side: &Side, ranks: u32) -> Self {
        let site = Site::new();
        if !side.is_belay {
            site.write("lines", [0; 4096]);
        }
        let listener = UnixListener::bind(site.path("orders")).expect("the site is writable");
        listener.set_nonblocking(true).expect("it is a socket");
        let program = side.mpi.compile(source("traffic.c"));
        let job = side.start(&site, ranks, program.as_ref(), &[]);
        let accept = |_| BufReader::new(job.wait_for("a rank", || listener.accept().ok()).0);
        Self { ranks: (0..ranks).map(accept).collect(), job }
    }

    /// The slowest rank's time for one message, in µs.
    fn time(&mut self, pattern: &str, bytes: usize, is_fresh: bool) -> f64 {
        let order = format!("{pattern} {bytes} {}\n", u8::from(is_fresh));
        for rank in &mut self.ranks {
            // A rank that has gone is noticed below.
            let _ = rank.get_mut().write_all(order.as_bytes());
        }
        let answer = |rank: &mut BufReader<_>| rank.lines().next()?.ok()?.parse().ok();
        let times: Option<Vec<f64>> = self.ranks.iter_mut().map(answer).collect();
        let times = times.unwrap_or_else(|| self.job.fail(&format!("no answer to {order}")));
        times.into_iter().fold(0.0, f64::max)
    }

    fn finish(self) {
        drop(self.ranks);
        self.job.finish().success();
    }
}

pub fn all_sizes(options: &Options) {
    run(options, &SIZES, 7);
}

pub fn huge(options: &Options) {
    run(options, &HUGE_SIZES, 3);
}

pub fn quick(options: &Options) {
    run(options, &QUICK_SIZES, 3);
}

fn run(options: &Options, sizes: &[usize], rounds: u32) {
    let sizes = if options.sizes.is_empty() { sizes } else { &options.sizes };
    let rounds = options.rounds_or(rounds);
    let sides = Side::all(options);
    let mut runners: Vec<_> = sides.iter().map(|side| Runner::start(side, options.ranks)).collect();
    // The last peer's job takes one more turn, for the bare hardware.
    let bare = sides.len();
    let mut gaps = Vec::new();
    let patterns = options.patterns_or(Pattern::value_variants());
    for &pattern in patterns.iter().filter(|it| it.is_collective() || options.ranks == 2) {
        for (is_fresh, buffers) in [(false, "reused"), (true, "freshly written")] {
            let name = pattern.name();
            sides::heading(&format!("{name}, buffers {buffers}, in µs"), &sides);
            for &bytes in sizes {
                let floor = floor(pattern, bytes).filter(|_| !is_fresh);
                let mut times = vec![Samples::default(); bare + usize::from(floor.is_some())];
                for round in 0..rounds {
                    for turn in sides::turns(times.len(), round) {
                        let asked = floor.filter(|_| turn == bare).unwrap_or(&name);
                        times[turn].push(runners[turn.min(bare - 1)].time(asked, bytes, is_fresh));
                    }
                }
                sides::row(&size_label(bytes), &sides, &times, pattern.target(bytes));
                gaps.extend(floor.map(|it| (format!("{}, {it}", size_label(bytes)), times)));
            }
        }
    }
    runners.into_iter().for_each(Runner::finish);
    print_gaps(&sides, &gaps);
}

/// The pattern of `traffic.c` that shows what the hardware alone takes.
fn floor(pattern: Pattern, bytes: usize) -> Option<&'static str> {
    match (pattern, bytes / KIB) {
        (Pattern::Pingpong, _) if bytes == 8 => Some("cache-line"),
        (Pattern::Pingpong, 64..) => Some("memcpy"),
        _ => None,
    }
}

fn print_gaps(sides: &[Side], gaps: &[(String, Vec<Samples>)]) {
    if gaps.is_empty() {
        return;
    }
    let ours = sides.iter().filter(|side| side.is_belay).map(|side| side.name.as_str());
    let columns: Vec<_> = ["", "bare, µs"].into_iter().chain(ours).collect();
    table::heading("pingpong over the bare hardware", &columns);
    for (label, times) in gaps {
        let bare = &times[sides.len()];
        let ratios = times[..columns.len() - 2].iter().map(|own| own.over(bare).to_string());
        let cells: Vec<_> = [label.clone(), bare.to_string()].into_iter().chain(ratios).collect();
        table::row(&cells);
    }
}
