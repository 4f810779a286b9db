//! How the offload thread waits when it has nothing to do.
//!
//! Waking a thread takes longer than a message, so for a moment it only yields. But a yield to a
//! rank that computes costs a whole time slice, while a thread that wakes runs at once. So once a
//! yield has been slow, the thread sleeps straight away for a while.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::provider::Endpoint;

const YIELDING_SPELL: Duration = Duration::from_micros(150);
const SLOW_YIELD: Duration = Duration::from_micros(700);
const SLEEPING_SPELL: Duration = Duration::from_millis(50);
/// Where it must poll, it sleeps for this part of the time that it has been idle.
const IDLE_TIME_DIVISOR: u32 = 8;
const LONGEST_POLLING_SLEEP: Duration = Duration::from_millis(20);
/// In case a provider's wait object leaves something out, such as a new connection.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

pub struct Rest {
    worked_at: Instant,
    may_yield_from: Instant,
}

impl Rest {
    pub fn new(now: Instant) -> Self {
        Self { worked_at: now, may_yield_from: now }
    }

    pub fn note_work(&mut self, now: Instant) {
        self.worked_at = now;
    }

    /// Yields, unless it is time to sleep.
    pub fn yields(&mut self, now: Instant) -> bool {
        let yields = now >= self.may_yield_from && now < self.worked_at + YIELDING_SPELL;
        if yields {
            rustix::thread::sched_yield();
            if now.elapsed() > SLOW_YIELD {
                self.may_yield_from = now + SLEEPING_SPELL;
            }
        }
        yields
    }

    /// Sleeps until the `bell` rings, the provider has news, or the `deadline`. The provider gives
    /// no sign that it would now take what it `has_refused`.
    pub fn sleep(
        &self,
        endpoint: &mut Endpoint,
        bell: &OwnedFd,
        deadline: Option<Instant>,
        has_refused: bool,
    ) {
        if !endpoint.may_wait() {
            return;
        }
        let (now, wait_object) = (Instant::now(), endpoint.wait_object());
        let longest = match wait_object {
            Some(_) if !has_refused => LONGEST_SLEEP,
            _ => LONGEST_POLLING_SLEEP.min((now - self.worked_at) / IDLE_TIME_DIVISOR),
        };
        let timeout = deadline.map_or(longest, |deadline| longest.min(deadline - now));
        let mut sources = vec![PollFd::new(bell, PollFlags::IN)];
        sources.extend(wait_object.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let _ = poll(&mut sources, Some(&timeout.try_into().expect("it is short")));
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    }
}
