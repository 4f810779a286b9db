//! How long to compute between checkpoints.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Checkpoint;

/// The mean time between a node's failures that is assumed until the job has had one.
const NODE_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// Leaves a minute for the first checkpoint to commit within five.
const FIRST_INTERVAL: Duration = Duration::from_secs(4 * 60);
/// Leaves five minutes for a checkpoint to commit within the hour.
const LONGEST_INTERVAL: Duration = Duration::from_secs(55 * 60);
/// An early failure or two must not turn the job into one that only checkpoints.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(5);

/// The value of `--every`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Every {
    #[default]
    Auto,
    Never,
    Fixed(Duration),
}

impl FromStr for Every {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "never" => Ok(Self::Never),
            _ => text
                .parse::<jiff::SignedDuration>()
                .ok()
                .and_then(|duration| Duration::try_from(duration).ok())
                .filter(|duration| !duration.is_zero())
                .map(Self::Fixed)
                .ok_or_else(|| {
                    "expected `auto`, `never`, or a duration above zero such as 0.5s, 90s, 10m or 2h"
                        .to_owned()
                }),
        }
    }
}

impl fmt::Display for Every {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => out.write_str("auto"),
            Self::Never => out.write_str("never"),
            Self::Fixed(interval) => write!(out, "{}s", interval.as_secs_f64()),
        }
    }
}

impl TryFrom<String> for Every {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Every> for String {
    fn from(every: Every) -> Self {
        every.to_string()
    }
}

#[derive(Default)]
pub struct Schedule {
    every: Every,
    /// What the last checkpoint cost the job.
    cost: Option<Duration>,
    failures: u32,
    nodes: u32,
}

impl Schedule {
    pub fn new(every: Every, nodes: u32) -> Self {
        Self { every, nodes, ..Self::default() }
    }

    pub fn measured(&mut self, checkpoint: &Checkpoint) {
        self.cost = Some(checkpoint.pause + checkpoint.processor_time);
    }

    pub fn note_failure(&mut self) {
        self.failures += 1;
    }

    /// `watched` is the time in which the failures so far were seen.
    pub fn interval(&self, watched: Duration) -> Option<Duration> {
        let between_failures = watched.checked_div(self.failures).unwrap_or(NODE_YEAR / self.nodes);
        match (self.every, self.cost) {
            (Every::Never, _) => None,
            (Every::Fixed(interval), _) => Some(interval),
            (Every::Auto, None) => {
                Some((between_failures / 2).clamp(SHORTEST_INTERVAL, FIRST_INTERVAL))
            }
            (Every::Auto, Some(cost)) => {
                Some(daly(cost, between_failures).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
            }
        }
    }
}

/// Daly's higher-order estimate of the best time between checkpoints.
fn daly(cost: Duration, between_failures: Duration) -> Duration {
    if cost >= 2 * between_failures {
        return between_failures;
    }
    let (cost, between_failures) = (cost.as_secs_f64(), between_failures.as_secs_f64());
    let young = (2.0 * cost * between_failures).sqrt();
    let ratio = cost / (2.0 * between_failures);
    Duration::from_secs_f64(young * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0) - cost)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn daly_matches_known_values() {
        assert_eq!(daly(seconds(300), seconds(86_400)).as_secs(), 7001);
        assert_eq!(daly(seconds(300), seconds(100)), seconds(100));
        assert_eq!(daly(Duration::ZERO, Duration::ZERO), Duration::ZERO);
    }

    #[test]
    fn auto_starts_early_then_follows_cost_and_failures() {
        let mut schedule = Schedule::new(Every::Auto, 1);
        assert_eq!(schedule.interval(Duration::ZERO), Some(FIRST_INTERVAL));
        schedule.measured(&Checkpoint { pause: seconds(2), ..Checkpoint::default() });
        assert_eq!(schedule.interval(seconds(300)), Some(LONGEST_INTERVAL));
        schedule.note_failure();
        assert_eq!(schedule.interval(seconds(3600)), Some(daly(seconds(2), seconds(3600))));
    }

    #[test]
    fn intervals_are_read_and_written() {
        for (text, millis) in [("90s", 90_000), ("10m", 600_000), ("0.5s", 500), ("20ms", 20)] {
            let every = Every::Fixed(Duration::from_millis(millis));
            assert_eq!(text.parse(), Ok(every));
            assert_eq!(every.to_string().parse(), Ok(every));
        }
        for text in ["", "5", "0s", "-1s", "soon"] {
            assert!(text.parse::<Every>().is_err(), "{text}");
        }
    }
}
