//! The commands, and what `belay run` does with endings, signals, streams and job directories.

pub mod directories;
mod endings;
mod streams;

use belay_control::layout;
use serde_json::json;

use crate::harness::{Flavor, Launch, Mpi, Site};

/// `belay run` of `conduct.c`.
fn conduct(site: &Site, mpi: &Mpi, arguments: &[&str]) -> Launch {
    site.run(mpi.compile("conduct.c")).args(arguments)
}

#[test]
fn every_command_shows_an_example() {
    let site = Site::new();
    for command in ["run", "status", "checkpoint", "stop", "resume", "clean", "report"] {
        let help = site.output(site.belay().args([command, "--help"])).success().stdout;
        assert!(help.contains(&format!("Example:\n  belay {command}")), "{help}");
    }
}

#[test]
fn bad_flags_are_refused_before_anything_starts() {
    let site = Site::new();
    for flags in [["-n", "0"], ["--every", "5"], ["--every", "0s"], ["--protocol", "hope"]] {
        site.output(site.belay().arg("run").args(flags).arg("true")).code(2).says(flags[1]);
    }
    assert!(!site.path("belay").exists());
}

#[test]
fn commands_without_a_job_say_so() {
    let site = Site::new();
    for command in ["status", "checkpoint", "stop", "resume", "clean", "report"] {
        site.ask(command, &[]).failure().says("there is no job").says("hint:");
    }
}

#[test]
fn mpirun_spelling_and_the_newest_default_directory() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("conduct.c"));
    for ranks in [1, 3] {
        let mut run = site.belay();
        run.args(["run", "--every", "never", "-np", &ranks.to_string()]).arg(&program);
        assert_eq!(site.output(run.args(["halves", "1"])).success().stdout.lines().count(), ranks);
        let status = site.output(site.belay().args(["status", "--json"])).success().json();
        assert_eq!(status["state"], "finished");
        assert_eq!(status["ranks"].as_array().unwrap().len(), ranks);
    }
}

#[test]
fn status_and_report_follow_the_job_and_outlive_its_images() {
    let site = Site::new();
    let job = conduct(&site, &need!(Flavor::OpenMpi4), &["wait"]).start();
    job.wait_at("0");
    let status = || site.ask("status", &["--json"]).success().json();
    for epoch in 1..=3 {
        assert_eq!(
            site.ask("checkpoint", &["--json"]).success().json(),
            json!({"checkpoint": epoch})
        );
    }
    let first = layout::epoch(&site.job_directory(), 1);
    job.wait_for("the oldest epoch to go", || (!first.exists()).then_some(()));
    assert!(status()["disk_bytes"].as_u64().unwrap() > 1 << 20);
    job.kill_and_recover(1);
    job.open("0");
    job.finish().success().says("rank 1 was killed by SIGKILL; rolling back to checkpoint 3\n");

    assert_eq!((&status()["state"], &status()["disk_bytes"]), (&json!("finished"), &json!(0)));
    let report = site.ask("report", &["--json"]).success().json();
    assert_eq!(report["findings"], json!([]));
    assert_eq!(report["recoveries"][0]["epoch"], 3);
    for (index, epoch) in (0..3).zip(1..) {
        let entry = &report["checkpoints"][index];
        assert_eq!(entry["epoch"], epoch);
        assert!(entry["pause_ms"].as_f64().unwrap() > 0.0 && entry["bytes"].as_u64().unwrap() > 0);
    }
    site.ask("checkpoint", &[]).failure().says("not running");
    site.ask("resume", &[]).failure().says("has finished");
}

#[test]
fn clean_frees_kept_images_but_not_those_of_a_running_job() {
    let site = Site::new();
    let job = conduct(&site, &need!(Flavor::OpenMpi4), &["wait"]).flags(["--keep"]).start();
    let image = layout::image(&site.job_directory(), job.checkpoint(), 0);
    site.ask("clean", &[]).failure().says("is running");
    job.open("0");
    job.finish().success();
    assert!(image.exists());
    assert!(site.ask("clean", &["--json"]).success().json()["freed_bytes"].as_u64().unwrap() > 0);
    assert!(!image.exists());
    assert_eq!(site.ask("report", &["--json"]).json()["checkpoints"][0]["epoch"], 1);
}
