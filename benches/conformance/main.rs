//! Runs MPICH's test suite under `belay run`. `docs/conformance.md` explains the method.

#[path = "../../tests/it/harness/mod.rs"]
mod harness;
mod ledger;
mod summary;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use harness::suite::{Area, Builder, Suite, Test, Trial, Verdict};
use harness::{Flavor, Mpi};
use ledger::{Entry, Ledger, this_build};
use summary::is_fault;

/// As for `belay run`: stopped, and can go on.
const MORE_TO_DO: u8 = 75;

#[derive(Clone, Copy, ValueEnum)]
enum Again {
    /// Those that did not pass, unless this build of Belay ran them
    Failed,
    /// Those that another build of Belay ran
    Older,
    /// Every one, so this cannot go in pieces
    All,
}

/// Example: cargo bench --bench conformance -- rma --mpi openmpi5 --limit 20 --stop-after 100
#[derive(Parser)]
struct Options {
    /// What to run; by default, everything
    areas: Vec<Area>,
    #[arg(long, default_value = "mpich5", value_parser = Flavor::WITH_INTEL.map(Flavor::name))]
    mpi: String,
    /// Only tests whose name contains one of these, such as "coll/allred 4"
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Leave out tests with large counts, much memory or a long limit of their own
    #[arg(long)]
    light: bool,
    /// Leave out tests that need more memory
    #[arg(long, value_name = "GB", default_value_t = 8.0)]
    memory: f64,
    /// Cut a run short after this long; a later run with a higher limit takes the test up again
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    limit: u64,
    /// Start no more tests after this long, and exit with 75; the same command goes on
    #[arg(long, value_name = "SECONDS")]
    stop_after: Option<u64>,
    /// Run tests that already have a result
    #[arg(long)]
    again: Option<Again>,
    /// Print what was seen of each test that did not pass
    #[arg(long)]
    evidence: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn tests(&self, suite: &Suite) -> Vec<Test> {
        let areas = match self.areas.as_slice() {
            [] => Area::value_variants(),
            named => named,
        };
        let is_named = |test: &Test| self.only.iter().any(|text| test.name.contains(text));
        let all = areas.iter().flat_map(|&area| suite.tests(area));
        let mut tests: Vec<_> = all.filter(|test| self.only.is_empty() || is_named(test)).collect();
        // The cheap ones come first, shuffled, so that part of a run is a fair sample of them.
        let shuffled =
            |test: &Test| BuildHasherDefault::<DefaultHasher>::new().hash_one(&test.name);
        tests.sort_by_key(|test| (test.area == Area::Algorithms, test.is_heavy(), shuffled(test)));
        tests
    }

    fn is_due(&self, test: &Test, earlier: Option<&Entry>) -> bool {
        if test.gigabytes > self.memory || (self.light && test.is_heavy()) {
            return false;
        }
        let Some(earlier) = earlier else { return true };
        let verdict = earlier.trial.verdict;
        let is_older = earlier.build != this_build();
        let asked_for = match self.again {
            None => false,
            Some(Again::Failed) => is_older && !is_good(verdict),
            Some(Again::Older) => is_older,
            Some(Again::All) => true,
        };
        asked_for || (verdict == Verdict::Unfinished && earlier.limit_s < self.limit)
    }
}

fn is_good(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::RolledBack | Verdict::Passed | Verdict::Refused)
}

fn main() -> ExitCode {
    let options = Options::parse();
    // `cargo test --all-targets` runs this too, without the flag.
    if !options.bench && options.areas.is_empty() {
        return ExitCode::SUCCESS;
    }
    let started = Instant::now();
    let flavor = Flavor::WITH_INTEL.into_iter().find(|flavor| flavor.name() == options.mpi);
    let (Some(suite), Some(mpi)) = (Suite::find(), flavor.and_then(Mpi::find)) else {
        eprintln!("hint: scripts/test installs it");
        return ExitCode::FAILURE;
    };
    let tests = options.tests(&suite);
    if tests.is_empty() {
        eprintln!("error: no test has such a name\nhint: names read like \"coll/allred 4\"");
        return ExitCode::FAILURE;
    }
    let builder = Builder::new(&suite, &mpi);
    let mut ledger =
        Ledger::open(&builder.directory.with_file_name(format!("{}.jsonl", options.mpi)));

    let mut due: Vec<_> = tests.iter().collect();
    due.retain(|test| options.is_due(test, ledger.get(test)));
    let mut due = due.into_iter();
    while options.stop_after.is_none_or(|seconds| started.elapsed().as_secs() < seconds) {
        let Some(test) = due.next() else { break };
        let began = Instant::now();
        let trial = Trial::run(&builder, test, Duration::from_secs(options.limit));
        let spent_s = began.elapsed().as_secs_f64();
        eprintln!("{spent_s:6.1} s  {:?}  {}", trial.verdict, test.name);
        let (limit_s, build) = (options.limit, this_build());
        ledger.add(Entry { test: test.name.clone(), trial, limit_s, spent_s, build });
    }

    let entries = || tests.iter().filter_map(|test| ledger.get(test));
    for Entry { test, trial, .. } in entries().filter(|entry| !is_good(entry.trial.verdict)) {
        println!("{:?}: {test}", trial.verdict);
        if options.evidence {
            println!("{}\n", trial.evidence);
        }
    }
    summary::print(&tests, &ledger);
    if due.len() > 0 {
        eprintln!("{} tests are left; the same command goes on", due.len());
        return ExitCode::from(MORE_TO_DO);
    }
    ExitCode::from(u8::from(entries().any(|entry| is_fault(entry.trial.verdict))))
}
