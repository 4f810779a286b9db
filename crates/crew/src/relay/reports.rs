//! What the agent and the children say, merged and passed up.

use std::mem;
use std::sync::Arc;

use belay_control::node::{Event, Order};

use super::{AgentState, Phase, Relay};
use crate::answer::Answer;
use crate::messages::{Line, Report};
use crate::tally::Tally;

impl Relay {
    pub(super) fn on_event(&mut self, event: Event) {
        match (event, &mut self.tally) {
            (Event::Halted, _) => self.agent = AgentState::Present,
            (Event::Stack { rank, frames }, _) => self.note_stack(frames, vec![rank]),
            (event, Some(tally)) => {
                tally.note(event);
                self.pass_on_tally();
            }
            (_, None) => {}
        }
    }

    pub(super) fn on_agent_gone(&mut self) {
        self.agent = AgentState::Absent;
        if self.tally.is_some() && matches!(self.phase, Phase::Working) {
            self.pass_on(Report::AgentLost(self.node));
        }
    }

    pub(super) fn pass_on_tally(&mut self) {
        for report in self.tally.as_mut().map(Tally::take_reports).unwrap_or_default() {
            self.pass_on(report);
        }
    }

    pub(super) fn on_report(&mut self, line: Line, report: Report) {
        match report {
            Report::Halted { serial, stacks } => self.on_child_halted(line, serial, stacks),
            Report::NodeLost(loss) => {
                self.forget_member(line, loss.node);
                self.report_loss(loss);
            }
            report => self.pass_on(report),
        }
    }

    pub(super) fn pass_on(&mut self, report: Report) {
        match report {
            _ if self.is_spoilt => {}
            Report::Answer(answer) => {
                if let Some(whole) = self.merger.add(answer) {
                    self.on_whole_answer(whole);
                }
            }
            Report::Processes(changes) => {
                self.processes.extend(changes);
                if self.is_root() {
                    self.flush_processes();
                }
            }
            Report::Event(event) => {
                let text =
                    if let Event::Notice(it) = &event { it.cause.clone() } else { String::new() };
                let is_wish = matches!(event, Event::WantInput { .. });
                if is_wish || self.bad_news.insert((mem::discriminant(&event), text)) {
                    self.report(Report::Event(event));
                }
            }
            report => self.report(report),
        }
    }

    fn on_whole_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Gathered { topic, mut parts } if self.is_root() => {
                parts.sort_unstable_by_key(|&(node, _)| node);
                self.on_order(Arc::new(Order::Gathered { topic, parts }));
            }
            Answer::Ready => {
                self.flush_processes();
                self.report(Report::Answer(answer));
            }
            answer => self.report(Report::Answer(answer)),
        }
    }

    pub(super) fn flush_processes(&mut self) {
        if !self.processes.is_empty() {
            let changes = mem::take(&mut self.processes);
            self.report(Report::Processes(changes));
        }
    }
}
