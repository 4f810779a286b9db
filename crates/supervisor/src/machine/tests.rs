//! Single stories, step by step. `simulation` covers their interleavings.

use belay_crew::Refusal;
use libc::{SIGKILL, SIGSEGV, SIGTERM};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A job that checkpoints only when asked.
struct Story {
    machine: Machine,
    now: Duration,
    /// The actions since the last look.
    actions: Vec<Action>,
}

impl Story {
    fn launched(max_restarts: Option<u32>) -> Self {
        Self::planned(Every::Never, max_restarts, false)
    }

    fn planned(every: Every, max_restarts: Option<u32>, has_local_storage: bool) -> Self {
        let (kept, counters) = (vec![Checkpoint::default()], Counters::default());
        let plan = Plan { nodes: 1, has_local_storage, every, max_restarts, kept, counters };
        Self { machine: Machine::start(plan), now: Duration::ZERO, actions: Vec::new() }
    }

    fn with_checkpoints(count: u32) -> Self {
        let mut story = Self::launched(None);
        story.ready();
        (0..count).for_each(|_| story.checkpoint());
        story.take();
        story
    }

    fn feed(&mut self, input: Input) {
        self.machine.handle(self.now, input);
        self.actions.extend(std::iter::from_fn(|| self.machine.next_action()));
    }

    fn event(&mut self, event: Event) {
        self.feed(Input::Event(event));
    }

    fn answer(&mut self, answer: Answer) {
        self.feed(Input::Answer(answer));
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.feed(Input::Deadline);
    }

    fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    fn said(&mut self) -> Vec<String> {
        let text = |action| if let Action::Say(text) = action { Some(text) } else { None };
        self.take().into_iter().filter_map(text).collect()
    }

    fn ready(&mut self) {
        self.answer(Answer::Ready);
    }

    fn snapshot(&mut self) -> Epoch {
        self.answer(Answer::Prepared { image_bytes: 200 });
        self.feed(Input::Reserved(Ok(())));
        self.machine.counters().last_epoch
    }

    fn stage(&mut self, epoch: Epoch) {
        self.answer(Answer::Staged { epoch, pause: SECOND, exited: Vec::new(), refusal: None });
    }

    fn save(&mut self, epoch: Epoch) {
        self.answer(Answer::Saved { epoch, bytes: 200, processor_time: SECOND, refusal: None });
        self.answer(Answer::FilesSaved { epoch, refusal: None });
        self.feed(Input::Committed(Ok(())));
    }

    fn checkpoint(&mut self) {
        self.feed(Input::Request(0, Request::Checkpoint));
        let epoch = self.snapshot();
        self.stage(epoch);
        self.save(epoch);
    }

    fn refuse_epoch(&mut self, passing: bool) {
        let epoch = self.snapshot();
        let refusal = Some(Refusal { problem: Problem::new("rank 1: a GPU"), passing });
        self.answer(Answer::Staged { epoch, pause: SECOND, exited: Vec::new(), refusal });
        self.answer(Answer::Saved { epoch, bytes: 0, processor_time: SECOND, refusal: None });
    }

    /// Completes the halt. Gives the epoch that is launched, or else the exit code.
    fn halted(&mut self) -> Result<Epoch, i32> {
        self.feed(Input::Halted(Stacks::default()));
        let outcome = self.actions.iter().rev().find_map(|action| match *action {
            Action::Launch { from, .. } => Some(Ok(from)),
            Action::End(Ending::Failed { code, .. }) => Some(Err(code)),
            Action::End(Ending::Signalled(signal)) => Some(Err(-signal)),
            Action::End(Ending::Stopped) => Some(Err(75)),
            _ => None,
        });
        outcome.expect("a halt leads somewhere")
    }

    fn die(&mut self, signal: i32) -> Result<Epoch, i32> {
        self.event(Event::Died { rank: 1, signal: Some(signal) });
        let outcome = self.halted();
        self.ready();
        outcome
    }
}

#[test]
fn the_start_is_forgotten_only_once_there_are_two_checkpoints() {
    let mut story = Story::with_checkpoints(0);
    story.checkpoint();
    assert!(story.take().contains(&Action::KeepOnly(vec![0, 1])));
    story.checkpoint();
    let forget = Action::Order(Order::Keep { epochs: vec![1, 2] });
    assert!(story.take().ends_with(&[
        Action::KeepOnly(vec![1, 2]),
        forget,
        Action::Reply(0, Ok(2))
    ]));
}

#[test]
fn an_epoch_that_was_cut_commits_after_a_death_and_is_restored() {
    let mut story = Story::with_checkpoints(1);
    story.feed(Input::Request(0, Request::Checkpoint));
    let epoch = story.snapshot();
    story.stage(epoch);
    story.event(Event::Died { rank: 0, signal: None });
    assert_eq!((story.machine.state(), story.machine.counters().restarts), (State::Recovering, 1));
    story.save(epoch);
    assert_eq!(story.halted(), Ok(2));
}

