//! Drives the real machine and the real tree of relays against model agents, disks and networks.
//! One seed picks the job, the delays and the faults. Faults cease after a while, and then the job
//! must reach its end.

mod agent;
mod network;
mod world;

use std::collections::BTreeSet;
use std::time::Duration;

use belay_crew::relay::{self, FAN_OUT, Relay};
use belay_crew::{Member, Report, Up};
use belay_net::{Address, Door, Reach};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use self::agent::WORK;
use self::world::World;
use super::{Ending, Every, Request, State};

const STEP: Duration = Duration::from_millis(50);
const FAULTY_STEPS: u32 = 1500;

pub struct Dice {
    numbers: ChaCha8Rng,
    is_faulty: bool,
}

impl Dice {
    fn new(seed: u64) -> Self {
        Self { numbers: ChaCha8Rng::seed_from_u64(seed), is_faulty: false }
    }

    fn below(&mut self, bound: u32) -> u32 {
        self.numbers.next_u32() % bound
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.below(odds) == 0
    }

    fn fails(&mut self) -> bool {
        self.is_faulty && self.one_in(80)
    }
}

/// Members need one, though nobody calls it.
fn address() -> Address {
    Door::open(&[0; 32], Reach::Loopback, drop).expect("loopback is up").address().clone()
}

fn seeds() -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().and_then(|text| text.parse().ok());
    number("BELAY_SEED").map_or(0..number("BELAY_SEEDS").unwrap_or(400), |seed| seed..seed + 1)
}

#[test]
fn disturbed_jobs_keep_the_contract_and_finish() {
    let (mut seen, mut finished, address) = (BTreeSet::new(), 0, address());
    for seed in seeds() {
        let mut world = World::new(seed);
        world.faulty_steps = FAULTY_STEPS;
        loop {
            match world.session(&address).run(|_| false).expect("it has ended") {
                Ending::Finished => {
                    finished += 1;
                    break;
                }
                Ending::Failed { code: 1, problem } if problem.cause.contains("no older one") => {
                    assert_eq!(world.manifests.len(), 1);
                    let was_damaged = world.disk.epochs[&world.newest()].damaged;
                    assert!(was_damaged || world.seen.contains("a fall-back"));
                    break;
                }
                Ending::Failed { .. } => world.seen.insert("too many failures"),
                Ending::Stopped => world.seen.insert("a stop"),
                Ending::Signalled(_) => world.seen.insert("a signal"),
            };
        }
        seen.append(&mut world.seen);
    }
    assert_eq!(seen.len(), 10, "the simulation saw only {seen:?}");
    assert!(finished > seeds().count() * 8 / 10, "only {finished} jobs finished");
}

#[test]
fn a_deterministic_crash_ends_the_job_however_often_it_checkpoints() {
    let address = address();
    for seed in seeds() {
        let mut world = World::new(seed);
        world.disk.crash_at = u8::try_from(world.dice.below(WORK.into())).ok();
        let ending = world.session(&address).run(|_| false);
        assert!(matches!(ending, Some(Ending::Failed { code: 139, .. })), "{ending:?}");
        assert!(world.counters.restarts <= 12, "{} restarts", world.counters.restarts);
    }
}

/// How many messages reach the supervisor for a commit, and for the loss of one of its children.
fn messages_at_the_supervisor(ranks: u32, nodes: u32) -> [usize; 2] {
    let mut world = World::new(0);
    (world.ranks, world.nodes, world.spares, world.every) = (ranks, nodes, 1, Every::Never);
    (world.disk.ranks_idle, world.disk.has_local_storage) = (true, false);
    let mut session = world.session(&address());
    assert_eq!(session.run(|machine| machine.state() == State::Running), None);

    session.network.messages_to_root = 0;
    session.ask(Request::Checkpoint);
    assert_eq!(session.run(|machine| machine.newest().epoch == 1), None);
    let commit = std::mem::take(&mut session.network.messages_to_root);

    session.network.nodes[0].side = 1;
    let has_recovered =
        |it: &super::Machine| (it.counters().restarts, it.state()) == (1, State::Running);
    assert_eq!(session.run(has_recovered), None);
    assert_eq!(session.machine.newest().epoch, 1);
    [commit, session.network.messages_to_root]
}

#[test]
fn messages_at_the_supervisor_depend_on_its_fan_out_alone() {
    for (ranks, nodes) in [(64, 16), (1000, 100), (100_000, 1000)] {
        let [commit, recovery] = messages_at_the_supervisor(ranks, nodes);
        eprintln!("{ranks} ranks on {nodes} nodes: commit {commit}, recovery {recovery} messages");
        assert_eq!(commit, 4 * FAN_OUT);
        assert!(recovery <= 6 * FAN_OUT, "{recovery} messages");
    }
}

#[test]
fn heartbeats_that_a_held_up_supervisor_sends_at_once_lose_no_node() {
    let nodes_lost = |gap: Duration| {
        let member = Member { node: 0, host: String::new(), address: address() };
        let mut root = Relay::root(Duration::ZERO, vec![member]);
        (0..100).for_each(|beat| root.handle(gap * beat, relay::Input::Tenure(Duration::ZERO)));
        let is_loss = |it: &_| matches!(it, relay::Action::Up(Up::Report(Report::NodeLost(_))));
        std::iter::from_fn(|| root.next_action()).filter(is_loss).count()
    };
    assert_eq!([Duration::from_millis(1), Duration::from_secs(1)].map(nodes_lost), [0, 1]);
}
