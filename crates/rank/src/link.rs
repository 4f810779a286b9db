//! The connection from a process of the job to its agent.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::{env, io};

use belay_control::node::Secret;
use belay_control::rank::{AGENT_VARIABLE, Call, RANK_VARIABLE, Reply, Request, SECRET_VARIABLE};
use belay_control::{Problem, Rank, packet};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Signal;

/// Holds any request, and fits on a small thread's stack.
const REQUEST_BYTES: usize = 6 << 10;

struct Membership {
    agent: SocketAddrUnix,
    secret: Secret,
    rank: Rank,
}

static MEMBERSHIP: OnceLock<Membership> = OnceLock::new();

/// Reads the agent's address from the environment; `None` outside a job.
pub fn find_agent() -> Option<()> {
    let digits = env::var(SECRET_VARIABLE).ok()?;
    let mut secret = Secret::default();
    for (index, byte) in secret.iter_mut().enumerate() {
        *byte = u8::from_str_radix(digits.get(2 * index..2 * index + 2)?, 16).ok()?;
    }
    let agent =
        SocketAddrUnix::new_abstract_name(env::var(AGENT_VARIABLE).ok()?.as_bytes()).ok()?;
    let rank = env::var(RANK_VARIABLE).ok()?.parse().ok()?;
    MEMBERSHIP.set(Membership { agent, secret, rank }).ok()
}

/// The rank that this process works for; `None` outside a job.
pub fn rank() -> Option<Rank> {
    MEMBERSHIP.get().map(|membership| membership.rank)
}

/// Opens a connection with `request`. Does not allocate.
pub fn call(request: Request) -> io::Result<OwnedFd> {
    let membership = MEMBERSHIP.get().ok_or(Errno::NOTCONN)?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    retry_on_intr(|| net::connect(&socket, &membership.agent))?;
    // Anyone can take an abstract name once the agent has gone.
    if net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(Errno::ACCESS.into());
    }
    let mut buffer = [0; REQUEST_BYTES];
    packet::send(&socket, &mut buffer, &membership.secret, &[])?;
    packet::send(&socket, &mut buffer, &Call { rank: membership.rank, request }, &[])?;
    Ok(socket)
}

/// Asks the agent, and returns its reply with the descriptors that came along.
pub fn ask(request: Request) -> io::Result<(Reply, Vec<OwnedFd>)> {
    // An image must not hold half a conversation.
    let _delay = crate::snapshot::delay();
    let socket = call(request)?;
    let mut descriptors = Vec::new();
    let mut buffer = vec![0; packet::MAX_BYTES];
    let reply = packet::receive(&socket, &mut buffer, |descriptor| descriptors.push(descriptor))?;
    Ok((reply, descriptors))
}

/// Ends the job, showing `problem` to the user.
pub fn refuse(problem: Problem) -> ! {
    let text = format!("belay: {problem}\n");
    if ask(Request::Refuse(problem)).is_err() {
        // With no agent to show it, standard error is all that is left.
        let _ = rustix::io::write(rustix::stdio::stderr(), text.as_bytes());
    }
    // SAFETY: ends the process without running any of its code.
    unsafe { libc::_exit(1) }
}

/// Ends a process that is in no state to say why. The agent takes it for any other death.
pub fn die() -> ! {
    loop {
        let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
    }
}
