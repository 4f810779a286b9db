//! Weighted least squares.

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// What a miss is measured against, so that large values do not drown small ones. Above zero.
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    pub intercept: f64,
    pub slope: f64,
}

impl Line {
    /// The best line through at least one point. It is level if all have the same `x`.
    pub fn fit(points: &[Point]) -> Self {
        let (x, y) = (mean(points, |it| it.x), mean(points, |it| it.y));
        let spread = mean(points, |it| (it.x - x).powi(2));
        let covariance = mean(points, |it| (it.x - x) * (it.y - y));
        let varies = points.iter().any(|it| it.x != points[0].x);
        let slope = if varies { covariance / spread } else { 0.0 };
        Self { intercept: y - slope * x, slope }
    }

    /// The best line without a slope.
    pub fn level(points: &[Point]) -> Self {
        Self { intercept: mean(points, |it| it.y), slope: 0.0 }
    }

    pub fn at(self, x: f64) -> f64 {
        self.intercept + self.slope * x
    }

    /// The squared misses, each relative to its point's scale, for each degree of freedom.
    pub fn error(self, points: &[Point]) -> f64 {
        let misses = points.iter().map(|it| ((it.y - self.at(it.x)) / it.scale).powi(2));
        misses.sum::<f64>() / points.len().saturating_sub(2).max(1) as f64
    }
}

fn mean(points: &[Point], of: impl Fn(&Point) -> f64) -> f64 {
    let weight = |point: &Point| point.scale.powi(-2);
    let total: f64 = points.iter().map(weight).sum();
    points.iter().map(|it| weight(it) * of(it)).sum::<f64>() / total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_counts_for_less_the_larger_its_scale() {
        let mut points = [0.0, 1.0, 2.0].map(|x| Point { x, y: 3.0 + 2.0 * x, scale: 1.0 });
        assert_eq!(Line::fit(&points), Line { intercept: 3.0, slope: 2.0 });
        points[2].y = 9.0;
        assert!((Line::fit(&points).slope - 3.0).abs() < 1e-9);
        points[2].scale = 1e6;
        assert!((Line::fit(&points).slope - 2.0).abs() < 1e-9);
        assert_eq!(Line::fit(&points[..1]), Line { intercept: 3.0, slope: 0.0 });
    }
}
