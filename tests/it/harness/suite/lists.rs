//! Reads the suite's `testlist` files.

use std::fs;
use std::time::Duration;

use clap::ValueEnum;

use super::Suite;

/// What the suite's own runner allows a test that names no limit.
const DEFAULT_LIMIT: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Area {
    PointToPoint,
    Collectives,
    Communicators,
    Datatypes,
    Rma,
    Threads,
    Io,
    DynamicProcesses,
    /// The collectives again, with each of MPICH's algorithms forced in turn
    Algorithms,
}

impl Area {
    fn directories(self) -> &'static [&'static str] {
        match self {
            Self::PointToPoint => &["pt2pt", "part"],
            Self::Collectives | Self::Algorithms => &["coll"],
            Self::Communicators => &["comm", "group", "topo", "attr"],
            Self::Datatypes => &["datatype"],
            Self::Rma => &["rma"],
            Self::Threads => &[
                "threads/pt2pt",
                "threads/coll",
                "threads/comm",
                "threads/rma",
                "threads/part",
                "threads/init",
                "threads/mpi_t",
            ],
            Self::Io => &["io"],
            Self::DynamicProcesses => &["spawn", "threads/spawn"],
        }
    }

    fn lists(self) -> &'static [&'static str] {
        match self {
            Self::Algorithms => &["testlist.cvar"],
            _ => &["testlist", "testlist.in", "testlist.dtp"],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Test {
    /// The directory and the line of the list, such as `coll/allred 4 -count=10`.
    pub name: String,
    pub area: Area,
    pub directory: &'static str,
    pub program: String,
    pub ranks: u32,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub limit: Duration,
    /// The memory that the list says it needs, if that is notable.
    pub gigabytes: f64,
}

impl Suite {
    /// Each test once, in the order of the lists.
    pub fn tests(&self, area: Area) -> Vec<Test> {
        let mut tests: Vec<Test> = Vec::new();
        for directory in area.directories() {
            let read = |list| fs::read_to_string(self.root.join(directory).join(list)).ok();
            let lists: Vec<_> = area.lists().iter().filter_map(read).collect();
            assert!(!lists.is_empty(), "{} has no list in {directory}", self.root.display());
            let lines = lists.iter().flat_map(|list| list.lines());
            for test in lines.filter_map(|line| Test::parse(area, directory, line)) {
                if tests.iter().all(|earlier| earlier.name != test.name) {
                    tests.push(test);
                }
            }
        }
        tests
    }
}

impl Test {
    fn parse(area: Area, directory: &'static str, line: &str) -> Option<Self> {
        // A leading `@name@` is where `configure` can switch a test off; here all are on.
        let line =
            line.strip_prefix('@').map_or(Some(line), |rest| Some(rest.split_once('@')?.1))?;
        let mut words = line.split('#').next()?.split_whitespace();
        let program = words.next()?.to_owned();
        let ranks = words.next().map_or(2, |word| word.parse().expect("a number of ranks"));
        let mut test = Self {
            name: format!("{directory}/{program} {ranks}"),
            area,
            directory,
            program,
            ranks,
            arguments: Vec::new(),
            environment: Vec::new(),
            limit: DEFAULT_LIMIT,
            gigabytes: 0.0,
        };
        for (key, value) in words.filter_map(|word| word.split_once('=')) {
            match key {
                "arg" => test.arguments.push(value.into()),
                "env" => {
                    let (name, value) = value.split_once('=').expect("a variable has a value");
                    test.environment.push((name.into(), value.into()));
                }
                "timeLimit" => test.limit = Duration::from_secs(value.parse().expect("seconds")),
                "mem" => test.gigabytes = value.parse().expect("gigabytes"),
                // Tests that are marked as failing or as going beyond the standard are run too.
                "xfail" | "strict" => {}
                _ => panic!("{directory} has a test with the unknown option {key}: {line}"),
            }
            if matches!(key, "arg" | "env") {
                test.name += &format!(" {value}");
            }
        }
        Some(test)
    }

    /// Whether its line suggests minutes rather than seconds.
    pub fn is_heavy(&self) -> bool {
        const MANY_ELEMENTS: u64 = 60_000;
        let counts = self.arguments.iter().filter_map(|argument| argument.split_once('='));
        self.gigabytes > 0.0
            || self.limit > DEFAULT_LIMIT
            || counts
                .filter(|(name, _)| matches!(*name, "-count" | "-sendcnt"))
                .any(|(_, count)| count.parse().is_ok_and(|count: u64| count > MANY_ELEMENTS))
    }
}
