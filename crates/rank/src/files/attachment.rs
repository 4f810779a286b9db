//! Attaches the process to the journal, at its first change to a file.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use belay_control::packet;
use belay_control::rank::{BorrowedReply, Request};
use belay_journal::Recorder;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::link;
use crate::snapshot::Delay;

/// Holds a reply with the longest path.
const REPLY_BYTES: usize = 5 << 10;

/// Lives in pages of its own: `malloc` is out of bounds, and the stack may be small.
struct Attachment {
    recorder: MaybeUninit<Recorder>,
    reply: [u8; REPLY_BYTES],
}

static ATTACHMENT: AtomicPtr<Attachment> = AtomicPtr::new(null_mut());
/// The job keeps no journal, or has ended.
static UNWANTED: AtomicBool = AtomicBool::new(false);
static WARNED: AtomicBool = AtomicBool::new(false);

/// Forgets the journal's mappings, which a restored process lacks. Async-signal-safe.
pub fn forget_attachment() {
    let stale = ATTACHMENT.swap(null_mut(), AcqRel);
    UNWANTED.store(false, Release);
    if !stale.is_null() {
        // SAFETY: these private pages were restored, and no thread was parked while it used them.
        // The recorder is not dropped, since its address may belong to something else by now.
        let _ = unsafe { munmap(stale.cast(), size_of::<Attachment>()) };
    }
}

/// The recorder, which is valid only until the next snapshot.
pub fn recorder(_: &Delay) -> Option<&Recorder> {
    if ATTACHMENT.load(Acquire).is_null() && !UNWANTED.load(Acquire) {
        match attach() {
            Ok(()) => {}
            Err(error) if has_no_journal(&error) => UNWANTED.store(true, Release),
            Err(_) => warn(),
        }
    }
    // SAFETY: it is published once complete, and taken away only while all threads are parked.
    unsafe { ATTACHMENT.load(Acquire).as_ref().map(|attached| attached.recorder.assume_init_ref()) }
}

fn has_no_journal(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOTCONN | Errno::CONNREFUSED))
}

fn warn() {
    const TEXT: &[u8] = b"belay: a process cannot reach the file journal, so its changes to files \
        will not be rolled back\nhint: it may have run out of descriptors or changed its user\n";
    if !WARNED.swap(true, Relaxed) {
        let _ = rustix::io::write(rustix::stdio::stderr(), TEXT);
    }
}

#[cold]
fn attach() -> io::Result<()> {
    let (bytes, access) = (size_of::<Attachment>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, whose zeros are a valid `Attachment`; it is unmapped only if it was
    // never published.
    unsafe {
        let new =
            mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE)?.cast::<Attachment>();
        let connected = connect(&mut (*new).reply).map(|recorder| {
            (*new).recorder.write(recorder);
        });
        if connected.is_ok() {
            if ATTACHMENT.compare_exchange(null_mut(), new, AcqRel, Acquire).is_ok() {
                return Ok(());
            }
            // Another thread, or a signal handler, was quicker.
            (*new).recorder.assume_init_drop();
        }
        munmap(new.cast(), bytes)?;
        connected
    }
}

fn connect(buffer: &mut [u8]) -> io::Result<Recorder> {
    let rank = link::rank().ok_or(Errno::NOTCONN)?;
    let reply = packet::receive(link::call(Request::Journal)?, buffer, drop)?;
    match reply {
        BorrowedReply::Journal { state } => Ok(Recorder::attach(state, rank)?),
        BorrowedReply::Done => Err(Errno::NOTCONN.into()),
    }
}
