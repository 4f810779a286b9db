//! Builds the library that is preloaded into ranks, so that `belay` can carry it inside itself:
//! `cargo install` copies only executables.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PAYLOAD_CRATES: [&str; 7] =
    ["control", "fabric", "journal", "mpi-abi", "protocol", "rank", "restorer"];

fn main() {
    let variable = |name: &str| env::var(name).expect("Cargo sets it for build scripts");
    let target = variable("TARGET");
    // Sharing the outer build's directory would wait for its lock for ever.
    let directory = PathBuf::from(variable("OUT_DIR")).join("payload");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--profile=payload", "--package=belay-rank"])
        .args(["--target", &target])
        .arg("--target-dir")
        .arg(&directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS")
        // A login node's `target-cpu=native` must not reach the compute nodes.
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .status()
        .expect("Cargo can be started");
    assert!(status.success(), "the rank library did not build");

    let library = directory.join(target).join("payload/libbelay_rank.so");
    let hash = xxhash_rust::xxh3::xxh3_64(&fs::read(&library).expect("it was just built"));
    println!("cargo::rustc-env=BELAY_PAYLOAD={}", library.display());
    println!("cargo::rustc-env=BELAY_PAYLOAD_HASH={hash:016x}");
    for name in PAYLOAD_CRATES {
        println!("cargo::rerun-if-changed=crates/{name}");
    }
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rerun-if-changed=Cargo.lock");
}
