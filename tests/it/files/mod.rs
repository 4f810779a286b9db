//! Files roll back with the job.

mod calls;
mod nodes;

use std::fs;
use std::path::Path;
use std::process::Command;

use belay_control::layout;

use crate::harness::{Flavor, Job, Launch, Mpi, Site};

/// Formats for `find`, of all but directories.
const CONTENT: &str = "%p %M %s %l\n";
const TIMES: &str = "%p %M %s %l %T@\n";

/// A listing of a tree, with the checksums of its files.
fn describe(site: &Site, top: &str, format: &str) -> String {
    let mut find = Command::new("find");
    find.args([top, "-mindepth", "1", "-type", "d", "-printf", "%p %M\n", "-o", "-printf", format]);
    let listing = site.output(find.args(["-type", "f", "-exec", "cksum", "{}", "+"])).success();
    let mut lines: Vec<_> = listing.stdout.lines().collect();
    lines.sort_unstable();
    lines.join("\n")
}

/// Checkpoints at one gate of `output.c`, and goes on to the next.
fn run_past_checkpoint(job: &Job, stage: u32) {
    job.wait_at(&stage.to_string());
    job.site.forbid_fresh_start();
    job.checkpoint();
    job.open(&stage.to_string());
    job.wait_at(&(stage + 1).to_string());
}

fn open_all_gates(site: &Site) {
    (0..5).for_each(|stage| site.open(&stage.to_string()));
}

fn undisturbed(launch: impl Fn(&Site) -> Launch) -> String {
    let site = Site::new();
    open_all_gates(&site);
    launch(&site).finish().success();
    describe(&site, "out", CONTENT)
}

/// Two kills, each a stage after a checkpoint, must not show in the files.
fn ends_as_undisturbed(site: &Site, launch: impl Fn(&Site) -> Launch) {
    let job = launch(site).start();
    for (stage, victim) in [(0, 0), (2, 1)] {
        run_past_checkpoint(&job, stage);
        job.kill_and_recover(victim);
        job.open(&(stage + 1).to_string());
    }
    open_all_gates(site);
    job.finish().success();
    assert_eq!(describe(site, "out", CONTENT), undisturbed(launch));
    assert_eq!(kept(site), [""; 0]);
}

fn kept(site: &Site) -> Vec<String> {
    let copies = fs::read_dir(layout::kept(&site.job_directory())).into_iter().flatten();
    copies.map(|copy| fs::read_to_string(copy.unwrap().path()).unwrap()).collect()
}

on_each_mpi!(files_end_as_without_failures);
fn files_end_as_without_failures(mpi: &Mpi) {
    let program = mpi.compile("files/output.c");
    ends_as_undisturbed(&Site::new(), |site| site.run(&program));
}

#[test]
fn before_the_first_checkpoint_they_return_to_the_start() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let site = Site::new();
    let job = site.run(&program).start();
    job.wait_at("0");
    job.kill_and_recover(1);
    open_all_gates(&site);
    job.finish().success();
    assert_eq!(describe(&site, "out", CONTENT), undisturbed(|site| site.run(&program)));
}

fn wrapper_runs_once(program: &Path, body: &str) -> Site {
    let script = format!("mkdir -p out; out=out/shell-$BELAY_RANK; {body}");
    let site = Site::new();
    ends_as_undisturbed(&site, |site| {
        site.run("sh").args(["-c", &script, program.to_str().unwrap()])
    });
    site
}

#[test]
fn wrapper_script_with_redirections() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let body = "echo before >>$out.log; $0 >$out; echo after >>$out.log";
    let site = wrapper_runs_once(&program, body);
    assert_eq!(site.read("out/shell-0.log"), "before\nafter\n");
    assert_eq!(site.read("out/shell-1"), "stage 0\nstage 1\nstage 2\nstage 3\nstage 4\n");
}

#[test]
fn wrapper_script_that_shares_its_output_with_the_program() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let site = wrapper_runs_once(&program, "rm -f $out; exec >$out; echo before; $0; echo after");
    let stages = "stage 0\nstage 1\nstage 2\nstage 3\nstage 4\n";
    assert_eq!(site.read("out/shell-0"), format!("before\n{stages}after\n"));
}

