//! Keeps Open MPI 4 from sending the wrong bytes.
//!
//! With `pml/cm`, 4.1.4 sends contiguous data from the start of the buffer, whatever the type's
//! true lower bound, in `MPI_Send_init` and so in `osc/pt2pt`'s answer to `MPI_Get`. Such a send is
//! described to it as plain bytes at their real address. The test is `conformance::displaced`.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use belay_mpi_abi::Family;

use super::lifecycle::family;
use super::symbols;

const CONTIGUOUS: u16 = 0x10;
const NO_GAPS: u16 = 0x20;

/// How Open MPI 4's `opal_datatype_t` begins.
#[repr(C)]
struct Datatype {
    object: [usize; 2],
    flags: u16,
    id: u16,
    basic_types: u32,
    size: usize,
    true_lower_bound: isize,
    true_upper_bound: isize,
}

type Prepare = unsafe extern "C" fn(*mut c_void, *const Datatype, usize, *const u8) -> c_int;

impl Datatype {
    fn is_displaced_block(&self, count: usize) -> bool {
        let is_block = self.flags & CONTIGUOUS != 0 && (count == 1 || self.flags & NO_GAPS != 0);
        is_block && self.true_lower_bound != 0
    }
}

/// The type of one byte, unless types are laid out otherwise, as in a build for debugging.
fn byte() -> Option<&'static Datatype> {
    static BYTE: OnceLock<Option<&Datatype>> = OnceLock::new();
    *BYTE.get_or_init(|| {
        // SAFETY: it is a constant of a library that stays loaded, and larger than `Datatype`.
        let byte: &Datatype = unsafe { symbols::next(c"opal_datatype_uint1")?.cast().as_ref() };
        ((byte.size, byte.true_lower_bound, byte.true_upper_bound) == (1, 0, 1)).then_some(byte)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opal_convertor_prepare_for_send(
    convertor: *mut c_void,
    datatype: *const Datatype,
    count: usize,
    buffer: *const u8,
) -> c_int {
    static REAL: OnceLock<Prepare> = OnceLock::new();
    let real = REAL.get_or_init(|| {
        let address = symbols::required("opal_convertor_prepare_for_send\0");
        // SAFETY: Open MPI declares it so.
        unsafe { std::mem::transmute::<symbols::Address, Prepare>(address) }
    });
    // SAFETY: Open MPI passes a valid type, whose layout `byte` has confirmed. The bytes that
    // replace it are exactly those that it describes.
    unsafe {
        if family() == Some(Family::OpenMpi4)
            && let Some(byte) = byte()
            && (*datatype).is_displaced_block(count)
            && is_homogeneous(convertor)
        {
            let start = buffer.wrapping_offset((*datatype).true_lower_bound);
            return real(convertor, byte, count * (*datatype).size, start);
        }
        real(convertor, datatype, count, buffer)
    }
}

/// Whether the data goes as it is. For `external32` it is converted, so its types matter.
///
/// # Safety
/// `convertor` is an `opal_convertor_t`.
unsafe fn is_homogeneous(convertor: *mut c_void) -> bool {
    /// How it begins.
    #[repr(C)]
    struct Convertor {
        object: [usize; 2],
        remote_architecture: u32,
    }
    static LOCAL: OnceLock<Option<u32>> = OnceLock::new();
    // SAFETY: the variable is a `uint32_t`, set before any convertor is made.
    let local = || symbols::next(c"opal_local_arch").map(|it| unsafe { it.cast::<u32>().read() });
    // SAFETY: the caller vouches for it.
    *LOCAL.get_or_init(local)
        == Some(unsafe { (*convertor.cast::<Convertor>()).remote_architecture })
}
