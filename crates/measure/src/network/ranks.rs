//! The measuring job. Its first rank leads, its last one follows, and any others sleep.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use belay_control::cores::{self, Core};
use belay_control::{Problem, system};
use belay_mpi_abi::world::World;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::{self, Clock};
use super::schedule::{Pair, Schedule, Timings};

/// The subcommand of `belay` that is a rank. It is given a [`Brief`], as JSON.
pub const RANK_COMMAND: &str = "measuring-rank";
/// Starts the leader's last line, to set its [`Verdict`] apart from what an MPI prints.
pub const VERDICT_MARK: &str = "belay-measured ";
/// The leader prints an empty line this often, to show that it is getting on.
const HEARTBEAT: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_millis(50);
/// For a [`Seat`] with thousands of cores.
const LONGEST_SEAT: usize = 64 << 10;
const LONGEST_ORDER: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub library: PathBuf,
    pub schedule: Schedule,
}

pub type Verdict = Result<Record, Problem>;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub timings: Timings,
    /// The part of the time in which the leader could have run, but something else had its core.
    pub crowding: Option<f64>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Echo { sends: u32, bytes: u32, repeats: u32 },
    Transfer { bytes: u32, steps: u64 },
    Stop,
}

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
struct Seat {
    kernel: String,
    cores: Vec<Core>,
}

/// One end of the pair.
struct End<'a> {
    world: &'a World,
    peer: i32,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

struct Leader<'a> {
    end: End<'a>,
    clock: Clock,
    last_heartbeat: Instant,
}

pub fn serve(brief: &str) -> Result<(), Problem> {
    let misused = |cause| Problem::new(cause).hint("`belay measure network` starts these ranks");
    let Brief { library, schedule } = serde_json::from_str(brief)
        .map_err(|error| misused(format!("the rank's instructions are unreadable: {error}")))?;
    let world = World::join(&library)?;
    let last = world.size - 1;
    if last == 0 {
        return Err(Problem::new("the launcher started each rank as a job of its own")
            .hint("it may belong to another MPI; name an installation with --mpi"));
    }
    let end = |peer| {
        // Filled, so that they are real pages and not the kernel's one page of zeros.
        let [outgoing, incoming] = [1, 2].map(|byte| vec![byte; schedule.largest_bytes as usize]);
        End { world: &world, peer, outgoing, incoming }
    };
    if world.rank == 0 {
        let verdict = lead(end(last), &schedule);
        (1..last).for_each(|rank| world.send(&[], rank));
        println!("{VERDICT_MARK}{}", serde_json::to_string(&verdict).expect("it is plain data"));
    } else if world.rank == last {
        end(0).follow();
    } else {
        world.doze(0, NAP);
    }
    world.finalize();
    Ok(())
}

fn lead(end: End<'_>, schedule: &Schedule) -> Verdict {
    if !end.take_core() {
        return Err(one_core());
    }
    let waited = || Some(procfs::process::Process::myself().ok()?.schedstat().ok()?.run_delay);
    let (start, before) = (Instant::now(), waited());
    let mut leader = Leader { end, clock: Clock::calibrate(), last_heartbeat: start };
    let timings = schedule.run(&mut leader);
    let waited = before.zip(waited()).map(|(before, after)| after.saturating_sub(before));
    let crowding = waited.map(|time| Duration::from_nanos(time).div_duration_f64(start.elapsed()));
    leader.end.tell(&Order::Stop);
    Ok(Record { timings, crowding })
}

pub fn one_core() -> Problem {
    Problem::new("the two ranks would share one core, and time only the kernel's scheduler")
        .hint("allow them two cores, or name two hosts")
}

