//! One HTML file, with no script and nothing to fetch.

use askama::Template;

use crate::{Chart, Table};

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page {
    pub title: String,
    pub subtitle: String,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Heading(String),
    Subheading(String),
    Paragraph(String),
    /// Small print, an item each.
    Notes(Vec<String>),
    Table(Table),
    /// Side by side, as far as there is room.
    Charts(Vec<Chart>),
}

impl Page {
    pub fn html(&self) -> String {
        self.render().expect("writing into a string cannot fail")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Axis, Scale, Series, Style};

    const MARKUP: &str = "<q a=\"'>&";

    fn chart(points: Vec<(f64, f64)>) -> Chart {
        let axis =
            Axis { title: MARKUP, scale: Scale::Logarithmic(10.0), label: |_| MARKUP.into() };
        let series =
            Series { name: MARKUP.into(), colour: 9, style: Style::Dots, runs: vec![points] };
        Chart { title: MARKUP.into(), x: axis, y: axis, series: vec![series], dividers: vec![0.0] }
    }

    #[test]
    fn text_stays_text_everywhere() {
        let text = || MARKUP.to_owned();
        let mut table = Table::new(&[MARKUP], &[MARKUP]);
        table.push_remark([text()], text());
        let blocks = vec![
            Block::Heading(text()),
            Block::Subheading(text()),
            Block::Paragraph(text()),
            Block::Notes(vec![text()]),
            Block::Table(table),
            Block::Charts(vec![chart(vec![(1.0, 1.0)])]),
        ];
        let html = Page { title: text(), subtitle: text(), blocks }.html();
        assert!(!html.contains("<q") && !html.contains("a=\"'"), "{html}");
        assert!(html.contains("&#60;q") && html.contains("&lt;q"), "{html}");
    }

    #[test]
    fn points_that_an_axis_cannot_show_are_left_out() {
        let points =
            vec![(1.0, 2.0), (2.0, 0.0), (3.0, -1.0), (4.0, f64::NAN), (f64::INFINITY, 1.0)];
        assert_eq!(chart(points).svg().matches("<circle").count(), 1);
        assert!(chart(Vec::new()).svg().ends_with("</svg>\n"));
    }
}
