//! The journal on real files, driven as the rank library and the agent drive it.

mod foreign;
mod interrupted;
mod job;
mod random;
mod rollback;
mod stored;
