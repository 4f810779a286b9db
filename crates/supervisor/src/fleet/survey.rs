//! The hosts' part of `belay doctor`: the checks of a start, without a job.

use std::ffi::OsString;
use std::path::Path;

use belay_control::Problem;
use belay_control::node::Job;

use super::muster::{Muster, Summons, list};
use super::roster::{Placing, Roster};
use crate::Payload;
use crate::words::cannot;

/// What was found, or none if a job would run on this machine alone. An empty `command` is not
/// looked for. The working directory stands in for the job directory, which by default is in it.
pub fn survey(
    placing: &Placing,
    command: &[OsString],
    environment: Vec<(OsString, OsString)>,
    here: &Path,
    payload: &Payload,
) -> Result<Option<String>, Problem> {
    let roster = Roster::choose(placing, None)?;
    if roster.is_this_machine() {
        return Ok(None);
    }
    let scratch = tempfile::tempdir_in(here).map_err(cannot("write in", here))?;
    let job = Job {
        token: 0,
        secret: crate::settings::random()?,
        directory: scratch.path().to_owned(),
        local_directory: None,
        payload: payload.extract()?,
        ranks: 0,
        link: Default::default(),
        command: command.to_vec(),
        working_directory: here.into(),
        environment,
        protocol: Default::default(),
        shared_windows: false,
        bind: false,
        may_move: false,
        own_output: Default::default(),
    };
    let (summons, _probe) = Summons::for_job(&job)?;
    let absences = Muster::call(&roster, &summons).check(&roster)?;
    if !absences.is_empty() {
        return Err(Problem::new(format!("a job would be {}", absences.join("; "))));
    }
    let hosts: Vec<_> = roster.list.hosts.iter().map(|host| host.name.as_str()).collect();
    Ok(Some(format!("{} answer, and share {}", list(&hosts), here.display())))
}
