//! The undo journal that rolls files back with a job.
