//! The fleet's side of a launch and of `belay move`.

use belay_control::seating::{Seat, Seating};
use belay_control::{Epoch, NodeId, Problem};
use belay_hosts::{Move, Stranded, names};

use super::record::HostsRecord;
use super::{Fleet, Node};

impl Fleet {
    /// For a launch from `epoch`: ranks stay where they were, unless that node is gone or is to be
    /// left. Also gives what the user should be told.
    pub fn seat(&mut self, epoch: Epoch) -> Result<(Seating, Vec<String>), Problem> {
        let needs = self.plan.needs().clone();
        let moves = self.plan.mend(epoch == 0).map_err(|stranded| explain(&stranded))?;
        if !self.is_recorded || needs != *self.plan.needs() {
            HostsRecord::write(&self.job, &self.roster, self.plan.needs())?;
            self.is_recorded = true;
        }
        let mut notices = std::mem::take(&mut self.notices);
        notices.extend(self.describe(&moves));
        let seat = |(node, Node { host, place, .. }): (NodeId, &Node)| Seat {
            node,
            host: host.clone(),
            ranks: self.plan.ranks(*place),
        };
        let seats = self.present().map(seat).filter(|seat| !seat.ranks.is_empty()).collect();
        Ok((Seating { seats }, notices))
    }

    /// One line for each node that ranks have left.
    fn describe(&self, moves: &[Move]) -> Vec<String> {
        let host = |place| {
            self.nodes.values().find(|node| node.place == place).map_or("", |node| &node.host)
        };
        let line = |moves: &[Move]| {
            let count: usize = moves.iter().map(|it| it.ranks.len()).sum();
            let ranks =
                if count == 1 { "1 rank moves".into() } else { format!("{count} ranks move") };
            let hosts: Vec<_> = moves.iter().map(|it| host(it.to)).collect();
            format!("{ranks} from {} to {}", host(moves[0].from), super::muster::list(&hosts))
        };
        moves.chunk_by(|one, next| one.from == next.from).map(line).collect()
    }

    /// Checks that the job could do without this host, and names its nodes. Changes nothing.
    pub fn can_leave(&self, host: &str) -> Result<Vec<NodeId>, Problem> {
        let is_exact = self.present().any(|(_, node)| node.host == host);
        let is_meant = |name: &str| if is_exact { name == host } else { names::same(name, host) };
        let leaving: Vec<_> = self.present().filter(|(_, node)| is_meant(&node.host)).collect();
        if leaving.is_empty() {
            let hosts: Vec<_> = self.present().map(|(_, node)| node.host.as_str()).collect();
            return Err(Problem::new(format!("the job does not run on {host}"))
                .hint(format!("its hosts are {}", super::muster::list(&hosts))));
        }
        let mut plan = self.plan.clone();
        leaving.iter().for_each(|(_, node)| plan.remove(node.place));
        plan.mend(false).map_err(|stranded| {
            let why = explain(&stranded).cause;
            Problem::new(format!("the job has nowhere to go from {host}: {why}"))
                .hint("use `belay stop`, and then `belay resume` with other hosts")
        })?;
        Ok(leaving.into_iter().map(|(id, _)| id).collect())
    }

    /// These nodes are never seated again, and their host is not started again.
    pub fn leave(&mut self, nodes: &[NodeId]) {
        for Node { host, place, .. } in nodes.iter().filter_map(|id| self.nodes.get(id)) {
            self.plan.remove(*place);
            self.roster.strike_off(host);
            self.searches.retain(|_, (_, former)| self.nodes[former].host != *host);
        }
        self.is_recorded = HostsRecord::write(&self.job, &self.roster, self.plan.needs()).is_ok();
    }
}

fn explain(Stranded { rank, missing, group }: &Stranded) -> Problem {
    if let Some(count) = group {
        return Problem::new(format!(
            "the {count} ranks that started with rank {rank} share memory, and no host takes that many"
        ))
        .hint(format!("go on with `belay resume` and a host whose max_slots is {count} or more"));
    }
    if missing.is_empty() {
        return Problem::new("no host is left").hint("go on with `belay resume` and other hosts");
    }
    Problem::new(format!(
        "no host has every instruction set that rank {rank} started with: the best lacks {}",
        missing.join(", ")
    ))
    .hint("go on with `belay resume` on processors like the first, or start over with --fresh")
}
