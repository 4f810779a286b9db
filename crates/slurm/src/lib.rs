//! Slurm's commands and formats, as a job uses them on itself. No call waits without a limit.

#![forbid(unsafe_code)]

mod allocation;
mod command;
mod standing;

pub use allocation::{Allocation, Requeue};
pub use command::Error;
pub use standing::{Facts, Standing};
