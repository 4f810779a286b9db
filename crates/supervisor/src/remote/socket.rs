//! The socket through which commands reach a supervisor on their own host.
//!
//! It is in the abstract namespace, so it works however long the job's path is and whatever its
//! file system, and nothing is left of it after a SIGKILL. Anyone on the host can connect to such
//! a socket or take its name, so each side checks the other's user, and the client sends the
//! job's secret before anything else.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use belay_control::node::Secret;
use belay_control::stream;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, geteuid, getpid};

use super::{Answer, Caller};
use crate::driver::{Inbox, Message};
use crate::machine::Request;

/// How long a client may take to say what it wants.
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(10);

pub fn listen(token: u64, secret: Secret, inbox: Inbox) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&address(token, getpid())?)?;
    thread::spawn(move || {
        loop {
            match listener.accept() {
                Ok((socket, _)) if is_trusted(&socket) => {
                    let inbox = inbox.clone();
                    thread::spawn(move || {
                        if let Ok(request) = read_request(&socket, &secret) {
                            let reply = move |it: &Answer| drop(stream::send(&mut &socket, it));
                            inbox.post(Message::Request(Caller(Box::new(reply)), request));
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

pub fn connect(token: u64, supervisor: Pid) -> Option<UnixStream> {
    let socket = address(token, supervisor).and_then(|it| UnixStream::connect_addr(&it)).ok()?;
    socket_peercred(&socket).is_ok_and(|peer| peer.pid == supervisor).then_some(socket)
}

pub fn ask(mut socket: UnixStream, secret: &Secret, request: &Request) -> io::Result<Answer> {
    socket.write_all(secret)?;
    stream::send(&mut socket, request)?;
    stream::receive(&mut socket)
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
