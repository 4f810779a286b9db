//! The few parts of PMIx's binary interface that Belay uses, the same in OpenPMIx 4 and 5.
//!
//! `tests/pmix_header.rs` checks every size and constant against the installed header.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;

pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const ERR_NOT_SUPPORTED: Status = -47;
/// The work is done, and the callback will not be called.
pub const OPERATION_SUCCEEDED: Status = -157;

pub const BOOL: u16 = 1;
pub const STRING: u16 = 3;
pub const UINT16: u16 = 13;
pub const UINT32: u16 = 14;
pub const INFO: u16 = 24;
pub const DATA_ARRAY: u16 = 39;
pub const PROC_RANK: u16 = 40;

macro_rules! keys {
    ($($name:ident = $text:literal,)*) => {
        /// Attribute names, without their `PMIX_` prefix.
        pub mod key {
            use std::ffi::CStr;

            $(pub const $name: &CStr = $text;)*
            /// Each key by its name.
            pub const ALL: &[(&str, &CStr)] = &[$((stringify!($name), $name)),*];
        }
    };
}

keys! {
    APPNUM = c"pmix.appnum",
    JOB_NUM_APPS = c"pmix.job.napps",
    JOB_SIZE = c"pmix.job.size",
    LOCAL_PEERS = c"pmix.lpeers",
    LOCAL_RANK = c"pmix.lrank",
    LOCAL_SIZE = c"pmix.local.size",
    MAX_PROCS = c"pmix.max.size",
    NODE_RANK = c"pmix.nrank",
    NSDIR = c"pmix.nsdir",
    OPTIONAL = c"pmix.optional",
    PROCDIR = c"pmix.pdir",
    PROC_INFO_ARRAY = c"pmix.pdata",
    RANK = c"pmix.rank",
    SERVER_REMOTE_CONNECTIONS = c"pmix.srvr.remote",
    SERVER_TMPDIR = c"pmix.srvr.tmpdir",
    SERVER_TOOL_SUPPORT = c"pmix.srvr.tool",
    SYSTEM_TMPDIR = c"pmix.sys.tmpdir",
    TCP_DISABLE_IPV6 = c"pmix.tcp.disipv6",
    TDIR_RMCLEAN = c"pmix.tdir.rmclean",
    TMPDIR = c"pmix.tmpdir",
    UNIV_SIZE = c"pmix.univ.size",
}

/// `pmix_op_cbfunc_t`
pub type Completion = Option<unsafe extern "C" fn(Status, *mut c_void)>;

/// `pmix_proc_t`
#[repr(C)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

impl Process {
    pub fn new(namespace: &CStr, rank: u32) -> Self {
        Self { namespace: padded(namespace), rank }
    }
}

/// `pmix_value_t`, borrowing what it points to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Value<'a> {
    kind: u16,
    data: Data,
    borrowed: PhantomData<&'a ()>,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Data {
    flag: bool,
    short: u16,
    number: u32,
    string: *const c_char,
    array: *const c_void,
    widest: [usize; 3],
}

impl<'a> Value<'a> {
    fn new(kind: u16, fill: impl FnOnce(&mut Data)) -> Self {
        let mut data = Data { widest: [0; 3] };
        fill(&mut data);
        Self { kind, data, borrowed: PhantomData }
    }

    pub fn flag(flag: bool) -> Self {
        Self::new(BOOL, |data| data.flag = flag)
    }

    pub fn short(short: u16) -> Self {
        Self::new(UINT16, |data| data.short = short)
    }

    pub fn number(number: u32) -> Self {
        Self::new(UINT32, |data| data.number = number)
    }

    pub fn rank(rank: u32) -> Self {
        Self::new(PROC_RANK, |data| data.number = rank)
    }

    pub fn string(string: &'a CStr) -> Self {
        Self::new(STRING, |data| data.string = string.as_ptr())
    }

    pub fn array(array: &'a Array<'a>) -> Self {
        Self::new(DATA_ARRAY, |data| data.array = std::ptr::from_ref(array).cast())
    }
}

/// `pmix_info_t`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Info<'a> {
    key: [u8; 512],
    flags: u32,
    pub value: Value<'a>,
}

impl<'a> Info<'a> {
    pub fn new(key: &CStr, value: Value<'a>) -> Self {
        Self { key: padded(key), flags: 0, value }
    }
}

/// A `pmix_data_array_t` of [`Info`]s.
#[repr(C)]
pub struct Array<'a> {
    kind: u16,
    length: usize,
    items: *const Info<'a>,
}

impl<'a> Array<'a> {
    pub fn new(items: &'a [Info<'a>]) -> Self {
        Self { kind: INFO, length: items.len(), items: items.as_ptr() }
    }
}

fn padded<const BYTES: usize>(text: &CStr) -> [u8; BYTES] {
    let text = text.to_bytes_with_nul();
    let mut bytes = [0; BYTES];
    bytes[..text.len()].copy_from_slice(text);
    bytes
}
