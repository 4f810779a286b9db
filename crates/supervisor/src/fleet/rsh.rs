//! Starts `belay node` on one host: through ssh or `--rsh`, or directly on this machine.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use belay_control::Problem;
use belay_hosts::Host;

use super::call::Call;
use super::muster::{Absence, START_LIMIT_VARIABLE, Summons, start_limit};
use super::roster::is_this_machine;
use super::wire::Report;
use crate::words::quoted;

/// ssh's code for its own failures.
const UNREACHABLE: i32 = 255;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// ssh itself gives up on a silent host, so what is left is a slow login.
const SSH_LIMIT: Duration = Duration::from_secs(20);
const RSH_LIMIT: Duration = Duration::from_secs(8);

/// Gives the node's first report.
pub fn reach(
    host: &Host,
    rsh: Option<&[String]>,
    summons: &Summons,
) -> Result<(Call, Report), Absence> {
    let limit = start_limit(if rsh.is_some() { RSH_LIMIT } else { SSH_LIMIT });
    let own = own_program();
    let mut said = String::new();
    for program in [quoted(&own), "belay".to_owned()] {
        let mut command = if is_this_machine(host) {
            Command::new(this_build())
        } else {
            remote(host, rsh, &program)
        };
        command.arg("node");
        let launcher = command.get_program().display().to_string();
        let mut call = Call::start(command, host.name.clone(), true, summons.is_called_off.clone())
            .map_err(|error| Absence::Unfit(cannot_run(&launcher, &error)))?;
        if let Some((_, report)) = call.collect(1, limit, limit).pop_first() {
            return Ok((call, report));
        }
        let words = call.last_words();
        let Some(status) = call.status() else {
            let words = if words.is_empty() { words } else { format!(" ({words})") };
            let cause = format!("unreachable: no answer within {} s{words}", limit.as_secs_f64());
            return Err(Absence::Silent(Problem::new(cause).hint(format!(
                "check that the host is up; if logins are slow, set {START_LIMIT_VARIABLE}=60"
            ))));
        };
        let words =
            if words.is_empty() { format!("{launcher} ended with {status}") } else { words };
        // Shells give 126 or 127 for a program that they cannot run, but csh gives 1.
        let is_missing = matches!(status.code(), Some(126 | 127)) || words.contains("not found");
        if status.code() == Some(UNREACHABLE) || !is_missing {
            return Err(Absence::Silent(Problem::new(format!("unreachable: {words}")).hint(
                format!(
                    "check the name, and that `{} HOST true` works without asking anything",
                    rsh.map_or(launcher, |words| words.join(" "))
                ),
            )));
        }
        if said.is_empty() {
            said = words;
        }
    }
    let cause = format!("`belay` is neither at {} nor on its PATH ({said})", own.display());
    Err(Absence::Unfit(Problem::new(cause).hint(INSTALL)))
}

pub const INSTALL: &str =
    "put this build of `belay` on a file system that all hosts share, or copy it to each";

/// The remote shell reads the words. They are left bare where they can be, which every shell
/// understands, and so does a command that runs them without one.
fn remote(host: &Host, rsh: Option<&[String]>, program: &str) -> Command {
    let mut command = Command::new(rsh.map_or("ssh", |words| &words[0]));
    match rsh {
        Some(words) => command.args(&words[1..]),
        None => command
            .args(["-xT", "-oBatchMode=yes", "-oServerAliveInterval=30"])
            .arg(format!("-oConnectTimeout={}", start_limit(CONNECT_LIMIT).as_secs().max(1))),
    };
    command.env("SSH_ASKPASS_REQUIRE", "never");
    command.args(host.port.into_iter().flat_map(|port| ["-p".to_owned(), port.to_string()]));
    let user = host.user.as_ref().map_or(String::new(), |user| format!("{user}@"));
    command.arg(format!("{user}{}", host.name)).arg(program);
    command
}

pub fn own_program() -> PathBuf {
    env::current_exe().unwrap_or_else(|_| "belay".into())
}

/// Once the file has been replaced, only /proc still leads to the build that is running.
fn this_build() -> PathBuf {
    Some(own_program()).filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into())
}

pub fn cannot_run(launcher: &str, error: &io::Error) -> Problem {
    let remedy = belay_control::limits::remedy(error);
    Problem::new(format!("cannot run `{launcher}`: {error}"))
        .hint(remedy.unwrap_or("install it, or name another remote shell with --rsh"))
}
