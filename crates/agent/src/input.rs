//! Feeds the job's standard input to rank 0, and knows how much of it the rank has taken.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use belay_control::node::Event;
use rustix::fs::{Mode, OFlags, fcntl_setfl, open};
use rustix::pipe::{PipeFlags, pipe_with};

pub struct Input {
    pub reader: OwnedFd,
    /// Closed at the end of the input.
    writer: Option<OwnedFd>,
    /// The offset after the last byte put in the pipe.
    written: u64,
    unwritten: Vec<u8>,
}

impl Input {
    /// The supervisor must be sent its [`Input::wish`].
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        Ok(Self { reader, writer: Some(writer), written: 0, unwritten: Vec::new() })
    }

    /// Makes the input go on from `offset`, which calls for a new wish. The pipe stays the same,
    /// since a wrapper script reads from it whatever the rank leaves.
    pub fn seek(&mut self, offset: u64) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", self.reader.as_raw_fd());
        let both = open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        while matches!(rustix::io::read(&both, &mut [0; 4096]), Ok(1..)) {}
        (self.writer, self.written, self.unwritten) = (Some(both), offset, Vec::new());
        Ok(())
    }

    pub fn wish(&self) -> Event {
        Event::WantInput { offset: self.written }
    }

    /// Takes the supervisor's answer, unless it answers an earlier wish.
    pub fn accept(&mut self, offset: u64, bytes: Vec<u8>) {
        if offset == self.written && self.unwritten.is_empty() {
            self.writer.take_if(|_| bytes.is_empty());
            self.unwritten = bytes;
        }
    }

    /// The pipe, if there is something to write to it.
    pub fn waiting(&self) -> Option<&OwnedFd> {
        self.writer.as_ref().filter(|_| !self.unwritten.is_empty())
    }

    /// Writes what fits, and returns the next wish once all is written.
    pub fn feed(&mut self) -> Option<Event> {
        let count = rustix::io::write(self.waiting()?, &self.unwritten).ok()?;
        self.unwritten.drain(..count);
        self.written += count as u64;
        self.unwritten.is_empty().then(|| self.wish())
    }

    pub fn taken(&self) -> u64 {
        self.written.saturating_sub(rustix::io::ioctl_fionread(&self.reader).unwrap_or(0))
    }
}
