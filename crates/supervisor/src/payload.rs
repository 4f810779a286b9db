//! Puts the rank library, which `belay` carries inside itself, where ranks can load it.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{self, Path, PathBuf};

use belay_control::Problem;
use belay_control::layout::{PROVIDER_LINK, RANK_LIBRARY};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;

const CACHE_VARIABLE: &str = "BELAY_CACHE_DIR";

pub struct Payload {
    pub library: &'static [u8],
    /// Names the library's directory, so that builds do not disturb each other.
    pub hash: &'static str,
}

impl Payload {
    /// The directory that holds the library, which is written there on first use.
    pub fn extract(&self) -> Result<PathBuf, Problem> {
        let mut refusals = Vec::new();
        for cache in caches() {
            match self.extract_into(&cache) {
                Ok(directory) => return Ok(directory),
                Err(error) => refusals.push(format!("{}: {error}", cache.display())),
            }
        }
        let cause = format!("cannot unpack Belay's library into {}", refusals.join("; nor into "));
        Err(Problem::new(cause).hint(format!(
            "set {CACHE_VARIABLE} to a directory of your own where programs may run"
        )))
    }

    pub(crate) fn extract_into(&self, cache: &Path) -> io::Result<PathBuf> {
        let cache = path::absolute(cache)?;
        if cache.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            return Err(io::Error::other("LD_PRELOAD cannot take a path with a space or colon"));
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&cache)?;
        check_owner(&cache)?;
        if statvfs(&cache)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        let directory = cache.join(self.hash);
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        check_owner(&directory)?;
        // Each step is atomic and repeatable, so racing jobs and cleaners of /tmp do no harm.
        let library = directory.join(RANK_LIBRARY);
        if !fs::read(&library).is_ok_and(|found| found == self.library) {
            let mut options = fs::File::options();
            options.write(true).create_new(true).mode(0o500);
            let mut file =
                tempfile::Builder::new().make_in(&directory, |path| options.open(path))?;
            file.write_all(self.library)?;
            // Images record the library's inode, so one that a racing job has just made must stay.
            if let Err(refused) = file.persist_noclobber(&library)
                && fs::read(&library)? != self.library
            {
                refused.file.persist(&library)?;
            }
        }
        match symlink(RANK_LIBRARY, directory.join(PROVIDER_LINK)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(directory),
        }
    }
}

/// Where substitute MPIs are offered. Not in the job directory: that may move, and images name the
/// libraries they mapped.
pub(crate) fn substitutes_directory(payload_directory: &Path) -> PathBuf {
    payload_directory.with_file_name("mpi")
}

/// The places to try, best first.
fn caches() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(chosen) = variable(CACHE_VARIABLE) {
        return vec![chosen];
    }
    let home = variable("HOME").filter(|home| home.is_dir()).map(|home| home.join(".cache"));
    let caches = [variable("XDG_CACHE_HOME"), home].into_iter().flatten();
    let private = format!("belay-{}", geteuid().as_raw());
    // A batch system's TMPDIR ends with the allocation, and a resumed job needs the same path.
    let temporary = [PathBuf::from("/tmp"), env::temp_dir()].map(|place| place.join(&private));
    caches.filter(|cache| cache.is_absolute()).map(|it| it.join("belay")).chain(temporary).collect()
}

/// Whoever can write there can run code in the user's jobs.
fn check_owner(directory: &Path) -> io::Result<()> {
    let (entry, target) = (fs::symlink_metadata(directory)?, fs::metadata(directory)?);
    if [entry.uid(), target.uid()] != [geteuid().as_raw(); 2] {
        Err(io::Error::other("it belongs to another user"))
    } else if target.mode() & 0o002 != 0 {
        Err(io::Error::other("everyone can write to it"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const PAYLOAD: Payload = Payload { library: b"code", hash: "0123" };

    #[test]
    fn a_damaged_library_is_replaced_and_a_sound_one_left_alone() {
        let cache = tempfile::tempdir().unwrap();
        let link = PAYLOAD.extract_into(cache.path()).unwrap().join(PROVIDER_LINK);
        let inode = fs::metadata(&link).unwrap().ino();
        PAYLOAD.extract_into(cache.path()).unwrap();
        assert_eq!(fs::metadata(&link).unwrap().ino(), inode);

        Payload { library: b"cod!", ..PAYLOAD }.extract_into(cache.path()).unwrap();
        PAYLOAD.extract_into(cache.path()).unwrap();
        assert_eq!(fs::read(&link).unwrap(), b"code");
    }

    #[test]
    fn unfit_places_are_refused() {
        let cache = tempfile::tempdir().unwrap();
        let refusal = |path: &Path| PAYLOAD.extract_into(path).unwrap_err().to_string();
        assert!(refusal(&cache.path().join("a b")).contains("LD_PRELOAD"));
        fs::set_permissions(cache.path(), fs::Permissions::from_mode(0o777)).unwrap();
        assert!(refusal(cache.path()).contains("everyone"));
    }
}
