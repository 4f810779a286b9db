//! A copy of the `belay` that made a job's checkpoints.
//!
//! An image holds the rank library's code and data, which only the same build can talk to. With
//! the copy, a job can be resumed whatever has been installed since.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use super::{BUILD, JobDirectory};

/// The copy is made only where it takes no more than this part of the free space.
const SHARE_OF_FREE_SPACE: u64 = 20;

pub fn keep(directory: &JobDirectory) -> io::Result<()> {
    let path = directory.file(BUILD);
    if path.exists() {
        return Ok(());
    }
    let mut running = File::open("/proc/self/exe")?;
    let space = rustix::fs::statvfs(directory.path())?;
    if running.metadata()?.len() * SHARE_OF_FREE_SPACE > space.f_bavail * space.f_frsize {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let mut copy = tempfile::NamedTempFile::new_in(directory.path())?;
    io::copy(&mut running, copy.as_file_mut())?;
    copy.as_file().set_permissions(Permissions::from_mode(0o500))?;
    copy.as_file().sync_all()?;
    Ok(copy.persist(path).map(drop)?)
}

/// Becomes the kept build, with the same arguments. Returns only if that is not possible.
pub fn hand_over(directory: &JobDirectory) -> io::Error {
    match fs::canonicalize(directory.file(BUILD)) {
        Ok(kept) if env::current_exe().is_ok_and(|running| running == kept) => {
            io::Error::other("it is not that build")
        }
        Ok(kept) => Command::new(kept).arg0("belay").args(env::args_os().skip(1)).exec(),
        Err(error) => error,
    }
}
