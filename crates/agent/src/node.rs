//! The agent's state, and the loop that waits for something to happen to it.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use belay_control::node::{Event, Job, Order};
use belay_control::seating::Seating;
use belay_control::{NodeId, Problem, Rank, children, layout, stream};
use belay_journal::Journal;
use belay_pmi::Services;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Resource, Rlimit};

use crate::checkpoint::Checkpoints;
use crate::environment::Place;
use crate::gather::Gathers;
use crate::half_line::HalfLine;
use crate::halt::Halting;
use crate::mailbox::{self, Inbox, Mailbox};
use crate::recovery::Recovery;
use crate::segments::Segments;
use crate::slot::{Outlet, Slot};
use crate::storage::Storage;
use crate::wiring::Wiring;
use crate::{cannot, system};

pub struct Supervisor(File);

impl Supervisor {
    /// Takes standard output for events; whatever else is printed goes to standard error.
    pub fn new() -> io::Result<Self> {
        let events = io::stdout().as_fd().try_clone_to_owned()?;
        rustix::stdio::dup2_stdout(io::stderr())?;
        Ok(Self(events.into()))
    }

    pub fn tell(&self, event: &Event) {
        // If the supervisor has gone, the end of its orders ends the agent.
        let _ = stream::send(&mut &self.0, event);
    }
}

pub struct Node<'a> {
    pub job: Arc<Job>,
    pub id: NodeId,
    pub gathers: Gathers,
    pub supervisor: &'a Supervisor,
    pub mailbox: Mailbox,
    pub journal: Arc<Journal>,
    pub services: Arc<Services>,
    /// Of the ranks that were last seated here.
    pub places: BTreeMap<Rank, Place>,
    /// The limit that the agent was started with, for its ranks.
    pub open_files: Rlimit,
    pub slots: BTreeMap<Rank, Slot>,
    pub incarnation: Option<Incarnation>,
    /// How many this agent has been ordered.
    pub launches: u64,
    pub checkpoints: Checkpoints,
    pub segments: Segments,
    pub storage: Storage,
    pub recovery: Option<Recovery>,
    pub halting: Option<Halting>,
    /// Threads whose results the supervisor must have before a halt is complete.
    pub workers: usize,
    warnings: HashSet<String>,
    inbox: Inbox,
    children: OwnedFd,
    holds_output: bool,
    pub is_orphaned: bool,
}

pub struct Incarnation {
    pub wiring: Wiring,
    pub exited: Vec<Rank>,
    pub seating: Seating,
}

/// What the loop waits on.
#[derive(Clone, Copy)]
enum Source {
    Letters,
    Children,
    Output(Rank, usize),
    Input(Rank),
    MpiProcess(Rank),
}

impl<'a> Node<'a> {
    pub fn new(job: Job, id: NodeId, supervisor: &'a Supervisor) -> Result<Self, Problem> {
        let open_files = process::getrlimit(Resource::Nofile);
        if process::getrlimit(Resource::As).current.is_some() {
            system::share_one_heap();
        }
        let (children, (mailbox, inbox)) = (|| {
            process::setrlimit(
                Resource::Nofile,
                Rlimit { current: open_files.maximum, ..open_files },
            )?;
            process::set_child_subreaper(Some(process::getpid()))?;
            io::Result::Ok((system::watch_children()?, mailbox::new()?))
        })()
        .map_err(cannot("start the agent"))?;

        let directory = &job.directory;
        let scratch = layout::scratch(directory);
        fs::create_dir_all(&scratch).map_err(cannot("write to the job directory"))?;
        let journal = crate::files::open_journal(&job)?;
        let aborts = mailbox.clone();
        let on_abort =
            Box::new(move |rank, code| aborts.post(move |node| node.aborted(rank, code)));
        let services = Services::new(job.ranks, job.token, &scratch, on_abort);

        let orders = mailbox.clone();
        thread::spawn(move || {
            while let Ok(order) = stream::receive(&mut io::stdin()) {
                orders.post(|node| node.obey(order));
            }
            orders.post(|node| node.is_orphaned = true);
        });
        Ok(Self {
            places: BTreeMap::new(),
            job: Arc::new(job),
            id,
            gathers: Gathers::default(),
            supervisor,
            mailbox,
            journal: Arc::new(journal),
            services: Arc::new(services),
            open_files,
            slots: BTreeMap::new(),
            incarnation: None,
            launches: 0,
            checkpoints: Checkpoints::default(),
            segments: Segments::default(),
            storage: Storage::default(),
            recovery: None,
            halting: None,
            workers: 0,
            warnings: HashSet::new(),
            inbox,
            children,
            holds_output: false,
            is_orphaned: false,
        })
    }

    pub fn tell(&self, event: Event) {
        self.supervisor.tell(&event);
    }

    pub fn warn_once(&mut self, problem: Problem) {
        if self.warnings.insert(problem.cause.clone()) {
            self.tell(Event::Notice(problem));
        }
    }

    /// As [`Node::in_background`], for work that a halt waits for.
    pub fn work<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        finish: impl FnOnce(&mut Node<'_>, T) + Send + 'static,
    ) {
        self.workers += 1;
        self.in_background(work, |node, result| {
            node.workers -= 1;
            finish(node, result);
        });
    }

    /// Runs `work` on its own thread, then `finish` here with the result.
    pub fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        finish: impl FnOnce(&mut Node<'_>, T) + Send + 'static,
    ) {
        let mailbox = self.mailbox.clone();
        thread::spawn(move || {
            // Nobody would answer for a thread that panicked; a lost agent is replaced.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            let result = outcome.unwrap_or_else(|_| std::process::abort());
            mailbox.post(|node| finish(node, result));
        });
    }

