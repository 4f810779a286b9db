//! Stands between Open MPI and its PMIx library.
//!
//! A restored rank has no PMIx server, and an image must not hold a call in flight. So a rank talks
//! to the server only inside `MPI_Init`; later calls are answered from what it learnt there, or fail.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use belay_mpi_abi::pmix::{Completion, ERR_NOT_SUPPORTED, Info, SUCCESS, Status, Value, key};

use super::lifecycle::{self, has_joined, has_left_init};
use super::symbols::call_next;
use super::windows;
use crate::link;

/// An argument that we only pass on.
type Word = *mut c_void;

/// Defines functions that give `$answer` when `$when`, and are otherwise passed on.
macro_rules! answer {
    ($when:ident: $($name:ident($($argument:ident $(: $kind:ty)?),*) => $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: answer!(@kind $($kind)?)),*) -> Status {
            // SAFETY: the arguments are passed on as they came.
            if $when() { $answer } else { unsafe { call_next!($name($($argument),*)) } }
        }
    )*};
    (@kind) => { Word };
    (@kind $kind:ty) => { $kind };
}

answer! { has_joined:
    // An event would tell the MPI of a dead peer or server, and it would end the job.
    PMIx_Register_event_handler(a, b, c, d, e, done: Registered, data) => registered(done, data);
    PMIx_Deregister_event_handler(a, done: Completion, data) => complete(done, data);
    PMIx_Notify_event(a, b, c, d, e, done: Completion, data) => complete(done, data);
    // On this answer Open MPI prints its help messages itself.
    PMIx_Log_nb(a, b, c, d, e, f) => ERR_NOT_SUPPORTED;
    PMIx_Abort(code: c_int, b, c, d) => lifecycle::abort(code);
}

answer! { has_left_init:
    // Only `MPI_Finalize` still fences, and it has just been through a barrier of ours.
    PMIx_Fence(a, b, c, d) => SUCCESS;
    PMIx_Commit() => SUCCESS;
    PMIx_Finalize(a, b) => SUCCESS;
    PMIx_Connect(a, b, c, d) => ERR_NOT_SUPPORTED;
    PMIx_Disconnect(a, b, c, d) => ERR_NOT_SUPPORTED;
    PMIx_Group_construct(a, b, c, d, e, f, g) => ERR_NOT_SUPPORTED;
    PMIx_Group_destruct(a, b, c) => ERR_NOT_SUPPORTED;
    PMIx_Job_control_nb(a, b, c, d, e, f) => ERR_NOT_SUPPORTED;
    PMIx_Lookup(a, b, c, d) => ERR_NOT_SUPPORTED;
    PMIx_Publish(a, b) => ERR_NOT_SUPPORTED;
    PMIx_Query_info_nb(a, b, c, d) => ERR_NOT_SUPPORTED;
    PMIx_Spawn(a, b, c, d, e) => ERR_NOT_SUPPORTED;
    PMIx_Unpublish(a, b, c) => ERR_NOT_SUPPORTED;
}

/// `pmix_hdlr_reg_cbfunc_t`
type Registered = Option<unsafe extern "C" fn(Status, usize, Word)>;

fn registered(done: Registered, data: Word) -> Status {
    static HANDLERS: AtomicUsize = AtomicUsize::new(0);
    if let Some(done) = done {
        // SAFETY: the caller's callback, with the caller's data.
        unsafe { done(SUCCESS, HANDLERS.fetch_add(1, Ordering::Relaxed), data) };
    }
    SUCCESS
}

fn complete(done: Completion, data: Word) -> Status {
    if let Some(done) = done {
        // SAFETY: the caller's callback, with the caller's data.
        unsafe { done(SUCCESS, data) };
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Fence_nb(
    processes: Word,
    process_count: usize,
    options: Word,
    option_count: usize,
    mut done: Completion,
    mut data: Word,
) -> Status {
    /// A fence fails when a peer has died. The rank then waits to be started again.
    unsafe extern "C" fn unless_failed(status: Status, original: Word) {
        // SAFETY: it was boxed below, and a fence completes once.
        let (done, data) = *unsafe { Box::from_raw(original.cast::<(Completion, Word)>()) };
        if status == SUCCESS {
            complete(done, data);
        }
    }

    if has_left_init() {
        return complete(done, data);
    }
    if has_joined() {
        data = Box::into_raw(Box::new((done, data))).cast();
        done = Some(unless_failed);
    }
    // SAFETY: the arguments are the caller's, or a callback with its own data.
    unsafe {
        call_next!(PMIx_Fence_nb(processes, process_count, options, option_count, done, data))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Get(
    process: Word,
    name: *const c_char,
    mut options: *const Info<'static>,
    mut option_count: usize,
    result: *mut *mut Value<'static>,
) -> Status {
    // SAFETY: a key is a C string.
    let key = (has_joined() && !name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    if let Some(value) = key.and_then(about_node) {
        // SAFETY: the caller gave a place for a value that it will free with `free`, which is
        // what a `Box` is made with here.
        unsafe { result.write(Box::into_raw(Box::new(value))) };
        return SUCCESS;
    }
    let mut extended = Vec::new();
    if has_left_init() {
        // SAFETY: the caller passed this many options; the copies are only borrowed.
        extended.extend((0..option_count).map(|index| unsafe { options.add(index).read() }));
        extended.push(Info::new(key::OPTIONAL, Value::flag(true)));
        (options, option_count) = (extended.as_ptr(), extended.len());
    }
    // SAFETY: the arguments are the caller's, or options that outlive the call.
    unsafe { call_next!(PMIx_Get(process, name, options, option_count, result)) }
}

/// The server has one answer for all its clients, but without shared windows each must believe that
/// the node is its own, so that the MPI maps no memory between ranks.
fn about_node(name: &CStr) -> Option<Value<'static>> {
    let peers =
        || windows::node_ranks().map(str::to_owned).or(link::rank().map(|it| it.to_string()));
    if name == key::LOCAL_SIZE {
        Some(Value::number(peers()?.split(',').count().try_into().ok()?))
    } else if name == key::LOCAL_PEERS {
        let peers = CString::new(peers()?).ok()?;
        // The caller frees the string with the value.
        Some(Value::string(Box::leak(peers.into_boxed_c_str())))
    } else {
        None
    }
}
