//! Turns a fresh process into an imaged one.
//!
//! Whatever unmaps a process can use none of its code, data or thread-local storage. So all the
//! planning is done elsewhere, and the restorer only makes a flat list of system calls, from
//! memory of its own that starts with a [`Header`].

#![no_std]

mod x86_64;

pub use x86_64::{NOT_IMPLEMENTED, code, enter, jump_to};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The start of the restorer's memory. All addresses are absolute.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// Where [`code`] lies.
    pub code: u64,
    pub stack_top: u64,
    pub steps: u64,
    pub step_count: u64,
    /// Called last, with the address and `length` of the restorer's memory.
    pub entry: u64,
    pub length: u64,
}

/// One system call.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    pub number: u64,
    pub arguments: [u64; 6],
    /// The result that it must give, or [`Step::ANY_RESULT`].
    pub expected: u64,
    /// Where to write a [`Failure`], before exiting, if it gives another.
    pub report_to: u64,
}

impl Step {
    pub const ANY_RESULT: u64 = u64::MAX;
}

#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Failure {
    pub step: u64,
    pub result: i64,
}