#[test]
fn a_repeated_crash_falls_back_then_ends_with_merged_stacks() {
    let mut story = Story::with_checkpoints(2);
    assert_eq!([story.die(SIGSEGV), story.die(SIGSEGV)], [Ok(2), Ok(1)]);
    story.take();
    story.event(Event::Died { rank: 1, signal: Some(SIGSEGV) });
    assert_eq!(story.take(), [Action::Order(Order::Halt { stacks: true })]);
    let stack = |last: &str, ranks| (vec!["main".into(), last.into()], ranks);
    story.feed(Input::Halted(Stacks(vec![stack("wait", vec![4, 0, 3]), stack("solve", vec![1])])));
    assert_eq!(story.halted(), Err(139));
    let stacks = "rank 1:\n    main\n    solve\n  ranks 0,3-4:\n    main\n    wait";
    assert!(story.said()[0].ends_with(stacks));
}

#[test]
fn crashes_that_the_job_gets_past_never_add_up() {
    let mut story = Story::with_checkpoints(0);
    for epoch in 1..30 {
        story.wait(SECOND);
        story.checkpoint();
        assert_eq!(story.die(SIGSEGV), Ok(epoch));
    }
}

#[test]
fn kills_end_the_job_only_after_many_without_progress() {
    let mut story = Story::with_checkpoints(0);
    for epoch in 1..3 {
        story.checkpoint();
        (0..12).for_each(|_| assert_eq!(story.die(SIGKILL), Ok(epoch)));
    }
    assert_eq!(story.die(SIGKILL), Err(137));
}

#[test]
fn max_restarts_bounds_every_kind() {
    let mut story = Story::launched(Some(1));
    story.feed(Input::Lost("a node was lost".into(), Duration::ZERO));
    assert!(story.halted().is_ok());
    assert_eq!(story.die(SIGKILL), Err(137));
}

#[test]
fn a_death_wins_over_the_errors_that_it_causes_but_not_the_reverse() {
    let error = || Event::Exited { rank: 0, code: 3, mpi: MpiUse::Initialised };
    let mut story = Story::with_checkpoints(1);
    story.event(Event::Died { rank: 1, signal: None });
    story.event(error());
    story.event(Event::Aborted { rank: 0, code: 4 });
    assert_eq!(story.halted(), Ok(1));
    story.ready();
    story.event(error());
    assert_eq!(story.die(SIGKILL), Err(3));
}

#[test]
fn a_rank_that_leaves_without_finalising_ends_the_job() {
    let mut story = Story::with_checkpoints(0);
    story.event(Event::Exited { rank: 0, code: 0, mpi: MpiUse::Initialised });
    story.wait(EXIT_GRACE);
    assert_eq!(story.halted(), Err(1));
}

#[test]
fn a_slow_start_is_called_unprotected_once() {
    let mut story = Story::launched(None);
    story.wait(UNPROTECTED_WARNING);
    story.wait(UNPROTECTED_WARNING);
    assert!(matches!(&story.said()[..], [warning] if warning.contains("not protected")));
}

#[test]
fn a_lasting_failure_is_said_once_and_a_passing_one_only_if_it_persists() {
    let mut story = Story::with_checkpoints(1);
    for _ in 0..3 {
        story.feed(Input::Request(0, Request::Stop));
        story.refuse_epoch(false);
        assert!(matches!(
            story.actions.iter().rfind(|it| !matches!(it, Action::Say(_))),
            Some(Action::Reply(0, Err(_)))
        ));
    }
    assert!(matches!(&story.said()[..], [report] if report.contains("rank 1: a GPU")));

    story.checkpoint();
    story.take();
    story.feed(Input::Request(0, Request::Checkpoint));
    for _ in 0..7 {
        story.refuse_epoch(true);
        assert!(story.said().is_empty());
        story.wait(4 * SECOND);
    }
    story.refuse_epoch(true);
    assert_eq!(story.said().len(), 1);
}

#[test]
fn room_is_made_from_the_older_checkpoint_but_never_the_last() {
    let short = |missing| {
        Input::Reserved(Err(Shortage {
            problem: Problem::new("full"),
            missing_bytes: Some(missing),
        }))
    };
    let mut story = Story::with_checkpoints(2);
    let mut attempt = |missing: &[u64]| {
        story.feed(Input::Request(0, Request::Checkpoint));
        story.answer(Answer::Prepared { image_bytes: 200 });
        missing.iter().for_each(|&bytes| story.feed(short(bytes)));
        story.take().into_iter().filter(|it| matches!(it, Action::KeepOnly(_))).collect::<Vec<_>>()
    };
    assert_eq!(attempt(&[201]), []);
    assert_eq!(attempt(&[200, 1]), [Action::KeepOnly(vec![2])]);
    story.feed(Input::SpaceLow);
    assert_eq!(story.take(), []);
}

