//! How `belay checkpoint`, `stop` and `move` reach a supervisor: through a socket on its own host,
//! and through files in the job directory from any other.

mod letters;
mod socket;

use std::io;

use belay_control::{Epoch, Problem};

use crate::directory::lock::{self, Lock};
use crate::directory::records::JobRecord;
use crate::directory::{JobDirectory, LOCK};
use crate::driver::Inbox;
use crate::inspect::status;
use crate::machine::Request;

type Answer = Result<Epoch, Problem>;

/// A command that waits for its answer.
pub struct Caller(Box<dyn FnOnce(&Answer) + Send>);

impl Caller {
    pub fn answer(self, answer: &Answer) {
        self.0(answer);
    }
}

pub fn listen(
    directory: &JobDirectory,
    record: &JobRecord,
    lock: &Lock,
    inbox: Inbox,
) -> io::Result<()> {
    letters::collect(directory.file(LOCK), lock.holder().identity().to_owned(), inbox.clone());
    socket::listen(record.token, record.secret, inbox)
}

/// Asks a running job for a checkpoint, and gives its number once it is committed.
pub fn ask(directory: &JobDirectory, request: Request) -> Answer {
    let (record, name) = (directory.record()?, directory.name());
    let Some(holder) = lock::supervisor(directory) else {
        let status = status(directory)?;
        let state = status.state;
        let problem = Problem::new(format!("the job in {name} is not running: it is {state}"));
        return Err(match status.resumable {
            true => problem.hint(format!("go on with `belay resume {name}`")),
            false => problem,
        });
    };
    // One on this host may not listen yet, or be in another network namespace.
    let answer = match holder.is_local.then(|| socket::connect(record.token, holder.pid)).flatten()
    {
        Some(connection) => socket::ask(connection, &record.secret, &request).ok(),
        None => letters::ask(&directory.file(LOCK), &holder, request)?,
    };
    answer.unwrap_or_else(|| {
        Err(Problem::new("no checkpoint: the job ended first")
            .hint(format!("see `belay status {name}`")))
    })
}
