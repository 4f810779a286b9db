//! The offload link, over libfabric's `tcp` and over a stand-in for the providers of RDMA.

use std::fs;
use std::net::TcpStream;

use rustix::net::{AddressFamily, sockopt};
use rustix::process::Signal;

use crate::harness::{Cluster, Flavor, Job, Launch, Mpi, Process, Site, skip};
use crate::messages::DELIVERED;

const OFFLOAD: [&str; 2] = ["--link", "offload:tcp"];

fn on_one_node(launch: Launch) -> Launch {
    launch.env("FI_BELAY_SHARED_MEMORY", "no")
}

fn sockets(process: &Process) -> Vec<TcpStream> {
    let is_tcp = |it: &_| {
        matches!(sockopt::socket_domain(it), Ok(AddressFamily::INET | AddressFamily::INET6))
    };
    process.descriptors().into_iter().filter(is_tcp).map(TcpStream::from).collect()
}

fn is_offloaded(job: &Job, rank: usize) -> bool {
    let pid = job.status().ranks[rank].pid.unwrap();
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("memfd:belay-offload")
}

/// Has the job load `strict.c` in place of libfabric, as the provider `name`.
fn strictly(launch: Launch, site: &Site, mpi: &Mpi, name: &str) -> Launch {
    let library = mpi.compile_with("offload/strict.c", &["-shared", "-fPIC", "-Wl,-Bsymbolic"]);
    let launch = launch.env("BELAY_LIBFABRIC", library).env("FI_STRICT_NAME", name);
    launch.env("FI_STRICT_LOG", site.path("provider.log"))
}

/// Runs the command with a `/sys/class` of its own, which holds only this device.
fn with_device(site: &Site, device: &str) -> Option<Vec<String>> {
    let script =
        format!("mount -t tmpfs none /sys/class && mkdir -p /sys/class/{device} && exec \"$@\"");
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"];
    let works = site.command(wrapper[0]).args(&wrapper[1..]).arg("true").status();
    if !works.is_ok_and(|status| status.success()) {
        skip("there are no mount namespaces here");
        return None;
    }
    Some(wrapper.map(String::from).into())
}

fn under(launch: Launch, wrapper: &[String]) -> Launch {
    launch.under(&Vec::from_iter(wrapper.iter().map(String::as_str)))
}

on_each_mpi!(messages_survive_rollbacks_and_changes_of_link);
fn messages_survive_rollbacks_and_changes_of_link(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(mpi.compile("messages.c")).args(["1"]).flags(OFFLOAD);
    let mut job = launch.hosts("a:2,b:1").ranks(3).start();
    job.wait_at("0");
    site.forbid_fresh_start();
    for victim in [0, 2] {
        job.checkpoint();
        job.kill_and_recover(victim);
    }
    let rsh = site.local_rsh();
    let changes: [(&[&str], _); 3] = [(&["--link", "tcp"], false), (&OFFLOAD, true), (&[], true)];
    for (link, is_expected) in changes {
        job.stop();
        job = site.resume(&[&["--hosts", "a:1,b:2", "--rsh", &rsh], link].concat());
        job.wait_running();
        job.checkpoint();
        job.wait_for("the link", || (is_offloaded(&job, 0) == is_expected).then_some(()));
    }
    job.open("0");
    job.finish().success().prints(DELIVERED);
}

on_each_mpi!(long_messages_move_while_both_ranks_compute);
fn long_messages_move_while_both_ranks_compute(mpi: &Mpi) {
    let launch = Site::new().run(mpi.compile("offload/overlap.c")).args(["2"]);
    let job = launch.flags(OFFLOAD).hosts("a:1,b:1").start();
    job.open("connected");
    for round in 0..2 {
        job.wait_for("the gate", || {
            let said = job.stderr();
            (said.matches(&format!("waits at gate {round}")).count() >= 2).then_some(())
        });
        if round == 1 {
            job.site.forbid_fresh_start();
            job.checkpoint();
            job.kill_and_recover(1);
        }
        job.open(&round.to_string());
        (0..2).for_each(|rank| job.wait_for_output(&format!("round {round} reached rank {rank}")));
        job.open(&format!("done-{round}"));
    }
    job.finish().success();
}

#[test]
fn a_stopped_rank_holds_up_nobody_and_all_keep_to_loopback() {
    let program = need!(Flavor::Mpich5).compile("offload/overlap.c");
    let job = on_one_node(Site::new().run(program)).args(["1"]).flags(OFFLOAD).ranks(6).start();
    job.wait_at("connected");
    let sleeper = job.rank_process(2).unwrap();
    sleeper.signal(Signal::STOP);
    job.open("connected");
    (3..6).for_each(|rank| job.wait_for_output(&format!("rank {rank} has sent")));
    job.open("0");
    (0..2).for_each(|rank| job.wait_for_output(&format!("round 0 reached rank {rank}")));

    assert!(sockets(&job.rank_process(0).unwrap()).is_empty());
    let own = sockets(&job.agent());
    assert!(own.len() > 2, "the door, the provider's listener and its connections");
    assert!(own.iter().all(|socket| socket.local_addr().unwrap().ip().is_loopback()));
    drop(own);

    sleeper.signal(Signal::CONT);
    job.open("done-0");
    job.finish().success();
}

