//! Frames, matching, epochs and recovery, without I/O.