impl End<'_> {
    fn tell(&self, value: &impl Serialize) {
        self.world.send(&serde_json::to_vec(value).expect("it is plain data"), self.peer);
    }

    fn hear<T: DeserializeOwned>(&self, longest: usize) -> T {
        let mut text = vec![b' '; longest];
        self.world.receive(&mut text, self.peer);
        serde_json::from_slice(&text).expect("the peer is this same program")
    }

    /// Binds this thread to a core that the peer does not use, the same under every launcher.
    /// False at both ends if there is none.
    fn take_core(&self) -> bool {
        let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let kernel = kernel.unwrap_or_else(|_| system::host_name());
        let own = Seat { kernel, cores: cores::usable() };
        let mut other = None;
        let text = serde_json::to_vec(&own).expect("it is plain data");
        self.world.send_during(&text, self.peer, || other = Some(self.hear(LONGEST_SEAT)));
        let (other, leads) = (other.expect("it was heard"), self.world.rank == 0);
        let seats = if leads { [&own, &other] } else { [&other, &own] };
        let Some(cores) = choose_cores(seats, self.world.size.unsigned_abs() as usize) else {
            return false;
        };
        let mut set = CpuSet::new();
        cores[usize::from(!leads)].iter().for_each(|&processor| set.set(processor));
        // Where that is forbidden the scheduler keeps the two apart, only less steadily.
        let _ = sched_setaffinity(None, &set);
        true
    }

    fn follow(mut self) {
        if !self.take_core() {
            return;
        }
        let (world, peer) = (self.world, self.peer);
        loop {
            match self.hear(LONGEST_ORDER) {
                Order::Echo { sends, bytes, repeats } => {
                    let room = &mut self.incoming[..bytes as usize];
                    world.send(&[], peer);
                    for _ in 0..repeats {
                        (0..sends).for_each(|_| world.receive(room, peer));
                        world.send(&self.outgoing[..bytes as usize], peer);
                    }
                }
                Order::Transfer { bytes, steps } => {
                    world.receive_during(&mut self.incoming[..bytes as usize], peer, || {
                        world.send(&[], peer);
                        clock::compute(steps);
                    });
                    world.send(&[], peer);
                }
                Order::Stop => return,
            }
        }
    }
}

/// The leader's core and the follower's. Ranks that were left unbound on one machine go where
/// `belay run` would have put the first and the last of so many.
fn choose_cores([leader, follower]: [&Seat; 2], ranks: usize) -> Option<[&Core; 2]> {
    let first = leader.cores.first()?;
    if leader.kernel != follower.kernel {
        // Containers may hide that they are one machine.
        let other = follower.cores.iter().find(|&core| core != first);
        return Some([first, other.or(follower.cores.first())?]);
    }
    let skipped =
        if leader.cores == follower.cores { (ranks - 1) * leader.cores.len() / ranks } else { 0 };
    Some([first, follower.cores[skipped..].iter().find(|&core| core != first)?])
}

impl Leader<'_> {
    /// Returns once the follower is ready.
    fn order(&mut self, order: &Order) {
        if self.last_heartbeat.elapsed() > HEARTBEAT {
            println!();
            self.last_heartbeat = Instant::now();
        }
        self.end.tell(order);
        self.end.world.receive(&mut [], self.end.peer);
    }
}

impl Pair for Leader<'_> {
    fn round_trips(&mut self, sends: u32, delay: f64, bytes: u32, repeats: u32) -> Vec<f64> {
        let (mut times, delay) = (Vec::with_capacity(repeats as usize), clock::duration(delay));
        self.order(&Order::Echo { sends, bytes, repeats });
        let End { world, peer, ref outgoing, ref mut incoming } = self.end;
        let (message, room) = (&outgoing[..bytes as usize], &mut incoming[..bytes as usize]);
        for _ in 0..repeats {
            times.push(self.clock.time(|| {
                world.send(message, peer);
                for _ in 1..sends {
                    if !delay.is_zero() {
                        clock::spin(delay);
                    }
                    world.send(message, peer);
                }
                world.receive(room, peer);
            }));
        }
        times
    }

    fn true_delay(&mut self, delay: f64) -> f64 {
        self.clock.true_delay(delay)
    }

    fn transfer(&mut self, bytes: u32, work: f64) -> f64 {
        let steps = self.clock.steps(work);
        self.order(&Order::Transfer { bytes, steps });
        let End { world, peer, ref outgoing, .. } = self.end;
        self.clock.time(|| {
            world.send_during(&outgoing[..bytes as usize], peer, || clock::compute(steps));
            world.receive(&mut [], peer);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(leader: &[usize], (kernel, follower): (&str, &[usize])) -> Option<[usize; 2]> {
        let seat = |kernel: &str, cores: &[usize]| Seat {
            kernel: kernel.into(),
            cores: cores.iter().map(|&it| vec![it]).collect(),
        };
        Some(choose_cores([&seat("a", leader), &seat(kernel, follower)], 2)?.map(|core| core[0]))
    }

    #[test]
    fn bound_and_unbound_ranks_get_the_same_two_cores() {
        assert_eq!(chosen(&[0, 1], ("a", &[2, 3])), Some([0, 2]));
        assert_eq!(chosen(&[0, 1, 2, 3], ("a", &[0, 1, 2, 3])), Some([0, 2]));
        assert_eq!(chosen(&[0], ("b", &[0])), Some([0, 0]));
        assert_eq!(chosen(&[0], ("a", &[0])), None);
    }
}
