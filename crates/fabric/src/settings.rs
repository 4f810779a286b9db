//! The provider's settings, which are environment variables in libfabric's style.

use std::ffi::{OsStr, OsString, c_char, c_int, c_void};

use crate::sys::{FI_PARAM_BOOL, fi_param_type, fi_provider};

const DIRECT_COPY: &str = "FI_BELAY_DIRECT_COPY";

type Define = unsafe extern "C" fn(
    *const fi_provider,
    *const c_char,
    fi_param_type,
    *const c_char,
    ...
) -> c_int;

fn is_on(value: &OsStr) -> bool {
    !["0", "no", "off", "false"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

pub fn allows_direct_copy() -> bool {
    is_on(&std::env::var_os(DIRECT_COPY).unwrap_or_default())
}

/// Whether direct copies are made only where they prove faster.
pub fn times_direct_copy() -> bool {
    std::env::var_os(DIRECT_COPY).is_none_or(|value| value.is_empty())
}

pub fn shows_counters() -> bool {
    std::env::var_os("FI_BELAY_COUNTERS").is_some_and(|value| is_on(&value))
}

/// MPICH makes `FI_DELIVERY_COMPLETE` its endpoints' default for the sake of RMA, which always has
/// that level. Its sends would each wait for their receive.
pub fn confirms_sends_by_default() -> bool {
    is_on(&std::env::var_os("FI_BELAY_CONFIRM_SENDS").unwrap_or_default())
}

/// The agent reads this one, from the job's environment, since it must open its switchboard.
pub fn allows_shared_memory(environment: &[(OsString, OsString)]) -> bool {
    let setting = environment.iter().rfind(|(name, _)| name == "FI_BELAY_SHARED_MEMORY");
    setting.is_none_or(|(_, value)| is_on(value))
}

/// Lists the settings in `fi_info -e`. The library is not linked to libfabric, as it is also loaded
/// into processes that have none.
pub fn declare(provider: *const fi_provider) {
    let settings = [
        (c"confirm_sends", c"Apply a default of FI_DELIVERY_COMPLETE to messages (default: yes)"),
        (c"direct_copy", c"Copy long messages straight between processes (default: if faster)"),
        (c"counters", c"At the end, print the messages and copies of each class (default: no)"),
        (c"shared_memory", c"Under `belay run`, use it within a node, not TCP (default: yes)"),
    ];
    // SAFETY: nothing new is loaded; the function has this signature in every libfabric; the
    // provider and the strings are static.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return;
        }
        let define = libc::dlsym(library, c"fi_param_define".as_ptr());
        if let Some(define) = std::mem::transmute::<*mut c_void, Option<Define>>(define) {
            for (name, help) in settings {
                define(provider, name.as_ptr(), FI_PARAM_BOOL, help.as_ptr());
            }
        }
        libc::dlclose(library);
    }
}
