//! libfabric's own tests, on the provider alone. docs/provider.md says which do not apply, and why.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use rustix::thread::{CpuSet, UnshareFlags, sched_getcpu, sched_setaffinity, unshare_unsafe};

use crate::harness::{Job, Outcome, Site, conda_environments, skip};

const LOOPBACK: &str = "127.0.0.1";

/// Each runs as a server and a client, which swap addresses over a socket.
const MESSAGES: &[&str] = &[
    "rdm",
    "rdm -U",
    "av_xfer -e rdm",
    "cq_data -e rdm",
    "rdm_tagged_peek",
    "multi_ep -e rdm -v",
    "multi_recv -e rdm -I 5",
    "recv_cancel -e rdm -V",
    "unexpected_msg -e rdm -I 10",
    "bw -e rdm -v -T 1",
    "bw -e rdm -v -T 1 -U",
    "rdm_multi_client -C 3 -I 5",
    "rdm_multi_client -C 3 -I 5 -U",
    "unmap_mem -e rdm",
];
const BENCHMARKS: &[&str] = &[
    "rdm_pingpong -I 5 -W 8",
    "rdm_pingpong -I 5 -W 8 -U",
    "rdm_pingpong -I 5 -W 8 -v",
    "rdm_pingpong -I 5 -W 8 -v -U",
    "rdm_cntr_pingpong -I 5 -W 8",
    "rdm_tagged_pingpong -I 5 -W 8",
    "rdm_tagged_pingpong -I 5 -W 8 -U",
    "rdm_tagged_pingpong -I 5 -W 8 -v",
    "rdm_tagged_pingpong -I 5 -W 8 -v -U",
    "rdm_tagged_bw -I 5 -W 8",
    "rdm_tagged_bw -I 5 -W 8 -U",
    "rdm_tagged_bw -I 5 -W 8 -v",
    "rdm_tagged_bw -I 5 -W 8 -v -U",
];
const ONE_SIDED: &[&str] = &[
    "rma_bw -e rdm -o write -I 5 -W 8",
    "rma_bw -e rdm -o write -I 5 -W 8 -U",
    "rma_bw -e rdm -o read -I 5 -W 8",
    "rma_bw -e rdm -o read -I 5 -W 8 -U",
    "rma_bw -e rdm -o writedata -I 5 -W 8",
    "rma_bw -e rdm -o writedata -I 5 -W 8 -U",
    "rdm_atomic -I 5 -o all",
    "rdm_atomic -I 5 -o all -U",
    "rdm_rma_event",
    "multi_mr -e rdm -V",
    "rdm_multi_domain -V",
];

/// Runs the programs in a network of their own, where their fixed ports are free.
struct Bench {
    site: Site,
    programs: PathBuf,
    environment: serde_json::Value,
}

impl Bench {
    fn new() -> Option<Self> {
        let programs = conda_environments().join("fabtests");
        if !programs.is_dir() {
            skip("fabtests is not installed");
            return None;
        }
        // SAFETY: only this thread's network changes, and not its descriptors.
        if unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_err() {
            skip("a network namespace takes root");
            return None;
        }
        // Processes with a core each spin, and crawl if other tests take those cores.
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        let site = Site::new();
        site.output(Command::new("ip").args(["link", "set", "lo", "up"])).success();
        let environment = site.output(site.belay().args(["env", "--json"])).success().json();
        Some(Self { site, programs, environment })
    }

    fn start(&self, line: &str) -> Job {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.programs.join(format!("fi_{}", words.next().unwrap())));
        for name in ["FI_PROVIDER", "FI_PROVIDER_PATH"] {
            command.env(name, self.environment[name].as_str().unwrap());
        }
        self.site.spawn(command.args(["-p", "belay"]).args(words))
    }

    fn start_server(&self, line: &str) -> Job {
        const LISTENING: &str = " 0A ";
        let server = self.start(line);
        let sockets = || fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        server.wait_for("a listener", || sockets().contains(LISTENING).then_some(()));
        server
    }

    fn run(&self, line: &str) -> Outcome {
        self.start(line).finish()
    }
}

/// Two at a time: they mostly sleep, but some fill a gibibyte.
fn pairs_pass(lines: &[&str]) {
    let pair_passes = |line: &str| {
        let Some(bench) = Bench::new() else { return };
        let server = bench.start_server(&format!("{line} -E -s {LOOPBACK}"));
        bench.run(&format!("{line} -E {LOOPBACK}")).success();
        server.finish().success();
    };
    for lines in lines.chunks(2) {
        thread::scope(|scope| {
            for line in lines {
                let named = thread::Builder::new().name(format!("fi_{line}"));
                named.spawn_scoped(scope, || pair_passes(line)).unwrap();
            }
        });
    }
}

#[test]
fn messages() {
    pairs_pass(MESSAGES);
}

#[test]
fn benchmarks() {
    pairs_pass(BENCHMARKS);
}

#[test]
fn one_sided() {
    pairs_pass(ONE_SIDED);
}

#[test]
fn three_processes() {
    let Some(bench) = Bench::new() else { return };
    for kind in ["msg", "rma"] {
        let line = format!("multinode -C {kind} -n 3 -I 5 -s {LOOPBACK}");
        let jobs = [bench.start_server(&line), bench.start(&line), bench.start(&line)];
        for job in jobs {
            job.finish().success();
        }
    }
}

#[test]
fn units() {
    let Some(bench) = Bench::new() else { return };
    bench.run("dom_test -n 2").success();
    for line in ["eq_test", "cq_test", "mr_test", "cntr_test"] {
        let report = bench.run(line).success().stdout;
        assert!(report.contains("PASS") && !report.contains("FAIL"), "{report}");
    }
    // An address exists only once there is an endpoint, so none comes from a host and a service.
    let report = bench.run("getinfo_test").stdout;
    let counts =
        ["PASS", "FAIL: source addrlen not set", "FAIL"].map(|it| report.matches(it).count());
    assert_eq!(counts, [26, 10, 10], "{report}");
}
