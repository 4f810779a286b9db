//! Prints results as Markdown tables, with each target and whether it was met.

use std::borrow::Borrow;
use std::fmt;

use crate::samples::Samples;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// Belay's time over the peer's.
    RatioAtMost(f64),
    /// The peer's time over Belay's.
    SpeedupAtLeast(f64),
    /// Belay's own figure.
    Under(f64),
}

impl Target {
    pub fn verdict(self, belay: &Samples, peer: &Samples) -> &'static str {
        match self {
            Self::None => "",
            Self::RatioAtMost(limit) => verdict(&belay.over(peer), limit),
            Self::SpeedupAtLeast(factor) => verdict(&belay.over(peer), factor.recip()),
            Self::Under(limit) => verdict(belay, limit),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::RatioAtMost(limit) => write!(out, "ratio at most {limit}"),
            Self::SpeedupAtLeast(factor) => write!(out, "ratio at most 1/{factor}"),
            Self::Under(limit) => write!(out, "under {limit}"),
        }
    }
}

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

pub fn row(cells: &[impl Borrow<str>]) {
    println!("| {} |", cells.join(" | "));
}

/// The heading for rows of [`compare`].
pub fn comparison(title: &str, peer: &str) {
    heading(title, &["", "Belay", peer, "ratio (95% interval)", "target", "result"]);
}

pub fn compare(label: &str, belay: &Samples, peer: &Samples, target: Target) {
    let ratios = belay.over(peer);
    let ratio = match ratios.median_interval() {
        Some((low, high)) => format!("{:.3} ({low:.3} to {high:.3})", ratios.median()),
        None if ratios.is_empty() => String::new(),
        None => format!("{:.3}", ratios.median()),
    };
    let (goal, result) = (target.to_string(), target.verdict(belay, peer));
    row(&[label, &belay.to_string(), &peer.to_string(), &ratio, &goal, result]);
}

fn verdict(samples: &Samples, limit: f64) -> &'static str {
    if samples.is_empty() {
        return "no peer";
    }
    let clear = samples.median_interval().is_some_and(|(low, high)| high <= limit || low > limit);
    match (samples.median() <= limit, clear) {
        (true, true) => "pass",
        (true, false) => "pass, uncertain",
        (false, false) => "miss, uncertain",
        (false, true) => "miss",
    }
}
