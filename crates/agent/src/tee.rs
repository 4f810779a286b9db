//! The `tee` in a wrapper script's `program | tee log`.
//!
//! Other filters keep state in their memory. Once `tee` has emptied its pipe, all that it has is
//! its place in its files, so the script's next `tee` can go on from there.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use belay_imager::proc::Proc;
use rustix::fs::{FileType, SeekFrom, fstat, seek, tell};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::slot::{MpiProcess, Roles};

/// Its regular files: each descriptor with its offset.
pub type Offsets = Vec<(i32, u64)>;

const LOOK_INTERVAL: Duration = Duration::from_micros(200);

pub struct Tee(Proc);

impl Tee {
    /// The one among the processes of `command` that reads the output of `rank`.
    pub fn find(command: Proc, rank: Proc) -> Option<Self> {
        let pipe = |process: Proc, number| {
            let file = fs::metadata(process.path(&format!("fd/{number}"))).ok()?;
            file.file_type().is_fifo().then(|| file.ino())
        };
        let outputs = [pipe(rank, 1), pipe(rank, 2)];
        let mut unseen = vec![command];
        while let Some(process) = unseen.pop() {
            let is_tee = process.text("comm").is_ok_and(|name| name == "tee\n");
            if is_tee && pipe(process, 0).is_some_and(|input| outputs.contains(&Some(input))) {
                return Some(Self(process));
            }
            if process != rank {
                unseen.extend(process.children().unwrap_or_default());
            }
        }
        None
    }

    /// Waits until it has been started and has nothing left to pass on. The rank must not write.
    pub fn await_idle(
        command: Proc,
        rank: Proc,
        patience: Duration,
        mut meanwhile: impl FnMut(),
    ) -> Option<Self> {
        let give_up = Instant::now() + patience;
        loop {
            let found = Self::find(command, rank).filter(|tee| tee.is_idle().unwrap_or(false));
            if found.is_some() || rank.is_dying() || Instant::now() > give_up {
                return found;
            }
            meanwhile();
            std::thread::sleep(LOOK_INTERVAL);
        }
    }

    fn is_idle(&self) -> io::Result<bool> {
        Ok(rustix::io::ioctl_fionread(self.borrow(0)?)? == 0
            && self.0.text("syscall")?.starts_with(&format!("{} 0x0 ", libc::SYS_read)))
    }

    fn borrow(&self, number: i32) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(MpiProcess::new(self.0)?.pidfd, number, PidfdGetfdFlags::empty())?)
    }

    /// Fails if it feeds yet another process.
    pub fn offsets(&self, roles: &Roles) -> io::Result<Offsets> {
        let mut offsets = Offsets::new();
        for number in self.0.descriptors()?.into_iter().filter(|&number| number != 0) {
            let file = self.borrow(number)?;
            match FileType::from_raw_mode(fstat(&file)?.st_mode) {
                FileType::RegularFile => offsets.push((number, tell(&file)?)),
                FileType::CharacterDevice => {}
                _ if roles.find(file.as_fd()).is_some() => {}
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
        Ok(offsets)
    }

    pub fn seek(&self, offsets: &Offsets) -> io::Result<()> {
        for &(number, offset) in offsets {
            seek(self.borrow(number)?, SeekFrom::Start(offset))?;
        }
        Ok(())
    }

    /// A new way into its pipe.
    pub fn inlet(&self) -> io::Result<OwnedFd> {
        Ok(File::options().write(true).open(self.0.path("fd/0"))?.into())
    }
}
