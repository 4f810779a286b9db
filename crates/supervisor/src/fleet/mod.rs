//! The job's hosts: starts a node controller on each, and decides which ranks sit where.

mod call;
mod habits;
mod muster;
mod node;
mod record;
mod returning;
mod roster;
mod rsh;
mod seating;
mod site;
mod sizing;
mod speeds;
mod srun;
mod survey;
mod wire;
mod work;

use std::collections::BTreeMap;
use std::time::Duration;

use belay_control::node::Job;
use belay_control::system::host_name;
use belay_control::{NodeId, Problem, processor};
use belay_crew::Member;
use belay_hosts::{Place, Plan};
use belay_net::Address;

use self::call::{Audience, Call};
use self::muster::{Muster, Summons};
pub use self::node::serve_node;
use self::record::HostsRecord;
use self::returning::Search;
pub use self::roster::Placing;
use self::roster::{Roster, Source};
pub use self::site::working_site;
use self::sizing::{Measures, Sizing};
pub use self::speeds::{NodeSpeed, Speeds, measure_speeds};
pub use self::srun::command as srun;
pub use self::survey::survey;
pub use self::work::is_probe;
use crate::directory::LOG;
use crate::driver::Inbox;

/// For `ssh` and `srun` to end after their nodes.
const PARTING_LIMIT: Duration = Duration::from_secs(2);
/// `srun` would wait for a dead node for as long as Slurm does.
const PARTING_LIMIT_AFTER_LOSS: Duration = Duration::from_millis(200);

pub struct Fleet {
    job: Job,
    roster: Roster,
    audience: Audience,
    nodes: BTreeMap<NodeId, Node>,
    next_node: NodeId,
    plan: Plan,
    /// The one `srun` of all nodes.
    step: Option<Call>,
    /// By the number that the host would return with, each with the node that it was.
    searches: BTreeMap<NodeId, (Search, NodeId)>,
    /// For the next seating to pass on.
    notices: Vec<String>,
    is_recorded: bool,
}

struct Node {
    host: String,
    /// In the plan.
    place: usize,
    /// None for the supervisor's own controller, and for a host that never answered.
    address: Option<Address>,
    /// Its own `ssh`.
    call: Option<Call>,
    /// How often its host has been lost.
    losses: u32,
}

impl Fleet {
    /// Returns once every host has answered and passed its checks. `job.ranks` is not used.
    /// A host that was lost and has been started again is posted as `Message::NodeReturned`.
    pub fn start(
        placing: &Placing,
        ranks: Option<u32>,
        job: &Job,
        inbox: Inbox,
    ) -> Result<Self, Problem> {
        let (earlier, needs) = HostsRecord::read(job).map(|it| (it.roster, it.needs)).unzip();
        let roster = Roster::choose(placing, earlier.as_ref())?;
        work::remove_probes(&job.directory);
        let log = job.directory.join(LOG);
        let mut fleet = Self {
            job: job.clone(),
            roster,
            audience: Audience { inbox, log, knows_of_termination: Default::default() },
            nodes: BTreeMap::new(),
            next_node: 0,
            plan: Plan::new(Vec::new(), &[], Default::default()),
            step: None,
            searches: BTreeMap::new(),
            notices: Vec::new(),
            is_recorded: false,
        };
        if fleet.roster.source == Source::ThisMachine && earlier.is_some_and(|it| it.is_allocated())
        {
            let own = host_name();
            fleet.notices.push(format!("this is outside an allocation, so all ranks run on {own}"));
        }
        let (places, sizing) = match fleet.roster.is_this_machine() {
            true => fleet.stay_home(ranks)?,
            false => fleet.muster(ranks)?,
        };
        fleet.job.ranks = sizing.ranks;
        fleet.plan = Plan::new(places, &sizing.shares, needs.unwrap_or_default());
        if job.shared_windows {
            fleet.plan.keep_together();
        }
        if !fleet.roster.is_this_machine() {
            let absent = fleet.nodes.iter().filter(|(_, node)| node.address.is_none());
            Vec::from_iter(absent.map(|(&id, _)| id)).into_iter().for_each(|id| fleet.lose(id));
        }
        Ok(fleet)
    }

    fn stay_home(&mut self, ranks: Option<u32>) -> Result<(Vec<Place>, Sizing), Problem> {
        let hosts = &self.roster.list.hosts;
        let own = Measures { cores: belay_measure::usable_cores(), speed: None };
        let mut sizing = sizing::size(&self.roster, &vec![Some(own); hosts.len()], ranks)?;
        sizing.shares = vec![sizing.ranks];
        let place = Place::new(sizing.capacities[0], processor::instruction_sets());
        self.enrol(host_name(), None, None);
        Ok((vec![place], sizing))
    }

