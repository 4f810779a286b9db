//! The driver's dealings with the tree of node controllers.

use std::collections::BTreeMap;
use std::time::Duration;

use belay_control::node::{Event, Launch, Order};
use belay_control::seating::Seating;
use belay_control::{Epoch, NodeId, Problem, Rank};
use belay_crew::{Answer, Loss, News, Report};

use super::Driver;
use crate::directory::records::RankStatus;
use crate::machine::{Input, Stacks};

/// What is known of the ranks in the latest launch.
#[derive(Default)]
pub struct Ranks {
    seating: Seating,
    pids: BTreeMap<Rank, i32>,
    /// For each rank, the epoch at whose snapshot its output was last marked.
    marked: Vec<Epoch>,
    /// Two nodes that could not reach each other, and how that showed.
    rift: Option<([NodeId; 2], Problem)>,
}

impl Ranks {
    /// Those that have a process, or with `all` every one.
    pub fn statuses(&self, all: bool) -> Vec<RankStatus> {
        let seats = self.seating.seats.iter();
        let mut statuses: Vec<_> = seats
            .flat_map(|seat| seat.ranks.iter().map(move |&rank| (rank, &seat.host)))
            .map(|(rank, host)| (rank, host, self.pids.get(&rank).copied()))
            .filter(|(.., pid)| all || pid.is_some())
            .map(|(rank, host, pid)| RankStatus { rank, pid, host: host.clone() })
            .collect();
        statuses.sort_unstable_by_key(|status| status.rank);
        statuses
    }
}

impl Driver {
    pub(super) fn launch(&mut self, incarnation: u32, from: Epoch, exited: Vec<Rank>) {
        let (seating, notices) = match self.close_rift().and_then(|()| self.parts.fleet.seat(from))
        {
            Ok(outcome) => outcome,
            Err(problem) => return self.fail(problem),
        };
        notices.iter().for_each(|notice| self.say(notice));
        if let Some(Err(problem)) = self.parts.step.as_mut().map(|it| it.before_rollback(from)) {
            return self.fail(problem);
        }
        self.parts.output.rewind(self.parts.store.output_at(from));
        self.parts.spool.want(None);
        let marked = vec![0; seating.rank_count() as usize];
        self.ranks = Ranks { seating: seating.clone(), marked, ..Ranks::default() };
        self.crew.order(Order::Launch(Launch { incarnation, from, exited, seating }));
    }

    /// Only between a halt and a launch.
    pub(super) fn leave(&mut self, host: &str) -> Result<(), Problem> {
        let nodes = self.parts.fleet.can_leave(host)?;
        self.say(&format!("leaving {host}"));
        self.parts.fleet.leave(&nodes);
        nodes.into_iter().for_each(|node| self.crew.release(node));
        Ok(())
    }

    /// Leaves one of two nodes that cannot reach each other, unless one has gone meanwhile.
    fn close_rift(&mut self) -> Result<(), Problem> {
        let Some((nodes, problem)) = self.ranks.rift.take() else { return Ok(()) };
        let members = self.parts.fleet.members();
        if !nodes.iter().all(|&node| members.iter().any(|member| member.node == node)) {
            return Ok(());
        }
        self.rifts.blame(nodes).and_then(|node| self.leave(&self.host(node)).ok()).ok_or(problem)
    }

    pub(super) fn on_news(&mut self, news: News) {
        match news {
            News::Report(report) => self.on_report(report),
            News::AgentStarted(pid) => self.parts.lock.share_with_agent(pid),
            News::Dismissed => {}
        }
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Output { rank, stream, bytes, after } => {
                self.mark_output(rank, after);
                self.parts.output.add(rank, stream, &bytes);
            }
            Report::Processes(changes) => {
                for (rank, pid) in changes {
                    match pid {
                        Some(pid) => self.ranks.pids.insert(rank, pid),
                        None => self.ranks.pids.remove(&rank),
                    };
                }
                self.status_is_stale = true;
            }
            Report::Answer(answer) => {
                if let Answer::Staged { epoch, .. } = answer {
                    (0..self.parts.job.ranks).for_each(|rank| self.mark_output(rank, epoch));
                }
                self.feed(Input::Answer(answer));
            }
            Report::Halted { stacks, .. } => {
                self.ranks.pids.clear();
                self.feed(Input::Halted(Stacks(stacks)));
            }
            Report::Event(Event::WantInput { offset }) => self.parts.spool.want(Some(offset)),
            Report::Event(Event::Unreachable { nodes, problem }) => {
                self.say(&problem.to_string());
                self.ranks.rift = Some((nodes, problem));
                let [caller, called] = nodes.map(|node| self.host(node));
                self.feed(Input::Lost(format!("{caller} cannot reach {called}"), Duration::ZERO));
            }
            Report::Event(event) => self.feed(Input::Event(event)),
            Report::AgentLost(node) => {
                let is_alone = self.parts.fleet.members().is_empty();
                let place =
                    if is_alone { String::new() } else { format!(" on {}", self.host(node)) };
                self.feed(Input::Lost(format!("the agent{place} was lost"), Duration::ZERO));
            }
            Report::CutOff(node) => {
                let cause =
                    format!("{} was cut off for a while, and ended its ranks", self.host(node));
                self.feed(Input::Lost(cause, Duration::ZERO));
            }
            Report::NodeLost(Loss { node, why, silent_for, fenced_in }) => {
                let host = self.host(node);
                self.parts.fleet.lose(node);
                self.say(&format!("lost {host}: {why}"));
                if let Some(watch) = &self.parts.watch
                    && why != belay_crew::CONTROLLER_GONE
                {
                    watch.lose(host.clone(), self.parts.fleet.members().len() <= 1);
                }
                if fenced_in.is_some() || self.ranks.seating.of_node(node).is_some() {
                    self.feed(Input::Lost(format!("node {host} was lost"), silent_for));
                }
            }
        }
    }

    fn host(&self, node: NodeId) -> String {
        self.parts.fleet.host(node)
    }

    /// Whatever the rank has printed so far came before its snapshot of this epoch, if that is news.
    fn mark_output(&mut self, rank: Rank, epoch: Epoch) {
        let marked = &mut self.ranks.marked[rank as usize];
        if *marked < epoch {
            *marked = epoch;
            self.parts.output.mark(rank);
        }
    }
}
