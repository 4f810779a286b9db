//! Starts an incarnation: the nodes meet, and each takes up the ranks of its seat.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use belay_control::cores::{self, Core};
use belay_control::node::Launch;
use belay_control::seating::Seating;
use belay_control::{Epoch, NodeId, Rank};
use belay_pmi::{Exchange, Exchanged, Layout, Membership};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::binding::{self, Pool};
use crate::environment::{self, Place};
use crate::node::Node;
use crate::storage::Offer;

impl Node<'_> {
    pub fn launch(&mut self, Launch { incarnation: number, from, exited, seating }: Launch) {
        let mut ranks = seating.of_node(self.id).map_or(Vec::new(), |seat| seat.ranks.clone());
        let membership = self.membership(number, &ranks, &seating);
        self.services.begin(membership);
        ranks.retain(|rank| !exited.contains(rank));
        self.checkpoints.areas.keep_only(&ranks);
        match self.new_incarnation(number, exited, seating) {
            Ok(incarnation) => self.incarnation = Some(incarnation),
            Err(problem) => return self.unusable(from, problem, false),
        }
        environment::make_temporary_directory(&self.job);
        self.choose_link(from, move |node| {
            node.make_offer(from, move |node, offer| node.meet(offer, ranks, from));
        });
    }

    fn meet(&mut self, offer: Option<Offer>, ranks: Vec<Rank>, from: Epoch) {
        let cores = cores::usable();
        self.share("launch".into(), (binding::pool(&cores), offer), move |node, parts| {
            let pools: Vec<_> = parts.iter().map(|(node, (pool, _))| (*node, *pool)).collect();
            let offers = parts.into_iter().filter_map(|(node, (_, offer))| Some((node, offer?)));
            node.place_ranks(&cores, &pools);
            node.take_offers(&offers.collect::<Vec<_>>(), &ranks, from);
            match from {
                0 => node.after_rollback(0, move |node| node.spawn_all(&ranks, 0)),
                _ => node.recover(ranks, from),
            }
        });
    }

    /// A gather in which every node has a part. A node that is alone asks nobody, and one that
    /// has been halted does not go on.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        topic: String,
        part: T,
        next: impl FnOnce(&mut Node<'_>, Vec<(NodeId, T)>) + 'static,
    ) {
        match self.incarnation.as_ref().map(|incarnation| incarnation.seating.seats.len()) {
            None => {}
            Some(1) => next(self, vec![(self.id, part)]),
            Some(_) => self.gather(topic, Some(part), next),
        }
    }

    /// Shares the cores out among the ranks of every node that has these same cores.
    fn place_ranks(&mut self, cores: &[Core], pools: &[(NodeId, Pool)]) {
        let Some(incarnation) = &mut self.incarnation else { return };
        let own = pools.iter().find(|(node, _)| *node == self.id).map(|(_, pool)| pool);
        let neighbours = pools.iter().filter(|(_, pool)| Some(pool) == own);
        let seats = neighbours.filter_map(|(node, _)| incarnation.seating.of_node(*node));
        let pooled: Vec<_> =
            seats.flat_map(|seat| (0..seat.ranks.len()).map(move |at| (seat, at))).collect();
        let shares = binding::share_out(cores, pooled.len());
        // The offload link has a thread on each node, for which waiting ranks must make way.
        let agents = pools.iter().filter(|(_, pool)| Some(pool) == own).count();
        let threads = pooled.len() + if incarnation.wiring.is_offloaded() { agents } else { 0 };
        incarnation.wiring.placement.shares_cores |= threads > cores.concat().len();
        let here = pooled.into_iter().zip(shares).filter(|((seat, _), _)| seat.node == self.id);
        self.places = here
            .map(|((seat, local_rank), share)| {
                (
                    seat.ranks[local_rank],
                    Place { local_rank, node_ranks: seat.ranks.clone(), share },
                )
            })
            .collect();
    }

    fn membership(&mut self, incarnation: u32, ranks: &[Rank], seating: &Seating) -> Membership {
        let purpose = format!("the PMIx namespace of incarnation {incarnation}");
        let mut name = [0; 16];
        let mut hasher = blake3::Hasher::new_keyed(&self.job.secret);
        hasher.update(purpose.as_bytes()).finalize_xof().fill(&mut name);
        self.launches += 1;
        let (mailbox, launch, rounds) = (self.mailbox.clone(), self.launches, AtomicU32::new(0));
        let exchange: Exchange = Arc::new(move |part, done: Exchanged| {
            let topic = format!("pmi-{}", rounds.fetch_add(1, Ordering::Relaxed));
            mailbox.post(move |node| {
                if node.launches == launch {
                    node.share(topic, part, |_, parts| {
                        done(parts.into_iter().map(|(_, part)| part).collect());
                    });
                }
            });
        });
        let local_ranks = u32::try_from(ranks.len()).expect("a rank's number has 32 bits");
        let layout = match self.job.shared_windows {
            true => Layout::of(seating),
            false => Layout::apart(self.job.ranks),
        };
        Membership { name: u128::from_le_bytes(name), local_ranks, layout, exchange }
    }
}
