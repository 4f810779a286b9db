//! The journal on real files, driven as the rank library and the agent drive it.

mod cluster;
mod foreign;
mod interrupted;
mod job;
mod nodes;
mod random;
mod rollback;
mod stored;
