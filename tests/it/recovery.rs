//! Jobs that lose a rank, an agent, their supervisor or an image, and still end well.

use crate::harness::{Mpi, Site};

/// What `ring 100 GATES` prints.
fn ring_output(ranks: u32, gates: u32) -> String {
    (0..=gates).map(|stage| format!("stage {stage}: {}\n", 100 * ranks * (stage + 1))).collect()
}

on_each_mpi!(ring_survives_kills);
fn ring_survives_kills(mpi: &Mpi) {
    let job = Site::new().run(mpi.compile("ring.c")).args(["100", "3"]).start();
    for (gate, rank) in [("0", 0), ("1", 1), ("2", 0)] {
        job.wait_at(gate);
        job.checkpoint();
        job.site.forbid_fresh_start();
        job.kill_and_recover(rank);
        job.open(gate);
    }
    job.finish().success().prints(&ring_output(2, 3));
}
