//! The agent's side of the offload link, which docs/offload.md describes.
//!
//! `choice` picks a provider and `provider` calls it. `routes` decides, without I/O, what may be
//! sent to another node, `berths` serves the ranks, and `pump` is the thread that joins the three.

#![deny(unsafe_code)]

mod berths;
mod choice;
mod envelope;
mod port;
#[expect(unsafe_code, reason = "it calls libfabric")]
mod provider;
mod pump;
mod rest;
mod routes;

pub use choice::{Site, describe, fall_back, has_rdma_device, settings, tries_offload};
pub use port::{Card, Port, Running};
