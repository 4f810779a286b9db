//! The socket through which `belay checkpoint` and `belay stop` reach a supervisor.
//!
//! It is in the abstract namespace, so it works however long the job's path is and whatever its
//! file system, and nothing is left of it after a SIGKILL. Anyone on the host can connect to such
//! a socket or take its name, so each side checks the other's user, and the client sends the
//! job's secret before anything else.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use belay_control::node::Secret;
use belay_control::{Epoch, Problem, stream};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, geteuid, getpid};

use crate::directory::{JobDirectory, lock};
use crate::driver::{Inbox, Message};
use crate::inspect::status;
use crate::machine::Request;

/// How long a client may take to say what it wants.
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// How long a supervisor that holds the lock may take to listen.
const LISTEN_LIMIT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// A command that waits for its answer.
pub struct Caller(UnixStream);

impl Caller {
    pub fn answer(mut self, answer: &Result<Epoch, Problem>) {
        let _ = stream::send(&mut self.0, answer);
    }
}

pub fn listen(token: u64, secret: Secret, inbox: Inbox) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&address(token, getpid())?)?;
    thread::spawn(move || {
        loop {
            match listener.accept() {
                Ok((socket, _)) if is_trusted(&socket) => {
                    let inbox = inbox.clone();
                    thread::spawn(move || {
                        if let Ok(request) = read_request(&socket, &secret) {
                            inbox.post(Message::Request(Caller(socket), request));
                        }
                    });
                }
                Ok(_) => {}
                Err(_) => thread::sleep(RETRY_DELAY),
            }
        }
    });
    Ok(())
}

fn is_trusted(socket: &UnixStream) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid() || peer.uid.is_root())
}

fn read_request(mut socket: &UnixStream, secret: &Secret) -> io::Result<Request> {
    socket.set_read_timeout(Some(REQUEST_LIMIT))?;
    let mut offered = Secret::default();
    socket.read_exact(&mut offered)?;
    // Looks at every byte, so that the time taken says nothing about the secret.
    if offered.iter().zip(secret).fold(0, |differences, (a, b)| differences | a ^ b) != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream::receive(&mut socket)
}

/// Asks a running job for a checkpoint, and gives its number once it is committed.
pub fn ask(directory: &JobDirectory, request: Request) -> Result<Epoch, Problem> {
    let record = directory.record()?;
    let mut socket = connect(directory, record.token)?;
    let mut exchange = || {
        socket.write_all(&record.secret)?;
        stream::send(&mut socket, &request)?;
        stream::receive(&mut socket)
    };
    exchange().unwrap_or_else(|_: io::Error| {
        Err(Problem::new("no checkpoint: the job ended first")
            .hint(format!("see `belay status {}`", directory.name())))
    })
}

fn connect(directory: &JobDirectory, token: u64) -> Result<UnixStream, Problem> {
    let (name, started) = (directory.name(), Instant::now());
    loop {
        let Some(holder) = lock::supervisor(directory) else {
            let status = status(directory)?;
            let state = status.state;
            let problem = Problem::new(format!("the job in {name} is not running: it is {state}"));
            return Err(match status.resumable {
                true => problem.hint(format!("go on with `belay resume {name}`")),
                false => problem,
            });
        };
        if !holder.is_local {
            return Err(Problem::new(format!("the job in {name} runs on {}", holder.host))
                .hint("give this command there, in the same container if there is one"));
        }
        let attempt = address(token, holder.pid).and_then(|it| UnixStream::connect_addr(&it));
        let error = match attempt {
            Ok(socket) if socket_peercred(&socket).is_ok_and(|peer| peer.pid == holder.pid) => {
                return Ok(socket);
            }
            Ok(_) => io::Error::other("another process has taken its socket"),
            Err(error) => error,
        };
        if started.elapsed() > LISTEN_LIMIT {
            let pid = holder.pid.as_raw_pid();
            return Err(Problem::new(format!("cannot reach the job in {name}: {error}"))
                .hint(format!("`kill -TERM {pid}` also checkpoints and stops it")));
        }
        thread::sleep(RETRY_DELAY);
    }
}

fn address(token: u64, supervisor: Pid) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!(
        "belay-{token:016x}-control-{}",
        supervisor.as_raw_pid()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_gets_a_request_read() {
        for (offered, accepted) in [([7; 32], true), ([8; 32], false)] {
            let (mut client, server) = UnixStream::pair().unwrap();
            client.write_all(&offered).unwrap();
            stream::send(&mut client, &Request::Stop).unwrap();
            assert_eq!(read_request(&server, &[7; 32]).ok(), accepted.then_some(Request::Stop));
        }
    }
}
