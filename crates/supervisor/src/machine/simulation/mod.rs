//! Drives the real machine against a model agent and disk. One seed picks the job, the delays and
//! the faults. Faults cease after a while, and then the job must reach its end.

mod agent;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use belay_control::node::Order;
use belay_control::{Epoch, Problem};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use self::agent::{Agent, Saved, WORK};
use super::{
    Action, Checkpoint, Client, Counters, Ending, Every, Input, Machine, Plan, Request, Shortage,
};

const STEP: Duration = Duration::from_millis(20);
const FAULTY_STEPS: u32 = 1500;
const MAX_STEPS: u32 = 20_000;
const SEEDS: u64 = 1000;

pub struct Dice(ChaCha8Rng);

impl Dice {
    fn below(&mut self, bound: u32) -> u32 {
        self.0.next_u32() % bound
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.below(odds) == 0
    }
}

struct World {
    seed: u64,
    dice: Dice,
    steps: u32,
    faulty_steps: u32,
    ranks: u32,
    every: Every,
    agent: Agent,
    manifests: BTreeMap<Epoch, Checkpoint>,
    counters: Counters,
    last_reserved: Epoch,
    /// Each waiting client, and the last epoch that had begun when it asked.
    clients: BTreeMap<Client, Epoch>,
    /// The rare turns that this run took.
    seen: BTreeSet<&'static str>,
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}, step {}", self.seed, self.steps);
        }
    }
}

impl World {
    fn new(seed: u64, faulty_steps: u32) -> Self {
        let mut dice = Dice(ChaCha8Rng::seed_from_u64(seed));
        let ranks = 1 + dice.below(5);
        let every = match dice.below(6) {
            0 => Every::Never,
            1 => Every::Auto,
            _ => Every::Fixed(STEP * (1 + dice.below(60))),
        };
        Self {
            seed,
            dice,
            steps: 0,
            faulty_steps,
            ranks,
            every,
            agent: Agent::new(ranks),
            manifests: [(0, Checkpoint::default())].into(),
            counters: Counters::default(),
            last_reserved: 0,
            clients: BTreeMap::new(),
            seen: BTreeSet::new(),
        }
    }

    fn is_faulty(&self) -> bool {
        self.steps < self.faulty_steps
    }

    /// One `belay run` or `belay resume`.
    fn supervise(&mut self) -> Ending {
        let Self { ranks, every, counters, .. } = *self;
        let kept = self.manifests.values().cloned().collect();
        let mut machine = Machine::start(Plan { ranks, every, max_restarts: None, kept, counters });
        let mut now = Duration::ZERO;
        loop {
            while let Some(action) = machine.next_action() {
                if let Action::End(ending) = action {
                    assert!(self.agent.is_idle(), "ended with processes left");
                    assert!(self.clients.is_empty(), "a client got no answer");
                    assert_eq!(machine.next_action(), None);
                    self.counters = machine.counters();
                    self.agent.vanish();
                    return ending;
                }
                if let Some(answer) = self.perform(action, &machine) {
                    machine.handle(now, answer);
                }
            }
            if self.dice.below(3) > 0
                && let Some(event) = self.agent.events.pop_front()
            {
                machine.handle(now, Input::Agent(event));
            } else if machine.deadline().is_some_and(|deadline| deadline <= now) {
                machine.handle(now, Input::Deadline);
                assert!(machine.deadline().is_none_or(|next| next > now), "a busy loop");
            } else {
                self.steps += 1;
                now += STEP;
                assert!(self.steps < MAX_STEPS, "the job hangs");
                let faulty = self.is_faulty();
                self.agent.step(&mut self.dice, faulty);
                if let Some(input) = faulty.then(|| self.disturb()).flatten() {
                    machine.handle(now, input);
                }
            }
        }
    }

    fn disturb(&mut self) -> Option<Input> {
        let rank = self.dice.below(self.ranks);
        let mut ask = |request| {
            self.clients.insert(self.steps.into(), self.last_reserved);
            Some(Input::Request(self.steps.into(), request))
        };
        match self.dice.below(1000) {
            0..10 => self.agent.kill(rank, Some(libc::SIGKILL)),
            10..12 => self.agent.kill(rank, None),
            12..14 => self.agent.kill(rank, Some(libc::SIGSEGV)),
            14..16 => self.agent.saved.values_mut().last()?.damaged = true,
            16..18 => {
                self.agent.vanish();
                return Some(Input::AgentLost);
            }
            18..30 => return ask(Request::Checkpoint),
            30..34 => return ask(Request::Stop),
            34..36 => return Some(Input::Terminate(libc::SIGTERM)),
            36 => return Some(Input::Interrupt),
            37..40 => return Some(Input::SpaceLow),
            _ => {}
        }
        None
    }

