//! Measures Belay against its targets, each beside its peer in the same run.
//! `docs/benchmarks.md` explains the method.

mod applications;
mod checkpoint;
mod dmtcp;
mod files;
#[path = "../../tests/it/harness/mod.rs"]
mod harness;
mod hosts;
mod kills;
mod launching;
mod messages;
mod nas;
mod nodes;
mod offload;
mod osu;
mod peers;
mod samples;
mod sides;
mod table;
mod tcp;

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};
use harness::{Flavor, Mpi};
use messages::Pattern;

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Point-to-point and collective patterns from 0 B to 16 MiB, beside the fastest other transport
    Messages,
    /// The same at 64 and 256 MiB
    Huge,
    /// A few sizes and rounds of `messages`, for tuning
    Quick,
    /// The OSU micro-benchmarks; needs --osu
    Osu,
    /// NAS kernels with four ranks a core; needs --npb
    Nas,
    /// The memory of a rank that 8 to 256 others flood
    Peers,
    /// Latency, bandwidth and message rate over TCP, beside Open MPI's own
    Tcp,
    /// The same over the offload link, beside the provider under it
    Offload,
    /// LAMMPS between checkpoints
    Lammps,
    /// HPC Challenge between checkpoints
    Hpcc,
    /// All the time that a rank loses to a checkpoint
    Checkpoint,
    /// From a kill to computing again
    Recovery,
    /// From start to exit of an empty program
    Startup,
    /// The same on several nodes, over ssh and in Slurm
    NodeStartup,
    /// Ranks placed by speed, with one node throttled to half
    Unequal,
    /// What the undo journal adds to changes to files
    Files,
    /// Kills at random moments
    Campaign,
    /// What watching the nodes costs; like the next two, it needs root
    Detection,
    /// From a node's silence to computing again
    Silence,
    /// Node crashes and partitions at random moments; each round is a job
    Outages,
}

/// Example: cargo bench --bench targets -- quick --mpi mpich5
#[derive(Parser)]
struct Options {
    /// What to measure; by default, everything
    benchmarks: Vec<Benchmark>,
    /// How often to measure each side; the default depends on the benchmark
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Use only this MPI
    #[arg(long, value_parser = Flavor::WITH_INTEL.map(Flavor::name))]
    mpi: Option<String>,
    /// Only these patterns in `messages`, `huge`, `quick` and `osu`
    #[arg(long, value_delimiter = ',')]
    patterns: Vec<Pattern>,
    /// Other sizes for `messages`, such as 8,64K,1M
    #[arg(long, value_delimiter = ',', value_parser = messages::parse_size)]
    sizes: Vec<usize>,
    /// The ranks in `messages`; with more than 2, only collectives are timed
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    ranks: u32,
    /// Times Belay with these variables too; BELAY=PATH stands for another build
    #[arg(long, value_name = "NAME=VALUE ...")]
    variant: Vec<String>,
    /// The directory of the OSU programs, as in DIR/mpich5/osu_latency
    #[arg(long, value_name = "DIR")]
    osu: Option<PathBuf>,
    /// The directory of the NAS programs, as in DIR/mpich5/cg.A.x
    #[arg(long, value_name = "DIR")]
    npb: Option<PathBuf>,
    /// The NAS kernels, each with its class
    #[arg(long, value_delimiter = ',', default_value = "cg.A,ft.A,is.A,lu.W")]
    kernels: Vec<String>,
    /// The directory of DMTCP's programs
    #[arg(long, value_name = "DIR")]
    dmtcp: Option<PathBuf>,
    /// The memory of a rank in `checkpoint` and `recovery`
    #[arg(long, default_value_t = 1024)]
    mebibytes: u32,
    /// Kills for each MPI in `campaign`
    #[arg(long, default_value_t = 300)]
    kills: u32,
    /// Picks the victims and moments of `campaign`
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn rounds_or(&self, default: u32) -> u32 {
        self.rounds.unwrap_or(default)
    }

    fn patterns_or<'a>(&'a self, default: &'a [Pattern]) -> &'a [Pattern] {
        if self.patterns.is_empty() { default } else { &self.patterns }
    }

    fn mpis(&self) -> impl Iterator<Item = Mpi> {
        self.mpis_or(&Flavor::SUPPORTED)
    }

    fn mpis_or(&self, default: &[Flavor]) -> impl Iterator<Item = Mpi> {
        let wanted = |flavor: &Flavor| {
            self.mpi.as_ref().map_or(default.contains(flavor), |name| name == flavor.name())
        };
        Flavor::WITH_INTEL.into_iter().filter(wanted).filter_map(Mpi::find)
    }
}

/// The path of a file in `benches/programs`.
fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/programs").join(name)
}

/// The full path of a suite's programs, if `flag` gave one.
fn suite(directory: &Option<PathBuf>, flag: &str) -> Option<PathBuf> {
    let found = directory.as_ref().and_then(|directory| directory.canonicalize().ok());
    if found.is_none() {
        eprintln!("skipped: {flag} names no directory");
    }
    found
}

fn main() {
    let options = Options::parse();
    // `cargo test --all-targets` runs this too, without the flag and unoptimised.
    if !options.bench && options.benchmarks.is_empty() {
        return;
    }
    let chosen = match options.benchmarks.as_slice() {
        [] => Benchmark::value_variants(),
        named => named,
    };
    for benchmark in chosen {
        match benchmark {
            Benchmark::Messages => messages::all_sizes(&options),
            Benchmark::Huge => messages::huge(&options),
            Benchmark::Quick => messages::quick(&options),
            Benchmark::Osu => osu::run(&options),
            Benchmark::Nas => nas::run(&options),
            Benchmark::Peers => peers::run(&options),
            Benchmark::Tcp => tcp::run(&options),
            Benchmark::Offload => offload::run(&options),
            Benchmark::Lammps => applications::lammps(&options),
            Benchmark::Hpcc => applications::hpcc(&options),
            Benchmark::Checkpoint => checkpoint::lost_time(&options),
            Benchmark::Recovery => checkpoint::recovery(&options),
            Benchmark::Startup => launching::startup(&options),
            Benchmark::NodeStartup => hosts::startup(&options),
            Benchmark::Unequal => hosts::unequal(&options),
            Benchmark::Files => files::run(&options),
            Benchmark::Detection => nodes::detection(&options),
            Benchmark::Silence => nodes::silence(&options),
            Benchmark::Outages => nodes::campaign(&options),
            Benchmark::Campaign => kills::run(&options),
        }
    }
}
