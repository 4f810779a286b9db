//! Decides when a job checkpoints, commits and rolls back.
