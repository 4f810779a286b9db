//! One endpoint, with the dock's buffers registered.
//!
//! Every pointer here is an object that the provider gave, which stays open until the endpoint is
//! dropped. One thread uses them at a time, as `FI_THREAD_DOMAIN` demands.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;

use belay_fabric::dock::{Buffer, Class, Dock};
use belay_fabric::sys::{
    self, Error, NO_ADDRESS, fi_av_attr, fi_cq_attr, fi_cq_err_entry, fi_cq_msg_entry, fid, fid_av,
    fid_cq, fid_domain, fid_ep, fid_fabric, fid_mr, flag,
};

use super::{Offer, constant};

const COMPLETIONS_PER_READ: usize = 16;
const MOST_NAME_BYTES: usize = 256;

/// Calls an operation from one of an object's tables, with the object as its first argument.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $operation:ident $(, $argument:expr)*) => {
        (*(*$object).$($table).+).$operation.expect("a provider fills its tables")(
            $object.cast() $(, $argument)*
        )
    };
}

pub type Address = sys::fi_addr_t;

/// The room that `FI_CONTEXT2` gives a provider in each operation.
type Context = UnsafeCell<[usize; 8]>;

pub struct Completion {
    /// None for an error that belongs to no operation.
    pub buffer: Option<Buffer>,
    /// The length of a message that was received, or else what went wrong.
    pub outcome: Result<usize, String>,
}

pub struct Endpoint {
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    addresses: *mut fid_av,
    queue: *mut fid_cq,
    endpoint: *mut fid_ep,
    region: *mut fid_mr,
    /// Absent where the provider has no wait objects.
    wait: Option<RawFd>,
    /// One for each buffer, as a buffer is in one operation at a time.
    contexts: Box<[Context]>,
    offer: Offer,
    /// Dropped last, when the provider has let go of it.
    pub dock: Dock,
}