    fn perform(&mut self, action: Action, machine: &Machine) -> Option<Input> {
        let fails = self.is_faulty() && self.dice.one_in(15);
        let problem = Problem::new("the disk is full");
        match action {
            Action::Order(order) => {
                match &order {
                    Order::Launch(launch) => assert_eq!(launch.from, self.newest()),
                    Order::Keep { epochs } => {
                        assert!(self.manifests.range(..epochs[0]).count() == 0)
                    }
                    _ => {}
                }
                self.agent.order(order);
            }
            Action::KillAgent => {
                self.agent.vanish();
                return Some(Input::AgentLost);
            }
            Action::Reserve { .. } if fails => {
                let missing_bytes = Some(self.dice.below(300).into());
                return Some(Input::Reserved(Err(Shortage { problem, missing_bytes })));
            }
            Action::Reserve { epoch, .. } => {
                assert!(epoch > std::mem::replace(&mut self.last_reserved, epoch));
                self.agent.saved.insert(epoch, Saved::default());
                return Some(Input::Reserved(Ok(())));
            }
            Action::Commit(_) if fails => return Some(Input::Committed(Err(problem))),
            Action::Commit(checkpoint) => {
                self.commit(checkpoint, machine);
                return Some(Input::Committed(Ok(())));
            }
            Action::Withdraw(epoch) => {
                self.seen.insert("a fall-back");
                assert!(self.manifests.remove(&epoch).is_some() && !self.manifests.is_empty());
            }
            Action::KeepOnly(kept) => {
                assert!(kept.contains(&self.newest()), "the last good checkpoint was deleted");
                let mut doomed = self.agent.saved.keys().filter(|epoch| !kept.contains(epoch));
                assert!(!doomed.any(|&epoch| self.agent.is_writing(epoch)));
                self.manifests.retain(|epoch, _| kept.contains(epoch));
                self.agent.saved.retain(|epoch, _| kept.contains(epoch));
                assert!(self.manifests.len() <= 2);
            }
            Action::Reply(client, answer) => {
                let begun = self.clients.remove(&client).expect("each client is answered once");
                if let Ok(epoch) = answer {
                    assert_eq!(epoch, self.newest());
                    assert!(epoch > begun || self.agent.is_idle(), "the checkpoint is stale");
                }
            }
            Action::Say(_) | Action::Recovered(_) | Action::End(_) => {}
        }
        None
    }

    fn commit(&mut self, checkpoint: Checkpoint, machine: &Machine) {
        let saved = &self.agent.saved[&checkpoint.epoch];
        assert!(saved.files && !self.agent.is_writing(checkpoint.epoch));
        assert_eq!(saved.exited, checkpoint.exited.iter().copied().collect());
        assert_eq!(saved.images.len() + saved.exited.len(), self.ranks as usize);
        if !saved.exited.is_empty() {
            self.seen.insert("a commit with exited ranks");
        }
        if !machine.is_live() {
            self.seen.insert("a commit during a halt");
        }
        self.manifests.insert(checkpoint.epoch, checkpoint);
    }

    fn newest(&self) -> Epoch {
        *self.manifests.keys().last().expect("there is always somewhere to return to")
    }
}

#[test]
fn disturbed_jobs_keep_the_contract_and_finish() {
    let (mut seen, mut finished) = (BTreeSet::new(), 0);
    for seed in 0..SEEDS {
        let mut world = World::new(seed, FAULTY_STEPS);
        loop {
            match world.supervise() {
                Ending::Finished => {
                    assert!(world.agent.has_finished());
                    finished += 1;
                    break;
                }
                Ending::Failed { code: 1, problem } if problem.cause.contains("damaged") => {
                    assert!(
                        world.manifests.len() == 1 && world.agent.saved[&world.newest()].damaged
                    );
                    break;
                }
                Ending::Failed { .. } => world.seen.insert("too many failures"),
                Ending::Stopped => world.seen.insert("a stop"),
                Ending::Signalled(_) => world.seen.insert("a signal"),
            };
        }
        seen.append(&mut world.seen);
    }
    assert_eq!(seen.len(), 6, "the simulation saw only {seen:?}");
    assert!(finished > SEEDS * 8 / 10, "only {finished} jobs finished");
}

#[test]
fn a_deterministic_crash_ends_the_job_however_often_it_checkpoints() {
    for seed in 0..SEEDS {
        let mut world = World::new(seed, 0);
        world.agent.crash_at = Some(world.dice.below(WORK));
        assert!(matches!(world.supervise(), Ending::Failed { code: 139, .. }));
        assert!(world.counters.restarts <= 12, "{} restarts", world.counters.restarts);
    }
}