    pub fn serve(&mut self) -> Result<(), Problem> {
        while !self.is_orphaned {
            let deadlines = [self.tend_checkpoints(), self.tend_halt(), self.tend_half_lines()];
            let deadline = deadlines.into_iter().flatten().min();
            for source in self.wait(deadline).map_err(cannot("wait for the ranks"))? {
                match source {
                    Source::Letters => {
                        self.inbox.take_all().into_iter().for_each(|letter| letter(self))
                    }
                    Source::Children => {
                        let _ = rustix::io::read(&self.children, &mut [0; 1024]);
                        self.reap();
                    }
                    Source::Output(rank, outlet) => _ = self.forward(rank, outlet),
                    Source::Input(rank) => {
                        let input = self.slots.get_mut(&rank).and_then(|slot| slot.input.as_mut());
                        input
                            .and_then(|input| input.feed())
                            .inspect(|wish| self.supervisor.tell(wish));
                    }
                    Source::MpiProcess(rank) => self.mpi_process_ended(rank),
                }
            }
        }
        Ok(())
    }

    fn wait(&self, deadline: Option<Instant>) -> io::Result<Vec<Source>> {
        let mut watched = Vec::new();
        for (&rank, slot) in &self.slots {
            if !self.holds_output && !slot.is_parked {
                let outlets = slot.outlets.iter().enumerate();
                watched.extend(
                    outlets.map(|(at, one)| (Source::Output(rank, at), one.reader.as_fd())),
                );
            }
            let waiting = slot.input.as_ref().and_then(|input| input.waiting());
            watched.extend(waiting.map(|pipe| (Source::Input(rank), pipe.as_fd())));
            watched
                .extend(slot.mpi.iter().map(|mpi| (Source::MpiProcess(rank), mpi.pidfd.as_fd())));
        }
        // Letters come last, since they may replace the slots that the others refer to.
        watched.push((Source::Children, self.children.as_fd()));
        watched.push((Source::Letters, self.inbox.as_fd()));
        let interest = |source| {
            if matches!(source, Source::Input(_)) { PollFlags::OUT } else { PollFlags::IN }
        };
        let mut entries: Vec<_> =
            watched.iter().map(|(source, file)| PollFd::new(file, interest(*source))).collect();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut entries, timeout.as_ref()))?;
        let ready = watched.iter().zip(&entries).filter(|(_, entry)| !entry.revents().is_empty());
        Ok(ready.map(|((source, _), _)| *source).collect())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Launch(launch) => self.launch(launch),
            Order::Prepare => self.prepare(),
            Order::Snapshot { epoch, hold } => self.begin_epoch(epoch, hold),
            Order::Cut { epoch } => self.cut(epoch),
            Order::Abandon { epoch } => self.abandon(epoch),
            Order::Keep { epochs } => {
                self.keep_copies(&epochs);
                if let Some(&oldest @ 1..) = epochs.first() {
                    self.forget_files(oldest);
                }
            }
            Order::Drain { epoch } => self.drain(epoch),
            Order::Gathered { topic, parts } => self.gathered(&topic, parts),
            Order::Lease { until } => {
                self.extend_lease(until);
                self.free_unused_segments();
            }
            Order::Halt { stacks } => self.halt(stacks),
            Order::Input { offset, bytes } => {
                if let Some(input) = self.slots.get_mut(&0).and_then(|slot| slot.input.as_mut()) {
                    input.accept(offset, bytes);
                }
            }
            Order::Signal(signal) => self.signal_ranks(signal),
            Order::HoldOutput(holds) => self.holds_output = holds,
        }
    }

    /// Passes on some of a rank's output; false if there was none.
    fn forward(&mut self, rank: Rank, outlet: usize) -> bool {
        const MUTED_BYTES: usize = 2 << 10;
        let Some(slot) = self.slots.get_mut(&rank) else { return false };
        let (stream, bytes) = (slot.outlets[outlet].stream, slot.outlets[outlet].read());
        if bytes.is_empty() {
            return false;
        }
        match &mut slot.muted {
            None => {
                slot.outlets[outlet].half_line.note(&bytes);
                self.tell(Event::Output { rank, stream, bytes });
            }
            Some(end) => {
                end.extend(bytes);
                end.drain(..end.len().saturating_sub(MUTED_BYTES));
            }
        }
        true
    }

    /// Has the half lines shown that have waited long enough, and says when to look again.
    fn tend_half_lines(&mut self) -> Option<Instant> {
        let (now, mut next) = (Instant::now(), None);
        for (&rank, slot) in &mut self.slots {
            let is_read = !self.holds_output && !slot.is_parked;
            for Outlet { stream, reader, half_line, .. } in &mut slot.outlets {
                // This agent may have been held up itself, and the rest be waiting for it.
                if half_line.due(now, is_read).is_some_and(|due| due <= now)
                    && rustix::io::ioctl_fionread(&*reader).unwrap_or(0) == 0
                {
                    *half_line = HalfLine::default();
                    self.supervisor.tell(&Event::Output {
                        rank,
                        stream: *stream,
                        bytes: Vec::new(),
                    });
                }
                next = next.into_iter().chain(half_line.due(now, is_read)).min();
            }
        }
        next
    }

    /// Passes on all that a rank has written so far.
    pub fn drain_output(&mut self, rank: Rank) {
        // Enough for the largest pipe, yet a background process cannot keep the agent here.
        const READS: usize = 32;
        for outlet in 0..2 {
            let _ = (0..READS).all(|_| self.forward(rank, outlet));
        }
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        self.kill_groups();
        children::kill_all(|_| true);
        self.storage.close();
    }
}
