//! The agent's side of the ranks' berths, and the buffers that are not the ranks' own.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_control::Rank;
use belay_fabric::dock::{Buffer, Class, Descriptor, Dock, ring};

use crate::port::Signals;

/// A rank that has left news alone for this long is taken to be computing.
const FIRST_PATIENCE: Duration = Duration::from_millis(1);
/// The patience doubles up to this for one that stays away, as a stopped one does.
const LONGEST_PATIENCE: Duration = Duration::from_millis(500);

pub struct Berths {
    guests: Vec<Guest>,
    /// By class. The last one in is used first, as it is likely to be cached.
    free: [Vec<Buffer>; 2],
    signals: Arc<Signals>,
}

#[derive(Default)]
struct Guest {
    /// The buffers that the rank has been given and has not read.
    held: Vec<Buffer>,
    /// What the rank has had no room for. The windows of its streams limit this.
    backlog: VecDeque<(Descriptor, Vec<u8>)>,
    /// Those to tell when the rank ends.
    peers: BTreeSet<Rank>,
    has_left: bool,
    has_news: bool,
    /// When to raise the alarm, and how long that is after the last time.
    reminder: Option<(Instant, Duration)>,
}

impl Guest {
    fn has_room(&self, dock: &Dock, place: usize, descriptor: Descriptor) -> bool {
        let may_hold = |class: Class| {
            self.held.iter().filter(|held| held.class == class).count() < class.most_held()
        };
        !dock.berth(place).to_rank.is_full()
            && !matches!(descriptor, Descriptor::Message { buffer, .. } if !may_hold(buffer.class))
    }

    fn hand_over(&mut self, dock: &Dock, place: usize, descriptor: Descriptor) {
        if let Descriptor::Message { buffer, .. } = descriptor {
            self.held.push(buffer);
        }
        dock.berth(place).to_rank.push(descriptor);
        self.has_news = true;
    }
}

impl Berths {
    pub fn new(dock: &Dock, signals: Arc<Signals>) -> Self {
        let free = Class::ALL.map(|class| {
            let all = (0..dock.count(class)).rev().map(|index| Buffer { class, index });
            all.filter(|&buffer| dock.owner(buffer).is_none()).collect()
        });
        Self { guests: signals.alarms.iter().map(|_| Guest::default()).collect(), free, signals }
    }

    pub fn count(&self) -> usize {
        self.guests.len()
    }

    /// The pool has enough for all that may be posted, held by ranks, or sent by the agent itself.
    pub fn take_free(&mut self, class: Class) -> Buffer {
        self.free[class as usize].pop().expect("the pool is large enough")
    }

    /// Gives a buffer back to the rank that owns it, or else to the pool.
    pub fn put_back(&mut self, dock: &Dock, buffer: Buffer) {
        let Some(place) = dock.owner(buffer) else {
            return self.free[buffer.class as usize].push(buffer);
        };
        dock.berth(place).give_back(buffer);
        self.guests[place].has_news |= dock.berth(place).room.stands();
    }

    pub fn has_left(&self, place: usize) -> bool {
        self.guests[place].has_left
    }

    /// Gives the peers to tell.
    pub fn leave(&mut self, place: usize) -> BTreeSet<Rank> {
        let gone = Guest { has_left: true, ..Guest::default() };
        let guest = std::mem::replace(&mut self.guests[place], gone);
        guest.held.into_iter().for_each(|buffer| self.free[buffer.class as usize].push(buffer));
        guest.peers
    }

    /// The rank's next descriptor. Returned buffers are dealt with here.
    pub fn take_post(&mut self, dock: &mut Dock, place: usize) -> Option<Descriptor> {
        let descriptor = dock.berth(place).to_agent.pop()?;
        let guest = &mut self.guests[place];
        let is_read = matches!(descriptor, Descriptor::Read(_));
        if guest.reminder.take_if(|(_, patience)| is_read || *patience > FIRST_PATIENCE).is_some() {
            // The post may be older than the news, and the rank's last for hours.
            let berth = dock.berth(place);
            guest.has_news |= !berth.to_rank.is_empty() || berth.room.stands();
        }
        match descriptor {
            Descriptor::Message { peer, .. } => drop(guest.peers.insert(peer)),
            Descriptor::Read(buffer) if guest.held.contains(&buffer) => {
                guest.held.retain(|held| *held != buffer);
                self.put_back(dock, buffer);
            }
            _ => {}
        }
        Some(descriptor)
    }

