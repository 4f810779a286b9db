//! MPICH 5 calls `sched_yield` on every turn of its wait loop, which multiplies the latency of a
//! short message by six. The provider knows better when to give up the processor.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::OnceLock;

static MPI_CODE: OnceLock<Range<usize>> = OnceLock::new();

/// Sends to the provider those calls of `sched_yield` that come from `code`.
pub fn divert(code: Range<usize>) {
    MPI_CODE.get_or_init(|| code);
}

/// `sched_yield`, told where it was called from.
pub extern "C" fn yield_for(caller: usize) -> c_int {
    if MPI_CODE.get().is_some_and(|code| code.contains(&caller)) {
        belay_fabric::yield_processor();
    } else {
        rustix::thread::sched_yield();
    }
    0
}
