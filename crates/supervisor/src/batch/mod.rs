//! A job's manners under Slurm. docs/slurm.md says what users see.

mod rescue;

pub use self::rescue::abandoned;
