//! Line plots as SVG.

use std::error::Error;

use plotters::prelude::*;

/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

pub struct Plot {
    pub title: &'static str,
    pub x_title: &'static str,
    pub x_label: fn(&f64) -> String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// The colour of the line at `index`, for CSS.
pub fn colour(index: usize) -> String {
    let RGBColor(red, green, blue) = COLOURS[index % COLOURS.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn number(value: &f64) -> String {
    ((value * 1e4).round() / 1e4).to_string()
}

impl Plot {
    /// The axes, which start at 0, and the lines. `None` if there is nothing to draw.
    pub fn to_svg(&self) -> Option<String> {
        let points = self.lines.iter().flat_map(|line| &line.points).copied();
        let (right, top) = points.reduce(|most, point| (most.0.max(point.0), most.1.max(point.1)))?;
        let mut svg = String::new();
        self.draw(&mut svg, right.max(1e-3) * 1.02, top.max(1e-3) * 1.08).ok()?;
        Some(svg)
    }

    fn draw(&self, svg: &mut String, right: f64, top: f64) -> Result<(), Box<dyn Error>> {
        let area = SVGBackend::with_string(svg, (520, 280)).into_drawing_area();
        let mut layout = ChartBuilder::on(&area);
        layout.margin(10).x_label_area_size(42).y_label_area_size(52);
        let mut chart = layout.build_cartesian_2d(0.0..right, 0.0..top)?;
        (chart.configure_mesh().x_labels(6).y_labels(6).max_light_lines(0).bold_line_style(BLACK.mix(0.1)))
            .label_style(("sans-serif", 15))
            .x_desc(self.x_title)
            .x_label_formatter(&self.x_label)
            .y_label_formatter(&number)
            .draw()?;
        for (line, colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            let dot = if line.points.len() < 20 { 3 } else { 0 };
            let series = LineSeries::new(line.points.iter().copied(), colour.filled().stroke_width(2));
            chart.draw_series(series.point_size(dot))?;
        }
        Ok(area.present()?)
    }
}
