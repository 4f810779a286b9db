//! Kills the ranks of a self-checking program at random moments, and checks what it leaves.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use belay_control::{Epoch, layout};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rustix::process::Signal;

use super::{Job, Mpi, Site, Status};

/// Several jobs share the kills, since only a young job can be hit in its start-up.
const KILLS_A_JOB: u32 = 6;

/// What a job was last seen doing when one of its ranks was killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Starting,
    Computing,
    Checkpointing,
    Recovering,
}

/// Returns how many kills met each moment. Panics on a hang or a wrong result.
pub fn run(mpi: &Mpi, seed: u64, kills: u32) -> BTreeMap<Moment, u32> {
    eprintln!("campaign on {} with seed {seed}", mpi.flavor.name());
    let program = mpi.compile("campaign.c");
    let mut dice = ChaCha8Rng::seed_from_u64(seed);
    let mut tally = BTreeMap::new();
    for done in (0..kills).step_by(KILLS_A_JOB as usize) {
        let ranks = 2 + dice.next_u32() % 2;
        let job = Site::new().run(&program).ranks(ranks).every("0.1s");
        let job = job.flags(["--max-restarts", "1000"]).start();
        for kill in 0..KILLS_A_JOB.min(kills - done) {
            let aim = match (kill, dice.next_u32() % 3) {
                (0, _) => Moment::Starting,
                (_, 0) => Moment::Computing,
                (_, 1) => Moment::Checkpointing,
                _ => Moment::Recovering,
            };
            let victim = dice.next_u32() % ranks;
            let lateness = f64::from(dice.next_u32()) / f64::from(u32::MAX);
            *tally.entry(strike(&job, aim, victim, lateness)).or_default() += 1;
        }
        check_ending(job, ranks);
    }
    tally
}

/// Kills the victim at about the moment aimed at; `lateness`, from 0 to 1, says how far into it.
fn strike(job: &Job, aim: Moment, victim: u32, lateness: f64) -> Moment {
    let typical_ms = match aim {
        Moment::Starting => 100,
        Moment::Recovering => 10,
        Moment::Computing => 200,
        Moment::Checkpointing => 15,
    };
    let settled = matches!(aim, Moment::Computing | Moment::Checkpointing);
    if settled {
        job.wait_running();
    }
    job.wait_for("a rank to kill", || {
        let process = job.rank_process(victim)?;
        if aim == Moment::Checkpointing {
            let committed = job.status().checkpoint;
            job.wait_for("an epoch", || (newest_epoch(&job.site) > committed).then_some(()));
        }
        std::thread::sleep(Duration::from_millis(typical_ms).mul_f64(lateness));
        let moment = moment(&job.site, &job.status());
        process.signal(Signal::KILL).then(|| process.ends_within(super::PATIENCE)).map(|_| moment)
    })
}

/// The newest epoch that has been begun.
fn newest_epoch(site: &Site) -> Epoch {
    let epochs = fs::read_dir(layout::checkpoints(&site.job_directory()));
    let numbers = epochs.into_iter().flatten().flatten().map(|entry| entry.file_name());
    numbers.filter_map(|name| name.to_str()?.parse().ok()).max().unwrap_or(0)
}

fn moment(site: &Site, status: &Status) -> Moment {
    match status.state.as_str() {
        "starting" => Moment::Starting,
        "recovering" => Moment::Recovering,
        _ if newest_epoch(site) > status.checkpoint => Moment::Checkpointing,
        _ => Moment::Computing,
    }
}

fn check_ending(job: Job, ranks: u32) {
    let lives = |rank| job.rank_process(rank).is_some_and(|it| !it.ends_within(Duration::ZERO));
    job.wait_for("the last recovery", || (0..ranks).all(lives).then_some(()));
    let site = job.site.clone();
    check_answer(job, ranks);
    // A rank that crashed by itself would have been rolled back too, and so gone unnoticed.
    let restarts = site.status().restarts;
    assert!(restarts <= KILLS_A_JOB, "{restarts} restarts are more than the kills\n{}", site.log());
}

/// Ends `campaign.c`, and checks its output and its files.
#[track_caller]
pub fn check_answer(job: Job, ranks: u32) {
    job.wait_running();
    // A job that ended short of what it had shown before a rollback would rightly show too much.
    let site = job.site.clone();
    site.write("least-lines", (job.stdout().lines().count() + 2).to_string());
    fs::rename(site.path("least-lines"), site.path("gate-end")).expect("the site is writable");
    let outcome = job.finish().success();

    let lines = outcome.stdout.lines().count().saturating_sub(1);
    let expected: String = (0..lines).map(|line| format!("line {line}\n")).collect();
    let outcome = outcome.prints(&format!("{expected}{lines} lines\n"));
    for log in (0..ranks).map(|rank| format!("rank-{rank}.log")).chain(["shared.log".into()]) {
        let found = site.read(&log);
        assert!(found == expected, "{log} should hold {lines} lines in order:\n{found}\n{outcome}");
    }
}
