//! Decides whether a job has shared windows, and so which protocol it may use.

use belay_control::Problem;
use belay_control::node::Protocol;

use crate::directory::records::JobRecord;
use crate::settings::Options;

pub struct Choice {
    pub protocol: Protocol,
    pub shared_windows: bool,
    pub notice: Option<String>,
}

/// Why shared windows turn themselves on, given the file that makes them.
pub fn reason(maker: &str) -> String {
    format!("`{maker}` calls MPI_Win_allocate_shared, so --shared-windows is on")
}

/// For a new job.
pub fn choose(options: &Options, maker: Option<&str>) -> Result<Choice, Problem> {
    let is_open = options.shared_windows.is_none() && options.ranks != Some(1);
    let notice = maker.filter(|_| is_open).map(reason);
    let shared_windows = options.shared_windows.unwrap_or(notice.is_some());
    let protocol = match (options.protocol, &notice) {
        (Some(Protocol::Feasible), Some(reason)) => {
            return Err(Problem::new(format!("{reason}, and that needs the `stop` protocol"))
                .hint(
                    "leave out --protocol, or add --shared-windows=no if it makes no such window",
                ));
        }
        (Some(Protocol::Feasible), None) if shared_windows => return Err(needs_stop()),
        (None, _) if shared_windows => Protocol::Stop,
        (protocol, _) => protocol.unwrap_or_default(),
    };
    Ok(Choice { protocol, shared_windows, notice })
}

/// For a job that is resumed.
pub fn revise(record: &mut JobRecord, options: &Options) -> Result<(), Problem> {
    if options.shared_windows.is_some_and(|wanted| wanted != record.shared_windows) {
        return Err(Problem::new(
            "MPI learns which ranks share a node as it starts, so --shared-windows cannot change",
        )
        .hint("leave it out, or start over with `belay run --fresh`"));
    }
    record.protocol = options.protocol.unwrap_or(record.protocol);
    if record.shared_windows && record.protocol != Protocol::Stop {
        Err(needs_stop())
    } else {
        Ok(())
    }
}

fn needs_stop() -> Problem {
    Problem::new("the `feasible` protocol cannot save shared windows")
        .hint("leave out --protocol: a job with --shared-windows uses `stop`")
}
