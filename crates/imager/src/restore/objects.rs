//! Makes, in the agent, the kernel objects that a restored rank is then handed.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use belay_image::process::{Object, Open, Pipe, Role, SavedFile, SocketPair, UnnamedFile};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SeekFrom};
use rustix::net::{self, AddressFamily, Protocol, SendFlags, SocketFlags, SocketType};
use rustix::pipe::{self, PipeFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Verified;
use crate::size;

/// `_IOW('T', 0, u64)`
const TFD_IOC_SET_TICKS: libc::Ioctl = 0x4008_5400;

pub struct Objects {
    /// One for each of the image's opens; `None` where the restorer opens a path.
    pub opens: Vec<Option<OwnedFd>>,
    pub unnamed: Vec<File>,
}

pub fn make(image: &Verified, supply: &dyn Fn(Role) -> io::Result<OwnedFd>) -> io::Result<Objects> {
    let process = image.process();
    let unnamed = process.unnamed_files.iter().map(|file| match *file {
        UnnamedFile::Own(ref saved) => unnamed_file(image, saved),
        UnnamedFile::Segment { id } => supply(Role::Segment { id }).map(File::from),
    });
    let unnamed = unnamed.collect::<io::Result<Vec<_>>>()?;
    // An end that the rank did not have is closed when these are dropped, as it was before.
    let pipes = process.pipes.iter().map(filled_pipe).collect::<io::Result<Vec<_>>>()?;
    let pairs = process.socket_pairs.iter().map(filled_pair).collect::<io::Result<Vec<_>>>()?;
    let make_open = |open: &Open| -> io::Result<Option<OwnedFd>> {
        let flags = OFlags::from_bits_retain(open.flags);
        let made = match open.object {
            Object::Path(_) => return Ok(None),
            Object::Agent(role) => supply(role)?,
            Object::Unnamed { index } => {
                let file = reopen(&unnamed[index], flags)?;
                fs::seek(&file, SeekFrom::Start(open.offset))?;
                file
            }
            Object::Pipe { index } => reopen(&pipes[index].0, flags)?,
            Object::SocketPair { index, end } => pairs[index][end].try_clone()?,
            Object::Socket { family, kind, protocol } => net::socket_with(
                AddressFamily::from_raw(family),
                SocketType::from_raw(kind),
                SocketFlags::CLOEXEC,
                NonZeroU32::new(protocol).map(Protocol::from_raw),
            )?,
            Object::Event { count, is_semaphore } => event(count, is_semaphore)?,
            Object::Timer { clock, left, interval, ticks } => timer(clock, left, interval, ticks)?,
            Object::Signals { mask } => signals(mask)?,
            Object::Epoll { .. } => epoll::create(epoll::CreateFlags::CLOEXEC)?,
        };
        // The lifeline works through `O_ASYNC`, which the agent has set.
        let kept = fs::fcntl_getfl(&made)? & OFlags::ASYNC;
        fs::fcntl_setfl(&made, kept | flags & (OFlags::NONBLOCK | OFlags::APPEND))?;
        Ok(Some(made))
    };
    let opens = process.opens.iter().map(make_open).collect::<io::Result<_>>()?;
    Ok(Objects { opens, unnamed })
}

/// A new description of the same file, with the access in `flags`.
fn reopen(file: &impl AsFd, flags: OFlags) -> io::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_fd().as_raw_fd());
    Ok(fs::open(path, flags & OFlags::RWMODE | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn unnamed_file(image: &Verified, saved: &SavedFile) -> io::Result<File> {
    let file = File::from(fs::memfd_create("restored", MemfdFlags::CLOEXEC)?);
    for extent in &saved.saved {
        fs::seek(&file, SeekFrom::Start(extent.position))?;
        let mut from = image.pages_start + extent.offset;
        let end = from + extent.length;
        while from < end {
            let left = size(end - from);
            if fs::sendfile(&file, &image.pages, Some(&mut from), left)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
    file.set_len(saved.bytes)?;
    Ok(file)
}

fn filled_pipe(saved: &Pipe) -> io::Result<(OwnedFd, File)> {
    let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    pipe::fcntl_setpipe_size(&writer, saved.capacity)?;
    let mut writer = File::from(writer);
    writer.write_all(&saved.unread)?;
    Ok((reader, writer))
}

fn filled_pair(saved: &SocketPair) -> io::Result<[OwnedFd; 2]> {
    let kind = SocketType::from_raw(saved.kind);
    let ends: [_; 2] =
        net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?.into();
    for (sender, messages) in ends.iter().rev().zip(&saved.unread) {
        for message in messages {
            if net::send(sender, message, SendFlags::DONTWAIT)? < message.len() {
                return Err(io::Error::other("a socket's unread data no longer fits in it"));
            }
        }
    }
    Ok(ends)
}

fn event(count: u64, is_semaphore: bool) -> io::Result<OwnedFd> {
    let mode = if is_semaphore { EventfdFlags::SEMAPHORE } else { EventfdFlags::empty() };
    let event = eventfd(0, mode | EventfdFlags::CLOEXEC)?;
    rustix::io::write(&event, &count.to_ne_bytes())?;
    Ok(event)
}

fn timer(clock: u32, left: Duration, interval: Duration, ticks: u64) -> io::Result<OwnedFd> {
    let clocks = [TimerfdClockId::Realtime, TimerfdClockId::Boottime];
    let clock = clocks.into_iter().find(|&known| known as u32 == clock);
    let timer =
        time::timerfd_create(clock.unwrap_or(TimerfdClockId::Monotonic), TimerfdFlags::CLOEXEC)?;
    // A periodic timer that has expired shows no time left until it is read.
    let left = if left.is_zero() && ticks > 0 { interval } else { left };
    let convert = |duration: Duration| duration.try_into().map_err(io::Error::other);
    let setting = Itimerspec { it_interval: convert(interval)?, it_value: convert(left)? };
    time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &setting)?;
    // SAFETY: the request reads one `u64`.
    if ticks > 0 && unsafe { libc::ioctl(timer.as_raw_fd(), TFD_IOC_SET_TICKS, &ticks) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(timer)
}

fn signals(mask: u64) -> io::Result<OwnedFd> {
    // SAFETY: the call reads the kernel's eight-byte set, and its descriptor is new.
    unsafe {
        match i32::try_from(libc::syscall(libc::SYS_signalfd4, -1, &mask, 8, libc::SFD_CLOEXEC)) {
            Ok(number @ 0..) => Ok(OwnedFd::from_raw_fd(number)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
