//! Changes by something other than the job are never lost.

use std::fs;

use crate::job::Job;

#[track_caller]
fn roll_back_keeping(job: &Job, epoch: u32, name: &str, content: &str) {
    let kept = job.journal.roll_back(epoch).unwrap();
    assert_eq!(kept.len(), 1, "{kept:?}");
    assert_eq!(kept[0].original, job.path(name));
    assert_eq!(fs::read_to_string(&kept[0].copy).unwrap(), content);
    job.roll_back(epoch);
}

#[test]
fn after_the_jobs_last_change() {
    let job = Job::new();
    job.append("log", "one\n");
    job.commit(1);
    job.append("log", "two\n");
    job.plant("log", "one\ntwo\nnote\n");
    roll_back_keeping(&job, 1, "log", "one\ntwo\nnote\n");
    assert_eq!(job.read("log"), "one\n");
}

#[test]
fn between_the_jobs_changes_and_across_a_restart() {
    let mut job = Job::new();
    job.plant("log", "one\n");
    job.append("log", "two\n");
    job.plant("log", "one\ntwo\nnote\n");
    job.append("log", "three\n");
    job.commit(1);
    job.append("log", "four\n");
    job.reopen();
    roll_back_keeping(&job, 0, "log", "one\ntwo\nnote\nthree\nfour\n");
    assert_eq!(job.read("log"), "one\n");
}

#[test]
fn before_the_cut_is_not_reported() {
    let job = Job::new();
    job.append("log", "one\n");
    job.plant("log", "one\nnote\n");
    job.append("log", "two\n");
    job.commit(1);
    job.append("log", "three\n");
    job.roll_back(1);
    roll_back_keeping(&job, 0, "log", "one\nnote\ntwo\n");
}

#[test]
fn a_new_file_that_an_editor_replaced() {
    let job = Job::new();
    job.replace("result", "ours");
    job.plant("saved", "mine");
    fs::rename(job.path("saved"), job.path("result")).unwrap();
    roll_back_keeping(&job, 0, "result", "mine");
    assert!(!job.path("result").exists());
}

#[test]
fn a_file_in_the_place_of_a_deleted_or_renamed_one() {
    let job = Job::new();
    job.plant("input", "original");
    job.remove("input").unwrap();
    job.plant("input", "first");
    roll_back_keeping(&job, 0, "input", "first");
    job.rename("input", "done").unwrap();
    job.plant("input", "second");
    roll_back_keeping(&job, 0, "input", "second");
    assert_eq!(job.read("input"), "original");
}

#[test]
fn a_file_in_a_directory_that_the_job_made() {
    let job = Job::new();
    job.mkdir("out").unwrap();
    job.replace("out/ours", "ours");
    job.plant("out/notes", "mine");
    job.roll_back(0);
    assert_eq!(job.read("out/notes"), "mine");
    assert!(!job.path("out/ours").exists());

    job.assert_may_make_again("out");
}
