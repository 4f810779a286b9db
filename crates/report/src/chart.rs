//! Draws series of points as SVG. Titles and legends are the page's, so that they can wrap.

use std::io;

use plotters::prelude::*;

use crate::axis::{Axis, Ruler};

/// plotters rounds to whole units, so there are several to a pixel.
const UNIT: u32 = 4;
const SIZE: (u32, u32) = (480 * UNIT, 310 * UNIT);
/// Told apart with any colour vision, on white and on black.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x1f, 0x7f, 0xc9),
    RGBColor(0xe0, 0x6c, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xc4, 0x62, 0xa3),
    RGBColor(0x85, 0x8b, 0x94),
    RGBColor(0xc9, 0xa2, 0x00),
];
const GREY: RGBColor = RGBColor(0x80, 0x86, 0x90);

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    /// Upright lines, at these values of x.
    pub dividers: Vec<f64>,
}

pub struct Series {
    pub name: String,
    /// Series with the same number have the same colour.
    pub colour: usize,
    pub style: Style,
    /// A line is broken between two runs.
    pub runs: Vec<Vec<(f64, f64)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Dots,
    Line,
}

impl Series {
    fn rgb(&self) -> RGBColor {
        COLOURS[self.colour % COLOURS.len()]
    }

    pub(crate) fn css_colour(&self) -> String {
        let RGBColor(red, green, blue) = self.rgb();
        format!("#{red:02x}{green:02x}{blue:02x}")
    }

    pub(crate) fn class(&self) -> &'static str {
        match self.style {
            Style::Dots => "dots",
            Style::Line => "line",
        }
    }
}

impl Chart {
    pub(crate) fn svg(&self) -> String {
        let mut svg = String::new();
        self.draw(&mut svg).expect("drawing into a string cannot fail");
        svg
    }

    fn shown<'a>(&self, run: &'a [(f64, f64)]) -> impl Iterator<Item = (f64, f64)> + Clone + 'a {
        let scales = (self.x.scale, self.y.scale);
        run.iter().copied().filter(move |&(x, y)| scales.0.shows(x) && scales.1.shows(y))
    }

    fn draw(&self, svg: &mut String) -> Result<(), DrawingAreaErrorKind<io::Error>> {
        let points = self.series.iter().flat_map(|it| &it.runs).flat_map(|run| self.shown(run));
        let across = Ruler::around(self.x.scale, points.clone().map(|(x, _)| x));
        let up = Ruler::around(self.y.scale, points.map(|(_, y)| y));
        let height = up.range();

        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        let mut plot = ChartBuilder::on(&area)
            .margin_top(10 * UNIT)
            .margin_right(22 * UNIT)
            .x_label_area_size(42 * UNIT)
            .y_label_area_size(66 * UNIT)
            .build_cartesian_2d(across, up)?;
        plot.configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GREY.mix(0.2).stroke_width(UNIT))
            .axis_style(GREY.mix(0.6).stroke_width(UNIT))
            .set_all_tick_mark_size(4 * UNIT)
            .label_style(("sans-serif", 15 * UNIT).into_font().color(&GREY))
            .x_desc(self.x.title)
            .y_desc(self.y.title)
            .x_label_formatter(&|&value| (self.x.label)(value))
            .y_label_formatter(&|&value| (self.y.label)(value))
            .draw()?;
        for &x in self.dividers.iter().filter(|&&x| self.x.scale.shows(x)) {
            let (ends, pen) = ([(x, height.start), (x, height.end)], GREY.stroke_width(UNIT));
            plot.draw_series(DashedLineSeries::new(ends, 3 * UNIT, 4 * UNIT, pen))?;
        }
        for series in &self.series {
            let colour = series.rgb();
            for points in series.runs.iter().map(|run| self.shown(run)) {
                let dot = |at| Circle::new(at, 5 * UNIT / 2, colour.mix(0.55).filled());
                let pen = colour.stroke_width(7 * UNIT / 4);
                match series.style {
                    Style::Dots => plot.draw_series(points.map(dot))?,
                    Style::Line => plot.draw_series(LineSeries::new(points, pen))?,
                };
            }
        }
        area.present()
    }
}
