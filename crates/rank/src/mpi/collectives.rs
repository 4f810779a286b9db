//! Hands MPICH its amended rules for collectives, in a file that lasts through `MPI_Init`.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use belay_control::Problem;
use belay_mpi_abi::collectives::{self, RULES_VARIABLE};
use belay_mpi_abi::{Family, Library};
use rustix::fs::{MemfdFlags, memfd_create};

use super::lifecycle::set_variable;
use crate::link;

static RULES: Mutex<Option<File>> = Mutex::new(None);

/// The user's own rules stay.
pub fn offer(library: &Library, family: Family) {
    let is_chosen = env::var_os(RULES_VARIABLE).is_some();
    let Some(rules) = (!is_chosen).then(|| collectives::rules(library, family)).flatten() else {
        return;
    };
    // A rank that went on without them would use other algorithms than its peers.
    let file = store(&rules).unwrap_or_else(|error| {
        link::refuse(
            Problem::new(format!("a rank cannot make a file in memory: {error}"))
                .hint("raise the limit on open files (`ulimit -n`)"),
        )
    });
    set_variable(RULES_VARIABLE, format!("/proc/self/fd/{}", file.as_raw_fd()));
    if let Ok(mut kept) = RULES.lock() {
        *kept = Some(file);
    }
}

pub fn withdraw() {
    if RULES.lock().is_ok_and(|mut kept| kept.take().is_some()) {
        set_variable(RULES_VARIABLE, "");
    }
}

fn store(rules: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("belay-collectives", MemfdFlags::CLOEXEC)?);
    // MPICH maps the file and reads it as a C string.
    file.write_all(&[rules.as_bytes(), &[0]].concat())?;
    Ok(file)
}
