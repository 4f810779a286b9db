//! A table, for a terminal or a page.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
}

pub struct Table {
    pub columns: Vec<(String, Align)>,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub cells: Vec<String>,
    /// Takes the place of the columns that have no cell.
    pub remark: Option<String>,
}

impl Table {
    /// The first columns hold words, and the others numbers.
    pub fn new(words: &[&str], numbers: &[&str]) -> Self {
        let words = words.iter().map(|&name| (name.into(), Align::Left));
        let numbers = numbers.iter().map(|&name| (name.into(), Align::Right));
        Self { columns: words.chain(numbers).collect(), rows: Vec::new() }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(Row { cells: Vec::from_iter(cells), remark: None });
    }

    pub fn push_remark(&mut self, cells: impl IntoIterator<Item = String>, remark: String) {
        self.rows.push(Row { cells: Vec::from_iter(cells), remark: Some(remark) });
    }

    /// As plain text, the heading first.
    pub fn lines(&self) -> Vec<String> {
        let names = self.columns.iter().map(|(name, _)| name.clone());
        let heading = Row { cells: names.collect(), remark: None };
        let rows = || [&heading].into_iter().chain(&self.rows);
        let width = |column: usize| {
            rows().filter_map(|row| Some(row.cells.get(column)?.chars().count())).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.columns.len()).map(width).collect();
        let line = |row: &Row| {
            let cells = row.cells.iter().zip(&self.columns).zip(&widths);
            let padded = cells.map(|((cell, (_, align)), &width)| match align {
                Align::Left => format!("{cell:width$}"),
                Align::Right => format!("{cell:>width$}"),
            });
            Vec::from_iter(padded.chain(row.remark.clone())).join("  ").trim_end().to_owned()
        };
        rows().map(line).collect()
    }

    pub(crate) fn class(&self, column: usize) -> &'static str {
        match self.columns.get(column) {
            Some((_, Align::Right)) => "number",
            _ => "word",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remark_does_not_widen_the_columns() {
        let mut table = Table::new(&["link"], &["µs"]);
        table.push(["a".into(), "1.25".into()]);
        table.push_remark(["other".into()], "unavailable".into());
        assert_eq!(table.lines(), ["link     µs", "a      1.25", "other  unavailable"]);
    }
}
