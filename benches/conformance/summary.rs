//! Prints the counts by area as a Markdown table.

use clap::ValueEnum;

use crate::harness::suite::{Area, Test, Verdict};
use crate::ledger::{Ledger, this_build};

/// A heading, and whether it counts a test with this verdict, or with none yet.
type Column = (&'static str, fn(Option<Verdict>) -> bool);

const COLUMNS: [Column; 9] = [
    ("tests", |_| true),
    ("pass", |verdict| matches!(verdict, Some(Verdict::Passed | Verdict::RolledBack))),
    ("of those, rolled back", |verdict| verdict == Some(Verdict::RolledBack)),
    ("refused", |verdict| verdict == Some(Verdict::Refused)),
    ("fail on both", |verdict| verdict == Some(Verdict::FailsOnBoth)),
    ("fail on Belay", |verdict| verdict.is_some_and(is_fault)),
    ("do not compile", |verdict| verdict == Some(Verdict::NotBuilt)),
    ("cut short", |verdict| verdict == Some(Verdict::Unfinished)),
    ("not run", |verdict| verdict.is_none()),
];

pub fn is_fault(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Failed | Verdict::FailedWithRollback)
}

pub fn print(tests: &[Test], ledger: &Ledger) {
    println!("\n| area | {} |", COLUMNS.map(|(heading, _)| heading).join(" | "));
    println!("|{}", "---|".repeat(COLUMNS.len() + 1));
    let row = |label: &str, area: Option<Area>| {
        let tests = tests.iter().filter(|test| area.is_none_or(|area| test.area == area));
        let verdicts = tests.map(|test| ledger.get(test).map(|entry| entry.trial.verdict));
        let counts = COLUMNS.map(|(_, counts)| verdicts.clone().filter(|&it| counts(it)).count());
        if counts[0] > 0 {
            println!("| {label} | {} |", counts.map(|count| count.to_string()).join(" | "));
        }
    };
    for &area in Area::value_variants() {
        row(area.to_possible_value().expect("none is hidden").get_name(), Some(area));
    }
    row("all", None);

    let entries: Vec<_> = tests.iter().filter_map(|test| ledger.get(test)).collect();
    let minutes = entries.iter().fold(0.0, |sum, entry| sum + entry.spent_s / 60.0);
    let build = this_build();
    let older = entries.iter().filter(|entry| entry.build != build).count();
    println!("\nThey took {minutes:.1} minutes; {older} ran on another build of Belay.");
}
