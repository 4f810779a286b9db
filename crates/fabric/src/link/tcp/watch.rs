//! The two epoll sets of a rank with connections. The program's calls poll *traffic*, and the
//! [courier](crate::courier) sleeps on *alarms*.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use belay_protocol::Peer;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub struct Watch {
    line: OwnedFd,
    traffic: OwnedFd,
    alarms: OwnedFd,
    timer: OwnedFd,
    /// An eventfd, which calls the courier.
    knocker: OwnedFd,
}

/// What an event is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Socket(Peer),
    Line,
    Timer,
    Traffic,
    Agent,
}

impl Source {
    const OTHERS: [Self; 4] = [Self::Line, Self::Timer, Self::Traffic, Self::Agent];

    fn data(self) -> EventData {
        let number = match self {
            Self::Socket(peer) => Self::OTHERS.len() + peer,
            other => Self::OTHERS.iter().position(|it| *it == other).expect("all are listed"),
        };
        EventData::new_u64(number as u64)
    }

    pub fn of(event: &Event) -> Self {
        let number = usize::try_from({ event.data }.u64()).expect("it came from `data`");
        Self::OTHERS
            .get(number)
            .copied()
            .unwrap_or_else(|| Self::Socket(number - Self::OTHERS.len()))
    }
}

impl Watch {
    pub fn new(line: OwnedFd) -> Result<Self, Errno> {
        let traffic = epoll::create(CreateFlags::CLOEXEC)?;
        let alarms = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let news = EventFlags::IN | EventFlags::ET;
        epoll::add(&traffic, &line, Source::Line.data(), EventFlags::IN)?;
        epoll::add(&alarms, &line, Source::Line.data(), news | EventFlags::OUT)?;
        epoll::add(&alarms, &timer, Source::Timer.data(), news)?;
        let knocker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&alarms, &knocker, Source::Timer.data(), news)?;
        Ok(Self { line, traffic, alarms, timer, knocker })
    }

    pub fn descriptors(&self) -> [&OwnedFd; 5] {
        [&self.line, &self.traffic, &self.alarms, &self.timer, &self.knocker]
    }

    pub fn line(&self) -> &OwnedFd {
        &self.line
    }

    pub fn alarms(&self) -> RawFd {
        self.alarms.as_raw_fd()
    }

    /// A socket raises an alarm when it breaks, and when it has room after it was found full.
    pub fn add(&self, socket: &OwnedFd, peer: Peer) -> Result<(), Errno> {
        let data = Source::Socket(peer).data();
        epoll::add(&self.traffic, socket, data, EventFlags::IN)?;
        epoll::add(&self.alarms, socket, data, EventFlags::OUT | EventFlags::ET)
    }

    /// The agent's event counter for the offload link. Each count is an edge, so none is read.
    pub fn add_alarm(&self, counter: &OwnedFd) -> Result<(), Errno> {
        epoll::add(&self.alarms, counter, Source::Agent.data(), EventFlags::IN | EventFlags::ET)
    }

    pub fn remove(&self, socket: &OwnedFd) {
        for set in [&self.traffic, &self.alarms] {
            let _ = epoll::delete(set, socket);
        }
    }

    /// What can be read now.
    pub fn readable<'a>(&self, events: &'a mut [MaybeUninit<Event>]) -> &'a [Event] {
        let found = epoll::wait(&self.traffic, events, Some(&Timespec::default()));
        found.map_or(&[], |(events, _)| events)
    }

    /// Raises an alarm after `delay`; zero calls it off.
    pub fn set_timer(&self, delay: Duration) {
        let it_value = delay.try_into().expect("it is short");
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }

    pub fn raise_alarm(&self) {
        let _ = rustix::io::write(&self.knocker, &1_u64.to_ne_bytes());
    }

    /// Raises one alarm as soon as anything can be read.
    pub fn relay_traffic(&self) {
        let (data, once) = (Source::Traffic.data(), EventFlags::IN | EventFlags::ONESHOT);
        let _ = epoll::modify(&self.alarms, &self.traffic, data, once)
            .or_else(|_| epoll::add(&self.alarms, &self.traffic, data, once));
    }
}
