//! Serves one rank's calls, one after the other.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use belay_control::line::{Answer, Dial, Edition, MESSAGE_BYTES};
use belay_control::node::Event;
use belay_control::{NodeId, Problem, Rank, limits, packet, stream};
use belay_net::{Address, DialError, INTERFACES_VARIABLE, Patience};

use super::{Call, Exchange, Outcome};

const PATIENCE: Patience =
    Patience { connection: Duration::from_secs(3), answer: Duration::from_secs(60) };
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// By now a node that is lost has been noticed, and the incarnation ended.
const WARNING_DELAY: Duration = Duration::from_secs(20);
/// In a row. Time alone proves nothing, since the job may have been suspended.
const MAX_NETWORK_FAULTS: u32 = 5;

impl Exchange {
    pub(super) fn serve(&self, rank: Rank, doors: &BTreeMap<NodeId, Address>) {
        let line = &self.lines[&rank];
        while let Ok(Dial { peer, after }) =
            packet::receive(&line.socket, &mut [0; MESSAGE_BYTES], drop)
        {
            let Some(seat) = self.charter.seating.of_rank(peer) else { continue };
            let Some(door) = doors.get(&seat.node) else { continue };
            let (mut edition, started, mut network_faults) = (after, Instant::now(), 0);
            let is_wanted = || {
                let latest = line.editions().get(&peer).copied().unwrap_or(0);
                latest <= after && !line.has_hung_up() && !self.is_over.load(Ordering::Relaxed)
            };
            while is_wanted() {
                // The peer may have been given the connection of an attempt that failed here.
                edition = next_edition(edition, rank < peer);
                let Err(error) = self.call(door, Call { from: rank, to: peer, edition }) else {
                    break;
                };
                network_faults = if is_network_fault(&*error) { network_faults + 1 } else { 0 };
                if started.elapsed() > WARNING_DELAY {
                    let problem = unreachable(rank, peer, &seat.host, &*error);
                    if network_faults >= MAX_NETWORK_FAULTS
                        && let Some(own) = self.charter.seating.of_rank(rank)
                    {
                        let nodes = [own.node, seat.node];
                        (self.charter.tell)(Event::Unreachable { nodes, problem });
                        network_faults = 0;
                    } else if !is_network_fault(&*error)
                        && !self.has_warned.swap(true, Ordering::Relaxed)
                    {
                        (self.charter.tell)(Event::Notice(problem));
                    }
                }
                thread::sleep(RETRY_PAUSE);
            }
        }
    }

    fn call(&self, door: &Address, call: Call) -> Result<(), Box<dyn Error>> {
        let socket = belay_net::dial(door, &self.charter.secret, PATIENCE)?;
        belay_net::expect_kernel(&socket, Some(PATIENCE.connection))?;
        stream::send(&mut &socket, &call)?;
        let outcome = stream::receive(&mut &socket)?;
        belay_net::expect_kernel(&socket, None)?;
        let (line, peer) = (&self.lines[&call.from], call.to);
        match outcome {
            Outcome::Connected => line.hand_over(peer, call.edition, &socket)?,
            Outcome::Departed(epoch) => line.tell(Answer::Departed { peer, epoch }, &[])?,
            Outcome::Dead => {}
        }
        Ok(())
    }
}

/// The lower rank of a pair uses the odd editions, so that no two connections have the same.
fn next_edition(after: Edition, is_lower: bool) -> Edition {
    after + 1 + Edition::from(after.is_multiple_of(2) != is_lower)
}

/// As opposed to an agent that is busy, or short of descriptors.
fn is_network_fault(error: &(dyn Error + 'static)) -> bool {
    match error.downcast_ref() {
        Some(DialError::Closed(_)) => true,
        Some(DialError::Unreachable { last, .. }) => matches!(
            last.kind(),
            ErrorKind::TimedOut
                | ErrorKind::HostUnreachable
                | ErrorKind::NetworkUnreachable
                | ErrorKind::ConnectionRefused
                // From routes of the types `prohibit` and `blackhole`.
                | ErrorKind::PermissionDenied
                | ErrorKind::InvalidInput
        ),
        None => false,
    }
}

fn unreachable(rank: Rank, peer: Rank, host: &str, error: &(dyn Error + 'static)) -> Problem {
    let cause = format!("rank {rank} cannot reach rank {peer} on {host}: {error}");
    Problem::new(cause).hint(limits::remedy(error).map_or_else(
        || format!("allow TCP between the nodes, or name their network in {INTERFACES_VARIABLE}"),
        Into::into,
    ))
}
