//! PMI-1, the lines of `key=value` words by which MPICH's ranks swap addresses.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};

use belay_control::Rank;
use belay_mpi_abi::PMI1_INITIALISED;

use crate::{Membership, OnAbort, lock};

/// Longer than any request that keeps to the limits we announce; a longer one ends the connection.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// The limit on values that we announce, unless the ranks' mapping needs more.
const VALUE_BYTES: usize = 1024;

/// Whether a rank's barriers wait for the other ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// The others may since have been restored, and passed this barrier long ago.
    Initialised,
}

/// What this node's ranks of one `MPI_COMM_WORLD` share.
pub struct World {
    name: String,
    ranks: u32,
    value_bytes: usize,
    membership: Membership,
    on_abort: Arc<OnAbort>,
    state: Mutex<State>,
    barrier_passed: Condvar,
}

#[derive(Default)]
struct State {
    values: HashMap<String, String>,
    /// What was put here since the last barrier, as lines of `key value`. Neither holds a space.
    news: String,
    arrivals: u32,
    barriers_passed: u64,
    closed: bool,
    /// With the ranks that are not known to be dead.
    conversations: HashMap<Rank, (Arc<UnixStream>, JoinHandle<io::Result<()>>)>,
    abort_codes: HashMap<Rank, i32>,
}

impl World {
    pub fn new(name: String, ranks: u32, membership: Membership, on_abort: Arc<OnAbort>) -> Self {
        let mapping = ("PMI_process_mapping".to_owned(), membership.layout.mapping());
        let value_bytes = VALUE_BYTES.max(mapping.1.len() + 1);
        let state = Mutex::new(State { values: [mapping].into(), ..State::default() });
        let barrier_passed = Condvar::new();
        Self { name, ranks, value_bytes, membership, on_abort, state, barrier_passed }
    }

    /// Starts a thread that answers `rank` until the returned socket is closed.
    pub fn serve(self: &Arc<Self>, rank: Rank, stage: Stage) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let (world, ours) = (Arc::clone(self), Arc::new(ours));
        let (socket, mut state) = (Arc::clone(&ours), lock(&self.state));
        // An error means that the rank has gone, which the agent learns by itself.
        let thread = thread::Builder::new()
            .name(format!("pmi-{rank}"))
            .spawn(move || world.converse(&ours, rank, stage).and(ours.shutdown(Shutdown::Both)))?;
        state.conversations.insert(rank, (socket, thread));
        Ok(theirs.into())
    }

    /// Reads what a dead rank had still said, and gives the code with which it aborted, if it did.
    pub fn abort_code(&self, rank: Rank) -> Option<i32> {
        let (socket, thread) = lock(&self.state).conversations.remove(&rank)?;
        self.barrier_passed.notify_all();
        let _ = socket.shutdown(Shutdown::Both);
        let _ = thread.join();
        lock(&self.state).abort_codes.remove(&rank)
    }

    /// Releases the threads of ranks that died in a barrier, and disregards what they left unread.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.barrier_passed.notify_all();
    }

    fn converse(
        self: &Arc<Self>,
        mut socket: &UnixStream,
        rank: Rank,
        mut stage: Stage,
    ) -> io::Result<()> {
        let mut reader = BufReader::new(socket);
        loop {
            let mut bytes = Vec::new();
            reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
            if !bytes.ends_with(b"\n") || lock(&self.state).closed {
                return Ok(());
            }
            let line = String::from_utf8_lossy(&bytes);
            if line == PMI1_INITIALISED {
                stage = Stage::Initialised;
            } else if let Some(answer) = self.answer(&line, rank, stage) {
                socket.write_all(format!("cmd={answer}\n").as_bytes())?;
            } else if lock(&self.state).closed {
                return Ok(());
            }
        }
    }

    fn answer(self: &Arc<Self>, line: &str, rank: Rank, stage: Stage) -> Option<String> {
        let field = |name: &str| {
            line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        let unsupported = |answer: &str| format!("{answer} rc=1 msg=not_supported_by_belay");
        // A request to spawn is the only one of several lines.
        if line.trim() == "endcmd" {
            return Some(unsupported("spawn_result"));
        }
        Some(match line.strip_prefix("cmd=")?.split_whitespace().next()? {
            "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".to_owned(),
            "get_maxes" => {
                format!("maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={}", self.value_bytes)
            }
            "get_appnum" => "appnum rc=0 appnum=0".to_owned(),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.name),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.ranks),
            "put" => match field("key").zip(field("value")) {
                Some((key, value)) => {
                    let mut state = lock(&self.state);
                    state.values.insert(key.to_owned(), value.to_owned());
                    state.news.extend([key, " ", value, "\n"]);
                    "put_result rc=0".to_owned()
                }
                None => "put_result rc=1 msg=key_or_value_missing".to_owned(),
            },
            "get" => {
                match field("key").and_then(|key| lock(&self.state).values.get(key).cloned()) {
                    Some(value) => format!("get_result rc=0 value={value}"),
                    None => "get_result rc=1 msg=key_not_found".to_owned(),
                }
            }
            "barrier_in" => {
                if stage == Stage::Starting {
                    self.barrier(rank)?;
                }
                "barrier_out rc=0".to_owned()
            }
            "finalize" => "finalize_ack rc=0".to_owned(),
            "abort" => {
                let code = field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
                lock(&self.state).abort_codes.insert(rank, code);
                (self.on_abort)(rank, code);
                return None;
            }
            "publish_name" => unsupported("publish_result"),
            "unpublish_name" => unsupported("unpublish_result"),
            "lookup_name" => unsupported("lookup_result"),
            other => unsupported(&format!("{other}_result")),
        })
    }

    /// `None` if the world was closed first.
    fn barrier(self: &Arc<Self>, rank: Rank) -> Option<()> {
        let mut state = lock(&self.state);
        let passed = state.barriers_passed;
        state.arrivals = (state.arrivals + 1) % self.membership.local_ranks;
        let news = (state.arrivals == 0).then(|| std::mem::take(&mut state.news));
        drop(state);
        if let Some(news) = news {
            let world = Arc::clone(self);
            (self.membership.exchange)(news.into(), Box::new(move |parts| world.pass(&parts)));
        }
        let waiting = |state: &mut State| {
            state.barriers_passed == passed
                && !state.closed
                && state.conversations.contains_key(&rank)
        };
        (!self.barrier_passed.wait_while(lock(&self.state), waiting).ok()?.closed).then_some(())
    }

    fn pass(&self, news: &[Vec<u8>]) {
        let news = news.concat();
        let news = String::from_utf8_lossy(&news);
        let pairs = news.lines().filter_map(|line| line.split_once(' '));
        let mut state = lock(&self.state);
        state.values.extend(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
        state.barriers_passed += 1;
        self.barrier_passed.notify_all();
    }
}
