//! The MPI calls that we make ourselves, in either binary interface.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut, without_provenance_mut};

use belay_mpi_abi::Family;

use super::symbols::{self, call_next};

/// A pointer in Open MPI and an `int` in MPICH; both travel in one register.
type Communicator = *mut c_void;

const MPICH_WORLD: usize = 0x4400_0000;
const MPICH_SELF: usize = 0x4400_0001;
const MPICH_UNIVERSE_SIZE: c_int = 0x6440_0009;

/// An MPI between `MPI_Init` and the end of `MPI_Finalize`.
#[derive(Clone, Copy)]
pub struct Initialised(Family);

impl Initialised {
    /// # Safety
    /// The loaded MPI is of this family, and is initialised whenever the value is used.
    pub unsafe fn new(family: Family) -> Self {
        Self(family)
    }

    pub fn barrier(self) {
        let world = self.predefined(MPICH_WORLD, c"ompi_mpi_comm_world");
        // SAFETY: MPI's signature.
        unsafe { call_next!(PMPI_Barrier(world)) };
    }

    /// Has `MPI_Finalize` call `action` while MPI still works, after the program's own callbacks:
    /// it deletes the attributes of `MPI_COMM_SELF` first of all, newest first.
    pub fn at_finalize(self, action: fn()) {
        type Copy =
            unsafe extern "C" fn(Communicator, c_int, usize, usize, usize, *mut c_int) -> c_int;
        type Delete = extern "C" fn(Communicator, c_int, usize, *mut c_void) -> c_int;

        unsafe extern "C" fn never_copy(
            _: Communicator,
            _: c_int,
            _: usize,
            _: usize,
            _: usize,
            copied: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a place for the flag.
            unsafe { copied.write(0) };
            0
        }

        extern "C" fn delete(_: Communicator, _: c_int, _: usize, action: *mut c_void) -> c_int {
            // SAFETY: MPI hands back what it was given below.
            unsafe { std::mem::transmute::<*mut c_void, fn()>(action)() };
            0
        }

        let alone = self.predefined(MPICH_SELF, c"ompi_mpi_comm_self");
        let (copy, delete, action) = (never_copy as Copy, delete as Delete, action as *mut c_void);
        let mut key: c_int = 0;
        // SAFETY: MPI's signatures. A freed key lives on until its attribute is deleted.
        unsafe {
            call_next!(PMPI_Comm_create_keyval(copy, delete, &raw mut key, action));
            call_next!(PMPI_Comm_set_attr(alone, key, null_mut::<c_void>()));
            call_next!(PMPI_Comm_free_keyval(&raw mut key));
        }
    }

    /// MPICH asks its launcher for `MPI_UNIVERSE_SIZE` on first use, which could be in a snapshot.
    pub fn settle_attributes(self) {
        if self.0.is_like_mpich() {
            let (mut value, mut found): (usize, c_int) = (0, 0);
            let (world, key) = (MPICH_WORLD, MPICH_UNIVERSE_SIZE);
            // SAFETY: MPI's signature.
            unsafe { call_next!(PMPI_Comm_get_attr(world, key, &raw mut value, &raw mut found)) };
        }
    }

    pub fn is_self(self, communicator: Communicator) -> bool {
        // An `int` leaves the rest of its register undefined.
        let bits = if self.0.is_like_mpich() { u32::MAX as usize } else { usize::MAX };
        communicator.addr() & bits == self.predefined(MPICH_SELF, c"ompi_mpi_comm_self").addr()
    }

    fn predefined(self, mpich: usize, open_mpi: &CStr) -> Communicator {
        if self.0.is_like_mpich() {
            return without_provenance_mut(mpich);
        }
        // A program that names the object has the copy of it that counts, so look there first.
        // SAFETY: the name is a C string.
        let first = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, open_mpi.as_ptr()) });
        first.or_else(|| symbols::next(open_mpi)).map_or(null_mut(), NonNull::as_ptr)
    }
}
