//! A rank that follows the plan, and the checks on what it sees.
//!
//! Whatever a rank sends or writes is marked with a fresh random number, as if the program were not
//! deterministic. So something that survives from an undone past differs from its repetition.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::View;
use super::network;
use super::plan::{Manner, Message, Plan, Step};
use crate::credit::cost;
use crate::safeguard::Safeguard;
use crate::{Completion, Engine, Envelope, Outcome, Port, Receive, Region, Selector, Send};

/// Written over a buffer as soon as the program has it back, which shows up late copies.
pub const REUSED: u8 = 0xee;

type Mark = u64;
pub type Line = (usize, Mark);

#[derive(Clone)]
pub struct Program {
    pub engine: Engine<usize>,
    next_step: usize,
    is_closed: bool,
    pub history: History,
}

/// What a rank remembers having done.
#[derive(Clone, Default)]
pub struct History {
    sent: BTreeMap<usize, Mark>,
    completed_sends: BTreeSet<usize>,
    received: BTreeMap<usize, Mark>,
    lines_written: Vec<Line>,
    lines_read: Vec<Line>,
}

fn contents(mark: Mark, length: usize) -> impl Iterator<Item = u8> {
    (0..length as u64).map(move |index| ((mark + index) * 0x9e37_79b9).to_le_bytes()[3])
}

impl Program {
    pub fn new(view: &View<'_>) -> Self {
        let engine = Engine::new(view, view.rank, view.world.plan.geometry);
        Self { engine, next_step: 0, is_closed: false, history: History::default() }
    }

    /// Makes one call of the engine, and says whether the rank has then exited.
    pub fn advance(&mut self, view: &mut View<'_>) -> bool {
        let plan = view.world.plan.clone();
        let mut has_exited = false;
        match plan.steps[view.rank].get(self.next_step) {
            Some(step) => self.next_step += usize::from(self.attempt(view, &plan, *step)),
            None if !self.is_closed || view.world.dice.one_in(200) => {
                self.is_closed = true;
                self.engine.set_closed(view, true);
            }
            None => {
                self.poll(view);
                has_exited = self.engine.is_settled(view)
                    || !Safeguard::ExitWaitsForAcknowledgements.holds();
            }
        }
        // The provider holds some writes back, but never for long.
        if !view.world.dice.one_in(3) {
            network::write_out(view, &mut self.engine);
        }
        for completion in std::mem::take(&mut view.completions) {
            self.check(view, &plan, completion);
        }
        if has_exited {
            for number in self.history.received.keys() {
                let message = &plan.messages[*number];
                let buffer = view.bytes(message.target, message.room);
                assert!(buffer.iter().all(|byte| *byte == REUSED), "{number} was written late");
            }
        }
        has_exited
    }

    fn poll(&mut self, view: &mut View<'_>) {
        self.engine.progress(view);
        network::read_in(view, &mut self.engine);
        if view.world.dice.one_in(20) {
            self.engine.relieve(view);
        }
        view.world.overwritten[view.rank].clear();
    }

    /// Says whether the step is over.
    fn attempt(&mut self, view: &mut View<'_>, plan: &Plan, step: Step) -> bool {
        let mark = view.world.dice.below(1 << 30) as Mark;
        let is_over = match step {
            Step::Send(number) => self.send(view, plan, number, mark),
            Step::Receive(number) => {
                let message = &plan.messages[number];
                let source = Some(Port { peer: message.from, endpoint: 0 });
                let (tag, ignore) = (message.tag, message.ignore);
                let selector = Selector { endpoint: 0, tagged: true, source, tag, ignore };
                let buffer = Region { address: message.target, length: message.room };
                self.engine.receive(
                    view,
                    Receive { selector, buffer, until_below: None, context: number },
                );
                true
            }
            Step::AwaitSend(number) => self.history.completed_sends.contains(&number),
            Step::AwaitReceive(number) => self.history.received.contains_key(&number),
            Step::AppendLine(number) => {
                // The rank is inside a system call, so its engine stands still meanwhile.
                let is_written = view.world.append_line(view.rank, (number, mark));
                self.history.lines_written.extend(is_written.then_some((number, mark)));
                return is_written;
            }
            Step::AwaitLine(number) => {
                let line = view.world.file.iter().find(|line| line.0 == number);
                self.history.lines_read.extend(line);
                line.is_some()
            }
        };
        if !is_over {
            self.poll(view);
        }
        is_over
    }

