//! Makes this process a rank of an MPI that it was not linked to, and passes bytes between ranks.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use belay_control::Problem;
use libloading::os::unix::{Library as Loaded, RTLD_GLOBAL, RTLD_LAZY};

use crate::Library;

/// A pointer in Open MPI and an `int` in MPICH; both travel in one register.
type Handle = usize;
/// Larger than either MPI's.
type Status = [u64; 8];
type Transfer<Buffer, Last> =
    unsafe extern "C" fn(Buffer, c_int, Handle, c_int, c_int, Handle, Last) -> c_int;

const MPICH_WORLD: Handle = 0x4400_0000;
const MPICH_BYTE: Handle = 0x4c00_010d;
const TAG: c_int = 0;

/// `MPI_COMM_WORLD`. No call returns an error: MPI's default handler ends the job.
pub struct World {
    pub rank: c_int,
    pub size: c_int,
    communicator: Handle,
    byte: Handle,
    send: unsafe extern "C" fn(*const u8, c_int, Handle, c_int, c_int, Handle) -> c_int,
    receive: Transfer<*mut u8, *mut Status>,
    start_send: Transfer<*const u8, *mut Handle>,
    start_receive: Transfer<*mut u8, *mut Handle>,
    test: unsafe extern "C" fn(*mut Handle, *mut c_int, *mut Status) -> c_int,
    wait: unsafe extern "C" fn(*mut Handle, *mut Status) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    /// `MPI_Init` allows one thread.
    _thread: PhantomData<*const ()>,
}

/// Waits for its transfer when dropped, so that even a panic cannot free a buffer in use.
struct Request<'a>(&'a World, Handle);

impl World {
    /// Loads the MPI at `path`, for good, and calls `MPI_Init`.
    pub fn join(path: &Path) -> Result<Self, Problem> {
        if Library::inspect(path).is_none_or(|library| library.interface().is_none()) {
            let cause = format!("{} is not an MPI library that Belay knows", path.display());
            return Err(Problem::new(cause).hint("every host needs the MPI at the same path"));
        }
        // SAFETY: it has just been recognised.
        unsafe { Self::load(path) }.map_err(|error| {
            let detail = std::error::Error::source(&error).unwrap_or(&error);
            Problem::new(format!("cannot load {}: {detail}", path.display()))
                .hint(format!("`ldd {}` shows what is missing", path.display()))
        })
    }

    /// # Safety
    /// The library has the binary interface of Open MPI or of MPICH.
    unsafe fn load(path: &Path) -> Result<Self, libloading::Error> {
        type Init = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
        type Ask = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;

        // SAFETY: the types are MPI's signatures, and the library is never unloaded.
        unsafe {
            Loaded::open(Some(path), RTLD_LAZY | RTLD_GLOBAL)?.into_raw();
            // As for a linked program, a preloaded library such as Belay's own comes first.
            let all = Loaded::this();
            let object = |name: &str| all.get::<*mut c_void>(name).map(|it| it.into_raw().addr());
            let communicator = object("ompi_mpi_comm_world").unwrap_or(MPICH_WORLD);
            let mut world = Self {
                rank: 0,
                size: 0,
                communicator,
                byte: object("ompi_mpi_byte").unwrap_or(MPICH_BYTE),
                send: *all.get("MPI_Send")?,
                receive: *all.get("MPI_Recv")?,
                start_send: *all.get("MPI_Isend")?,
                start_receive: *all.get("MPI_Irecv")?,
                test: *all.get("MPI_Test")?,
                wait: *all.get("MPI_Wait")?,
                finalize: *all.get("MPI_Finalize")?,
                _thread: PhantomData,
            };
            all.get::<Init>("MPI_Init")?(null_mut(), null_mut());
            all.get::<Ask>("MPI_Comm_rank")?(communicator, &raw mut world.rank);
            all.get::<Ask>("MPI_Comm_size")?(communicator, &raw mut world.size);
            Ok(world)
        }
    }

    pub fn send(&self, bytes: &[u8], to: c_int) {
        let &Self { send, byte, communicator, .. } = self;
        // SAFETY: MPI is done with the bytes when it returns.
        unsafe { send(bytes.as_ptr(), count(bytes), byte, to, TAG, communicator) };
    }

    /// A shorter message leaves the rest of `room` as it was.
    pub fn receive(&self, room: &mut [u8], from: c_int) {
        let &Self { receive, byte, communicator, .. } = self;
        let (count, status) = (count(room), &mut Status::default());
        // SAFETY: MPI writes at most `count` bytes, and is done when it returns.
        unsafe { receive(room.as_mut_ptr(), count, byte, from, TAG, communicator, status) };
    }

    /// Starts a send, does `work`, and then waits for the send.
    pub fn send_during(&self, bytes: &[u8], to: c_int, work: impl FnOnce()) {
        let &Self { start_send, byte, communicator, .. } = self;
        let mut request = Request(self, 0);
        let handle = &raw mut request.1;
        // SAFETY: the request ends within the borrow of `bytes`.
        unsafe { start_send(bytes.as_ptr(), count(bytes), byte, to, TAG, communicator, handle) };
        work();
    }

    /// Posts a receive, does `work`, and then waits for the message.
    pub fn receive_during(&self, room: &mut [u8], from: c_int, work: impl FnOnce()) {
        self.with_receive(room, from, |_| work());
    }

    /// Waits for an empty message without keeping a core busy.
    pub fn doze(&self, from: c_int, nap: Duration) {
        self.with_receive(&mut [], from, |request| {
            while !request.is_done() {
                thread::sleep(nap);
            }
        });
    }

    fn with_receive(&self, room: &mut [u8], from: c_int, work: impl FnOnce(&mut Request<'_>)) {
        let &Self { start_receive, byte, communicator, .. } = self;
        let mut request = Request(self, 0);
        let (count, handle) = (count(room), &raw mut request.1);
        // SAFETY: the request ends within the borrow of `room`.
        unsafe { start_receive(room.as_mut_ptr(), count, byte, from, TAG, communicator, handle) };
        work(&mut request);
    }

    pub fn finalize(self) {
        // SAFETY: no request outlives its borrow of `self`, and no call can follow.
        unsafe { (self.finalize)() };
    }
}

impl Request<'_> {
    fn is_done(&mut self) -> bool {
        let mut is_done = 0;
        // SAFETY: the handle is MPI's; one that is done becomes the null request, which is valid.
        unsafe { (self.0.test)(&raw mut self.1, &raw mut is_done, &mut Status::default()) };
        is_done != 0
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        // SAFETY: as in `is_done`.
        unsafe { (self.0.wait)(&raw mut self.1, &mut Status::default()) };
    }
}

fn count(bytes: &[u8]) -> c_int {
    bytes.len().try_into().expect("a message is under 2 GiB")
}
