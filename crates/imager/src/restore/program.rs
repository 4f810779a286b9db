//! Builds the restorer's list of system calls, and keeps track of the descriptors that they make.

use std::collections::BTreeSet;
use std::ffi::{OsStr, c_long};
use std::io;
use std::os::unix::ffi::OsStrExt;

use belay_image::PAGE_BYTES;
use belay_restorer::{Failure, Header, Step};
use zerocopy::IntoBytes;

use crate::size;

/// More than any program takes; nothing else may lie this close after its address.
pub const RESERVED_BYTES: u64 = 4 << 30;
const STACK_BYTES: usize = 64 << 10;

pub struct Program {
    pub address: u64,
    /// The first page is for the header and the code; the steps' arguments follow.
    bytes: Vec<u8>,
    steps: Vec<Step>,
    /// What the steps from each index on are for, completing "cannot ...".
    purposes: Vec<(usize, String)>,
    pub connection: i32,
    /// The process's descriptors after the steps so far.
    pub open: BTreeSet<i32>,
}

/// An integer as the kernel takes it in a register.
pub fn word(value: i32) -> u64 {
    i64::from(value) as u64
}

impl Program {
    pub fn new(address: u64, connection: i32, open: Vec<i32>) -> Self {
        let (bytes, open) = (vec![0; size(PAGE_BYTES)], open.into_iter().collect());
        Self { address, bytes, steps: Vec::new(), purposes: Vec::new(), connection, open }
    }

    pub fn in_order_to(&mut self, purpose: impl Into<String>) {
        self.purposes.push((self.steps.len(), purpose.into()));
    }

    /// Adds a call that must return `expected`.
    pub fn call<const N: usize>(&mut self, number: c_long, given: [u64; N], expected: u64) {
        let mut arguments = [0; 6];
        arguments[..N].copy_from_slice(&given);
        let report_to = word(self.connection);
        self.steps.push(Step { number: number as u64, arguments, expected, report_to });
    }

    /// Adds a call that the rank can do without.
    pub fn attempt<const N: usize>(&mut self, number: c_long, given: [u64; N]) {
        self.call(number, given, Step::ANY_RESULT);
    }

    /// Stores an argument, and returns its address.
    pub fn data(&mut self, bytes: &[u8]) -> u64 {
        let start = self.bytes.len();
        self.bytes.extend(bytes);
        // At least one zero follows, which ends a string.
        self.bytes.resize((self.bytes.len() + 1).next_multiple_of(8), 0);
        self.address + start as u64
    }

    /// The lowest descriptor that is not open and for which `is_wanted` holds.
    pub fn free_descriptor(&self, from: i32, is_wanted: impl Fn(i32) -> bool) -> i32 {
        let is_free = |&number: &i32| !self.open.contains(&number) && is_wanted(number);
        (from..i32::MAX).find(is_free).expect("descriptors are few")
    }

    pub fn open(&mut self, path: &OsStr, flags: u32) -> i32 {
        self.in_order_to(format!("open {}", path.display()));
        let number = self.free_descriptor(0, |_| true);
        let path = self.data(path.as_bytes());
        self.call(libc::SYS_openat, [word(libc::AT_FDCWD), path, flags.into()], word(number));
        self.open.insert(number);
        number
    }

    pub fn duplicate(&mut self, from: i32, to: i32) {
        self.call(libc::SYS_dup3, [word(from), word(to), 0], word(to));
        self.open.insert(to);
    }

    pub fn close(&mut self, number: i32) {
        self.attempt(libc::SYS_close, [word(number)]);
        self.open.remove(&number);
    }

    /// Writes at most a pipe's worth of `bytes` to `address`: the restorer itself copies nothing.
    pub fn copy(&mut self, bytes: &[u8], address: u64) {
        let (source, ends, length) = (self.data(bytes), self.data(&[0; 8]), bytes.len() as u64);
        let reader = self.free_descriptor(0, |_| true);
        let writer = self.free_descriptor(reader + 1, |_| true);
        self.call(libc::SYS_pipe2, [ends, 0], 0);
        self.call(libc::SYS_write, [word(writer), source, length], length);
        self.call(libc::SYS_read, [word(reader), address, length], length);
        self.close(reader);
        self.close(writer);
    }

    pub fn assemble(&self, entry: u64) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        bytes.extend(self.steps.as_bytes());
        bytes.resize((bytes.len() + STACK_BYTES).next_multiple_of(size(PAGE_BYTES)), 0);
        let length = bytes.len() as u64;
        let header = Header {
            code: self.address + size_of::<Header>() as u64,
            stack_top: self.address + length,
            steps: self.address + self.bytes.len() as u64,
            step_count: self.steps.len() as u64,
            entry,
            length,
        };
        let first_page = [header.as_bytes(), belay_restorer::code()].concat();
        bytes[..first_page.len()].copy_from_slice(&first_page);
        bytes
    }

    pub fn explain(&self, failure: Failure) -> io::Error {
        let purpose = self.purposes.iter().rfind(|(first, _)| *first as u64 <= failure.step);
        let cause = match i32::try_from(-failure.result) {
            Ok(code @ 1..4096) => io::Error::from_raw_os_error(code).to_string(),
            _ => format!("a system call unexpectedly returned {:#x}", failure.result),
        };
        io::Error::other(format!("cannot {}: {cause}", purpose.map_or("start", |found| &found.1)))
    }
}