    /// Never waits: what a rank has no room for is copied aside, and its buffer is free again.
    pub fn deliver(&mut self, dock: &mut Dock, place: usize, descriptor: Descriptor) {
        let guest = &mut self.guests[place];
        if let Descriptor::Message { peer, .. } = descriptor {
            guest.peers.insert(peer);
        }
        if guest.backlog.is_empty() && guest.has_room(dock, place, descriptor) {
            guest.hand_over(dock, place, descriptor);
        } else if let Descriptor::Message { buffer, length, .. } = descriptor {
            guest.backlog.push_back((descriptor, dock.contents(buffer)[..length].to_vec()));
            self.put_back(dock, buffer);
        } else {
            guest.backlog.push_back((descriptor, Vec::new()));
        }
    }

    /// Tells the ranks that have talked with one of `peers`, in ascending order, of a break.
    pub fn report_break(&mut self, dock: &mut Dock, peers: &[Rank]) {
        for place in 0..self.count() {
            let known = &mut self.guests[place].peers;
            let cut_off =
                Vec::from_iter(known.extract_if(.., |it| peers.binary_search(it).is_ok()));
            for peer in cut_off {
                self.deliver(dock, place, Descriptor::Broken(peer));
            }
        }
    }

    /// Works off backlogs and wakes the ranks that are not looking. Says when to call again.
    pub fn tend(&mut self, dock: &mut Dock, now: Instant) -> Option<Instant> {
        for place in 0..self.count() {
            self.work_off_backlog(dock, place);
            let (guest, berth) = (&mut self.guests[place], dock.berth(place));
            let alarm = &self.signals.alarms[place];
            if std::mem::take(&mut guest.has_news) {
                guest.reminder.get_or_insert((now + FIRST_PATIENCE, FIRST_PATIENCE));
                if berth.alarm.take() {
                    ring(alarm);
                }
            } else if !guest.held.is_empty() {
                guest.reminder.get_or_insert((now + FIRST_PATIENCE, FIRST_PATIENCE));
            }
            if let Some((_, patience)) = guest.reminder.take_if(|(due, _)| *due <= now)
                && (!guest.held.is_empty() || !berth.to_rank.is_empty() || berth.room.stands())
            {
                ring(alarm);
                let patience = LONGEST_PATIENCE.min(2 * patience);
                guest.reminder = Some((now + patience, patience));
            }
        }
        self.guests.iter().filter_map(|guest| Some(guest.reminder?.0)).min()
    }

    fn work_off_backlog(&mut self, dock: &mut Dock, place: usize) {
        while let guest = &self.guests[place]
            && let Some(&(mut descriptor, _)) = guest.backlog.front()
            && guest.has_room(dock, place, descriptor)
            && let Some((_, bytes)) = self.guests[place].backlog.pop_front()
        {
            if let Descriptor::Message { buffer, .. } = &mut descriptor {
                *buffer = self.take_free(buffer.class);
                dock.contents(*buffer)[..bytes.len()].copy_from_slice(&bytes);
            }
            self.guests[place].hand_over(dock, place, descriptor);
        }
    }
}

#[cfg(test)]
mod tests {
    use belay_fabric::dock::HEAD_BYTES;
    use rustix::event::{EventfdFlags, eventfd};
    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;

    /// The rank posts that it has read a message and leaves, and `news` comes before the post is
    /// taken.
    fn raises_alarm(news: impl FnOnce(&mut Berths, &mut Dock)) -> bool {
        let memory = memfd_create("dock", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&memory, Dock::bytes(1) as u64).unwrap();
        let dock = &mut Dock::map(&memory, 1).unwrap();
        let [bell, alarm] = [(); 2].map(|()| eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        let signals = Arc::new(Signals { bell, alarms: vec![alarm], is_over: false.into() });
        let (mut berths, now) = (Berths::new(dock, signals.clone()), Instant::now());
        let buffer = berths.take_free(Class::Letter);
        berths.deliver(dock, 0, Descriptor::Message { peer: 1, buffer, length: HEAD_BYTES });
        dock.berth(0).to_rank.pop().unwrap();
        dock.berth(0).to_agent.push(Descriptor::Read(buffer));
        news(&mut berths, dock);
        berths.tend(dock, now);
        berths.take_post(dock, 0).unwrap();
        berths.tend(dock, now);
        berths.tend(dock, now + LONGEST_PATIENCE);
        rustix::io::read(&signals.alarms[0], &mut [0; 8]).is_ok()
    }

    #[test]
    fn an_older_post_does_not_call_off_the_alarm_for_news() {
        assert!(!raises_alarm(|_, _| {}));
        assert!(raises_alarm(|berths, dock| berths.deliver(dock, 0, Descriptor::Broken(1))));
        assert!(raises_alarm(|berths, dock| {
            let own = dock.berth(0).take_free(Class::Parcel, 0).unwrap();
            dock.berth(0).room.make();
            berths.put_back(dock, own);
        }));
    }
}
