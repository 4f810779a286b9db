//! Finds where one straight line ends and the next begins.

use std::ops::Range;

use crate::{Line, Point};

/// A line ends where the error of its fit stays doubled as each of so many points is added.
const LOOK_AHEAD: usize = 4;
const GROWTH: f64 = 2.0;

/// Divides `points`, which ascend in `x`, into runs that a line each fits.
///
/// Misses below `least_miss` of a point's scale count as that much, since next to nothing would
/// double the error of a near-perfect fit.
pub fn segments(points: &[Point], least_miss: f64) -> Vec<Range<usize>> {
    let error = |run: &[Point]| Line::fit(run).error(run).max(least_miss.powi(2));
    let (mut runs, mut start) = (Vec::new(), 0);
    for end in 0..=points.len().saturating_sub(LOOK_AHEAD) {
        // The points that showed a new line to have begun all belong to it.
        if end < start + LOOK_AHEAD {
            continue;
        }
        let limit = GROWTH * error(&points[start..end]);
        if (1..=LOOK_AHEAD).all(|more| error(&points[start..end + more]) >= limit) {
            runs.push(start..end);
            start = end;
        }
    }
    runs.extend((start < points.len()).then_some(start..points.len()));
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn points(y: impl Fn(f64) -> f64) -> Vec<Point> {
        (0..30).map(f64::from).map(|x| Point { x, y: y(x), scale: y(x) }).collect()
    }

    #[test]
    fn each_step_starts_a_segment() {
        let stairs = points(|x| 10.0 + x + 40.0 * (x / 12.0).floor());
        assert_eq!(segments(&stairs, 0.02), [0..12, 12..24, 24..30]);
        assert_eq!(segments(&stairs[..2], 0.02).len(), 1);
        assert!(segments(&[], 0.02).is_empty());
    }

    #[test]
    fn the_floor_keeps_a_near_perfect_line_whole() {
        let line = points(|x| 10.0 + x + if x < 15.0 { 0.0 } else { 0.01 });
        assert_eq!(segments(&line, 0.02).len(), 1);
        assert!(segments(&line, 1e-9).len() > 1);
    }
}
