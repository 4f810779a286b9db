//! From timings to the parameters of LogP and LogGP.

use belay_stats::{Line, Point, segments};
use serde::Serialize;

use super::schedule::{BURST, HEADLINE_BYTES, Overlap, Timing, Timings, middle};

/// A fit that misses by less than this part of a burst counts as missing by that much.
const LEAST_MISS: f64 = 0.02;
const GAPS: f64 = (BURST - 1) as f64;

/// All that is known of one link.
#[derive(Debug, Serialize)]
pub struct Model {
    /// Half the round trip of one byte.
    pub latency_us: f64,
    /// Of bursts of 1 MiB messages.
    pub bandwidth_gb_s: f64,
    /// The part of a 1 MiB transfer that hides behind computing.
    pub overlap: Option<f64>,
    /// The first one's L, o and g are LogP's.
    pub segments: Vec<Segment>,
    pub sizes: Vec<Size>,
    pub overlaps: Vec<Overlap>,
}

/// A run of sizes that one protocol carries.
#[derive(Debug, Serialize)]
pub struct Segment {
    pub from_bytes: u32,
    pub to_bytes: u32,
    #[serde(rename = "L_us")]
    pub latency_us: f64,
    #[serde(rename = "o_us")]
    pub overhead_us: f64,
    #[serde(rename = "g_us")]
    pub gap_us: f64,
    /// `None` if the gap does not grow over these sizes.
    #[serde(rename = "G_ns_per_byte")]
    pub gap_per_byte_ns: Option<f64>,
    /// By what part the model misses the measured one-way times: the median.
    pub miss: f64,
}

/// What was measured at one size.
#[derive(Debug, Serialize)]
pub struct Size {
    pub bytes: u32,
    pub repeats: usize,
    pub one_way_us: f64,
    pub gap_us: f64,
    pub overhead_us: f64,
    pub bandwidth_gb_s: f64,
}

impl Model {
    /// The timings must start at one byte and include 1 MiB, as every schedule's do.
    pub fn fit(Timings { sizes: timings, overlaps }: Timings) -> Self {
        let sizes: Vec<_> = timings.iter().map(Size::from).collect();
        // A gap is a difference, and is as uncertain as the burst that it was taken from.
        let point = |(size, timing): (&Size, &Timing)| Point {
            x: f64::from(size.bytes - 1),
            y: size.gap_us,
            scale: timing.burst / GAPS,
        };
        let gaps: Vec<_> = sizes.iter().zip(&timings).map(point).collect();
        let runs = segments(&gaps, LEAST_MISS).into_iter();
        let headline = sizes.iter().find(|it| it.bytes == HEADLINE_BYTES).expect("it is timed");
        let overlap = overlaps.iter().find(|it| it.bytes == HEADLINE_BYTES);
        Self {
            latency_us: sizes[0].one_way_us,
            bandwidth_gb_s: headline.bandwidth_gb_s,
            overlap: overlap.and_then(Overlap::hidden),
            segments: runs.map(|run| Segment::fit(&sizes[run.clone()], &gaps[run])).collect(),
            sizes,
            overlaps,
        }
    }
}

impl From<&Timing> for Size {
    fn from(&Timing { bytes, repeats, single, burst, spaced }: &Timing) -> Self {
        Self {
            bytes,
            repeats,
            one_way_us: single / 2.0,
            gap_us: (burst - single) / GAPS,
            overhead_us: (spaced - single) / GAPS,
            bandwidth_gb_s: f64::from(BURST + 1) * f64::from(bytes) / burst / 1e3,
        }
    }
}

impl Segment {
    /// L and o are found at the smallest size, which for the first segment is one byte.
    fn fit(sizes: &[Size], gaps: &[Point]) -> Self {
        let rising = Some(Line::fit(gaps)).filter(|line| line.slope > 0.0);
        let (line, first) = (rising.unwrap_or_else(|| Line::level(gaps)), &sizes[0]);
        let mut segment = Self {
            from_bytes: first.bytes,
            to_bytes: sizes[sizes.len() - 1].bytes,
            latency_us: first.one_way_us - 2.0 * first.overhead_us - line.slope * gaps[0].x,
            overhead_us: first.overhead_us,
            gap_us: line.intercept,
            gap_per_byte_ns: rising.map(|line| line.slope * 1e3),
            miss: 0.0,
        };
        let miss = |size: &Size| (segment.one_way_us(size.bytes) / size.one_way_us - 1.0).abs();
        segment.miss = middle(&Vec::from_iter(sizes.iter().map(miss)));
        segment
    }

    /// L + 2o + (s − 1)G.
    pub fn one_way_us(&self, bytes: u32) -> f64 {
        self.latency_us + 2.0 * self.overhead_us + self.bytes_us(bytes)
    }

    /// g + (s − 1)G.
    pub fn spacing_us(&self, bytes: u32) -> f64 {
        self.gap_us + self.bytes_us(bytes)
    }

    fn bytes_us(&self, bytes: u32) -> f64 {
        self.gap_per_byte_ns.map_or(0.0, |gap| f64::from(bytes - 1) * gap / 1e3)
    }
}

#[cfg(test)]
mod tests;
