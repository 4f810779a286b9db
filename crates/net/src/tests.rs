use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use super::*;

const SECRET: [u8; 32] = [7; 32];
const BRIEF: Patience = Patience { connection: Duration::ZERO, answer: Duration::from_secs(60) };
const AMPLE: Patience = Patience { connection: Duration::from_secs(60), ..BRIEF };

fn open() -> (Door, mpsc::Receiver<TcpStream>) {
    let (admit, admitted) = mpsc::channel();
    let door = Door::open(&SECRET, Reach::Loopback, move |socket| drop(admit.send(socket)));
    (door.unwrap(), admitted)
}

#[test]
fn only_the_secret_and_the_right_door_let_a_caller_in() {
    let (door, admitted) = open();
    assert!(dial(door.address(), &[8; 32], BRIEF).is_err());
    let another = Address { identity: 1, ..door.address().clone() };
    assert!(dial(&another, &SECRET, BRIEF).is_err());
    dial(door.address(), &SECRET, AMPLE).unwrap().write_all(b"first").unwrap();
    let mut text = String::new();
    admitted.recv().unwrap().read_to_string(&mut text).unwrap();
    assert_eq!(text, "first");
}

#[test]
fn silent_and_babbling_strangers_keep_nobody_out() {
    let (door, admitted) = open();
    let stray = |bytes: usize| {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, door.address().port)).unwrap();
        let _ = socket.write_all(&vec![b'x'; bytes]);
        socket
    };
    let _strangers: Vec<_> = (0..300).map(|index| stray([0, 10, 5000][index % 3])).collect();
    let caller = dial(door.address(), &SECRET, AMPLE).unwrap();
    assert_eq!(admitted.recv().unwrap().peer_addr().unwrap(), caller.local_addr().unwrap());
}

#[test]
fn a_dropped_door_is_closed() {
    let address = open().0.address().clone();
    assert!(matches!(dial(&address, &SECRET, AMPLE), Err(DialError::Closed(_))));
}