    fn muster(&mut self, ranks: Option<u32>) -> Result<(Vec<Place>, Sizing), Problem> {
        let (summons, _probe) = Summons::for_job(&self.job)?;
        let mut muster = Muster::call(&self.roster, &summons);
        self.notices.extend(muster.check(&self.roster)?);
        let speeds = sizing::goes_by_speed(&self.roster).then(|| muster.measure());
        let measures = muster.hosts.iter().enumerate().map(|(index, host)| {
            let speed = speeds.as_ref().and_then(|speeds| speeds[index]);
            Some(Measures { cores: host.as_ref().ok()?.greeting.cores, speed })
        });
        let sizing = sizing::size(&self.roster, &Vec::from_iter(measures), ranks)?;
        if speeds.is_some() && sizing.capacities.iter().any(|it| *it != sizing.capacities[0]) {
            self.notices.push(format!("placed by speed: {}", sizing.describe(&self.roster)));
        }

        muster.calls.iter().for_each(|call| call.serve(&self.audience));
        let mut calls: Vec<_> = muster.calls.drain(..).map(Some).collect();
        self.step = calls.first_mut().filter(|_| self.roster.uses_srun).and_then(Option::take);
        let mut places = Vec::new();
        for (index, attendee) in muster.hosts.drain(..).map(Result::ok).enumerate() {
            let call = attendee.as_ref().and_then(|it| calls[it.call].take());
            let (address, sets) =
                attendee.map(|it| (it.greeting.address, it.greeting.instruction_sets)).unzip();
            self.enrol(self.roster.list.hosts[index].name.clone(), address.flatten(), call);
            places.push(Place::new(sizing.capacities[index], sets.unwrap_or_default()));
        }
        Ok((places, sizing))
    }

    fn enrol(&mut self, host: String, address: Option<Address>, call: Option<Call>) {
        let node = Node { host, place: self.nodes.len(), address, call, losses: 0 };
        self.nodes.insert(self.next_node, node);
        self.next_node += 1;
    }

    pub fn ranks(&self) -> u32 {
        self.job.ranks
    }

    /// Working nodes first, then spares in the order in which they would be used. None if the job
    /// runs on this machine alone, as node 0, under a controller inside the supervisor.
    pub fn members(&self) -> Vec<Member> {
        let mut present: Vec<_> = self.present().collect();
        present.sort_by_key(|(_, node)| (self.plan.is_spare(node.place), node.place));
        let member = |(node, Node { host, address, .. }): (NodeId, &Node)| {
            Some(Member { node, host: host.clone(), address: address.clone()? })
        };
        present.into_iter().filter_map(member).collect()
    }

    fn present(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        let nodes = self.nodes.iter().map(|(&id, node)| (id, node));
        nodes.filter(|(_, node)| !self.plan.is_gone(node.place))
    }

    pub fn host(&self, node: NodeId) -> String {
        self.nodes.get(&node).map_or_else(|| format!("node {node}"), |node| node.host.clone())
    }

    /// Unless it is Slurm's, its host is then tried again in the background.
    pub fn lose(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.call = None;
        if self.plan.is_gone(node.place) {
            return;
        }
        self.plan.remove(node.place);
        node.losses += 1;
        let mut roster = self.roster.clone();
        roster.list.hosts.retain(|host| host.name == node.host);
        if !roster.uses_srun && !roster.list.hosts.is_empty() && !self.roster.is_this_machine() {
            let search = Search::start(
                roster,
                self.next_node,
                node.losses,
                self.job.clone(),
                self.audience.inbox.clone(),
            );
            self.searches.insert(self.next_node, (search, id));
            self.next_node += 1;
        }
    }

    /// Makes a spare of the member of a `Message::NodeReturned`.
    pub fn welcome(&mut self, member: &Member) {
        let Some((search, former)) = self.searches.remove(&member.node) else { return };
        let Some((call, instruction_sets)) = search.found() else { return };
        call.serve(&self.audience);
        let Node { place, losses, .. } = self.nodes[&former];
        self.plan.add(Place::new(self.plan.capacity(place), instruction_sets));
        let (host, address) = (member.host.clone(), Some(member.address.clone()));
        let node = Node { host, place: self.nodes.len(), address, call: Some(call), losses };
        self.nodes.insert(member.node, node);
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.searches.values().for_each(|(search, _)| search.call_off());
        let waits_in_vain = self.step.is_some()
            && self.nodes.values().any(|node| node.losses > 0 && node.address.is_some());
        let calls = self.nodes.values_mut().filter_map(|node| node.call.take());
        let patience = if waits_in_vain { PARTING_LIMIT_AFTER_LOSS } else { PARTING_LIMIT };
        call::hang_up(calls.chain(self.step.take()), patience);
    }
}
