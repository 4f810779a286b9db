//! Starts, watches, images and restores the ranks of one node.
//!
//! One thread owns all state, in [`node::Node`]. Whatever may block runs on a thread of its own
//! and posts its result back.

mod assumptions;
mod binding;
mod calls;
mod checkpoint;
mod environment;
mod files;
mod gather;
mod half_line;
mod halt;
mod input;
mod launch;
mod mailbox;
mod memory;
mod node;
mod offload;
mod open_files;
mod processes;
mod recovery;
mod segments;
mod slot;
mod staging;
mod storage;
mod switchboard;
mod symbols;
mod system;
mod tee;
mod wiring;
mod wrapper;

use std::io;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use belay_control::node::Event;
use belay_control::{Problem, limits, stream};

use crate::node::{Node, Supervisor};

/// Serves the supervisor on standard input and output, until it hangs up.
pub fn run() -> ExitCode {
    let (Ok(supervisor), Ok((job, id))) = (Supervisor::new(), stream::receive(&mut io::stdin()))
    else {
        eprintln!("belay: `belay agent` is started by `belay run`, not by hand");
        return ExitCode::FAILURE;
    };
    // SAFETY: no thread has been started yet.
    unsafe { offload::adopt_settings(&job) };
    match Node::new(job, id, &supervisor).and_then(|mut node| node.serve()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            supervisor.tell(&Event::Fatal(problem));
            ExitCode::FAILURE
        }
    }
}

/// Makes the problem for an error that stopped the agent from doing `what`.
fn cannot<E: std::error::Error + 'static>(what: &str) -> impl FnOnce(E) -> Problem {
    move |error| Problem {
        cause: format!("cannot {what}: {error}"),
        hint: limits::remedy(&error).map(Into::into),
    }
}

/// A thread that panics ends the agent, so nothing is ever found half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Maps each rank's item on a thread of its own.
fn in_parallel<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
