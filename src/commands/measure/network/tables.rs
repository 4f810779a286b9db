//! The tables and notes that the terminal and the page share.

use belay_measure::network::{Finding, Network, Outcome, Scope, Segment, Structure};
use belay_report::Table;
use belay_report::units::{bytes, figure, percent};

pub const SUMMARY_KEY: &str = "Latency is one way, for 1 B. Bandwidth and overlap are for 1 MiB; \
    overlap is the part of a transfer that hides behind computing.";
const PARAMETERS: [&str; 7] = ["from", "to", "L µs", "o µs", "g µs", "G ns/B", "miss"];

pub fn describe(network: &Network) -> Vec<String> {
    let mut lines = Vec::from_iter(network.mpi.clone());
    for findings in by_scope(network) {
        lines.extend([String::new(), heading(findings)]);
        if let Some(reason) = common_reason(findings) {
            lines.push(reason);
            continue;
        }
        lines.extend(summary(findings).lines());
        let mut table = Table::new(&["link"], &PARAMETERS);
        for (link, model) in findings.iter().filter_map(|it| Some((it.link, it.model()?))) {
            for (index, segment) in model.segments.iter().enumerate() {
                let name = if index == 0 { link.name() } else { "" };
                table.push([name.to_owned()].into_iter().chain(parameters(segment)));
            }
        }
        if !table.rows.is_empty() {
            lines.push(String::new());
            lines.extend(table.lines());
        }
        lines.extend(notes(findings).iter().map(|note| format!("note: {note}")));
    }
    if network.links.iter().any(|finding| finding.model().is_some()) {
        lines.push(String::new());
        lines.extend(SUMMARY_KEY.split_inclusive("; ").map(|line| line.trim_end().to_owned()));
        lines.extend(caveats(network));
    }
    lines
}

pub fn by_scope(network: &Network) -> impl Iterator<Item = &[Finding]> {
    network.links.chunk_by(|one, next| one.scope == next.scope)
}

pub fn heading(findings: &[Finding]) -> String {
    let Finding { scope, hosts, .. } = &findings[0];
    let scope = match scope {
        Scope::WithinNode => "Within a node",
        Scope::BetweenNodes => "Between nodes",
    };
    if hosts.is_empty() { scope.into() } else { format!("{scope}: {}", hosts.join(" and ")) }
}

/// Why nothing was measured, if it is the same for all.
pub fn common_reason(findings: &[Finding]) -> Option<String> {
    let reason = |finding: &Finding| match &finding.outcome {
        Outcome::Measured { .. } => None,
        Outcome::Unavailable { unavailable } => Some(format!("unavailable: {unavailable}")),
    };
    reason(&findings[0])
        .filter(|first| findings.iter().all(|it| reason(it).as_ref() == Some(first)))
}

/// The links, and with them the two structures, side by side.
pub fn summary(findings: &[Finding]) -> Table {
    let mut table =
        Table::new(&["link", "structure"], &["latency µs", "bandwidth GB/s", "overlap"]);
    for Finding { link, structure, outcome, .. } in findings {
        let structure = match structure {
            Some(Structure::Plain) => "plain",
            Some(Structure::Intelligent) => "intelligent",
            None => "",
        };
        let names = [link.name(), structure].map(String::from);
        match outcome {
            Outcome::Measured { model, .. } => table.push(names.into_iter().chain([
                figure(model.latency_us),
                figure(model.bandwidth_gb_s),
                model.overlap.map_or("unavailable".into(), percent),
            ])),
            Outcome::Unavailable { unavailable } => {
                table.push_remark(names, format!("unavailable: {}", unavailable.cause));
            }
        }
    }
    table
}

pub fn segments(segments: &[Segment]) -> Table {
    let mut table = Table::new(&[], &PARAMETERS);
    segments.iter().for_each(|segment| table.push(parameters(segment)));
    table
}

fn parameters(segment: &Segment) -> [String; 7] {
    [
        bytes(segment.from_bytes.into()),
        bytes(segment.to_bytes.into()),
        figure(segment.latency_us),
        figure(segment.overhead_us),
        figure(segment.gap_us),
        segment.gap_per_byte_ns.map_or("-".into(), figure),
        percent(segment.miss),
    ]
}

/// Warnings about what was measured, and remedies for what was not.
pub fn notes(findings: &[Finding]) -> Vec<String> {
    let of_link = |Finding { link, outcome, .. }: &Finding| {
        let notes = match outcome {
            Outcome::Measured { notes, .. } => notes.as_slice(),
            Outcome::Unavailable { unavailable } => unavailable.hint.as_slice(),
        };
        Vec::from_iter(notes.iter().map(|note| format!("{}: {note}", link.name())))
    };
    findings.iter().flat_map(of_link).collect()
}

/// What would otherwise look like a mistake.
pub fn caveats(network: &Network) -> Vec<String> {
    type Applies = fn(&Segment) -> bool;
    const CAVEATS: [(Applies, &str); 5] = [
        (
            |it| it.latency_us < 0.0,
            "L is negative where the overheads overlap the transfer, as when a send waits for it.",
        ),
        (|it| it.overhead_us < 0.0, "o is negative where it is smaller than the noise."),
        (|it| it.gap_us < 0.0, "g is negative where bytes get dearer with size, as caches fill."),
        (|it| it.gap_per_byte_ns.is_none(), "G is left out where the gap does not grow with size."),
        (
            |it| it.miss > 0.25,
            "The miss is large where bursts, which give G, are unlike single messages.",
        ),
    ];
    let segments = || network.links.iter().filter_map(Finding::model).flat_map(|it| &it.segments);
    let due = CAVEATS.into_iter().filter(|(applies, _)| segments().any(applies));
    due.map(|(_, text)| text.to_owned()).collect()
}
