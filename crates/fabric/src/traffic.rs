//! Decides when the sockets are read and written: each of those is a system call.

use std::mem::MaybeUninit;
use std::time::Duration;

use belay_protocol::{Machine, Peer};

use crate::link::{Change, Source, now};
use crate::node::Node;

/// This many messages to a peer are written one by one. If more follow with no pause and no poll,
/// they are held back and written together.
const UNBATCHED_MESSAGES: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_micros(20);
/// The next poll writes what is held. If there is none so soon, the courier does.
const LONGEST_HOLD: Duration = Duration::from_micros(100);
const MOST_HELD_BYTES: usize = 48 << 10;
/// An acknowledgement waits this long for a reply to travel with.
const ACKNOWLEDGEMENT_DELAY: Duration = Duration::from_micros(4);
/// How often the sockets are looked at while shared memory is busy, or all of them while one is.
const LOOK_INTERVAL: Duration = Duration::from_micros(4);
/// Shared memory counts as busy for this long after a frame.
const BUSY_SPELL: Duration = Duration::from_micros(50);
/// Polls that find frames in shared memory read the clock only this rarely.
const HURRIED_POLLS: u64 = 8;
/// Each read makes the kernel acknowledge, at the sender's cost. So in the middle of a long message
/// a read of less than this is followed by a pause.
const WORTHWHILE_BYTES: usize = 160 << 10;
const BULK_PAUSE: Duration = Duration::from_micros(6);
/// MPI polls again before it acts on a completion, and a system call there would delay the reply.
const AFTER_READ_PAUSE: Duration = Duration::from_nanos(600);
/// With a single connection a look finds only new ones.
const LONE_LOOK_INTERVAL: Duration = Duration::from_micros(50);
const EVENTS_PER_LOOK: usize = 64;
/// A prime, so that the neighbours in a grid seldom share a place.
const BURSTS: usize = 31;

#[derive(Default)]
pub struct Pace {
    polls: u64,
    /// Each peer has its place, which it shares with others.
    bursts: [Burst; BURSTS],
    /// Set while the timer runs.
    held_bytes: Option<usize>,
    owing_since: Option<Duration>,
    looked_at: Duration,
    frames_came: bool,
    memory_busy_until: Duration,
    quiet_until: Duration,
    /// The peer that was heard last, and whether the time before too.
    speaker: (Peer, bool),
}

#[derive(Clone, Copy, Default)]
struct Burst {
    peer: Peer,
    poll: u64,
    messages: u32,
    last_sent: Duration,
}

impl Pace {
    pub fn count_poll(&mut self) {
        self.polls += 1;
    }

    /// If so, the look counts as taken.
    pub fn is_look_due(&mut self, now: Duration, interval: Duration) -> bool {
        let is_due = now >= self.looked_at + interval;
        if is_due {
            self.looked_at = now;
        }
        is_due
    }
}

impl Node {
    /// Follows a send of `bytes` to `peer`.
    #[inline(always)]
    pub fn dispatch(&mut self, peer: Peer, bytes: usize) {
        if self.engine.has_untransmitted() && self.link.is_remote(peer) {
            self.write_or_hold(peer, bytes);
        }
    }

    /// Follows any other call that may have something to say, as a receive of a long message has.
    #[inline(always)]
    pub fn dispatch_replies(&mut self) {
        if self.engine.has_untransmitted() && self.pace.held_bytes.is_none() {
            self.write_sockets();
        }
    }

    #[inline(never)]
    fn write_or_hold(&mut self, peer: Peer, bytes: usize) {
        let Pace { polls, bursts, held_bytes, .. } = &mut self.pace;
        let burst = &mut bursts[peer % BURSTS];
        let now = now();
        let goes_on =
            (burst.peer, burst.poll) == (peer, *polls) && now < burst.last_sent + LONGEST_PAUSE;
        let messages = if goes_on { burst.messages.saturating_add(1) } else { 1 };
        *burst = Burst { peer, poll: *polls, messages, last_sent: now };
        let held = held_bytes.unwrap_or(0) + bytes;
        if messages <= UNBATCHED_MESSAGES || held.max(2 * bytes) > MOST_HELD_BYTES {
            self.write_sockets();
        } else if held_bytes.replace(held).is_none() {
            self.link.sockets.watch().inspect(|watch| watch.set_timer(LONGEST_HOLD));
        }
    }

