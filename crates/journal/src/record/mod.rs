//! The side of the journal that runs inside the job's processes.
//!
//! It runs wherever `write` may: in signal handlers, after `vfork`, inside `malloc`. So it does not
//! allocate, keeps its buffers off the stack and holds no descriptor between calls.

mod change;
mod name;
mod output;
mod place;
mod session;
mod writer;

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use belay_control::Rank;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

pub use change::{Change, Examined, Span};
use name::Name;
use place::Place;
use session::Session;
use writer::{Buffers, Writer};

use crate::facts::{Facts, Medium, Target};
use crate::format::VERSION;
use crate::locality::Scope;
use crate::lock::Guard;
use crate::path::PathBuffer;
use crate::shared::{Hold, STATE_MAGIC, Shared};
use crate::system::{LeaseClock, Pages, SharedPages, SignalsBlocked};
use crate::table::{Entry, pieces};

/// The system call that makes a change.
pub type Call<'a> = &'a mut dyn FnMut() -> Result<usize>;

#[must_use]
pub enum Outcome {
    /// The call was made, with this result.
    Done(Result<usize>),
    /// The journal does not care. The call, which may block, is left to the caller.
    Untracked,
    /// The caller waits, and then examines the change again.
    Held(Hold),
}

#[derive(FromBytes)]
#[repr(C)]
struct Workspace {
    names: [Name; 2],
    link: PathBuffer,
    buffers: Buffers,
}

/// A process's attachment to the journal. Its children may inherit it.
pub struct Recorder {
    shared: SharedPages<Shared>,
    rank: Rank,
    clock: LeaseClock,
}