    fn send(&mut self, view: &mut View<'_>, plan: &Plan, number: usize, mark: Mark) -> bool {
        let message = &plan.messages[number];
        let buffer = view.bytes_mut(message.source, message.length);
        buffer.iter_mut().zip(contents(mark, message.length)).for_each(|(byte, new)| *byte = new);
        let data = (number as u64) << 32 | mark;
        let envelope = Envelope {
            tagged: true,
            has_data: true,
            tag: message.tag,
            data,
            ..Envelope::default()
        };
        let polls = self.engine.account(message.to).credit < cost(message.length);
        let is_sent = self.hand_over(view, message, number, envelope);
        if polls {
            view.world.overwritten[view.rank].clear();
        }
        self.history.sent.extend(is_sent.then_some((number, mark)));
        is_sent
    }

    fn hand_over(
        &mut self,
        view: &mut View<'_>,
        message: &Message,
        number: usize,
        envelope: Envelope,
    ) -> bool {
        let payload = Region { address: message.source, length: message.length };
        if message.manner != Manner::Injected {
            let confirmed = message.manner == Manner::Confirmed;
            self.engine
                .send(view, Send { to: message.to, envelope, payload, confirmed, context: number });
        } else if self.engine.inject(view, message.to, envelope, payload).is_ok() {
            view.completions.push(Completion { context: number, outcome: Outcome::Sent });
        } else {
            return false;
        }
        true
    }

    fn check(&mut self, view: &mut View<'_>, plan: &Plan, completion: Completion<usize>) {
        let number = completion.context;
        let message = &plan.messages[number];
        let Outcome::Received { envelope, stored, overflow, last } = completion.outcome else {
            assert_eq!(completion.outcome, Outcome::Sent);
            assert!(self.history.completed_sends.insert(number), "{number} completed twice");
            return view.bytes_mut(message.source, message.length).fill(REUSED);
        };
        let mark = envelope.data & u64::from(u32::MAX);
        assert_eq!(envelope.data >> 32, number as u64, "a message is out of order");
        assert!(self.history.received.insert(number, mark).is_none(), "{number} arrived twice");
        let length = message.length.min(message.room);
        assert_eq!(stored, Region { address: message.target, length });
        assert_eq!((envelope.tag, overflow, last), (message.tag, message.length - length, true));
        let buffer = view.bytes_mut(message.target, message.room);
        assert!(
            contents(mark, length).eq(buffer[..length].iter().copied()),
            "{number} has wrong bytes"
        );
        buffer.fill(REUSED);
    }
}

/// Checks that the ranks' memories and the file all tell of one and the same run.
pub fn check_consistent(plan: &Plan, histories: &[&History], file: &[Line]) {
    for (number, message) in plan.messages.iter().enumerate() {
        let sent =
            histories[message.from].sent.get(&number).filter(|_| message.manner != Manner::Stray);
        let received = histories[message.to].received.get(&number);
        assert!(sent == received, "what arrived as {number} was never sent");
    }
    let mut written: Vec<_> =
        histories.iter().flat_map(|history| history.lines_written.clone()).collect();
    let mut found = file.to_vec();
    written.sort_unstable();
    found.sort_unstable();
    assert!(found == written, "the file is wrong: it has {found:?}, not {written:?}");
    for line in histories.iter().flat_map(|history| &history.lines_read) {
        assert!(file.contains(line), "line {} was read but never written", line.0);
    }
}
