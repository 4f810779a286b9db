//! Recognises a command that would start each rank in a container of its own, out of the agent's
//! reach.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use belay_control::Problem;

struct Runtime {
    names: &'static [&'static str],
    /// The subcommands that start a program; none if the runtime has no subcommands.
    verbs: &'static [&'static str],
    /// What goes between its name and the command.
    usage: &'static str,
}

const RUNTIMES: [Runtime; 5] = [
    Runtime { names: &["apptainer", "singularity"], verbs: &["exec", "run"], usage: "exec IMAGE" },
    Runtime {
        names: &["docker", "podman", "podman-hpc"],
        verbs: &["run", "exec"],
        usage: "run -v \"$PWD:$PWD\" -w \"$PWD\" IMAGE",
    },
    Runtime { names: &["shifter"], verbs: &[], usage: "--image=IMAGE" },
    Runtime { names: &["ch-run"], verbs: &[], usage: "IMAGE --" },
    Runtime { names: &["enroot"], verbs: &["start", "exec"], usage: "start NAME" },
];

/// Each format's mark, its offset in the file, and a runtime that takes the format.
const IMAGES: [(&str, u64, &str); 2] = [("SIF_MAGIC", 32, "apptainer"), ("hsqs", 0, "ch-run")];

/// Refuses a command that is a container runtime, or that passes one to a wrapper such as `env`.
pub fn check_command(command: &[OsString]) -> Result<(), Problem> {
    for (place, word) in command.iter().enumerate() {
        let Some((name, runtime)) = runtime_named(word) else { continue };
        // Further on, a mere name may be an argument that means something else.
        let next = command.get(place + 1).and_then(|next| next.to_str()).unwrap_or_default();
        if place == 0 || runtime.verbs.contains(&next) {
            return Err(refusal(format!("`{name}` would start each rank in a container"), name));
        }
    }
    Ok(())
}

/// Refuses a program that is an image. Apptainer's run as scripts do.
pub fn check_file(name: &str, path: &Path) -> Result<(), Problem> {
    let Some(file) = path.is_file().then(|| File::open(path).ok()).flatten() else { return Ok(()) };
    for (mark, offset, runtime) in IMAGES {
        let mut bytes = vec![0; mark.len()];
        if file.read_exact_at(&mut bytes, offset).is_ok() && bytes == mark.as_bytes() {
            return Err(refusal(format!("`{name}` is the image of a container"), runtime));
        }
    }
    Ok(())
}

fn runtime_named(word: &OsStr) -> Option<(&str, &'static Runtime)> {
    let name = Path::new(word).file_name()?.to_str()?;
    Some((name, RUNTIMES.iter().find(|runtime| runtime.names.contains(&name))?))
}

fn refusal(finding: String, runtime: &str) -> Problem {
    let usage = runtime_named(runtime.as_ref()).map_or("", |(_, runtime)| runtime.usage);
    Problem::new(format!("{finding}, and Belay cannot save or restore a rank from outside of one"))
        .hint(format!(
            "put `belay` where the container sees it, and run it inside: \
             `{runtime} {usage} belay run -n N -- PROGRAM`"
        ))
}
