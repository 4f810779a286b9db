//! The page of `--html`.

use belay_measure::network::{BURST, Finding, Link, Model, Network, Schedule, Segment, Size};
use belay_report::{Axis, Block, Chart, Page, Scale, Series, Style, units};

use super::tables;

const SIZE: Axis =
    Axis { title: "message size", scale: Scale::Logarithmic(2.0), label: units::bytes };
const TIME: Axis =
    Axis { title: "time", scale: Scale::Logarithmic(10.0), label: units::microseconds };
const RATE: Axis = Axis { title: "GB/s", scale: Scale::Linear, label: units::short };
const SHARE: Axis =
    Axis { title: "part of the transfer", scale: Scale::Share, label: units::percent };

const MEASURED: usize = 0;
const MODELLED: usize = 1;

pub fn page(network: &Network) -> Page {
    let mut blocks: Vec<_> = tables::by_scope(network).flat_map(comparison).collect();
    let measured = network.links.iter().filter_map(|finding| Some((finding, finding.model()?)));
    let details: Vec<_> = measured.flat_map(|(finding, model)| detail(finding, model)).collect();
    if !details.is_empty() {
        blocks.extend([
            Block::Heading("Model against measurement".into()),
            Block::Paragraph(
                "In LogGP a message of s bytes takes L + 2o + (s − 1)G, and the next can follow \
                 after g + (s − 1)G: L is the latency, o a processor's overhead, g the gap for a \
                 message and G that for a byte. Each row is a protocol segment, and dashed lines \
                 divide them. The first row's L, o and g are LogP's. The miss is the model's \
                 median error in the one-way time."
                    .into(),
            ),
            Block::Notes(tables::caveats(network)),
        ]);
        blocks.extend(details);
        blocks.push(Block::Heading("Method".into()));
        blocks.extend(method(&network.schedule));
    }
    let mpi = network.mpi.as_ref().map_or(String::new(), |mpi| format!(", on {mpi}"));
    let subtitle = format!("Measured by Belay {}{mpi}", env!("CARGO_PKG_VERSION"));
    Page { title: "Network".into(), subtitle, blocks }
}

fn comparison(findings: &[Finding]) -> Vec<Block> {
    let heading = Block::Heading(tables::heading(findings));
    if let Some(reason) = tables::common_reason(findings) {
        return vec![heading, Block::Notes(reason.lines().map(String::from).collect())];
    }
    let chart = |title: &str, y, points: fn(&Model) -> Vec<(f64, f64)>| {
        let series = findings.iter().filter_map(|finding| {
            let (name, runs) = (finding.link.name().into(), vec![points(finding.model()?)]);
            let colour = Link::ALL.iter().position(|&link| link == finding.link)?;
            Some(Series { name, colour, style: Style::Line, runs })
        });
        Chart { title: title.into(), x: SIZE, y, series: series.collect(), dividers: Vec::new() }
    };
    let mut charts = vec![
        chart("One-way time", TIME, |model| by_size(model, |size| size.one_way_us)),
        chart("Bandwidth", RATE, |model| by_size(model, |size| size.bandwidth_gb_s)),
        chart("Hidden behind computing", SHARE, |model| {
            model.overlaps.iter().filter_map(|it| Some((it.bytes.into(), it.hidden()?))).collect()
        }),
    ];
    charts.retain(|chart| !chart.series.is_empty());
    let notes = [tables::SUMMARY_KEY.into()].into_iter().chain(tables::notes(findings)).collect();
    vec![
        heading,
        Block::Table(tables::summary(findings)),
        Block::Notes(notes),
        Block::Charts(charts),
    ]
}

fn detail(finding: &Finding, model: &Model) -> [Block; 3] {
    type Formula = (&'static str, fn(&Segment, u32) -> f64);
    let chart = |title: &str, value: fn(&Size) -> f64, formula: Option<Formula>| {
        let runs = vec![by_size(model, value)];
        let dots = Series { name: "measured".into(), colour: MEASURED, style: Style::Dots, runs };
        let line = formula.map(|(name, at)| {
            let run = |segment: &Segment| {
                let sizes = model.sizes.iter().map(|size| size.bytes);
                let own = sizes.filter(|it| (segment.from_bytes..=segment.to_bytes).contains(it));
                own.map(|bytes| (bytes.into(), at(segment, bytes))).collect()
            };
            let runs = model.segments.iter().map(run).collect();
            Series { name: name.into(), colour: MODELLED, style: Style::Line, runs }
        });
        let between =
            |pair: &[Segment]| f64::from(pair[0].to_bytes) * f64::from(pair[1].from_bytes);
        let dividers = model.segments.windows(2).map(|pair| between(pair).sqrt()).collect();
        let series = [dots].into_iter().chain(line).collect();
        Chart { title: title.into(), x: SIZE, y: TIME, series, dividers }
    };
    let charts = vec![
        chart("One-way time", |it| it.one_way_us, Some(("L + 2o + (s − 1)G", Segment::one_way_us))),
        chart("Gap between messages", |it| it.gap_us, Some(("g + (s − 1)G", Segment::spacing_us))),
        chart("Sender's overhead", |it| it.overhead_us, None),
    ];
    let title = format!("{}, {}", finding.link.name(), finding.scope.name());
    [
        Block::Subheading(title),
        Block::Table(tables::segments(&model.segments)),
        Block::Charts(charts),
    ]
}

fn by_size(model: &Model, value: fn(&Size) -> f64) -> Vec<(f64, f64)> {
    model.sizes.iter().map(|size| (size.bytes.into(), value(size))).collect()
}

fn method(schedule: &Schedule) -> [Block; 2] {
    let Schedule { largest_bytes, sizes_per_doubling, repeats, limit_us, .. } = *schedule;
    let largest = units::bytes(largest_bytes.into());
    let fewer = limit_us.map_or(String::new(), |limit| {
        format!(", or fewer where a size would take over {}", units::microseconds(limit))
    });
    let definition = format!(
        "R(n, d, s) is the time of n sends of s bytes with a delay d between them, and one reply. \
         Here n is {BURST}, and d is the round trip of a single message. Sizes run from 1 B to \
         {largest}, {sizes_per_doubling} to a doubling. Each time is the median of {repeats} \
         repeats{fewer}."
    );
    let formulas = [
        "g + (s − 1)G = [R(n, 0, s) − R(1, 0, s)] / (n − 1), by least squares over a segment",
        "o = [R(n, d, s) − R(1, 0, s)] / (n − 1) − d, at the segment's smallest size",
        "L = R(1, 0, s) / 2 − 2o − (s − 1)G, at the same size",
    ];
    [Block::Paragraph(definition), Block::Notes(formulas.map(String::from).into())]
}
