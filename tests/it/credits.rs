//! What messages cost in copies and in their receiver's memory.

use crate::harness::{Flavor, Launch, Mpi, Site};
use crate::messages::DELIVERED;

const POOL_BYTES: u64 = 16 << 20;
const BUFFER_BYTES: u64 = 3_400_000;
const BYTES_A_WAITING_MESSAGE: u64 = 200;
/// More than there are rings, so some use the mailbox.
const SENDERS: u32 = 10;

/// Floods rank 0 with several times its pool, and kills it before it has received any of that.
fn flood(launch: Launch, senders: u32, messages: u64, bytes: u64, manner: &str) {
    let arguments = [&messages.to_string(), &bytes.to_string(), manner];
    let job = launch.ranks(senders + 1).args(arguments).start();
    job.wait_for_output("rank 0 waits at gate flooded");
    job.site.forbid_fresh_start();
    job.checkpoint();
    job.kill_and_recover(0);
    job.open("flooded");
    let outcome = job.finish().success().prints(DELIVERED);
    let report = outcome.stderr.lines().find(|line| line.starts_with("held")).unwrap();
    let [held, buffers] = numbers(report)[..] else { panic!("{report}") };
    let stated = POOL_BYTES + u64::from(senders) * messages * BYTES_A_WAITING_MESSAGE;
    assert!(held <= stated + (2 << 20) && buffers <= BUFFER_BYTES, "{report}");
}

fn numbers(line: &str) -> Vec<u64> {
    line.split(' ').filter_map(|word| word.parse().ok()).collect()
}

on_each_mpi!(a_flood_that_is_received_backwards_stays_within_the_pool);
fn a_flood_that_is_received_backwards_stays_within_the_pool(mpi: &Mpi) {
    flood(Site::new().run(mpi.compile("flood.c")), SENDERS, 1500, 4000, "blocking");
}

#[test]
fn a_flood_over_tcp_stays_within_the_pool() {
    let launch = Site::new().run(need!(Flavor::OpenMpi4).compile("flood.c"));
    flood(launch.env("FI_BELAY_SHARED_MEMORY", "no"), 3, 300, 60_000, "blocking");
}

#[test]
fn a_flood_past_the_senders_allowance_waits_in_their_buffers() {
    flood(
        Site::new().run(need!(Flavor::OpenMpi4).compile("flood.c")),
        2,
        1000,
        50_000,
        "nonblocking",
    );
}

#[test]
fn a_flood_arrives_without_direct_copies() {
    let launch = Site::new().run(need!(Flavor::OpenMpi4).compile("flood.c"));
    flood(launch.env("FI_BELAY_DIRECT_COPY", "no"), 2, 300, 60_000, "blocking");
}

/// How often a byte of the short, the medium and the long messages was copied, by both ranks.
fn copies(launch: Launch) -> [f64; 3] {
    let stderr = launch.ranks(2).env("FI_BELAY_COUNTERS", "yes").finish().success().stderr;
    ["short", "medium", "long"].map(|class| {
        let lines = stderr.lines().filter(|line| line.contains(&format!(": {class}: ")));
        let (sent, copied) = lines.fold((0, 0), |(sent, copied), line| match numbers(line)[..] {
            [_, more_sent, more_copied] => (sent + more_sent, copied + more_copied),
            _ => panic!("{line}"),
        });
        copied as f64 / sent as f64
    })
}

on_each_mpi!(a_long_message_is_copied_once_from_any_address);
fn a_long_message_is_copied_once_from_any_address(mpi: &Mpi) {
    let launch = Site::new().run(mpi.compile("copies.c"));
    let [short, medium, long] = copies(launch.env("FI_BELAY_DIRECT_COPY", "yes"));
    // The MPI's own short messages may come before their receives.
    assert!((2.0..=3.0).contains(&short), "{short}");
    assert_eq!((medium, long), (2.0, 1.0));
}

#[test]
fn a_long_message_is_copied_twice_where_direct_copies_are_refused() {
    let launch = Site::new().run(need!(Flavor::OpenMpi4).compile("copies.c"));
    assert_eq!(copies(launch.env("FI_BELAY_DIRECT_COPY", "no"))[2], 2.0);
}
