//! The threads that keep a controller's lines connected, and read them.

use std::io;
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::node::Secret;
use belay_control::stream;
use belay_net::{DialError, Patience, dial};

use crate::controller::{Letter, Post};
use crate::link::{Incoming, Link, Need};
use crate::messages::{Line, Member, Term};
use crate::relay::Input;

/// A new connection gets through where an old one is backing off, and tells a busy node from a
/// dead one. The relay gives up on a controller that stays busy.
const PATIENCE: Patience =
    Patience { connection: Duration::from_secs(2), answer: Duration::from_secs(120) };
/// How long a caller that reaches nobody takes itself for the one that is cut off. It is about as
/// long as the others wait for it.
const ISOLATION_PATIENCE: Duration = Duration::from_secs(10);
/// A controller that hangs up this often in a row, with nothing said, has another parent.
const MAX_FRUITLESS_CALLS: u32 = 5;

/// Why a node is lost whose host still answers.
pub const CONTROLLER_GONE: &str = "its controller has gone";

pub fn call(line: Line, term: Term, member: Member, secret: Secret, post: Post) -> Link {
    let link = post.links.add();
    let reader = link.clone();
    thread::spawn(move || {
        let calls = std::cell::Cell::new(0);
        let connect = |need| {
            calls.set(calls.get() + 1);
            if calls.get() > MAX_FRUITLESS_CALLS {
                return Err(io::Error::other("its controller keeps hanging up"));
            }
            let first_try = Instant::now();
            let dialled = loop {
                let this_try = Instant::now();
                match dial(&member.address, &secret, PATIENCE) {
                    Err(DialError::Unreachable { .. })
                        if need != Need::First
                            && !post.links.has_any_held_since(this_try)
                            && first_try.elapsed() < ISOLATION_PATIENCE => {}
                    dialled => break dialled,
                }
            };
            let mut socket = dialled.map_err(|error| {
                io::Error::other(match error {
                    DialError::Closed(_) => CONTROLLER_GONE.to_owned(),
                    error if calls.get() == 1 => error.to_string(),
                    _ => "it does not answer".to_owned(),
                })
            })?;
            // A failure shows when the connection is used.
            let _ = stream::send(&mut socket, &term);
            Ok(socket)
        };
        let mut incoming = Incoming::new(reader, connect);
        loop {
            match stream::receive(&mut incoming) {
                Ok(message) => post.send_paced(Letter::Relay(Input::Below(line, message))),
                Err(why) => {
                    return post.send(Letter::Relay(Input::LineLost(line, why.to_string())));
                }
            }
            calls.set(1);
        }
    });
    link
}

/// Decides which caller is a controller's parent.
pub struct Reception {
    post: Post,
    parent: Mutex<Option<Parent>>,
}

struct Parent {
    term: Term,
    link: Link,
    connections: Sender<TcpStream>,
}

impl Reception {
    pub fn new(post: Post) -> Self {
        Self { post, parent: Mutex::default() }
    }

    pub fn admit(&self, mut socket: TcpStream) {
        let Ok(term) = stream::receive::<Term>(&mut socket) else { return };
        let mut parent = self.parent.lock().unwrap_or_else(PoisonError::into_inner);
        if parent.as_ref().is_none_or(|old| old.term < term) {
            let (link, (connections, queue)) = (self.post.links.add(), mpsc::channel());
            self.post.send(Letter::NewParent(term.clone(), link.clone()));
            let (reader, post, own) = (link.clone(), self.post.clone(), term.clone());
            thread::spawn(move || listen(&own, reader, &queue, &post));
            *parent = Some(Parent { term: term.clone(), link, connections });
        }
        if let Some(parent) = parent.as_ref().filter(|parent| parent.term == term) {
            parent.link.disconnect();
            let _ = parent.connections.send(socket);
        }
    }
}

fn listen(term: &Term, link: Link, connections: &Receiver<TcpStream>, post: &Post) {
    let tell = |input| post.send(Letter::FromParent(term.clone(), input));
    let connect = |need| {
        match need {
            Need::First => {}
            Need::Broken => tell(Input::ParentSilent),
            Need::HungUp => tell(Input::ParentGone),
        }
        let socket = connections.recv().map_err(io::Error::other)?;
        tell(Input::ParentBack);
        Ok(socket)
    };
    let mut incoming = Incoming::new(link, connect);
    while let Ok(message) = stream::receive(&mut incoming) {
        tell(Input::Above(message));
    }
}
