//! Copies images between nodes, one a connection.

use std::io::{self, BufRead, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Instant;

use belay_control::node::Secret;
use belay_control::stream;
use belay_image::Image;
use belay_net::Address;
use serde::{Deserialize, Serialize};

use super::line::{Cancel, GLANCE, KERNEL_PATIENCE, Line};
use super::name::Name;
use super::shelf::Shelf;

#[derive(Serialize, Deserialize)]
enum Request {
    /// The packed image follows. Answered once it is durable, or as soon as it cannot be.
    Store(Name),
    /// The packed image follows a good answer.
    Fetch(Name),
}

type Answer = Result<(), String>;

fn answer(line: &mut Line, answer: Answer) -> io::Result<()> {
    stream::send(line, &answer)
}

fn hear_answer(line: &mut Line) -> io::Result<()> {
    stream::receive::<Answer>(line)?.map_err(io::Error::other)
}

fn send_image(line: &mut Line, image: Image) -> io::Result<()> {
    let mut packed = image.pack()?;
    while let bytes @ [_, ..] = packed.fill_buf()? {
        let count = bytes.len();
        line.write_all(bytes)?;
        packed.consume(count);
    }
    Ok(())
}

/// Answers another agent. If that fails, the other finds a way round.
pub fn serve(shelf: &Shelf, socket: TcpStream) -> io::Result<()> {
    let line = &mut Line::new(socket, Cancel::default())?;
    match stream::receive(line)? {
        Request::Store(name) => {
            let stored = shelf.receive(name, line);
            answer(line, stored.map_err(|error| error.to_string()))
        }
        Request::Fetch(name) => match shelf.open(name) {
            Ok(image) => answer(line, Ok(())).and_then(|()| send_image(line, image)),
            Err(error) => answer(line, Err(format!("it {error}"))),
        },
    }
}

#[derive(Clone)]
pub struct Peer {
    pub host: String,
    pub address: Address,
    pub secret: Secret,
}

impl Peer {
    pub fn store(&self, shelf: &Shelf, name: Name, cancel: &Cancel) -> io::Result<()> {
        self.converse(cancel, |line| {
            let image = shelf.open(name).map_err(io::Error::other)?;
            stream::send(line, &Request::Store(name))?;
            match send_image(line, image) {
                Ok(()) => hear_answer(line),
                // It may have hung up after saying why.
                Err(error) if line.is_broken && error.kind() != io::ErrorKind::TimedOut => {
                    hear_answer(line).and(Err(error))
                }
                Err(error) => Err(error),
            }
        })
    }

    /// Gives `take` the packed image.
    pub fn fetch(
        &self,
        name: Name,
        cancel: &Cancel,
        take: impl Fn(&mut Line) -> io::Result<()>,
    ) -> io::Result<()> {
        self.converse(cancel, |line| {
            stream::send(line, &Request::Fetch(name))?;
            hear_answer(line).and_then(|()| take(line))
        })
    }

    /// A connection that fails is tried again for a while. If the node has gone, a halt ends that.
    fn converse(
        &self,
        cancel: &Cancel,
        talk: impl Fn(&mut Line) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut first_failure = None;
        loop {
            let error = match Line::dial(&self.address, self.secret, cancel) {
                Err(error) => error,
                Ok(mut line) => match talk(&mut line) {
                    Err(error) if line.is_broken => error,
                    outcome => return outcome,
                },
            };
            if first_failure.get_or_insert_with(Instant::now).elapsed() > KERNEL_PATIENCE {
                return Err(error);
            }
            cancel.check()?;
            thread::sleep(GLANCE);
        }
    }
}
