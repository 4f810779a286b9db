//! The TCP link: beside shared memory, through breaks and moves, and on hosts with several networks.

use std::collections::BTreeSet;
use std::net::{Shutdown, TcpStream};

use rustix::net::{AddressFamily, sockopt};

use crate::harness::{Cluster, Flavor, Job, Launch, Mpi, Site};
use crate::messages::DELIVERED;

fn over_tcp(launch: Launch) -> Launch {
    launch.env("FI_BELAY_SHARED_MEMORY", "no")
}

/// Duplicates of a rank's connections. MPICH has no TCP socket of its own.
fn connections(job: &Job, rank: u32) -> Vec<TcpStream> {
    let descriptors = job.rank_process(rank).unwrap().descriptors();
    let is_tcp = |it: &_| {
        matches!(sockopt::socket_domain(it), Ok(AddressFamily::INET | AddressFamily::INET6))
    };
    descriptors.into_iter().filter(is_tcp).map(TcpStream::from).collect()
}

/// Resets a connection, with the loss of all that waits in it.
fn reset(connection: TcpStream) {
    // A connection that has just ended by itself is as good.
    let _ = rustix::net::connect_unspec(connection);
}

#[test]
fn broken_connections_are_reopened_without_a_rollback() {
    let program = need!(Flavor::Mpich5).compile("messages.c");
    let job = over_tcp(Site::new().run(program).ranks(3).args(["1"])).start();
    job.wait_at("0");
    job.site.forbid_fresh_start();
    let mut seen = BTreeSet::new();
    for round in 0..60 {
        let connection = job.wait_for("a new connection", || {
            let mut is_new = |it: &TcpStream| seen.insert(sockopt::socket_cookie(it).unwrap());
            connections(&job, round % 3).into_iter().find(|it| is_new(it))
        });
        if round % 2 == 0 {
            reset(connection);
        } else {
            let _ = connection.shutdown(Shutdown::Both);
        }
        if round % 20 == 10 {
            job.checkpoint();
        }
    }
    let site = job.site.clone();
    job.open("0");
    job.finish().success().prints(DELIVERED);
    assert_eq!(site.status().restarts, 0);
}

on_each_mpi!(pairs_change_their_link_when_ranks_move);
fn pairs_change_their_link_when_ranks_move(mpi: &Mpi) {
    let site = Site::new();
    let mut job = site.run(mpi.compile("messages.c")).args(["1"]).hosts("a:2,b:1").ranks(3).start();
    job.wait_at("0");
    site.forbid_fresh_start();
    for hosts in ["a:1,b:2", "a:3", "a:1,b:1,c:1"] {
        job.stop();
        job = site.resume(&["--hosts", hosts, "--rsh", &site.local_rsh()]);
        job.wait_running();
    }
    job.open("0");
    job.finish().success();
}

#[test]
fn a_pair_on_two_nodes_has_one_connection_once_it_talks() {
    let program = need!(Flavor::Mpich5).compile("greetings.c");
    let job = Site::new().run(program).hosts("a:5,b:3").ranks(8).start();
    let counts = || (0..8).map(|rank| connections(&job, rank).len()).collect::<Vec<_>>();
    job.wait_at("alone");
    assert!(counts().iter().sum::<usize>() < 30, "all were made before they were needed");
    job.open("alone");
    job.wait_at("greeted");
    job.wait_for("calls that crossed to settle", || {
        (counts() == [3, 3, 3, 3, 3, 5, 5, 5]).then_some(())
    });
    job.open("greeted");
    job.finish().success();
}

#[test]
fn messages_leave_while_their_sender_stays_out_of_mpi() {
    let program = need!(Flavor::Mpich5).compile("stranded.c");
    let job = over_tcp(Site::new().run(program).args(["4"])).start();
    let mishaps: [&dyn Fn(); 4] = [
        &|| (),
        &|| connections(&job, 0).into_iter().for_each(reset),
        &|| connections(&job, 1).into_iter().for_each(reset),
        &|| {
            job.checkpoint();
            job.kill_and_recover(1);
        },
    ];
    for (round, mishap) in mishaps.into_iter().enumerate() {
        job.wait_at(&round.to_string());
        job.site.forbid_fresh_start();
        mishap();
        job.open(&round.to_string());
        job.wait_for_output(&format!("round {round} arrived"));
        job.open(&format!("done-{round}"));
    }
    job.finish().success();
}

#[test]
fn a_rank_that_waits_on_a_shared_core_sleeps_though_it_has_connections() {
    let program = need!(Flavor::Mpich5).compile("waiter.c");
    let ranks = crate::messages::more_ranks_than_cores();
    crate::messages::rank_1_sleeps(over_tcp(Site::new().run(program).ranks(ranks)));
}

/// Gives `n1` and `n2` a bridge for containers with one address on both, a network that is said
/// to be shared but carries nothing, and a cable between them.
fn add_networks(cluster: &Cluster) {
    cluster.add_cable(["n1", "n2"], "cable");
    for (host, number) in [("n1", 1), ("n2", 2)] {
        let script = format!(
            "set -e
            ip link add containers up type bridge; ip address add 172.17.0.1/16 dev containers
            ip link add dead up type veth peer name far; ip link set far up
            ip address add 10.67.0.{number}/24 dev dead
            ip address add 10.68.0.{number}/24 dev cable; ip link set cable up"
        );
        cluster.administer(host, &script);
    }
}

/// The local addresses of `n1`'s connections between ranks.
fn ranks_addresses(cluster: &Cluster) -> Vec<String> {
    let sockets = cluster.administer("n1", "ss -Htnp state established");
    let of_ranks = sockets.lines().filter(|line| line.contains("\"messages\""));
    of_ranks.filter_map(|line| Some(line.split_whitespace().nth(2)?.into())).collect()
}

fn start_on_two_nodes(cluster: &Cluster, mpi: &Mpi) -> Job {
    let launch = cluster.site().run(mpi.compile("messages.c")).args(["1"]);
    let job = launch.flags(["--hosts", "n1:1,n2:1"]).start();
    job.wait_at("0");
    job
}

#[test]
fn the_one_network_that_works_is_found_and_a_short_outage_costs_no_rollback() {
    let mpi = need!(Flavor::Mpich5);
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    add_networks(&cluster);
    cluster.administer("n1", "ip route add blackhole 10.66.0.3");
    let job = start_on_two_nodes(&cluster, &mpi);
    let uses_cable = || ranks_addresses(&cluster).iter().any(|it| it.contains("10.68.0.1"));
    job.wait_for("a connection over the cable", || uses_cable().then_some(()));
    cluster.administer("n1", "ip link set cable down; sleep 1; ip link set cable up");
    let site = job.site.clone();
    job.open("0");
    job.finish().success().prints(DELIVERED);
    assert_eq!(site.status().restarts, 0);
}

#[test]
fn ranks_change_to_another_network_when_theirs_fails() {
    let mpi = need!(Flavor::Mpich5);
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    add_networks(&cluster);
    cluster.administer("n1", "ip route add blackhole 10.66.0.3");
    let job = start_on_two_nodes(&cluster, &mpi);
    job.wait_for("a connection", || ranks_addresses(&cluster).pop());
    cluster.administer("n1", "ip route delete blackhole 10.66.0.3; ip link delete cable");
    let site = job.site.clone();
    job.open("0");
    job.finish().success().prints(DELIVERED);
    assert_eq!(site.status().restarts, 0);
}
