//! `--link`: what carries messages between ranks that share no memory.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    /// The offload link where there is an RDMA device, and otherwise TCP.
    #[default]
    Auto,
    Tcp,
    /// Over this libfabric provider, or else the best one.
    Offload(Option<String>),
}

impl FromStr for Link {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_;".contains(it))
        };
        match (text, text.strip_prefix("offload:")) {
            ("auto", _) => Ok(Self::Auto),
            ("tcp", _) => Ok(Self::Tcp),
            ("offload", _) => Ok(Self::Offload(None)),
            (_, Some(name)) if is_name(name) => Ok(Self::Offload(Some(name.into()))),
            _ => Err("give auto, tcp, offload, or offload and a provider, as in offload:verbs"),
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Tcp => formatter.write_str("tcp"),
            Self::Offload(None) => formatter.write_str("offload"),
            Self::Offload(Some(provider)) => write!(formatter, "offload:{provider}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_reads_as_it_prints() {
        for text in ["auto", "tcp", "offload", "offload:verbs", "offload:tcp;ofi_rxm"] {
            assert_eq!(text.parse::<Link>().unwrap().to_string(), text);
        }
        for text in ["", "verbs", "offload:", "offload:^tcp", "tcp:tcp"] {
            assert!(text.parse::<Link>().is_err(), "{text}");
        }
    }
}
