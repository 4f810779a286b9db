//! Jobs on a cluster whose nodes crash and are cut off.

mod limits;
mod seats;
mod storage;
