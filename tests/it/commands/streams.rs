//! Standard output and standard input.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::conduct;
use crate::harness::{Flavor, Job, Mpi, Site};

#[test]
fn lines_of_different_ranks_do_not_mix() {
    let run = conduct(&Site::new(), &need!(Flavor::OpenMpi4), &["halves", "2000"]);
    let output = run.finish().success().stdout;
    for rank in 0..2 {
        let own = output.lines().filter(|line| line.starts_with(&format!("rank {rank}")));
        let line = |line| format!("rank {rank} begins line {line} and rank {rank} ends it");
        assert!(own.eq((0..2000).map(line)), "{output}");
    }
}

#[test]
fn a_line_is_shown_once_even_if_it_changes_and_half_a_line_is_shown() {
    let job = conduct(&Site::new(), &need!(Flavor::OpenMpi4), &["changing"]).start();
    job.wait_at("0");
    job.checkpoint();
    job.open("0");
    job.wait_for_output("prompt> ");
    fs::remove_file(job.site.path("gate-0")).unwrap();
    job.kill_and_recover(0);
    job.open("1");
    job.open("0");
    job.finish().success().prints("took 1 s\nprompt> done\n");
}

#[test]
fn a_backtrace_hides_no_later_output() {
    let job = conduct(&Site::new(), &need!(Flavor::OpenMpi4), &["changing"]).start();
    job.wait_at("0");
    job.checkpoint();
    assert!(job.rank_process(1).unwrap().signal(Signal::SEGV));
    job.wait_recovered(1);
    job.open("0");
    job.open("1");
    job.finish().success().says("rank 1 waits at gate 1\n");
}

/// A flood of output, piped into `reader`.
fn flood_into(site: &Site, mpi: &Mpi, reader: &str) -> Job {
    let script = format!(r#"set -o pipefail; "$0" run -n 2 --dir "$1" "$2" flood | {reader}"#);
    let mut shell = Command::new("bash");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_belay")]).stdin(Stdio::null());
    site.spawn(shell.arg(site.job_directory()).arg(mpi.compile("conduct.c")))
}

#[test]
fn the_job_outlives_its_reader() {
    let job = flood_into(&Site::new(), &need!(Flavor::OpenMpi4), "head -n 1");
    job.wait_for_output("cannot write to standard output");
    job.checkpoint();
    job.open("0");
    job.finish().success();
}

#[test]
fn a_stalled_reader_holds_up_the_ranks_but_not_the_commands() {
    let reader = "{ until [ -e gate-0 ]; do sleep 0.01; done; wc -c; }";
    let job = flood_into(&Site::new(), &need!(Flavor::OpenMpi4), reader);
    job.wait_running();
    // Long enough for ranks that nothing holds up to print far more than is allowed below.
    std::thread::sleep(std::time::Duration::from_secs(2));
    job.checkpoint();
    job.kill_and_recover(0);
    job.open("0");
    let bytes: u64 = job.finish().success().stdout.trim().parse().unwrap();
    assert!((4 << 20..32 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn a_stalled_reader_tears_no_line() {
    let reader = "{ until [ -e gate-0 ]; do sleep 0.01; done; awk 'length != 1000' | wc -l; }";
    let job = flood_into(&Site::new(), &need!(Flavor::OpenMpi4), reader);
    job.wait_running();
    // Each checkpoint takes what the held ranks have written, which ends in the middle of a line.
    for _ in 0..3 {
        std::thread::sleep(std::time::Duration::from_millis(700));
        job.checkpoint();
    }
    job.open("0");
    job.finish().success().prints("0\n");
}

fn numbered_lines() -> String {
    (0..60_000).map(|line| format!("{line}\n")).collect()
}

#[test]
fn piped_input_is_replayed_after_a_rollback() {
    let run = conduct(&Site::new(), &need!(Flavor::OpenMpi4), &["copy", "100000"]);
    let mut job = run.stdin(Stdio::piped()).start();
    let mut pipe = job.stdin();
    std::thread::spawn(move || pipe.write_all(numbered_lines().as_bytes()));
    job.wait_at("0");
    job.checkpoint();
    job.open("0");
    job.wait_at("1");
    job.kill_and_recover(1);
    job.open("1");
    job.finish().success().prints(&numbered_lines());
}

#[test]
fn a_resumed_job_reads_the_rest_of_its_input_file() {
    let site = Site::new();
    site.write("input", numbered_lines());
    let run = conduct(&site, &need!(Flavor::OpenMpi4), &["copy", "1000"]);
    let job = run.stdin(File::open(site.path("input")).unwrap()).start();
    job.wait_at("0");
    let before = job.stop().stdout;
    site.open("0");
    site.open("1");
    assert!(before + &site.resume(&[]).finish().success().stdout == numbered_lines());
}
