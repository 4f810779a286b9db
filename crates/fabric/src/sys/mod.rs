//! libfabric's C declarations.

#[allow(nonstandard_style, dead_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated;

pub use generated::*;

/// The flags at the width at which they are passed; bindgen gives small ones 32 bits.
pub mod flag {
    use super::generated as c;

    pub const MSG: u64 = c::FI_MSG as u64;
    pub const TAGGED: u64 = c::FI_TAGGED as u64;
    pub const RMA: u64 = c::FI_RMA as u64;
    pub const ATOMIC: u64 = c::FI_ATOMIC as u64;
    pub const READ: u64 = c::FI_READ as u64;
    pub const WRITE: u64 = c::FI_WRITE as u64;
    pub const REMOTE_READ: u64 = c::FI_REMOTE_READ as u64;
    pub const REMOTE_WRITE: u64 = c::FI_REMOTE_WRITE as u64;
    pub const FENCE: u64 = c::FI_FENCE as u64;
    pub const TRIGGER: u64 = c::FI_TRIGGER as u64;
    pub const RECV: u64 = c::FI_RECV as u64;
    pub const SEND: u64 = c::FI_SEND as u64;
    pub const MULTI_RECV: u64 = c::FI_MULTI_RECV as u64;
    pub const REMOTE_CQ_DATA: u64 = c::FI_REMOTE_CQ_DATA as u64;
    pub const PEEK: u64 = c::FI_PEEK as u64;
    pub const COMPLETION: u64 = c::FI_COMPLETION as u64;
    pub const INJECT: u64 = c::FI_INJECT as u64;
    pub const DELIVERY_COMPLETE: u64 = c::FI_DELIVERY_COMPLETE as u64;
    pub const MATCH_COMPLETE: u64 = c::FI_MATCH_COMPLETE as u64;
    pub const ORDER_SAS: u64 = c::FI_ORDER_SAS as u64;
    pub const LOCAL_COMM: u64 = c::FI_LOCAL_COMM;
    pub const REMOTE_COMM: u64 = c::FI_REMOTE_COMM;
    pub const DIRECTED_RECV: u64 = c::FI_DIRECTED_RECV;
    pub const RMA_EVENT: u64 = c::FI_RMA_EVENT;
    pub const CLAIM: u64 = c::FI_CLAIM;
    pub const DISCARD: u64 = c::FI_DISCARD;
    pub const SELECTIVE_COMPLETION: u64 = c::FI_SELECTIVE_COMPLETION;
}

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`, which bindgen cannot evaluate.
pub const NO_ADDRESS: fi_addr_t = u64::MAX;

/// A libfabric error number, which calls return negated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub i32);

impl Error {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const CANCELLED: Self = Self(libc::ECANCELED);
    pub const DENIED: Self = Self(libc::EACCES);
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const MESSAGE_SIZE: Self = Self(libc::EMSGSIZE);
    pub const NO_DATA: Self = Self(libc::ENODATA);
    pub const NO_ENTRY: Self = Self(libc::ENOENT);
    pub const NO_MESSAGE: Self = Self(libc::ENOMSG);
    pub const NO_OPTION: Self = Self(libc::ENOPROTOOPT);
    pub const NO_SUCH_OPERATION: Self = Self(libc::EOPNOTSUPP);
    pub const OUT_OF_BOUNDS: Self = Self(libc::EFAULT);
    pub const TIMED_OUT: Self = Self(libc::ETIMEDOUT);
    pub const UNKNOWN_KEY: Self = Self(libc::EKEYREJECTED);
    pub const UNREACHABLE: Self = Self(libc::EHOSTUNREACH);
    pub const UNSUPPORTED: Self = Self(libc::ENOSYS);
    pub const BAD_FLAGS: Self = Self(FI_EBADFLAGS.cast_signed());
    pub const BAD_STATE: Self = Self(FI_EOPBADSTATE.cast_signed());
    pub const ERROR_WAITING: Self = Self(FI_EAVAIL.cast_signed());
    pub const KEY_IN_USE: Self = Self(FI_ENOKEY.cast_signed());
    pub const NO_ADDRESS_VECTOR: Self = Self(FI_ENOAV.cast_signed());
    pub const NO_QUEUE: Self = Self(FI_ENOCQ.cast_signed());
    pub const TOO_SMALL: Self = Self(FI_ETOOSMALL.cast_signed());
    pub const TRUNCATED: Self = Self(FI_ETRUNC.cast_signed());
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// What a call returns to C.
#[inline]
pub fn status<T: From<i16>>(result: Result) -> T {
    T::from(result.map_or_else(|Error(number)| i16::try_from(-number).unwrap_or(i16::MIN), |()| 0))
}
