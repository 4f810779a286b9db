//! Has a model checker try every order of the engines' calls in jobs of two or three ranks.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use stateright::{Checker, Model, Property};

use super::cramped;
use super::flat::{Job, Link};
use crate::safeguard::{REMOVED, Safeguard};
use crate::{Geometry, Peer};

use self::Call::{Receive, Send};

const HEAP_BYTES: usize = 5 << 10;
/// Far more turns than any of these programs needs.
const FAIR_TURNS: usize = 100;
const CAN_FINISH: &str = "the job can finish";

/// With a peer, a tag and a length. Each blocks, which is the hardest case for credits.
#[derive(Clone, Copy)]
enum Call {
    Send(Peer, u64, usize),
    Receive(Peer, u64, usize),
}

struct Case {
    geometry: Geometry,
    link: Link,
    programs: &'static [&'static [Call]],
    must_recall: bool,
    removed: Option<Safeguard>,
}

#[derive(Clone, Hash)]
#[expect(clippy::derived_hash_with_manual_eq, reason = "the checker goes by the hash alone")]
struct State {
    job: Job,
    calls_made: Vec<usize>,
    /// Whether a loan has come back to the first rank.
    has_recalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Call(Peer),
    Poll(Peer),
    Relieve(Peer),
}

impl PartialEq for State {
    fn eq(&self, other: &Self) -> bool {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        hasher.hash_one(self) == hasher.hash_one(other)
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.calls_made.fmt(formatter)
    }
}

impl Case {
    fn next_call(&self, state: &State, rank: Peer) -> Option<Call> {
        let call = self.programs[rank].get(state.calls_made[rank]);
        call.copied().filter(|_| state.job.ground.unfinished[rank] == 0)
    }

    fn apply(&self, state: &mut State, action: Action) {
        REMOVED.set(self.removed);
        let free_before = state.job.engines[0].unlent_bytes();
        match action {
            Action::Call(rank) => {
                match self.next_call(state, rank) {
                    Some(Send(to, tag, length)) => state.job.send(rank, to, tag, length),
                    Some(Receive(from, tag, length)) => state.job.receive(rank, from, tag, length),
                    None => return,
                }
                state.calls_made[rank] += 1;
            }
            Action::Poll(rank) => state.job.poll(rank),
            Action::Relieve(rank) => {
                state.job.with(rank, |engine, view| engine.relieve(view));
            }
        }
        state.has_recalled |= state.job.engines[0].unlent_bytes() > free_before;
    }

    fn is_finished(&self, state: &mut State) -> bool {
        (0..self.programs.len()).all(|rank| {
            state.calls_made[rank] == self.programs[rank].len()
                && state.job.ground.unfinished[rank] == 0
                && !state.job.engines[rank].has_errands()
        })
    }

    /// Whether the job ends if from here all take turns. That rules out deadlock and livelock alike.
    fn can_finish(&self, state: &State) -> bool {
        let mut state = state.clone();
        let mut actions = Vec::new();
        self.actions(&state, &mut actions);
        (0..FAIR_TURNS).any(|_| {
            actions.iter().for_each(|action| self.apply(&mut state, *action));
            self.is_finished(&mut state)
        })
    }

    fn keeps_its_books(&self, state: &State) -> bool {
        let (engines, geometry) = (&state.job.engines, &self.geometry);
        engines.iter().enumerate().all(|(rank, engine)| {
            let accounts = (0..engines.len()).map(|peer| engine.account(peer));
            let lent: u32 = accounts.map(|it| it.share - geometry.base_credit_bytes).sum();
            let is_covered = |peer: Peer| {
                let account = engine.account(peer);
                engines[peer].account(rank).credit + account.held + account.owed <= account.share
            };
            lent + engine.unlent_bytes() == geometry.lendable_bytes
                && (0..engines.len()).all(is_covered)
        })
    }
}

impl Model for Case {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let job = Job::new(self.geometry, self.link, false, [HEAP_BYTES; 2]);
        vec![State { job, calls_made: vec![0; self.programs.len()], has_recalled: false }]
    }

    fn actions(&self, _state: &State, actions: &mut Vec<Action>) {
        for rank in 0..self.programs.len() {
            actions.extend([Action::Call(rank), Action::Poll(rank), Action::Relieve(rank)]);
        }
    }

    fn next_state(&self, last: &State, action: Action) -> Option<State> {
        match action {
            Action::Call(rank) => drop(self.next_call(last, rank)?),
            Action::Relieve(rank) => last.job.engines[rank].has_errands().then_some(())?,
            Action::Poll(_) => {}
        }
        let mut state = last.clone();
        self.apply(&mut state, action);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let lacks_credit = |_: &Self, state: &State| {
            state.job.engines.iter().any(|engine| engine.counters().without_credit > 0)
        };
        vec![
            Property::always(CAN_FINISH, Self::can_finish),
            Property::always("no credit is made or lost", Self::keeps_its_books),
            Property::sometimes("a sender lacks credit", lacks_credit),
            Property::sometimes("a loan is recalled", |case: &Self, state: &State| {
                state.has_recalled || !case.must_recall
            }),
        ]
    }
}

const BACKWARDS: &[&[Call]] = &[
    &[Receive(1, 2, 8), Receive(1, 1, 128), Receive(1, 0, 64)],
    &[Send(0, 0, 64), Send(0, 1, 128), Send(0, 2, 8)],
];
const HEAD_TO_HEAD: &[&[Call]] = &[
    &[Send(1, 0, 64), Send(1, 1, 64), Receive(1, 1, 64), Receive(1, 0, 64)],
    &[Send(0, 0, 64), Send(0, 1, 64), Receive(0, 1, 64), Receive(0, 0, 64)],
];
/// The first sender borrows the whole pool and the only ring, and the second needs them.
const RIVALS: &[&[Call]] = &[
    &[Receive(1, 0, 64), Receive(2, 1, 64), Receive(2, 0, 64)],
    &[Send(0, 0, 64)],
    &[Send(0, 0, 64), Send(0, 1, 64)],
];

fn check(programs: &'static [&'static [Call]], must_recall: bool) {
    let cases =
        [(Link::SharedMemory, 1), (Link::SharedMemory, 0), (Link::Fragments, 1), (Link::Tcp, 0)];
    for (link, rings) in cases {
        let geometry = Geometry { rings, ..cramped(programs.len()) };
        let case = Case { geometry, link, programs, must_recall, removed: None };
        let checker = case.checker().spawn_dfs().join();
        println!("{link:?} with {rings} rings: {} states", checker.unique_state_count());
        checker.assert_properties();
    }
}

#[test]
fn a_flood_is_received_backwards() {
    check(BACKWARDS, false);
}

#[test]
fn two_ranks_flood_each_other() {
    check(HEAD_TO_HEAD, false);
}

#[test]
fn two_senders_compete_for_one_pool() {
    check(RIVALS, true);
}

#[test]
fn without_announcing_the_checker_finds_the_deadlock() {
    let removed = Some(Safeguard::SendersWithoutCreditAnnounce);
    let geometry = Geometry { base_credit_bytes: 64, ..cramped(2) };
    let case = Case {
        geometry,
        link: Link::SharedMemory,
        programs: BACKWARDS,
        must_recall: false,
        removed,
    };
    case.checker().spawn_dfs().join().assert_any_discovery(CAN_FINISH);
}
