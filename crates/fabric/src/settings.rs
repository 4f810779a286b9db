//! The provider's settings, which are environment variables in libfabric's style.

use std::ffi::{c_char, c_int, c_void};

use crate::sys::{FI_PARAM_BOOL, fi_param_type, fi_provider};

type Define = unsafe extern "C" fn(
    *const fi_provider,
    *const c_char,
    fi_param_type,
    *const c_char,
    ...
) -> c_int;

pub fn allows_direct_copy() -> bool {
    let value = std::env::var("FI_BELAY_DIRECT_COPY").unwrap_or_default().to_lowercase();
    !["0", "no", "off", "false"].contains(&value.as_str())
}

/// Lists the settings in `fi_info -e`. The library is not linked to libfabric, as it is also loaded
/// into processes that have none.
pub fn declare(provider: *const fi_provider) {
    let help = c"Copy long messages straight between processes, not in fragments (default: yes)";
    // SAFETY: nothing new is loaded; the function has this signature in every libfabric; the
    // provider and the strings are static.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return;
        }
        let define = libc::dlsym(library, c"fi_param_define".as_ptr());
        if let Some(define) = std::mem::transmute::<*mut c_void, Option<Define>>(define) {
            define(provider, c"direct_copy".as_ptr(), FI_PARAM_BOOL, help.as_ptr());
        }
        libc::dlclose(library);
    }
}