/// Some versions of libfabric connect again, and with others it takes a rollback.
#[test]
fn the_job_gets_over_a_reset_of_the_providers_connection() {
    let program = need!(Flavor::Mpich5).compile("messages.c");
    let job = on_one_node(Site::new().run(program)).args(["1"]).flags(OFFLOAD).ranks(3).start();
    job.wait_at("0");
    job.site.forbid_fresh_start();
    job.checkpoint();
    for connection in sockets(&job.agent()).into_iter().filter(|it| it.peer_addr().is_ok()) {
        let _ = rustix::net::connect_unspec(connection);
    }
    job.open("0");
    job.finish().success().prints(DELIVERED);
}

#[test]
fn hosts_with_their_own_networks_find_each_other() {
    let program = need!(Flavor::Mpich5).compile("messages.c");
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let launch = cluster.site().run(program).args(["1"]).flags(OFFLOAD);
    let job = launch.flags(["--hosts", "n1:1,n2:1"]).start();
    job.wait_at("0");
    job.open("0");
    job.finish().success().prints(DELIVERED);
}

#[test]
fn an_rdma_device_makes_it_the_default_and_each_providers_rules_are_kept() {
    let mpi = need!(Flavor::Mpich5);
    let kinds =
        [("verbs;ofi_rxm", "infiniband/mlx5_0"), ("cxi", "cxi/cxi0"), ("efa", "infiniband/efa_0")];
    for (name, device) in kinds {
        let site = Site::new();
        let Some(wrapper) = with_device(&site, device) else { return };
        let launch = strictly(site.run(mpi.compile("messages.c")).args(["1"]), &site, &mpi, name);
        site.open("0");
        under(launch.hosts("a:2,b:1").ranks(3), &wrapper).finish().success().prints(DELIVERED);
        let log = site.read("provider.log");
        assert_eq!(Vec::from_iter(log.lines().filter(|line| *line != "closed")), [name, name]);
    }
}

#[test]
fn errors_losses_forgeries_and_an_old_incarnations_messages_do_no_harm() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let launch = on_one_node(site.run(mpi.compile("messages.c"))).args(["1"]).ranks(3);
    let launch = strictly(launch, &site, &mpi, "cxi").env("FI_STRICT_FAULTS", "yes");
    let job = launch.flags(["--link", "offload"]).start();
    job.wait_at("0");
    site.forbid_fresh_start();
    job.checkpoint();
    job.kill_and_recover(1);
    job.wait_for("the last fault", || site.read("provider.log").contains("lost").then_some(()));
    job.open("0");
    job.finish().success().prints(DELIVERED);
    assert_eq!(site.status().restarts, 1);
    let log = site.read("provider.log");
    for event in ["closed", "replayed", "refused", "failed", "forged"] {
        assert!(log.contains(event), "nothing was {event}");
    }
    assert!(!log.contains("broken"), "{log}");
}

#[test]
fn a_link_that_cannot_be_had_is_an_error_or_a_notice() {
    let (program, site) = (need!(Flavor::Mpich5).compile("empty.c"), Site::new());
    let launch = || site.run(&program).hosts("a:1,b:1").flags(["--fresh"]);
    let outcome = launch().flags(["--link", "offload:pigeon"]).finish().failure();
    outcome.says("cannot use `--link offload:pigeon`: on a,").says("use `--link tcp`");
    let lacking = || launch().env("BELAY_LIBFABRIC", "/no/libfabric.so");
    lacking().flags(OFFLOAD).finish().failure().says("/no/libfabric.so").says("BELAY_LIBFABRIC");
    let Some(wrapper) = with_device(&site, "infiniband/mlx5_0") else { return };
    let outcome = under(lacking(), &wrapper).finish().success();
    assert_eq!(outcome.stderr.matches("using TCP in spite of an RDMA device").count(), 1);
    outcome.says("cannot load libfabric");
    let outcome = under(lacking().flags(["--link", "tcp"]), &wrapper).finish().success();
    assert_eq!(outcome.stderr, "");
}

#[test]
fn doctor_names_the_link() {
    let (_, site) = (need!(Flavor::OpenMpi4), Site::new());
    let doctor = |device, flags: &[&str]| {
        let (wrapper, belay) = (with_device(&site, device)?, site.belay());
        let mut command = site.command(&wrapper[0]);
        command.args(&wrapper[1..]).arg(belay.get_program()).arg("doctor").args(flags);
        Some(site.output(&mut command))
    };
    let cases: [(_, &[&str], _, _); 3] = [
        ("infiniband", &[], 0, "between nodes, TCP: there is no RDMA device"),
        ("infiniband", &OFFLOAD, 0, "between nodes, the offload link over tcp"),
        ("cxi/cxi0", &["--link", "offload:pigeon"], 1, "has no reliable endpoint of pigeon"),
    ];
    for (device, flags, code, finding) in cases {
        let Some(outcome) = doctor(device, flags) else { return };
        let said = outcome.code(code).stdout;
        assert!(said.contains(finding), "{said}");
    }
}
