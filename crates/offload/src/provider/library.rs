//! Loads libfabric, and asks it for providers.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use belay_fabric::dock::Class;
use belay_fabric::sys::{self, fi_fabric_attr, fi_info, fid_fabric, flag};

use super::constant;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

pub struct Library {
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub(super) fabric: OpenFabric,
    _loaded: libloading::Library,
}

/// A way in which a provider can give an endpoint.
pub struct Offer {
    pub(super) library: &'static Library,
    pub(super) info: *mut fi_info,
}

impl Library {
    /// A process loads one, for good.
    pub fn load(path: &OsStr) -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: the library is libfabric, whose functions have had these types since 1.0.
        let load = || unsafe {
            let loaded = libloading::Library::new(path)?;
            Ok(Self {
                getinfo: *loaded.get("fi_getinfo")?,
                dupinfo: *loaded.get("fi_dupinfo")?,
                freeinfo: *loaded.get("fi_freeinfo")?,
                strerror: *loaded.get("fi_strerror")?,
                fabric: *loaded.get("fi_fabric")?,
                _loaded: loaded,
            })
        };
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        LOADED.get_or_init(|| load().map_err(explain)).as_ref().map_err(Clone::clone)
    }

    /// The best offer of the provider `name` that will do, at the address `source` if one is given.
    pub fn offer(&'static self, name: &str, source: Option<IpAddr>) -> Option<Offer> {
        let name = CString::new(name).ok()?;
        let node = source.and_then(|ip| CString::new(ip.to_string()).ok());
        let (node, flags) = node.as_ref().map_or((null(), 0), |it| (it.as_ptr(), constant::SOURCE));
        // SAFETY: a new `fi_info` has all its attributes, and frees the name with itself. The list
        // is the library's, and lasts until `list` is dropped.
        unsafe {
            let hints = Offer { library: self, info: (self.dupinfo)(null()) };
            let wishes = hints.info.as_mut()?;
            wishes.caps = flag::TAGGED | flag::SEND | flag::RECV;
            wishes.mode = constant::CONTEXT | constant::CONTEXT2;
            (*wishes.ep_attr).type_ = sys::FI_EP_RDM;
            (*wishes.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            let domain = &mut *wishes.domain_attr;
            domain.threading = sys::FI_THREAD_DOMAIN;
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            domain.mr_mode = constant::MR_LOCAL
                | constant::MR_VIRT_ADDR
                | constant::MR_ALLOCATED
                | constant::MR_PROV_KEY
                | constant::MR_ENDPOINT;
            let mut list = Offer { library: self, info: null_mut() };
            if (self.getinfo)(constant::VERSION, node, null(), flags, wishes, &mut list.info) != 0 {
                return None;
            }
            let mut all = std::iter::successors(list.info.as_ref(), |info| info.next.as_ref());
            let info = (self.dupinfo)(all.find(|info| {
                (*info.ep_attr).max_msg_size >= Class::Parcel.bytes()
                    && (source.is_none() || constant::IP_FORMATS.contains(&info.addr_format))
            })?);
            (!info.is_null()).then(|| Offer { library: self, info })
        }
    }

    /// Takes an error number of either sign.
    pub fn explain(&self, number: c_int) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { CStr::from_ptr((self.strerror)(number.abs())) }.to_string_lossy().into()
    }
}

impl Offer {
    /// As in `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: an offer has its attributes, and names its provider.
        unsafe { CStr::from_ptr((*(*self.info).fabric_attr).prov_name) }.to_string_lossy().into()
    }

    /// How many sends and how many receives may be posted at once.
    pub fn depths(&self) -> (usize, usize) {
        // SAFETY: an offer has its attributes.
        unsafe { ((*(*self.info).tx_attr).size, (*(*self.info).rx_attr).size) }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it is null or came from this library, and is not used again.
        unsafe { (self.library.freeinfo)(self.info) };
    }
}
