//! Which hosts a job starts on, and where its ranks go afterwards.

mod allocation;
mod seating;
mod ssh;
mod starting;

use rustix::process::Signal;

use crate::harness::{Mpi, PATIENCE, Site, Status, poll};

/// What `ring 10 1` prints on four ranks.
const RING_OF_FOUR: &str = "stage 0: 40\nstage 1: 80\n";

fn ring(mpi: &Mpi, site: &Site) -> crate::harness::Launch {
    site.run(site.import(mpi.compile("ring.c"))).args(["10", "1"]).ranks(4)
}

/// Each rank's host, in order.
pub fn seats(status: &Status) -> String {
    Vec::from_iter(status.ranks.iter().map(|rank| rank.host.as_str())).join(" ")
}

/// A pretended host stays down until its `login-` file is emptied.
pub fn take_down(site: &Site, host: &str) {
    site.write(&format!("login-{host}"), "echo No route to host; exit 255");
    site.host_processes(host).first().map(|controller| controller.signal(Signal::KILL));
}

#[track_caller]
fn assert_nothing_is_left(site: &Site) {
    let left = || Vec::from_iter(site.processes().iter().map(|it| it.command_line()));
    assert!(poll(PATIENCE, || left().is_empty().then_some(())).is_some(), "{:?}", left());
}
