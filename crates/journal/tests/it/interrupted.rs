//! Writers and rollbacks that get `SIGKILL`. The victims are further runs of this test program.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use belay_journal::Journal;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::cluster::Cluster;
use crate::job::{self, DISK, Job, MEMORY, Process};
use crate::random::{apply, change, populate};

const READY: &str = "the victim is ready";

fn start(job: &Job, role: &str) -> Child {
    start_on(&job.directory, &job.journal, &job.work, role)
}

fn start_on(directory: &Path, journal: &Journal, work: &Path, role: &str) -> Child {
    let mut victim = Command::new(env::current_exe().unwrap())
        .args(["--exact", "interrupted::victim", "--ignored", "--nocapture"])
        .envs([("VICTIM_JOB", directory), ("VICTIM_WORK", work)])
        .env("VICTIM_STATE", journal.state())
        .env("VICTIM_ROLE", role)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(victim.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(READY)));
    victim
}

#[test]
#[ignore = "the other tests here start it"]
fn victim() {
    let Ok(role) = env::var("VICTIM_ROLE") else { return };
    let [directory, work, state] = ["VICTIM_JOB", "VICTIM_WORK", "VICTIM_STATE"]
        .map(|name| PathBuf::from(env::var_os(name).unwrap()));
    if role == "agent" {
        let journal = job::open(&directory);
        println!("{READY}");
        journal.roll_back(0).unwrap();
    } else {
        println!("{READY}");
        change_at_random(&Process::attach(&state, &work, 0), role == "linking writer", 100_000);
    }
}

pub fn change_at_random(process: &Process, hard_links: bool, count: usize) {
    let (mut runner, mut files, steps) = (TestRunner::default(), Vec::new(), change(hard_links));
    for fill in (0..=u8::MAX).cycle().take(count) {
        apply(process, &mut files, &steps.new_tree(&mut runner).unwrap().current(), fill);
        files.drain(..files.len().saturating_sub(8));
    }
}

#[test]
fn killed_writers() {
    for (journal, role) in [(MEMORY, "linking writer"), (DISK, "writer")] {
        let job = Job::on(MEMORY, journal);
        populate(&job);
        let before = job.tree();
        for round in 0..20 {
            let mut victims = [(); 3].map(|()| start(&job, role));
            // The others go on, though the dead one may hold the lock and is not reaped.
            for victim in &mut victims {
                thread::sleep(Duration::from_micros(300 * round));
                victim.kill().unwrap();
            }
            victims.iter_mut().for_each(|victim| drop(victim.wait()));
            job.journal.roll_back(0).unwrap();
            assert_eq!(job.tree(), before, "{role}, round {round}");
        }
    }
}

#[test]
fn killed_rollbacks() {
    for (journal, hard_links) in [(MEMORY, true), (DISK, false)] {
        let mut job = Job::on(MEMORY, journal);
        populate(&job);
        let before = job.tree();
        for round in 0..10 {
            change_at_random(&job, hard_links, 100);
            job.commit(round + 1);
            change_at_random(&job, hard_links, 100);
            for attempt in 0..8 {
                let mut agent = start(&job, "agent");
                thread::sleep(Duration::from_micros(500 * attempt));
                agent.kill().unwrap();
                agent.wait().unwrap();
            }
            job.reopen();
            job.journal.roll_back(0).unwrap();
            assert_eq!(job.tree(), before, "round {round}");
        }
    }
}

#[test]
fn writers_killed_in_their_turn_and_rollbacks_repeated_elsewhere() {
    let mut cluster = Cluster::on(MEMORY, MEMORY, 3);
    populate(&cluster[0]);
    let before = cluster[0].tree();
    for round in 0..20 {
        let start = |node: usize, role| {
            start_on(&cluster.directory, &cluster.nodes[node].journal, &cluster.work, role)
        };
        let mut victims = [0, 1, 2].map(|node| start(node, "linking writer"));
        for (node, victim) in victims.iter_mut().enumerate() {
            thread::sleep(Duration::from_micros(500 * round));
            victim.kill().unwrap();
            victim.wait().unwrap();
            // The last node is lost, and may keep the turn for good.
            if node < 2 {
                cluster.nodes[node].journal.tidy();
                assert!(!cluster.nodes[node].journal.has_turn());
            }
        }
        for attempt in 0..4 {
            let mut agent = start(0, "agent");
            thread::sleep(Duration::from_micros(1500 * attempt));
            agent.kill().unwrap();
            agent.wait().unwrap();
        }
        for _ in 0..3 {
            cluster.lose(0);
            cluster.add();
        }
        cluster.try_roll_back(0).unwrap();
        assert_eq!(cluster[0].tree(), before, "round {round}");
    }
}
