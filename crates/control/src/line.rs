//! What a rank and its agent's switchboard say on their *line*, a packet socket that lasts for an
//! incarnation. Ranks get their connections to other nodes this way.

use serde::{Deserialize, Serialize};

use crate::{Epoch, Rank};

/// Holds any message of this module.
pub const MESSAGE_BYTES: usize = 32;

/// Orders the connections of one pair. Both ranks keep the latest that they have been given, which
/// settles calls that cross. Zero stands for none.
pub type Edition = u64;

/// Asks for a connection later than the one that the rank had last. A dead peer never answers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dial {
    pub peer: Rank,
    pub after: Edition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The first answer, if the connections go over the offload link. With the node's dock, the
    /// agent's bell and the rank's alarm.
    Offloaded { berths: u32, place: u32 },
    /// With the socket, unless the link is offloaded. It also comes when the peer has dialled.
    Connected { peer: Rank, edition: Edition },
    /// The peer closed its last endpoint in this epoch, and its process has ended.
    Departed { peer: Rank, epoch: Epoch },
}
