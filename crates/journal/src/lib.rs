//! The undo journal that rolls files back with a job. `docs/files.md` describes it.
//!
//! The job's processes write it, each through a [`Recorder`]; their agent cuts it into epochs and
//! plays it backwards, through a [`Journal`]. Only the agent's side may allocate.

#![deny(unsafe_code)]

mod error;
mod facts;
mod format;
mod journal;
mod lock;
mod path;
mod record;
mod segment;
mod shared;
mod sync;
#[allow(unsafe_code)]
mod system;
mod table;
mod undo;

pub use error::{Error, Result};
pub use facts::Target;
pub use journal::Journal;
pub use record::{Call, Change, Examined, Outcome, Recorder, Span};
pub use shared::Hold;
pub use sync::Unsynced;
pub use undo::Kept;
