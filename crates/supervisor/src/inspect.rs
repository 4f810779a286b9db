//! The commands that need only a job's directory: `status`, `report` and `clean`.

use belay_control::{Epoch, Problem};
use serde::Serialize;

use crate::directory::history::{self, CheckpointEntry, Entry, RecoveryEntry};
use crate::directory::lock::{self, Lock};
use crate::directory::records::{self, RankStatus, StatusRecord};
use crate::directory::{JobDirectory, STATUS, store};
use crate::driver::Mail;
use crate::machine::State;

#[derive(Debug, Serialize)]
pub struct Status {
    pub state: State,
    /// The newest committed epoch; 0 for none.
    pub checkpoint: Epoch,
    pub restarts: u32,
    /// While the job is live, the ranks that have a process. Afterwards all, without pids.
    pub ranks: Vec<RankStatus>,
    pub directory: String,
    pub command: Vec<String>,
    /// What images, journal and spooled input take.
    pub disk_bytes: u64,
    pub resumable: bool,
    pub exit_code: Option<u8>,
    /// Why the job ended, unless it finished or was stopped in good order.
    pub reason: Option<String>,
}

pub fn status(directory: &JobDirectory) -> Result<Status, Problem> {
    let record = directory.record()?;
    // Asked on both sides of the read, since the supervisor may be just arriving or leaving.
    let claimants =
        || Vec::from_iter(lock::claimants(directory).map(|it| it.identity().to_owned()));
    let before = claimants();
    let was_supervised = lock::supervisor(directory).is_some();
    let mut status = recorded_status(directory);
    let is_live = status.state.is_live()
        && (was_supervised || claimants() != before && lock::supervisor(directory).is_some());
    let on_disk = store::committed(directory).pop();
    if !is_live && status.state != State::Finished {
        status.checkpoint = on_disk.unwrap_or(0);
    }
    if !is_live && status.state.is_live() {
        status.state = if status.checkpoint > 0 { State::Stopped } else { State::Failed };
        status.reason = Some("its supervisor was killed".to_owned());
        status.ranks.iter_mut().for_each(|rank| rank.pid = None);
    }
    let StatusRecord { state, checkpoint, restarts, ranks, exit_code, reason, .. } = status;
    Ok(Status {
        state,
        checkpoint,
        restarts,
        ranks,
        directory: directory.path().to_string_lossy().into_owned(),
        command: record
            .command
            .iter()
            .map(|it| it.to_os().to_string_lossy().into_owned())
            .collect(),
        disk_bytes: directory.recovery_bytes(),
        resumable: !is_live && state != State::Finished && on_disk.is_some(),
        exit_code,
        reason,
    })
}

/// What the supervisor last wrote. The file is missing at first, and may be empty after a power cut.
pub fn recorded_status(directory: &JobDirectory) -> StatusRecord {
    // A reader can catch the file just as it is replaced or, on a full disk, overwritten.
    (0..3).find_map(|_| records::read(&directory.file(STATUS)).ok()).unwrap_or_default()
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub state: State,
    /// Always empty: nothing measures a job's performance yet.
    pub findings: [(); 0],
    pub checkpoints: Vec<CheckpointEntry>,
    pub recoveries: Vec<RecoveryEntry>,
}

pub fn report(directory: &JobDirectory) -> Result<Report, Problem> {
    let state = status(directory)?.state;
    let mut report =
        Report { state, findings: [], checkpoints: Vec::new(), recoveries: Vec::new() };
    for entry in history::entries(directory) {
        match entry {
            Entry::Checkpoint(checkpoint) => report.checkpoints.push(checkpoint),
            Entry::Recovery(recovery) => report.recoveries.push(recovery),
        }
    }
    Ok(report)
}

#[derive(Debug, Serialize)]
pub struct Cleaned {
    pub directory: String,
    /// A running job is left alone.
    pub running: bool,
    pub freed_bytes: u64,
}

pub fn clean(directory: &JobDirectory) -> Result<Cleaned, Problem> {
    let running = lock::supervisor(directory).is_some();
    let mut freed_bytes = 0;
    if !running {
        let _lock = Lock::acquire(directory, Mail::new().inbox())?;
        freed_bytes = directory.recovery_bytes();
        directory.remove_recovery_data()?;
        freed_bytes += crate::batch::sweep(directory);
    }
    Ok(Cleaned { directory: directory.path().to_string_lossy().into_owned(), running, freed_bytes })
}
