//! Intel MPI takes `MPI_Wtime` from the processor's cycle counter, which has another origin and
//! another rate on the node that a rank is restored on. It gets the monotonic clock instead.

use std::sync::OnceLock;

use belay_mpi_abi::Family;

use super::{lifecycle, symbols};
use crate::clocks::{SECOND, nanoseconds, timespec_of};

type Timer = unsafe extern "C" fn() -> f64;

#[unsafe(no_mangle)]
extern "C" fn MPI_Wtime() -> f64 {
    static NEXT: OnceLock<Timer> = OnceLock::new();
    seconds(&NEXT, "MPI_Wtime\0")
}

#[unsafe(no_mangle)]
extern "C" fn PMPI_Wtime() -> f64 {
    static NEXT: OnceLock<Timer> = OnceLock::new();
    seconds(&NEXT, "PMPI_Wtime\0")
}

#[allow(clippy::cast_precision_loss, reason = "MPI_Wtime is a double")]
fn seconds(next: &OnceLock<Timer>, name: &str) -> f64 {
    if lifecycle::family() == Some(Family::IntelMpi) {
        let mut now = timespec_of(0);
        // SAFETY: `now` may be written. This is our own function, which bridges a restore.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
        return nanoseconds(&now) as f64 / SECOND as f64;
    }
    // SAFETY: MPI's signature.
    unsafe {
        next.get_or_init(|| std::mem::transmute::<symbols::Address, Timer>(symbols::required(name)))(
        )
    }
}
