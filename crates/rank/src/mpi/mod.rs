//! MPI calls that Belay must see, and the calls that an MPI makes to its launcher.
//!
//! Outside a job every one of them is passed on untouched.

mod calls;
mod collectives;
mod convertor;
mod handles;
mod lifecycle;
mod pmix;
mod segments;
mod symbols;
mod timer;
mod windows;
mod yielding;

pub use lifecycle::{has_joined, is_hidden, is_needless_sleep};
pub use segments::{open_segment, unlink_segment};
pub use yielding::yield_for;
