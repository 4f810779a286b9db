//! Connections that fill up, cut their bytes anywhere and break, and the switchboards behind them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Dice;
use super::machine::View;
use super::world::{Event, World};
use crate::{Engine, Epoch, Layout, Peer};

const MOST_BREAKS: usize = 12;

/// One incarnation's.
pub struct Network {
    node_of: Vec<usize>,
    buffer_bytes: usize,
    break_odds: usize,
    breaks: usize,
    /// In the order of their editions.
    connections: Vec<Connection>,
    /// By rank and peer, the latest connection that the rank has had, and whether it still has it.
    held: BTreeMap<(Peer, Peer), (usize, bool)>,
    calls: BTreeSet<(Peer, Peer)>,
    lines: Vec<VecDeque<(Peer, Answer)>>,
}

enum Answer {
    Connected(usize),
    Departed(Epoch),
}

/// Each array has an entry for the lower rank, and one for the higher.
#[derive(Default)]
struct Connection {
    unread: [VecDeque<u8>; 2],
    ending: [Option<Ending>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    ByPeer,
    Here,
    /// The rank finds out only by writing.
    Silent,
}

fn side(rank: Peer, peer: Peer) -> usize {
    usize::from(rank > peer)
}

impl Network {
    pub fn new(dice: &mut Dice, ranks: usize) -> Self {
        let nodes = dice.pick(&[1, 2, 8]);
        Self {
            node_of: (0..ranks).map(|_| dice.below(nodes)).collect(),
            buffer_bytes: dice.pick(&[100, 700, 100_000]),
            break_odds: dice.pick(&[10, 60, 100_000]),
            breaks: 0,
            connections: Vec::new(),
            held: BTreeMap::new(),
            calls: BTreeSet::new(),
            lines: (0..ranks).map(|_| VecDeque::new()).collect(),
        }
    }

    pub fn separates(&self, rank: Peer, peer: Peer) -> bool {
        self.node_of[rank] != self.node_of[peer]
    }

    pub fn dial(&mut self, rank: Peer, peer: Peer) {
        self.calls.insert((rank, peer));
    }

    fn connection(&mut self, rank: Peer, peer: Peer) -> Option<&mut Connection> {
        let &(edition, is_open) = self.held.get(&(rank, peer))?;
        is_open.then(|| &mut self.connections[edition])
    }

    pub fn write(&mut self, rank: Peer, peer: Peer, bytes: &[u8]) -> usize {
        let buffer_bytes = self.buffer_bytes;
        let Some(connection) = self.connection(rank, peer) else { return 0 };
        let (ending, unread) =
            (&mut connection.ending[side(rank, peer)], &mut connection.unread[side(peer, rank)]);
        let count = bytes.len().min(buffer_bytes - unread.len());
        match ending {
            None => unread.extend(&bytes[..count]),
            Some(Ending::Silent) => *ending = Some(Ending::ByPeer),
            Some(_) => {}
        }
        count
    }

    pub fn read(&mut self, rank: Peer, peer: Peer, most: usize) -> Vec<u8> {
        let Some(connection) = self.connection(rank, peer) else { return Vec::new() };
        let unread = &mut connection.unread[side(rank, peer)];
        unread.drain(..most.min(unread.len())).collect()
    }

    fn close(&mut self, edition: usize, rank: Peer, peer: Peer) {
        self.connections[edition].ending[side(peer, rank)].get_or_insert(Ending::ByPeer);
    }

    fn hang_up(&mut self, rank: Peer, peer: Peer) {
        if let Some((edition, is_open @ true)) = self.held.get_mut(&(rank, peer)) {
            *is_open = false;
            let edition = *edition;
            self.close(edition, rank, peer);
        }
    }
}

impl World {
    /// Answers a call, breaks a connection, and closes those of ranks that have gone.
    pub fn tend_network(&mut self) {
        let ranks = self.network.lines.len();
        let (rank, peer) = (self.dice.below(ranks), self.dice.below(ranks));
        if self.is_gone(rank) {
            self.network.hang_up(rank, peer);
            while let Some((peer, answer)) = self.network.lines[rank].pop_front() {
                if let Answer::Connected(edition) = answer {
                    self.network.close(edition, rank, peer);
                }
            }
        } else if self.network.calls.remove(&(rank, peer)) {
            self.put_through(rank, peer);
        }
        let network = &mut self.network;
        if network.breaks < MOST_BREAKS
            && self.dice.one_in(network.break_odds)
            && let Some(connection) = network.connection(rank, peer)
        {
            let has_lost = connection.unread.iter().any(|bytes| !bytes.is_empty());
            for unread in &mut connection.unread {
                unread.truncate(self.dice.below(unread.len() + 1));
            }
            connection.ending[side(rank, peer)].get_or_insert(Ending::Here);
            let far_ending = self.dice.pick(&[Ending::ByPeer, Ending::Silent]);
            connection.ending[side(peer, rank)].get_or_insert(far_ending);
            network.breaks += 1;
            if has_lost {
                self.note(Event::BreakLostBytes);
            }
        }
    }

    fn put_through(&mut self, rank: Peer, peer: Peer) {
        if self.is_gone(peer) {
            let state = peer * Layout::new(self.plan.geometry).segment_bytes() + Layout::STATE;
            let state = u64::from_ne_bytes(self.shared[state..][..8].try_into().unwrap());
            if let Some(epoch) = Layout::closed_in(state) {
                self.note(Event::CalledDepartedRank);
                self.network.lines[rank].push_back((peer, Answer::Departed(epoch)));
            }
            return;
        }
        if self.network.calls.contains(&(peer, rank)) {
            self.note(Event::CallsCrossed);
            // Its agent leaves a call out if the rank has been given a later connection.
            if self.dice.one_in(2) {
                self.network.calls.remove(&(peer, rank));
            }
        }
        let Network { connections, lines, .. } = &mut self.network;
        lines[rank].push_back((peer, Answer::Connected(connections.len())));
        lines[peer].push_back((rank, Answer::Connected(connections.len())));
        connections.push(Connection::default());
    }
}

/// What the provider does with its sockets in a poll.
pub fn read_in(view: &mut View<'_>, engine: &mut Engine<usize>) {
    for peer in 0..view.world.network.lines.len() {
        if view.world.network.connection(view.rank, peer).is_some() {
            engine.absorb(view, peer);
        }
    }
    if view.world.dice.one_in(2) {
        engine.acknowledge();
    }
}

/// What it does after any call, and what its courier does at any time.
pub fn write_out(view: &mut View<'_>, engine: &mut Engine<usize>) {
    let rank = view.rank;
    while let Some((peer, answer)) = view.world.network.lines[rank].pop_front() {
        match answer {
            Answer::Departed(epoch) => engine.departed(peer, epoch),
            Answer::Connected(edition) => {
                view.world.network.hang_up(rank, peer);
                view.world.network.held.insert((rank, peer), (edition, true));
                engine.connected(peer);
            }
        }
    }
    for peer in 0..view.world.network.lines.len() {
        let ending =
            view.world.network.connection(rank, peer).map(|it| it.ending[side(rank, peer)]);
        if let Some(Some(ending @ (Ending::ByPeer | Ending::Here))) = ending
            && view.world.dice.one_in(3)
        {
            view.world.network.hang_up(rank, peer);
            engine.disconnected(view, peer, ending == Ending::ByPeer);
        }
    }
    engine.transmit(view);
}
