//! The ways between two ranks that are measured.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    SharedMemory,
    Tcp,
    Offload,
    /// Whatever the MPI chooses under its own launcher.
    Mpi,
    /// The same, held to TCP over loopback.
    MpiTcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    WithinNode,
    BetweenNodes,
}

/// Who drives a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Structure {
    /// The rank itself.
    Plain,
    /// Another processor, for which the rank posts descriptors.
    Intelligent,
}

impl Link {
    pub const ALL: [Self; 5] =
        [Self::SharedMemory, Self::Tcp, Self::Offload, Self::Mpi, Self::MpiTcp];

    /// As in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared_memory",
            Self::Tcp => "tcp",
            Self::Offload => "offload",
            Self::Mpi => "mpi",
            Self::MpiTcp => "mpi_tcp",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared memory",
            Self::Tcp => "TCP",
            Self::Offload => "offload",
            Self::Mpi => "MPI's own",
            Self::MpiTcp => "MPI's own TCP",
        }
    }

    /// `None` for a link that is not Belay's.
    pub fn structure(self) -> Option<Structure> {
        match self {
            Self::SharedMemory | Self::Tcp => Some(Structure::Plain),
            Self::Offload => Some(Structure::Intelligent),
            Self::Mpi | Self::MpiTcp => None,
        }
    }
}

impl Scope {
    pub const ALL: [Self; 2] = [Self::WithinNode, Self::BetweenNodes];

    pub fn name(self) -> &'static str {
        match self {
            Self::WithinNode => "within a node",
            Self::BetweenNodes => "between nodes",
        }
    }

    pub fn has(self, link: Link) -> bool {
        self == Self::WithinNode || !matches!(link, Link::SharedMemory | Link::MpiTcp)
    }

    pub fn hosts(self) -> usize {
        match self {
            Self::WithinNode => 1,
            Self::BetweenNodes => 2,
        }
    }
}
