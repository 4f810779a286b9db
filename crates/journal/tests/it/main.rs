//! The journal on real files, driven as the rank library and the agent drive it.

mod cluster;
mod fencing;
mod foreign;
mod interrupted;
mod job;
mod luggage;
mod nodes;
mod random;
mod rollback;
mod stored;
