//! Tests of the `belay` command as its users meet it, with real MPI libraries and programs.

#[macro_use]
mod harness;

mod commands;
mod conformance;
mod credits;
mod fabtests;
mod files;
mod hosts;
mod limits;
mod measure;
mod messages;
mod mpis;
mod nodes;
mod offload;
mod one_sided;
mod recovery;
mod slurm;
mod state;
mod storage;
mod surroundings;
mod tcp;
mod tuning;
mod windows;
