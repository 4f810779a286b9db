//! One rank that 8 to 100,000 peers talk to. Lanes are small here, so that all of them fit.

use super::cramped;
use super::flat::{Job, Link};
use crate::{Engine, Geometry, Layout};

const MESSAGE_BYTES: usize = 128;
const LEAF_HEAP_BYTES: usize = 4 << 10;
const HUB_HEAP_BYTES: usize = 256 << 20;
/// The provider's tables, which have their own test, get the rest of 256.
const MOST_BYTES_AN_IDLE_PEER: usize = 64;
/// For the warm peers, the borrowers, and a few lists of peers.
const MOST_FIXED_BYTES: usize = 200 << 10;

fn star(peers: usize, link: Link) -> Job {
    let geometry = Geometry {
        rings: 2,
        mailbox_slots: 4,
        frames_per_review: 64,
        lendable_bytes: 4096,
        copy_allowance_bytes: 4096,
        ..cramped(peers + 1)
    };
    Job::new(geometry, link, true, [HUB_HEAP_BYTES, LEAF_HEAP_BYTES])
}

/// Lets the hub and `peer` run until neither waits for anything.
fn converse(job: &mut Job, peer: usize) {
    for turn in 0.. {
        assert!(turn < 100, "peer {peer} hangs");
        job.poll(0);
        job.poll(peer);
        let is_busy = |rank: usize| job.ground.unfinished[rank] > 0;
        if !is_busy(0) && !is_busy(peer) {
            break;
        }
    }
}

/// All that the hub holds once every peer has had time to answer.
fn private_bytes_when_idle(mut job: Job) -> usize {
    for _ in 0..4 {
        for peer in 1..job.engines.len() {
            job.poll(0);
            job.poll(peer);
        }
    }
    assert!(!job.engines.iter().any(Engine::has_errands));
    let hub = job.engines.swap_remove(0);
    let freed_bytes = allocation_counter::measure(|| drop(hub)).bytes_current.unsigned_abs();
    let allocated_bytes = job.ground.heap_used(0, HUB_HEAP_BYTES) - job.ground.heap_free(0);
    usize::try_from(freed_bytes).unwrap() + allocated_bytes
}

#[test]
fn receive_buffers_and_pool_do_not_grow_with_the_peers() {
    let sizes = |peers| {
        let geometry = Geometry::new(peers);
        let base_bytes = peers * geometry.base_credit_bytes as usize;
        (Layout::new(geometry).buffer_bytes(), base_bytes + geometry.lendable_bytes as usize)
    };
    for peers in [8, 256, 100_000, 1 << 24] {
        assert_eq!(sizes(peers), (sizes(2).0, Geometry::POOL_BYTES as usize));
    }
}

/// Every peer sends twice, and is then received from last to first.
fn flood(link: Link, peers: usize) {
    let mut job = star(peers, link);
    for peer in 1..=peers {
        for tag in 0..2 {
            job.send(peer, 0, tag, MESSAGE_BYTES);
            while job.ground.unfinished[peer] > 0 || job.engines[peer].has_undeposited() {
                job.poll(0);
                job.poll(peer);
            }
            job.poll(0);
            job.poll(peer);
        }
    }
    let held_bytes: u32 = (1..=peers).map(|peer| job.engines[0].account(peer).held).sum();
    assert!((1..=4096).contains(&held_bytes), "{held_bytes} bytes are held");
    for peer in (1..=peers).rev() {
        for tag in [1, 0] {
            job.receive(0, peer, tag, MESSAGE_BYTES);
            converse(&mut job, peer);
        }
    }
    let bytes = private_bytes_when_idle(job);
    println!("{link:?}, {peers} peers: {bytes} bytes");
    assert!(bytes <= MOST_FIXED_BYTES + MOST_BYTES_AN_IDLE_PEER * peers, "{bytes} bytes are kept");
}

#[test]
fn a_hundred_thousand_peers_flood_one_through_shared_memory() {
    [8, 256, 100_000].into_iter().for_each(|peers| flood(Link::SharedMemory, peers));
}

#[test]
fn a_hundred_thousand_peers_flood_one_over_connections() {
    [8, 256, 100_000].into_iter().for_each(|peers| flood(Link::Tcp, peers));
}
