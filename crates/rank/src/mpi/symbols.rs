//! Finds the functions that ours stand in front of.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use belay_control::Problem;

pub type Address = NonNull<c_void>;

/// Calls the next definition of the C function `$name`, which returns an `int`.
/// The caller vouches for the signature, in an `unsafe` block.
macro_rules! call_next {
    ($name:ident($($argument:expr),*)) => {{
        let name = concat!(stringify!($name), "\0");
        let address = $crate::mpi::symbols::required(name);
        let function: unsafe extern "C" fn($($crate::mpi::symbols::infer!($argument)),*) -> std::ffi::c_int =
            std::mem::transmute::<$crate::mpi::symbols::Address, _>(address);
        function($($argument),*)
    }};
}

macro_rules! infer {
    ($argument:expr) => {
        _
    };
}

pub(super) use {call_next, infer};

/// The first definition of `name` after ours, even in a library loaded with `RTLD_LOCAL`, as
/// Python's modules are.
pub fn next(name: &CStr) -> Option<Address> {
    // SAFETY: `name` is a C string.
    let global = NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) });
    global.or_else(|| {
        let ours = own_file();
        let defines = |library: &CString| open(library, libc::RTLD_NOLOAD, name);
        loaded_libraries().iter().filter_map(defines).find(|&address| file_of(address) != ours)
    })
}

/// As [`next`], for a NUL-terminated `name` that the program has just called.
pub fn required(name: &str) -> Address {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("the macro ends it with NUL");
    next(name).unwrap_or_else(|| {
        crate::link::refuse(
            Problem::new(format!("the program called {name:?}, which none of its libraries has"))
                .hint("link the program to an MPI that has this function"),
        )
    })
}

/// Loads `library` for good, and finds `name` in it or in what it needs.
pub fn load(library: &Path, name: &CStr) -> Option<Address> {
    open(&CString::new(library.as_os_str().as_bytes()).ok()?, 0, name)
}

/// A library that has `name` stays open, so that the address stays good.
fn open(library: &CStr, flags: c_int, name: &CStr) -> Option<Address> {
    // SAFETY: both are C strings; the library is loaded already, or is about to be by the MPI.
    unsafe {
        let handle = NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | flags))?;
        let address = NonNull::new(libc::dlsym(handle.as_ptr(), name.as_ptr()));
        if address.is_none() {
            libc::dlclose(handle.as_ptr());
        }
        address
    }
}

/// The file of this library.
pub fn own_file() -> Option<PathBuf> {
    file_of(NonNull::new(own_file as *mut c_void)?)
}

/// The file that `address` was loaded from.
pub fn file_of(address: Address) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and on success its name is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address.as_ptr(), &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The loaded segment that holds `address`.
pub fn segment_of(address: Address) -> Option<std::ops::Range<usize>> {
    let mut found = None;
    each_object(|object| {
        // SAFETY: the loader keeps this many headers there.
        let headers =
            unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
            let bound =
                |offset: u64| usize::try_from(object.dlpi_addr + offset).unwrap_or_default();
            let range = bound(header.p_vaddr)..bound(header.p_vaddr + header.p_memsz);
            if range.contains(&address.addr().get()) {
                found = Some(range);
            }
        }
    });
    found
}

fn loaded_libraries() -> Vec<CString> {
    let mut names = Vec::new();
    // SAFETY: the loader gives each object a C string for a name; the program's is empty.
    each_object(|object| names.push(unsafe { CStr::from_ptr(object.dlpi_name) }.to_owned()));
    names.retain(|name| !name.is_empty());
    names
}

fn each_object<F: FnMut(&libc::dl_phdr_info)>(mut visit: F) {
    unsafe extern "C" fn each<F: FnMut(&libc::dl_phdr_info)>(
        object: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid object, and our own pointer to `visit`.
        unsafe { (*visit.cast::<F>())(&*object) };
        0
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each::<F>), (&raw mut visit).cast()) };
}
