//! Notices files that a rank had open, and that someone has removed or emptied since.
//!
//! The journal undoes only what the job did, so it cannot bring these back.

use std::path::Path;
use std::{fs, io};

use belay_control::Problem;
use belay_image::process::{Object, Process};
use rustix::fs::OFlags;

/// Fails if a file is missing, and otherwise gives a warning for each that has lost output.
pub fn check(process: &Process) -> Result<Vec<Problem>, Problem> {
    let mut warnings = Vec::new();
    for open in &process.opens {
        let Object::Path(path) = &open.object else { continue };
        let (path, flags) = (Path::new(path), OFlags::from_bits_retain(open.flags));
        let name = path.display();
        match fs::metadata(path) {
            _ if path.starts_with("/proc") => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Problem::new(format!("it had {name} open, which is gone")).hint(
                    "put it back, or make an empty file if it was only output, and run `belay resume`",
                ));
            }
            // After a plain write the offset may lie beyond the end for honest reasons.
            Ok(now)
                if now.is_file()
                    && now.len() < open.offset
                    && flags.contains(OFlags::WRONLY)
                    && (now.len() == 0 || flags.contains(OFlags::APPEND)) =>
            {
                warnings.push(Problem::new(format!(
                    "{name} has {} bytes, but the job had written up to byte {} at the checkpoint; \
                     it goes on without the rest",
                    now.len(),
                    open.offset
                )));
            }
            _ => {}
        }
    }
    Ok(warnings)
}