// SAFETY: see the top of the file.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub fn open(offer: Offer, dock: Dock) -> Result<Self, String> {
        let buffers = Class::ALL.len() * dock.count(Class::Letter).max(dock.count(Class::Parcel));
        let mut this = Self {
            fabric: null_mut(),
            domain: null_mut(),
            addresses: null_mut(),
            queue: null_mut(),
            endpoint: null_mut(),
            region: null_mut(),
            wait: None,
            contexts: (0..buffers).map(|_| Context::default()).collect(),
            offer,
            dock,
        };
        this.open_objects()?;
        this.register()?;
        Ok(this)
    }

    fn check(&self, what: &str, code: c_int) -> Result<(), String> {
        if code == 0 {
            Ok(())
        } else {
            Err(format!("{what}: {}", self.offer.library.explain(code)))
        }
    }

    fn open_objects(&mut self) -> Result<(), String> {
        let (info, (sends, receives)) = (self.offer.info, self.offer.depths());
        let none = null_mut::<c_void>();
        // SAFETY: see the top of the file. Each object is used only once it has been opened.
        unsafe {
            let code = (self.offer.library.fabric)((*info).fabric_attr, &mut self.fabric, none);
            self.check("fi_fabric", code)?;
            let code = call!(self.fabric, ops => domain, info, &mut self.domain, none);
            self.check("fi_domain", code)?;
            let mut table =
                fi_av_attr { type_: (*(*info).domain_attr).av_type, ..Default::default() };
            let code = call!(self.domain, ops => av_open, &mut table, &mut self.addresses, none);
            self.check("fi_av_open", code)?;

            // It has room for everything that can be posted, as `verbs` cannot detect an overrun.
            let (size, format) = (sends + receives, sys::FI_CQ_FORMAT_MSG);
            let mut open_queue = |wait_obj| {
                let mut queue = fi_cq_attr { size, format, wait_obj, ..Default::default() };
                call!(self.domain, ops => cq_open, &mut queue, &mut self.queue, none)
            };
            if open_queue(sys::FI_WAIT_FD) == 0 {
                let (command, mut wait) = (sys::FI_GETWAIT.cast_signed(), -1);
                let code = call!(self.queue, fid.ops => control, command, (&raw mut wait).cast());
                self.wait = (code == 0).then_some(wait);
            } else {
                let code = open_queue(sys::FI_WAIT_NONE);
                self.check("fi_cq_open", code)?;
            }

            let code = call!(self.domain, ops => endpoint, info, &mut self.endpoint, none);
            self.check("fi_endpoint", code)?;
            let both = flag::SEND | flag::RECV;
            for (object, flags) in [(self.addresses.cast(), 0), (self.queue.cast(), both)] {
                self.check("fi_ep_bind", call!(self.endpoint, fid.ops => bind, object, flags))?;
            }
            let enable = sys::FI_ENABLE.cast_signed();
            self.check("fi_enable", call!(self.endpoint, fid.ops => control, enable, none))
        }
    }

    /// One region holds all the buffers. No peer is given access to it, so it needs no key.
    fn register(&mut self) -> Result<(), String> {
        let (all, access) = (self.dock.all_buffers(), flag::SEND | flag::RECV);
        let (start, region) = (all.start as *const c_void, &raw mut self.region);
        // SAFETY: see the top of the file. The dock outlives the region.
        unsafe {
            let code = call!(self.domain, mr => reg, start, all.len(), access, 0, 0, 0, region, null_mut());
            self.check(&format!("fi_mr_reg of {} MiB", all.len() >> 20), code)?;
            if (*(*self.offer.info).domain_attr).mr_mode & constant::MR_ENDPOINT != 0 {
                self.check(
                    "fi_mr_bind",
                    call!(self.region, fid.ops => bind, self.endpoint.cast(), 0),
                )?;
                let code = call!(self.region, fid.ops => control, sys::FI_ENABLE.cast_signed(), null_mut());
                self.check("fi_mr_enable", code)?;
            }
        }
        Ok(())
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn name(&self) -> Result<Vec<u8>, String> {
        let (mut name, mut length) = (vec![0_u8; MOST_NAME_BYTES], MOST_NAME_BYTES);
        // SAFETY: see the top of the file.
        let code =
            unsafe { call!(self.endpoint, cm => getname, name.as_mut_ptr().cast(), &mut length) };
        name.truncate(length);
        self.check("fi_getname", code).map(|()| name)
    }

    /// Takes the name of an endpoint of the same provider.
    pub fn insert(&mut self, name: &[u8]) -> Result<Address, String> {
        let (mut padded, mut address) = (name.to_vec(), NO_ADDRESS);
        padded.resize(MOST_NAME_BYTES, 0);
        let name = padded.as_ptr().cast();
        // SAFETY: see the top of the file. No name is longer than the padding.
        match unsafe { call!(self.addresses, ops => insert, name, 1, &mut address, 0, null_mut()) }
        {
            1 => Ok(address),
            code => self.check("fi_av_insert", code.min(-Error::INVALID.0)).map(|()| address),
        }
    }

    fn context(&self, Buffer { class, index }: Buffer) -> *mut c_void {
        self.contexts[Class::ALL.len() * index + class as usize].get().cast()
    }

    fn buffer_of(&self, context: *mut c_void) -> Option<Buffer> {
        let number =
            context.addr().checked_sub(self.contexts.as_ptr().addr())? / size_of::<Context>();
        let (index, class) = (number / Class::ALL.len(), Class::ALL[number % Class::ALL.len()]);
        (index < self.dock.count(class)).then_some(Buffer { class, index })
    }

    /// Says whether the provider took it, or wants it again after a read of the completions. A
    /// message's tag is its class, so that it finds a buffer of that size.
    pub fn send(&mut self, buffer: Buffer, length: usize, to: Address) -> Result<bool, String> {
        assert!(length <= buffer.class.bytes());
        let (bytes, tag) = (self.dock.address(buffer) as *const c_void, buffer.class as u64);
        // SAFETY: see the top of the file. The buffer and its context outlive the endpoint.
        self.was_taken(unsafe {
            let (region, context) = ((*self.region).mem_desc, self.context(buffer));
            call!(self.endpoint, tagged => send, bytes, length, region, to, tag, context)
        })
    }

    /// Likewise.
    pub fn receive(&mut self, buffer: Buffer) -> Result<bool, String> {
        let (bytes, tag) = (self.dock.address(buffer) as *mut c_void, buffer.class as u64);
        // SAFETY: as for a send.
        self.was_taken(unsafe {
            let (region, context) = ((*self.region).mem_desc, self.context(buffer));
            let length = buffer.class.bytes();
            call!(self.endpoint, tagged => recv, bytes, length, region, NO_ADDRESS, tag, 0, context)
        })
    }

    fn was_taken(&self, code: isize) -> Result<bool, String> {
        match c_int::try_from(-code).map_or(Error::INVALID, Error) {
            Error(0) => Ok(true),
            Error::AGAIN => Ok(false),
            Error(number) => Err(self.offer.library.explain(number)),
        }
    }

    /// This is also what makes a provider progress.
    pub fn read(&mut self, completions: &mut Vec<Completion>) {
        let mut entries = [MaybeUninit::<fi_cq_msg_entry>::uninit(); COMPLETIONS_PER_READ];
        // SAFETY: see the top of the file. As many entries are filled in as the call says.
        unsafe {
            let count = call!(self.queue, ops => read, entries.as_mut_ptr().cast(), entries.len());
            for entry in &entries[..count.try_into().unwrap_or(0)] {
                let fi_cq_msg_entry { op_context, len, .. } = entry.assume_init();
                completions
                    .push(Completion { buffer: self.buffer_of(op_context), outcome: Ok(len) });
            }
            if count == -(Error::ERROR_WAITING.0 as isize) {
                // Later versions have added to the entry.
                let mut entry = [fi_cq_err_entry::default(); 2];
                if call!(self.queue, ops => readerr, entry.as_mut_ptr(), 0) == 1 {
                    let outcome = Err(self.offer.library.explain(entry[0].err));
                    completions
                        .push(Completion { buffer: self.buffer_of(entry[0].op_context), outcome });
                }
            }
        }
    }

    /// Becomes readable when there is something to do, if [`Self::may_wait`] said so.
    pub fn wait_object(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open as long as the queue.
        self.wait.map(|wait| unsafe { BorrowedFd::borrow_raw(wait) })
    }

    pub fn may_wait(&mut self) -> bool {
        let mut queue = self.queue.cast::<fid>();
        // SAFETY: see the top of the file.
        let code = self.wait.map(|_| unsafe { call!(self.fabric, ops => trywait, &mut queue, 1) });
        if code.is_some_and(|code| code != 0 && code != -Error::AGAIN.0) {
            self.wait = None;
        }
        code.is_none_or(|code| code == 0)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: see the top of the file. An object that has closed is not used again.
        let stays =
            |object: *mut fid| !object.is_null() && unsafe { call!(object, ops => close) } != 0;
        // Posted buffers keep the region in use, but `cxi` keeps an endpoint that a region is
        // bound to.
        let is_bound = stays(self.endpoint.cast());
        stays(self.region.cast());
        if is_bound {
            stays(self.endpoint.cast());
        }
        for object in
            [self.queue.cast(), self.addresses.cast(), self.domain.cast(), self.fabric.cast()]
        {
            stays(object);
        }
    }
}
