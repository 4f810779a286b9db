//! Sizes the ranks' staging areas from the memory that is free, and gives them up when it is not.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use belay_control::Rank;
use belay_control::node::Event;
use belay_imager::Staging;
use belay_imager::proc::{Proc, bytes_field};

use crate::node::Node;
use crate::{memory, segments};

/// Enough to stream an image through at full speed.
const SMALL_BYTES: u64 = 8 << 20;
/// About as fast as one core can touch fresh memory.
const GROWTH_BYTES_PER_SECOND: f64 = 4e9;
const SHORTEST_WATCH: Duration = Duration::from_millis(100);
const LONGEST_WATCH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct StagingAreas {
    /// Those that no snapshot or restore is using just now.
    idle: BTreeMap<Rank, Staging>,
    next_look: Option<Instant>,
}

impl StagingAreas {
    pub fn take(&mut self, rank: Rank) -> Option<Staging> {
        self.idle.remove(&rank)
    }

    pub fn put_back(&mut self, rank: Rank, area: Option<Staging>) {
        self.idle.extend(area.map(|area| (rank, area)));
        // It may have grown.
        self.next_look = None;
    }

    pub fn keep_only(&mut self, ranks: &[Rank]) {
        self.idle.retain(|rank, _| ranks.contains(rank));
    }

    pub fn at_least_small(area: &mut Option<Staging>) -> io::Result<&mut Staging> {
        match area {
            Some(area) => Ok(area),
            None => Ok(area.insert(Staging::new(SMALL_BYTES)?)),
        }
    }

    fn resident_bytes(&self) -> u64 {
        self.idle.values().map(Staging::resident_bytes).sum()
    }

    /// Frees the areas once the job has grown into half the headroom that they left. Says when to
    /// look again: before its `cores` could have got that far.
    pub fn give_back_if_short(&mut self, cores: usize) -> Option<Instant> {
        if self.idle.values().all(|area| area.capacity() <= SMALL_BYTES) {
            return None;
        }
        if self.next_look.is_none_or(|due| due <= Instant::now()) {
            let headroom = memory::available_bytes().checked_sub(self.resident_bytes() / 2);
            if headroom.is_none() {
                self.idle.clear();
            }
            self.next_look = headroom.map(|bytes| Instant::now() + time_to_fill(bytes, cores));
        }
        self.next_look
    }
}

fn time_to_fill(bytes: u64, cores: usize) -> Duration {
    let seconds = bytes as f64 / (GROWTH_BYTES_PER_SECOND * cores.max(1) as f64);
    Duration::from_secs_f64(seconds).clamp(SHORTEST_WATCH, LONGEST_WATCH)
}

/// About how much of a process an image will hold.
pub fn own_bytes(process: Proc) -> u64 {
    let status = process.text("status").unwrap_or_default();
    ["RssAnon", "VmSwap", "HugetlbPages"].iter().filter_map(|key| bytes_field(&status, key)).sum()
}

/// How much more a process may map under its `ulimit -v`.
fn address_space_left(process: Proc) -> u64 {
    let left = || {
        let limits = process.text("limits").ok()?;
        let line = limits.lines().find_map(|line| line.strip_prefix("Max address space"))?;
        let limit: u64 = line.split_whitespace().next()?.parse().ok()?;
        Some(limit.saturating_sub(bytes_field(&process.text("status").ok()?, "VmSize")?))
    };
    left().unwrap_or(u64::MAX)
}

impl Node<'_> {
    pub fn prepare(&mut self) {
        self.free_unused_segments();
        let shared = |&rank| (rank, segments::kept_bytes(&self.segments_of(rank)));
        let shared: BTreeMap<Rank, u64> = self.slots.keys().map(shared).collect();
        let areas = &mut self.checkpoints.areas;
        // Staging takes at most half of what the job leaves free.
        let free = memory::available_bytes() + areas.resident_bytes();
        let agent = Proc(std::process::id().cast_signed());
        let mapped = areas.idle.values().map(Staging::capacity).sum();
        let budget = free.min(address_space_left(agent).saturating_add(mapped)) / 2;
        let mut needs = Vec::new();
        for (&rank, slot) in &self.slots {
            let area = areas.take(rank);
            if let Some(mpi) = &slot.mpi {
                let own = own_bytes(mpi.process) + shared[&rank];
                // Other shared memory and unnamed files show only in the last snapshot.
                let extra = area.as_ref().map_or(0, Staging::bytes_from_files);
                needs.push((rank, own + extra, address_space_left(mpi.process) / 2, area));
            }
        }
        let image_bytes: u64 = needs.iter().map(|need| need.1).sum();
        let resize = move |(rank, bytes, room, area): (Rank, u64, u64, Option<Staging>)| {
            let share = u128::from(budget) * u128::from(bytes) / u128::from(image_bytes.max(1));
            let limit = u64::try_from(share).unwrap_or(budget).min(room).max(SMALL_BYTES);
            // Room to grow costs nothing until it is used, and a new area costs a great deal.
            let fits = |area: &Staging| {
                area.capacity() >= (bytes + bytes / 16).min(limit / 2)
                    && area.capacity() <= limit + limit / 4
            };
            let fresh = || Staging::new((2 * bytes + SMALL_BYTES).min(limit)).ok();
            let mut area = area.filter(fits).or_else(fresh);
            area.iter_mut().for_each(|area| area.make_resident(bytes));
            (rank, area)
        };
        self.work(
            move || crate::in_parallel(needs, resize),
            move |node, areas| {
                areas
                    .into_iter()
                    .for_each(|(rank, area)| node.checkpoints.areas.put_back(rank, area));
                node.tell(Event::Prepared { image_bytes });
            },
        );
    }
}