#[test]
fn damage_falls_back_until_nothing_is_left_and_deletes_nothing() {
    let mut story = Story::with_checkpoints(2);
    story.feed(Input::Lost("a node was lost".into(), Duration::ZERO));
    assert!(story.halted().is_ok());
    for (epoch, outcome) in [(2, Ok(1)), (1, Err(1))] {
        story.event(Event::Unusable { epoch, problem: Problem::new("cut off"), damaged: true });
        assert_eq!(story.halted(), outcome);
    }
    assert!(!story.take().iter().any(|action| matches!(action, Action::KeepOnly(_))));
}

#[test]
fn sigterm_stops_with_a_checkpoint_or_in_bounded_time_without() {
    let mut story = Story::with_checkpoints(0);
    story.feed(Input::Terminate(SIGTERM));
    let epoch = story.snapshot();
    assert_eq!(story.take().pop(), Some(Action::Order(Order::Snapshot { epoch, hold: true })));
    story.stage(epoch);
    story.save(epoch);
    assert_eq!(story.halted(), Err(75));

    let mut story = Story::with_checkpoints(0);
    story.feed(Input::Terminate(SIGTERM));
    story.wait(terminating::TERMINATE_LIMIT);
    story.wait(FINAL_HALT_LIMIT);
    assert_eq!(story.take().pop(), Some(Action::KillAgents));
    assert_eq!(story.halted(), Err(-SIGTERM));
}

#[test]
fn the_newest_drained_checkpoint_outlasts_newer_local_ones_and_a_stop_waits_for_its_own() {
    let mut story = Story::planned(Every::Never, None, true);
    let drained = |epoch| Answer::Drained { epoch, problem: None };
    let kept = |story: &Story| story.machine.kept.iter().map(|it| it.epoch).collect::<Vec<_>>();
    story.ready();
    story.checkpoint();
    story.answer(drained(1));
    (2..=5).for_each(|_| story.checkpoint());
    assert_eq!(kept(&story), [1, 2, 4, 5]);
    (0..3).for_each(|_| story.feed(Input::SpaceLow));
    assert_eq!(kept(&story), [1, 2, 5]);

    story.feed(Input::Request(1, Request::Stop));
    let epoch = story.snapshot();
    story.stage(epoch);
    story.save(epoch);
    story.answer(drained(2));
    assert_eq!(story.take().pop(), Some(Action::Order(Order::Drain { epoch })));
    story.answer(drained(epoch));
    assert_eq!(story.halted(), Err(75));
}

#[test]
fn a_move_is_no_restart_and_is_answered_once_the_job_computes_again() {
    let mut story = Story::with_checkpoints(0);
    story.feed(Input::Request(7, Request::Move { from: "n2".into() }));
    let epoch = story.snapshot();
    story.stage(epoch);
    story.save(epoch);
    assert_eq!(story.halted(), Ok(epoch));
    assert!(matches!(&story.take()[..], [.., Action::Leave(7, host), _] if host == "n2"));
    story.ready();
    assert_eq!(story.take().pop(), Some(Action::Reply(7, Ok(epoch))));
    assert_eq!(story.machine.counters().restarts, 0);
}

#[test]
fn the_stop_before_a_time_limit_begins_as_early_as_the_measured_cost_demands() {
    let stop_begins = |cost: u32| {
        let mut story = Story::planned(Every::Fixed(86_400 * SECOND), None, false);
        story.feed(Input::EndsAt(3600 * SECOND));
        story.ready();
        story.wait(story.machine.deadline().unwrap());
        assert!(!story.machine.is_terminating(), "a first checkpoint measures the cost");
        let epoch = story.snapshot();
        story.wait(cost * SECOND);
        story.stage(epoch);
        story.save(epoch);
        story.wait(story.machine.deadline().unwrap() - story.now);
        assert!(story.machine.is_terminating());
        story.now.as_secs()
    };
    assert_eq!([stop_begins(1), stop_begins(200)], [3587, 2990]);
}

#[test]
fn downtime_counts_from_a_lost_nodes_last_heartbeat() {
    let mut story = Story::with_checkpoints(1);
    story.wait(20 * SECOND);
    story.feed(Input::Lost("a node was lost".into(), 5 * SECOND));
    story.wait(2 * SECOND);
    assert_eq!(story.halted(), Ok(1));
    story.ready();
    let cause = "a node was lost".into();
    let recovery = Recovery { cause, epoch: 1, downtime: 7 * SECOND, lost: 15 * SECOND };
    assert!(story.take().contains(&Action::Recovered(recovery)));
}
