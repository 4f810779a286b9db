//! The MPI functions that we define, each under its `MPI_` and its `PMPI_` name.
//!
//! Fortran bindings call either. Each name is passed on as itself, so a profiling tool still sees
//! `MPI_Init`, and the `PMPI_Init` that it then calls comes back here: the steps in
//! [`lifecycle`] happen once however often they are asked for.

use std::ffi::{c_int, c_void};

use belay_control::Problem;

use super::symbols::{self, call_next};
use super::{lifecycle, windows};
use crate::link;

/// A pointer, or a handle of any MPI: all travel in one register or stack slot.
type Word = *mut c_void;

/// Defines both names to evaluate `$around`, given a closure that makes the real call.
macro_rules! interpose {
    ($($name:ident $profiling:ident $arguments:tt => $around:expr;)*) => {$(
        interpose!(@one $name $arguments $around);
        interpose!(@one $profiling $arguments $around);
    )*};
    (@one $name:ident ($($argument:ident),*) $around:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: Word),*) -> c_int {
            // SAFETY: the arguments are passed on as they came.
            let real = || unsafe { call_next!($name($($argument),*)) };
            if link::rank().is_some() { $around(stringify!($name), &real) } else { real() }
        }
    };
}

interpose! {
    MPI_Init PMPI_Init (count, arguments) => init;
    MPI_Init_thread PMPI_Init_thread (count, arguments, required, provided)
        => |name, real| init_thread(name, required, real);
    MPI_T_init_thread PMPI_T_init_thread (required, provided) => tools_init;
    MPI_Session_init PMPI_Session_init (info, handler, session) => session_init;
    MPI_Finalize PMPI_Finalize () => finalize;
    MPI_Win_create_dynamic PMPI_Win_create_dynamic (a, b, c) => dynamic_window;
    MPI_Win_allocate_shared PMPI_Win_allocate_shared (a, b, c, comm, e, f) => shared_window(comm);
    MPI_Win_allocate_shared_c PMPI_Win_allocate_shared_c (a, b, c, d, e, f) => large_shared_window([a, b, c, d, e, f]);
    MPI_Comm_spawn PMPI_Comm_spawn (a, b, c, d, e, f, g, h) => dynamic_processes;
    MPI_Comm_spawn_multiple PMPI_Comm_spawn_multiple (a, b, c, d, e, f, g, h, i) => dynamic_processes;
    MPI_Comm_accept PMPI_Comm_accept (a, b, c, d, e) => dynamic_processes;
    MPI_Comm_connect PMPI_Comm_connect (a, b, c, d, e) => dynamic_processes;
    MPI_Comm_join PMPI_Comm_join (a, b) => dynamic_processes;
    MPI_Publish_name PMPI_Publish_name (a, b, c) => dynamic_processes;
    MPI_Unpublish_name PMPI_Unpublish_name (a, b, c) => dynamic_processes;
    MPI_Lookup_name PMPI_Lookup_name (a, b, c) => dynamic_processes;
}

const MPI_SUCCESS: c_int = 0;

fn init(_name: &str, real: &dyn Fn() -> c_int) -> c_int {
    lifecycle::join();
    let code = real();
    if code == MPI_SUCCESS {
        lifecycle::initialised();
    }
    code
}

fn init_thread(name: &str, required: Word, real: &dyn Fn() -> c_int) -> c_int {
    init(name, &|| {
        lifecycle::configure_threads(required.addr());
        real()
    })
}

/// The tools interface may come before `MPI_Init`, and makes the MPI read its settings.
fn tools_init(_name: &str, real: &dyn Fn() -> c_int) -> c_int {
    lifecycle::configure();
    real()
}

fn session_init(name: &str, real: &dyn Fn() -> c_int) -> c_int {
    if !lifecycle::has_left_init() {
        link::refuse(
            Problem::new(format!("the program called {name} before MPI_Init"))
                .hint("Belay protects a job from MPI_Init on: call that first, or use `mpirun`"),
        );
    }
    real()
}

fn finalize(_name: &str, real: &dyn Fn() -> c_int) -> c_int {
    let code = real();
    lifecycle::finalised();
    code
}

fn dynamic_window(_name: &str, real: &dyn Fn() -> c_int) -> c_int {
    lifecycle::check_dynamic_window();
    real()
}

fn shared_window(communicator: Word) -> fn(&str, &dyn Fn() -> c_int) -> c_int {
    windows::check_allocation(communicator);
    |_name, real| real()
}

/// Where the MPI lacks this call, mpi4py would use the older one, but it finds ours.
fn large_shared_window(arguments: [Word; 6]) -> impl Fn(&str, &dyn Fn() -> c_int) -> c_int {
    let [bytes, unit, info, communicator, base, window] = arguments;
    windows::check_allocation(communicator);
    move |_name, real| match c_int::try_from(unit.addr().cast_signed()) {
        // SAFETY: the two differ only in the type of `unit`.
        Ok(unit) if symbols::next(c"PMPI_Win_allocate_shared_c").is_none() => unsafe {
            call_next!(MPI_Win_allocate_shared(bytes, unit, info, communicator, base, window))
        },
        _ => real(),
    }
}

fn dynamic_processes(name: &str, _real: &dyn Fn() -> c_int) -> c_int {
    let name = name.trim_start_matches('P');
    link::refuse(
        Problem::new(format!("the program called {name}, and dynamic processes cannot be saved"))
            .hint("start every rank with `-n`, or run this program with `mpirun`"),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Abort(communicator: Word, code: c_int) -> c_int {
    // A profiling tool gets its turn, and ends in our `PMPI_Abort`.
    let file = |name| symbols::next(name).and_then(symbols::file_of);
    if link::rank().is_some() && file(c"MPI_Abort") == file(c"PMPI_Abort") {
        lifecycle::abort(code);
    }
    // SAFETY: the arguments are passed on as they came.
    unsafe { call_next!(MPI_Abort(communicator, code)) }
}

/// The MPI's own would, for some communicators, only exit or only tell their members.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMPI_Abort(communicator: Word, code: c_int) -> c_int {
    if link::rank().is_some() {
        lifecycle::abort(code);
    }
    // SAFETY: the arguments are passed on as they came.
    unsafe { call_next!(PMPI_Abort(communicator, code)) }
}
