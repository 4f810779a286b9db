//! Repeated measurements of one quantity.

use std::fmt;

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self) -> f64 {
        let values = self.sorted();
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    }

    /// The median alone.
    pub fn brief(&self) -> String {
        format!("{:.*}", self.digits(), self.median())
    }

    fn digits(&self) -> usize {
        [100.0, 10.0, 1.0].iter().filter(|&&bound| self.median().abs() < bound).count()
    }

    /// The ratio in each round. The two sides of a round ran back to back, so drift cancels.
    pub fn over(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect()
    }

    /// A 95% confidence interval for the median, whatever the distribution; it takes six samples.
    ///
    /// The number of samples below the true median is binomial, so as many may be cut from each
    /// end as keep that tail within 2.5%.
    pub fn median_interval(&self) -> Option<(f64, f64)> {
        let values = self.sorted();
        let count = values.len();
        let mut exactly = 0.5_f64.powf(count as f64);
        let mut at_most = 0.0;
        let cut = (0..count / 2).take_while(|&below| {
            at_most += exactly;
            exactly *= (count - below) as f64 / (below + 1) as f64;
            at_most <= 0.025
        });
        cut.last().map(|cut| (values[cut], values[count - 1 - cut]))
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        Self(values.into_iter().collect())
    }
}

/// The median, then the least and the greatest.
impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = self.sorted();
        let (Some(least), Some(greatest)) = (values.first(), values.last()) else {
            return out.write_str("not measured");
        };
        let (median, digits) = (self.median(), self.digits());
        write!(out, "{median:.digits$} ({least:.digits$} to {greatest:.digits$})")
    }
}
