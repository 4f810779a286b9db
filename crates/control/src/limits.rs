//! The remedies for errors that come from a resource limit.

use std::error::Error;
use std::io;

use rustix::io::Errno;

/// What to do about `error`, if a limit or a full disk has caused it.
pub fn remedy(error: &(dyn Error + 'static)) -> Option<&'static str> {
    let own = error.downcast_ref::<Errno>().map(|&errno| io::Error::from(errno));
    let Some(error) = own.as_ref().or(error.downcast_ref()) else { return remedy(error.source()?) };
    Some(match error.kind() {
        io::ErrorKind::FileTooLarge => {
            "raise the limit on file size (`ulimit -f`), which covers images and shared memory too"
        }
        io::ErrorKind::OutOfMemory => "free some memory, or raise its limit (`ulimit -v`)",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space in the job directory's file system"
        }
        _ if Errno::from_io_error(error) == Some(Errno::MFILE) => {
            "raise the limit on open files (`ulimit -n`)"
        }
        _ => return None,
    })
}