#[test]
fn wrapper_script_that_makes_its_directory_anew() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let body = "mv $out $out.old; mkdir $out; cd $out; (cd ../..; exec $0) >log; cp log copy";
    let site = wrapper_runs_once(&program, body);
    assert_eq!(site.read("out/shell-0/copy"), site.read("out/shell-0/log"));
}

#[test]
fn wrapper_script_that_expects_its_directory_to_be_new() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let body = "set -e; mkdir $out; ln -s log $out/link; mkdir $out || echo twice >$out/again; \
        n=0; until mkdir $out/$n; do n=$((n + 1)); done; $0 >$out/log; echo after >$out/$n/end";
    let site = wrapper_runs_once(&program, body);
    assert_eq!(site.read("out/shell-1/0/end"), "after\n");
}

#[test]
fn wrapper_script_that_pipes_into_tee() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let body = "{ echo before; $0; echo after; } | { sleep 0.1; exec tee $out >$out.copy; }";
    let site = wrapper_runs_once(&program, body);
    let stages = "stage 0\nstage 1\nstage 2\nstage 3\nstage 4\n";
    assert_eq!(site.read("out/shell-0"), format!("before\n{stages}after\n"));
}

#[test]
fn wrapper_script_that_makes_up_names_is_warned_of() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    for (script, is_warned) in
        [("$0 >log.$$", true), ("$0 $$", true), ("$0 x >log.$PMI_RANK", false)]
    {
        let site = Site::new();
        let script = format!("{script}; true");
        let job = site.run("sh").args(["-c", &script, program.to_str().unwrap()]).start();
        run_past_checkpoint(&job, 0);
        job.kill_and_recover(0);
        open_all_gates(&site);
        let outcome = job.finish().success();
        assert_eq!(outcome.stderr.contains("mktemp"), is_warned, "{outcome}");
    }
}

#[test]
fn an_open_file_that_was_removed_or_emptied_is_named() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let site = Site::new();
    let job = site.run("sh").args(["-c", "exec $0 >>log.$PMI_RANK"]).args([program]).start();
    run_past_checkpoint(&job, 0);
    job.stop();
    open_all_gates(&site);
    fs::remove_file(site.path("log.0")).unwrap();
    site.resume(&[]).finish().code(1).says("log.0 open, which is gone").says("hint:");
    site.write("log.0", "");
    site.resume(&[]).finish().success().says("log.0 has 0 bytes");
}

#[test]
fn a_foreign_change_is_kept_and_named() {
    let program = need!(Flavor::OpenMpi4).compile("files/output.c");
    let site = Site::new();
    let job = site.run(&program).start();
    run_past_checkpoint(&job, 0);
    site.write("out/reopened-0-0", "0\n1\nmy note\n");
    site.write("out/directory-0-1/mine", "my file\n");
    job.kill_and_recover(0);
    open_all_gates(&site);
    job.finish().success().says("out/reopened-0-0");
    assert_eq!(kept(&site), ["0\n1\nmy note\n"]);
    assert_eq!(site.read("out/reopened-0-0"), "0\n1\n2\n3\n4\n");
    assert_eq!(site.read("out/directory-0-1/mine"), "my file\n");
}

#[test]
fn ranks_that_talk_through_a_file_agree_with_it() {
    relay_survives_kills(Site::new().run(need!(Flavor::OpenMpi4).compile("files/relay.c")).start());
}

fn relay_survives_kills(job: Job) {
    let site = job.site.clone();
    job.wait_at("end");
    site.forbid_fresh_start();
    let size = || site.path("count").metadata().unwrap().len();
    for round in 0..6 {
        job.checkpoint();
        let at_checkpoint = size();
        job.wait_for("more lines", || (size() > at_checkpoint + 100).then_some(()));
        job.kill_and_recover(round % 2);
    }
    site.open("end");
    job.finish().success();
    let count = site.read("count");
    assert!(count.lines().zip(0..).all(|(line, number)| line.trim().parse() == Ok(number)));
}
