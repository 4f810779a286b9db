//! The PMI-1 service, as a rank sees it.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use belay_control::Rank;
use belay_control::rank::Launcher;
use belay_mpi_abi::PMI1_INITIALISED;
use belay_pmi::{Exchange, Exchanged, Layout, Membership, Services};

struct Client(BufReader<UnixStream>);

impl Client {
    fn new(socket: OwnedFd) -> Self {
        Self(BufReader::new(socket.into()))
    }

    fn join(services: &Services, rank: Rank) -> Self {
        Self::new(services.connect(rank, 0, &Launcher::Pmi1).unwrap().socket.unwrap())
    }

    fn send(&mut self, request: &str) {
        writeln!(self.0.get_mut(), "{}", request.trim_end()).unwrap();
    }

    /// Empty once the server has hung up.
    fn receive(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).ok();
        line.trim_end().to_owned()
    }

    fn ask(&mut self, request: &str) -> String {
        self.send(request);
        self.receive()
    }
}

fn two_ranks() -> (Services, Receiver<(Rank, i32)>) {
    let (sender, aborts) = mpsc::channel();
    let on_abort = Box::new(move |rank, code| sender.send((rank, code)).unwrap());
    let services = Services::new(2, 1, "/nonexistent".as_ref(), on_abort);
    services.begin(Membership {
        name: 1,
        local_ranks: 2,
        layout: Layout::apart(2),
        exchange: exchange_among(1),
    });
    (services, aborts)
}

fn exchange_among(nodes: usize) -> Exchange {
    let arrived = Mutex::new(Vec::<(Vec<u8>, Exchanged)>::new());
    Arc::new(move |part, done| {
        let mut arrived = arrived.lock().unwrap();
        arrived.push((part, done));
        if arrived.len() == nodes {
            let (parts, waiting): (Vec<_>, Vec<_>) = arrived.drain(..).unzip();
            waiting.into_iter().for_each(|done| done(parts.clone()));
        }
    })
}

#[test]
fn a_barrier_waits_for_every_ranks_values() {
    let (services, _) = two_ranks();
    check_barriers(&services, &services);
}

#[test]
fn a_barrier_carries_values_between_nodes() {
    let membership = Membership {
        name: 1,
        local_ranks: 1,
        layout: Layout::apart(2),
        exchange: exchange_among(2),
    };
    let [(one, _), (other, _)] = [two_ranks(), two_ranks()];
    one.begin(membership.clone());
    other.begin(membership);
    check_barriers(&one, &other);
}

fn check_barriers(first: &Services, second: &Services) {
    let mut first = Client::join(first, 0);
    for round in 0..3 {
        first.send("cmd=barrier_in");
        first.send(&format!("cmd=get kvsname=k key=address{round}"));
    }
    let mut second = Client::join(second, 1);
    for round in 0..3 {
        second.ask(&format!("cmd=put kvsname=k key=address{round} value=a=b"));
        assert_eq!(second.ask("cmd=barrier_in"), "cmd=barrier_out rc=0");
        assert_eq!(first.receive(), "cmd=barrier_out rc=0");
        assert_eq!(first.receive(), "cmd=get_result rc=0 value=a=b");
    }
}

#[test]
fn a_new_incarnation_forgets_ranks_that_died_in_a_barrier() {
    let (services, _) = two_ranks();
    let mut dead = Client::join(&services, 0);
    dead.ask("cmd=put key=address value=stale");
    dead.send("cmd=barrier_in");
    services.begin(Membership {
        name: 2,
        local_ranks: 2,
        layout: Layout::apart(2),
        exchange: exchange_among(1),
    });
    assert_eq!(dead.receive(), "");
    assert!(Client::join(&services, 1).ask("cmd=get key=address").contains("rc=1"));
}

#[test]
fn nothing_waits_after_mpi_init() {
    let (services, aborts) = two_ranks();
    let mut original = Client::join(&services, 1);
    original.send(PMI1_INITIALISED);
    for mut client in [original, Client::new(services.reconnect_pmi1(1).unwrap())] {
        assert_eq!(client.ask("cmd=barrier_in"), "cmd=barrier_out rc=0");
        assert!(client.ask("mcmd=spawn\nnprocs=1\nendcmd").starts_with("cmd=spawn_result rc=1"));
        assert!(client.ask("cmd=lookup_name service=s").starts_with("cmd=lookup_result rc=1"));
        assert!(client.ask("cmd=put key=k").contains("rc=1"));
        assert!(client.ask("cmd=unheard_of").contains("rc=1"));
        client.send("cmd=abort exitcode=7 message=why");
        assert_eq!(aborts.recv(), Ok((1, 7)));
    }
}

#[test]
fn ranks_on_different_mpis_are_refused() {
    let (services, _) = two_ranks();
    let _first = Client::join(&services, 0);
    let problem = services.connect(1, 0, &Launcher::Pmix { library: "libpmix.so".into() }).err();
    assert!(problem.unwrap().cause.contains("different MPI libraries"));
}

#[test]
fn a_death_just_after_an_abort_is_an_abort() {
    for _ in 0..100 {
        let (services, _aborts) = two_ranks();
        let [mut waiting, mut aborting] = [0, 1].map(|rank| Client::join(&services, rank));
        waiting.send("cmd=barrier_in");
        aborting.send("cmd=abort exitcode=7");
        assert_eq!([1, 0].map(|rank| services.abort_code(rank)), [Some(7), None]);
    }
}
