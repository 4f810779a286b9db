//! Answers the job's processes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, thread};

use belay_control::node::{Event, Job, MpiUse, Secret};
use belay_control::rank::{Call, Launcher, Reply, Request};
use belay_control::{Problem, Rank, packet};
use belay_image::process::Role;
use belay_imager::proc::Proc;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::mailbox::Mailbox;
use crate::node::Node;
use crate::slot::{MpiProcess, Slot};
use crate::{cannot, symbols, system, wrapper};

/// How long a new connection may stay silent before its thread is taken back.
const GREETING_PATIENCE: Duration = Duration::from_secs(600);

/// The same wherever and whenever the rank runs, since restored processes remember it. Each rank
/// has its own, because two agents may share a network namespace.
pub fn socket_name(job: &Job, rank: Rank) -> String {
    format!("belay-agent-{:016x}-{rank}", job.token)
}

/// Answers at some ranks' names, which are free for another agent once this is dropped.
pub struct Listeners {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Listeners {
    pub fn open(job: &Job, ranks: &[Rank], mailbox: Mailbox) -> Result<Self, Problem> {
        let bind = |&rank: &Rank| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let listener =
                net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
            let name = SocketAddrUnix::new_abstract_name(socket_name(job, rank).as_bytes())?;
            net::bind(&listener, &name)?;
            net::listen(&listener, i32::MAX).map(|()| listener)
        };
        let failed = |error| {
            let problem = cannot("listen for the ranks")(error);
            match error {
                Errno::ADDRINUSE => problem.hint("is a copy of this job running on this machine?"),
                _ => problem,
            }
        };
        let listeners = ranks.iter().map(bind).collect::<Result<Vec<_>, _>>().map_err(failed)?;
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(failed)?);
        let (secret, stopped) = (job.secret, stop.clone());
        let thread = thread::spawn(move || {
            let watched = [&*stopped].into_iter().chain(&listeners);
            let mut entries: Vec<_> = watched.map(|one| PollFd::new(one, PollFlags::IN)).collect();
            while poll(&mut entries, None).is_err() || entries[0].revents().is_empty() {
                for entry in entries[1..].iter().filter(|entry| !entry.revents().is_empty()) {
                    accept(entry.as_fd(), secret, &mailbox);
                }
            }
        });
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn accept(listener: BorrowedFd<'_>, secret: Secret, mailbox: &Mailbox) {
    let Ok(socket) = net::accept_with(listener, SocketFlags::CLOEXEC) else {
        // Out of descriptors, most likely; the caller stays in the queue.
        return thread::sleep(Duration::from_millis(10));
    };
    let peer = sockopt::socket_peercred(&socket);
    if let Some(peer) = peer.ok().filter(|peer| peer.uid == rustix::process::geteuid()) {
        let (mailbox, process) = (mailbox.clone(), Proc(peer.pid.as_raw_nonzero().get()));
        thread::spawn(move || greet(Caller { socket, process }, &secret, &mailbox));
    }
}

pub struct Caller {
    pub socket: OwnedFd,
    pub process: Proc,
}

impl Caller {
    /// A caller that has died needs no answer, and its death is noticed elsewhere.
    pub fn answer(&self, reply: &Reply, attached: &[BorrowedFd<'_>]) {
        let _ = packet::send(&self.socket, &mut vec![0; packet::MAX_BYTES], reply, attached);
    }
}

pub fn has_hung_up(socket: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

fn greet(caller: Caller, secret: &Secret, mailbox: &Mailbox) -> io::Result<()> {
    let (socket, mut buffer) = (&caller.socket, vec![0; packet::MAX_BYTES]);
    sockopt::set_socket_timeout(socket, Timeout::Recv, Some(GREETING_PATIENCE))?;
    // Only the job's owner gets this far, so the comparison's timing tells nobody anything.
    let count = rustix::io::read(socket, &mut buffer)?;
    if buffer[..count] != *secret {
        return Ok(());
    }
    sockopt::set_socket_timeout(socket, Timeout::Recv, None)?;
    let Call { rank, request } = packet::receive(socket, &mut buffer, drop)?;
    match request {
        Request::NotParked { epoch } => {
            let reason = packet::receive(socket, &mut buffer, drop)?;
            mailbox.post(move |node| {
                node.not_parked(rank, epoch, reason);
                drop(caller);
            });
        }
        Request::Made { directory, existed } => {
            let path: Vec<u8> = packet::receive(socket, &mut buffer, drop)?;
            let path = wrapper::resolve(caller.process, directory, &path)?;
            mailbox.post(move |node| {
                let is_made = node.script_made(rank, path, existed);
                let _ = packet::send(&caller.socket, &mut [0; 8], &is_made, &[]);
            });
        }
        Request::Segment(call) => {
            let (group, path): (Rank, Vec<u8>) = packet::receive(socket, &mut buffer, drop)?;
            // What the MPI takes for two nodes may choose one name, and must share nothing.
            let name = [&group.to_le_bytes(), path.as_slice()].concat();
            mailbox.post(move |node| node.serve_segment(rank, call, &name, &caller));
        }
        Request::Stack => {
            let addresses: Vec<u64> = packet::receive(socket, &mut buffer, drop)?;
            let frames = symbols::name_frames(caller.process, &addresses);
            mailbox.post(move |node| {
                let slot = node.slots.get_mut(&rank);
                if let Some(slot) = slot.filter(|slot| slot.mpi_pid() == Some(caller.process)) {
                    slot.stack = Some(frames);
                }
                drop(caller);
            });
        }
        request => mailbox.post(move |node| node.answer(rank, request, caller)),
    }
    Ok(())
}

impl Node<'_> {
    fn answer(&mut self, rank: Rank, request: Request, caller: Caller) {
        // A call may outlive its process, and even its incarnation.
        let Some(slot) = self.slots.get_mut(&rank).filter(|_| !has_hung_up(&caller.socket)) else {
            return;
        };
        match request {
            Request::Journal => {
                let state = self.journal.state().into();
                caller.answer(&Reply::Journal { state }, &[]);
            }
            Request::Join(launcher) => self.join(rank, launcher, caller),
            Request::Initialised => {
                slot.mpi_use = MpiUse::Initialised;
                self.services.initialised(caller.process.0);
                caller.answer(&Reply::Done, &[]);
                self.tell(Event::Ready { rank });
            }
            Request::Finalised => {
                slot.mpi_use = MpiUse::Finalised;
                caller.answer(&Reply::Done, &[]);
            }
            Request::Abort { code } => {
                slot.unanswered.push(caller.socket);
                self.aborted(rank, code);
            }
            Request::Refuse(problem) => {
                slot.unanswered.push(caller.socket);
                self.drain_output(rank);
                self.tell(Event::Fatal(problem));
            }
            Request::ChildKilled { pid, signal } if slot.mpi_pid() == Some(Proc(pid)) => {
                slot.unanswered.push(caller.socket);
                self.died(rank, Some(signal));
            }
            Request::ChildKilled { signal, .. } => {
                // Pipelines end that way all the time.
                slot.killed_child =
                    Some(signal).filter(|&one| one != libc::SIGPIPE).or(slot.killed_child);
                caller.answer(&Reply::Done, &[]);
            }
            Request::Takeover { certain } => self.consider_takeover(rank, certain, caller),
            Request::RealId { pid } => {
                // An id that a rank has brought from another node may be in use on this one.
                let is_child = caller.process.children().is_ok_and(|all| all.contains(&Proc(pid)));
                let owner =
                    self.slots.values().find(|slot| !is_child && slot.believed_id == Some(pid));
                let real = owner.and_then(Slot::mpi_pid).map_or(pid, |process| process.0);
                let _ = packet::send(&caller.socket, &mut [0; 8], &real, &[]);
            }
            Request::Wiring { is_restored } => self.wire(rank, is_restored, &caller),
            Request::Parked { epoch } => self.parked(rank, epoch, caller),
            Request::NotParked { .. }
            | Request::Made { .. }
            | Request::Segment(_)
            | Request::Stack => {
                unreachable!("`greet` takes these")
            }
        }
    }

    /// Makes `process` the one that stands for the rank; false if it has died already.
    pub fn adopt(&mut self, rank: Rank, process: Proc) -> bool {
        let (Some(slot), Ok(mpi)) = (self.slots.get_mut(&rank), MpiProcess::new(process)) else {
            return false;
        };
        slot.mpi = Some(mpi);
        slot.held_pipes = wrapper::output_pipes(process);
        // `timeout` and `setsid` start a group of their own. The command still dies with the agent.
        if let Ok([group]) = process.statistics([5])
            && let Ok(group @ 1..) = i32::try_from(group)
        {
            let _ = system::arm_lifeline(slot.lifeline.0.as_fd(), group);
        }
        self.tell(Event::Process { rank, pid: process.0 });
        true
    }

    fn join(&mut self, rank: Rank, launcher: Launcher, caller: Caller) {
        if let Some(slot) = self.slots.get_mut(&rank).filter(|slot| slot.mpi_pid().is_some()) {
            slot.unanswered.push(caller.socket);
            let problem =
                Problem::new(format!("the command of rank {rank} starts a second MPI process"));
            return self
                .tell(Event::Fatal(problem.hint("give each MPI program its own `belay run`")));
        }
        if !self.adopt(rank, caller.process) {
            return;
        }
        let (services, pid) = (self.services.clone(), caller.process.0);
        // A halt must not wait for this: the PMIx server may hang once a rank has died.
        self.in_background(
            move || services.connect(rank, pid, &launcher),
            move |node, connection| {
                let Some(slot) = node.slots.get_mut(&rank) else { return };
                let connection = connection.and_then(|connection| {
                    let known = connection
                        .socket
                        .iter()
                        .try_for_each(|one| slot.roles.add(one, Role::Pmi1));
                    known.map(|()| connection).map_err(cannot("serve PMI"))
                });
                match connection {
                    Ok(belay_pmi::Connection { environment, socket }) => {
                        let attached = socket.as_ref().map(AsFd::as_fd);
                        caller.answer(&Reply::Joined { environment }, attached.as_slice());
                    }
                    Err(problem) => {
                        slot.unanswered.push(caller.socket);
                        node.tell(Event::Fatal(problem));
                    }
                }
            },
        );
    }
}
