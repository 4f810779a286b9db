//! The undo journal that rolls files back with a job. `docs/files.md` describes it.
//!
//! The job's processes write it, each through a [`Recorder`]; their agents cut it into epochs
//! and play it backwards, each through a [`Journal`]. Only the agents' side may allocate.

#![deny(unsafe_code)]

mod content;
mod cut;
mod error;
mod facts;
mod format;
mod journal;
mod locality;
mod lock;
mod luggage;
mod path;
mod record;
mod rollback;
mod segment;
mod shared;
mod sighting;
mod states;
mod survey;
mod sync;
#[allow(unsafe_code)]
mod system;
mod table;
mod turn;
mod undo;

pub use error::{Error, Result};
pub use facts::Target;
pub use journal::{Journal, Places};
pub use record::{Call, Change, Examined, Outcome, Recorder, Span};
pub use rollback::{Presence, Restart, Station};
pub use shared::Hold;
pub use survey::{ChangedFile, changed_files};
pub use sync::Unsynced;
pub use undo::Kept;
