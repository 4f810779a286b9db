//! Where an axis begins and ends, and which values it marks.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};

/// More steps than this would crowd their labels.
const MOST_STEPS: f64 = 6.0;

#[derive(Clone, Copy)]
pub enum Scale {
    /// From zero, or below it.
    Linear,
    /// The same, and at least up to one.
    Share,
    /// Marked at powers of this base. Values that are not above zero are left out.
    Logarithmic(f64),
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub title: &'static str,
    pub scale: Scale,
    pub label: fn(f64) -> String,
}

/// An axis that has been fitted to its values.
pub(crate) struct Ruler {
    scale: Scale,
    /// In steps: logarithms, on such a scale.
    span: Range<f64>,
    stride: f64,
}

impl Scale {
    pub(crate) fn shows(self, value: f64) -> bool {
        self.position(value).is_finite()
    }

    fn position(self, value: f64) -> f64 {
        match self {
            Self::Linear | Self::Share => value,
            Self::Logarithmic(base) => value.log(base),
        }
    }

    fn value(self, position: f64) -> f64 {
        match self {
            Self::Linear | Self::Share => position,
            Self::Logarithmic(base) => base.powf(position),
        }
    }
}

impl Ruler {
    /// The scale must show all `values`.
    pub fn around(scale: Scale, values: impl Iterator<Item = f64> + Clone) -> Self {
        let positions = values.map(|value| scale.position(value));
        let low = positions.clone().reduce(f64::min).unwrap_or(0.0);
        let high = positions.reduce(f64::max).unwrap_or(0.0);
        let (span, stride) = match scale {
            Scale::Linear | Scale::Share => {
                let reach = if matches!(scale, Scale::Share) { 1.0 } else { 0.0 };
                let (low, high) = (low.min(0.0), high.max(reach));
                let high = if high > low { high } else { 1.0 };
                let least = (high - low) / MOST_STEPS;
                let decade = 10_f64.powf(least.log10().floor());
                let mut strides = [1.0, 2.0, 5.0].into_iter().map(|times| times * decade);
                let stride = strides.find(|&it| it >= least).unwrap_or(10.0 * decade);
                ((low / stride).floor() * stride..(high / stride).ceil() * stride, stride)
            }
            Scale::Logarithmic(_) => {
                // Rounding must not add a step for a value that is on a mark.
                let low = (low + 1e-9).floor();
                let high = (high - 1e-9).ceil().max(low + 1.0);
                (low..high, ((high - low) / MOST_STEPS).ceil())
            }
        };
        Self { scale, span, stride }
    }
}

impl Ranged for Ruler {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    #[expect(clippy::cast_possible_truncation, reason = "it lies between two pixels")]
    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let Range { start, end } = self.span;
        let share = ((self.scale.position(*value) - start) / (end - start)).clamp(0.0, 1.0);
        first + (share * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let marks = (0..).map(|step| self.span.start + f64::from(step) * self.stride);
        let marks = marks.take_while(|&mark| mark <= self.span.end + self.stride / 100.0);
        marks.map(|mark| self.scale.value(mark)).take(hint.max_num_points()).collect()
    }

    fn range(&self) -> Range<f64> {
        self.scale.value(self.span.start)..self.scale.value(self.span.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marks(scale: Scale, values: &[f64]) -> Vec<f64> {
        Ruler::around(scale, values.iter().copied()).key_points(10)
    }

    #[test]
    fn marks_are_round_and_enclose_the_values() {
        assert_eq!(marks(Scale::Linear, &[3.0, 17.0]), [0.0, 5.0, 10.0, 15.0, 20.0]);
        assert_eq!(marks(Scale::Logarithmic(10.0), &[2.0, 1000.0]), [1.0, 10.0, 100.0, 1000.0]);
        assert_eq!(marks(Scale::Logarithmic(2.0), &[4.0]), [4.0, 8.0]);
        assert_eq!(marks(Scale::Linear, &[]).last(), Some(&1.0));
        assert_eq!(marks(Scale::Share, &[0.1]).last(), Some(&1.0));
    }
}
