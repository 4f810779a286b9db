//! `belay status`.

use belay_supervisor::{Bytes, Status, status};

use super::{Outcome, Target};

pub fn run(target: &Target) -> Outcome {
    let directory = target.find()?;
    target.format.print(&status(&directory)?, |status| describe(status, &directory.name()))
}

fn describe(status: &Status, name: &str) -> Vec<String> {
    let reason = status.reason.as_ref().map_or_else(String::new, |reason| format!(" ({reason})"));
    let checkpoint =
        if status.checkpoint == 0 { "none".into() } else { status.checkpoint.to_string() };
    let mut lines = vec![
        format!("job         {name}"),
        format!("command     {}", status.command.join(" ")),
        format!("state       {}{reason}", status.state),
        format!("checkpoint  {checkpoint}"),
        format!("restarts    {}", status.restarts),
        format!("disk use    {}", Bytes(status.disk_bytes)),
    ];
    lines.extend(status.exit_code.map(|code| format!("exit code   {code}")));
    lines.extend(status.ranks.iter().filter_map(|entry| {
        Some(format!("rank {:<6} pid {} on {}", entry.rank, entry.pid?, entry.host))
    }));
    lines.extend(status.resumable.then(|| format!("go on with  belay resume {name}")));
    lines
}
