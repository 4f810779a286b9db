//! Prints results as Markdown tables, with each target and whether it was met.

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

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

pub fn row(cells: &[&str]) {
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
    let (goal, result) = match target {
        Target::None => (String::new(), ""),
        Target::RatioAtMost(limit) => (format!("ratio at most {limit}"), verdict(&ratios, limit)),
        Target::SpeedupAtLeast(factor) => {
            (format!("ratio at most 1/{factor}"), verdict(&ratios, factor.recip()))
        }
        Target::Under(limit) => (format!("under {limit}"), verdict(belay, limit)),
    };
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