    /// Writes all that the sockets take, and says whether they took anything.
    pub fn write_sockets(&mut self) -> bool {
        let moved = self.engine.transmit(&mut self.link);
        // The agent raises the alarm for room only if the rank has found none.
        while self.link.sockets.offload.is_used()
            && self.engine.has_untransmitted()
            && self.engine.transmit(&mut self.link)
        {}
        if self.pace.held_bytes.take().is_some() {
            self.link.sockets.watch().inspect(|watch| watch.set_timer(Duration::ZERO));
        }
        self.apply_changes(false);
        moved
    }

    /// The sockets' part of a poll, in which shared memory `has_moved` or not.
    #[inline(never)]
    pub fn serve_sockets(&mut self, has_moved: bool) -> bool {
        if self.link.sockets.offload.is_used() {
            return self.serve_offload();
        }
        let mut moved = self.engine.has_untransmitted() && self.write_sockets();
        let pace = &mut self.pace;
        pace.polls += 1;
        pace.frames_came |= has_moved;
        if has_moved && !pace.polls.is_multiple_of(HURRIED_POLLS) {
            return moved;
        }
        let now = now();
        if std::mem::take(&mut pace.frames_came) {
            pace.memory_busy_until = now + BUSY_SPELL;
        }
        self.acknowledge_if_due(now);
        let pace = &mut self.pace;
        let is_memory_busy = now < pace.memory_busy_until;
        let is_lone = !is_memory_busy && self.link.sockets.open() == 1;
        let is_due =
            now >= pace.looked_at + if is_lone { LONE_LOOK_INTERVAL } else { LOOK_INTERVAL };
        moved |= match pace.speaker {
            _ if now < pace.quiet_until || !is_due && is_memory_busy => false,
            // Asking epoll first would take a second system call.
            (peer, true) if !is_due => self.read_socket(peer),
            _ => {
                pace.looked_at = now;
                self.read_sockets()
            }
        };
        self.apply_changes(false);
        moved | (self.engine.has_untransmitted() && self.write_sockets())
    }

    #[inline]
    pub fn acknowledge_if_due(&mut self, now: Duration) {
        if !self.engine.owes_acknowledgements() {
            self.pace.owing_since = None;
        } else if now >= *self.pace.owing_since.get_or_insert(now) + ACKNOWLEDGEMENT_DELAY {
            self.engine.acknowledge();
        }
    }

    fn read_sockets(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_LOOK];
        let Some(watch) = self.link.sockets.watch() else { return false };
        let mut moved = false;
        for event in watch.readable(&mut events) {
            moved |= match Source::of(event) {
                Source::Socket(peer) => self.read_socket(peer),
                _ => self.apply_changes(true),
            };
        }
        moved
    }

    fn read_socket(&mut self, peer: Peer) -> bool {
        let count = self.engine.absorb(&mut self.link, peer);
        if count > 0 {
            let (pace, due) = (&mut self.pace, self.engine.bulk_bytes_due(peer));
            // A fruitless read would take the socket's lock from under the packets that are coming.
            pace.speaker = (peer, pace.speaker.0 == peer && due == 0);
            pace.memory_busy_until = Duration::ZERO;
            if due == 0 {
                pace.quiet_until = now() + AFTER_READ_PAUSE;
            } else if count < WORTHWHILE_BYTES && due > WORTHWHILE_BYTES {
                pace.quiet_until = now() + BULK_PAUSE;
            }
        }
        count > 0
    }

    /// Tells the engine of connections that have come and gone, and says whether any have.
    #[inline]
    pub fn apply_changes(&mut self, asks_line: bool) -> bool {
        let mut has_changed = false;
        while let Some(change) = self.link.sockets.next_change(asks_line) {
            has_changed = true;
            match change {
                Change::Connected(peer) => self.engine.connected(peer),
                Change::Disconnected { peer, by_peer } => {
                    self.engine.disconnected(&mut self.link, peer, by_peer);
                }
                Change::Departed(peer, epoch) => self.engine.departed(peer, epoch),
            }
        }
        has_changed
    }

    /// Before a sleep: leaves no peer waiting, and has the courier end the sleep for a socket.
    pub fn prepare_sockets_for_sleep(&mut self) {
        if self.engine.owes_acknowledgements() {
            self.engine.acknowledge();
            self.write_sockets();
        }
        if self.link.sockets.offload.is_used() {
            self.link.sockets.offload.has_sleeper = true;
            return self.link.sockets.offload.want_alarm(true);
        }
        self.link.sockets.watch().inspect(|watch| watch.relay_traffic());
    }
}