impl Recorder {
    /// `state` is the path from [`crate::Journal::state`].
    pub fn attach(state: &[u8], rank: Rank) -> Result<Self> {
        let mut path = Pages::<PathBuffer>::zeroed()?;
        path.set(state)?;
        let file = open(path.c_str(), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let shared = SharedPages::<Shared>::map(file.as_fd())?;
        if (shared.magic.load(SeqCst), shared.version.load(SeqCst)) != (STATE_MAGIC, VERSION) {
            return Err(Errno::PROTO);
        }
        Ok(Self { shared, rank, clock: LeaseClock::new() })
    }

    /// Records how to undo a change, and makes it. The process must not be imaged meanwhile.
    pub fn perform(&self, examined: &Examined<'_>, call: Call<'_>) -> Outcome {
        let outcome = self.perform_once(examined, call);
        match outcome {
            Outcome::Done(Err(cause @ (Errno::NOSPC | Errno::DQUOT)))
                if self.make_room(examined.change, cause) =>
            {
                self.perform_once(examined, call)
            }
            _ => outcome,
        }
    }

    fn perform_once(&self, examined: &Examined<'_>, call: Call<'_>) -> Outcome {
        let Examined { change, facts } = examined;
        if let Change::Content(target, span) = *change
            && let Some(entry) = self.already_saved(target, span, facts)
        {
            if let Some(hold) = self.shared.hold_on(self.rank, self.clock) {
                return Outcome::Held(hold);
            }
            account(&self.shared, entry, self.rank, target, span);
            return Outcome::Done(watch(&self.shared, entry, target, facts, call));
        }
        self.record(*change, call)
    }

    /// The path of every write but the first, which takes no lock.
    fn already_saved(&self, target: Target<'_>, span: Span, facts: &Facts) -> Option<Entry<'_>> {
        if !target.is_open_file() || matches!(span, Span::Mapped { .. }) {
            return None;
        }
        let entry = self.shared.table.find(facts)?;
        let old_size = entry.old_size(self.shared.generation.load(SeqCst))?;
        let saved = pieces(old_size, span.range(target, old_size)).all(|p| entry.is_saved(&p));
        (saved && entry.is_valid()).then_some(entry)
    }

    #[cold]
    fn record(&self, change: Change<'_>, call: Call<'_>) -> Outcome {
        let shared = &*self.shared;
        let mut workspace = Pages::<Workspace>::zeroed();
        // A first look, because what is excluded must wait neither for a hold nor for the lock.
        let place = workspace.as_mut().map(|space| Place::of(change, shared, &mut space.names));
        let (medium, scope) = match place {
            Ok(Ok(Place::Excluded)) => return Outcome::Untracked,
            Ok(Ok(Place::Journalled(medium, scope))) => (medium, scope),
            _ => (Medium::Local, Scope::Common),
        };
        if let Some(hold) = shared.hold_on(self.rank, self.clock) {
            return Outcome::Held(hold);
        }
        // Saving a file may take longer than the lease lasts.
        let call = &mut || {
            shared.await_lease(self.clock);
            call()
        };
        let signals = SignalsBlocked::new();
        let Workspace { names, link, buffers } = match &mut workspace {
            Ok(workspace) => &mut **workspace,
            Err(cause) => {
                let _lock = shared.lock.acquire(i64::MAX);
                shared.mark_incomplete(b"", *cause);
                return Outcome::Done(call());
            }
        };
        let mut writer = self.writer(buffers, &signals);
        // The agent may have paused while this waited for the lock.
        let hold = shared.hold_on(self.rank, self.clock);
        if let Some(hold) = hold.or_else(|| writer.choose(scope, names[0].path.bytes())) {
            return Outcome::Held(hold);
        }
        if medium == Medium::Remote && shared.turn.is_needed() {
            names.iter_mut().for_each(Name::refresh);
        }
        match Place::of(change, shared, names) {
            Ok(Place::Journalled(_, now)) if now != scope => Outcome::Held(shared.hold_for(0)),
            Ok(Place::Journalled(medium, _)) => {
                Session::new(shared, writer, names, link, medium).run(change, call)
            }
            Ok(Place::Excluded) => Outcome::Untracked,
            Ok(Place::Unreachable) => Outcome::Done(call()),
            // The job's own call needs a descriptor as well.
            Err(cause @ (Errno::MFILE | Errno::NFILE)) if matches!(change, Change::Open { .. }) => {
                Outcome::Done(Err(cause))
            }
            // The job's own path is too long, and not just the absolute one.
            Err(Errno::NAMETOOLONG) if change.is_too_long() => Outcome::Done(call()),
            Err(cause) => {
                writer.give_up(names[0].path.bytes(), cause);
                Outcome::Done(call())
            }
        }
    }

    #[cold]
    fn make_room(&self, change: Change<'_>, cause: Errno) -> bool {
        let Ok(mut workspace) = Pages::<Workspace>::zeroed() else { return false };
        let Workspace { names, buffers, .. } = &mut *workspace;
        let _ = Place::of(change, &self.shared, names);
        let signals = SignalsBlocked::new();
        // No turn can be had on a full disk, and records that this tears are void anyway.
        self.writer(buffers, &signals).make_room(names[0].path.bytes(), change.bytes(), cause)
    }

    fn writer<'a>(&'a self, buffers: &'a mut Buffers, signals: &'a SignalsBlocked) -> Writer<'a> {
        let lock = self.shared.lock.acquire(i64::MAX).expect("there is no deadline");
        Writer::new(&self.shared, lock, (self.rank, self.clock), buffers, signals)
    }
}

/// Mends what a process has left that was killed with the lock held.
pub(crate) fn tidy<'a>(shared: &'a Shared, lock: Guard<'a>) -> Result<()> {
    let (mut buffers, signals) = (Pages::<Buffers>::zeroed()?, SignalsBlocked::new());
    drop(Writer::new(shared, lock, (0, LeaseClock::new()), &mut buffers, &signals));
    Ok(())
}

/// Notes what only a job on several nodes needs to know of a change.
fn account(shared: &Shared, entry: Entry<'_>, rank: Rank, target: Target<'_>, span: Span) {
    if shared.turn.is_needed() {
        entry.count(|| span.appended(target));
    }
    if shared.locality.has_local_files() {
        entry.add_writer(rank);
    }
}

fn watch(
    shared: &Shared,
    entry: Entry<'_>,
    target: Target<'_>,
    before: &Facts,
    call: Call<'_>,
) -> Result<usize> {
    entry.watch(shared.moment(), before, || target.cached_facts().ok(), call)
}
