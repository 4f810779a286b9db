//! How numbers read in tables and on axes.

/// Three significant digits, or all those before the point.
pub fn figure(value: f64) -> String {
    let bounds = [99.95, 9.995, 0.9995, 0.09995];
    let decimals = bounds.iter().take_while(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}

/// As [`figure`], without zeros at the end.
pub fn short(value: f64) -> String {
    let text = figure(value);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// In the largest binary unit that it fills.
pub fn bytes(count: f64) -> String {
    scaled(count, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn microseconds(count: f64) -> String {
    scaled(count * 1e3, 1e3, &["ns", "µs", "ms", "s"])
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= step * 0.9995 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{} {}", short(value), units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let figures = [1234.4, 99.96, -1.0, 0.04567].map(figure);
        assert_eq!(figures, ["1234", "100", "-1.00", "0.0457"]);
        assert_eq!([100.0, 1536.0, 4_194_304.0].map(bytes), ["100 B", "1.5 KiB", "4 MiB"]);
        assert_eq!([0.1, 10.0, 1000.0].map(microseconds), ["100 ns", "10 µs", "1 ms"]);
    }
}
