//! Draws line plots as SVG, with linear axes that start at 0.

use std::fmt::{self, Display, Formatter};

/// Okabe and Ito's palette, whose colours stay distinct for colour-blind readers.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

// The size of the image, and the edges of the plotting area within it, in pixels.
const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 280.0;
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 52.0;

/// An axis has at most this many ticks after the one at 0.
const MAX_TICKS: f64 = 6.0;
/// A series with fewer points than this has a dot on each.
const MAX_DOTS: usize = 20;

/// Displays as an `<svg>` element.
pub struct Plot<'a> {
    pub x_title: &'static str,
    /// Formats the label of a tick on the x axis.
    pub x_label: fn(f64) -> String,
    pub series: &'a [PlotSeries],
}

pub struct PlotSeries {
    pub name: String,
    pub points: Vec<PlotPoint>,
}

pub struct PlotPoint {
    pub x: f64,
    pub y: f64,
}

/// Returns the CSS colour of the series at `index`.
pub fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

/// Formats a number with at most four decimals.
pub fn number(value: f64) -> String {
    ((value * 1e4).round() / 1e4).to_string()
}

impl PlotSeries {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), points: Vec::new() }
    }

    /// Adds a point, unless `y` was not measured.
    pub fn add(&mut self, x: f64, y: Option<f64>) {
        if let Some(y) = y {
            self.points.push(PlotPoint { x, y });
        }
    }
}

impl Plot<'_> {
    pub fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.points.is_empty())
    }

    /// Returns the values at the far ends of the axes, which lie a little beyond every point.
    fn limits(&self) -> PlotPoint {
        let mut largest = PlotPoint { x: 1e-3, y: 1e-3 };
        for series in self.series {
            for point in &series.points {
                largest.x = largest.x.max(point.x);
                largest.y = largest.y.max(point.y);
            }
        }
        PlotPoint { x: largest.x * 1.02, y: largest.y * 1.08 }
    }
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let limits = self.limits();
        let pixel_x = |x: f64| LEFT + x / limits.x * (RIGHT - LEFT);
        let pixel_y = |y: f64| BOTTOM - y / limits.y * (BOTTOM - TOP);
        write!(f, r#"<svg width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}""#)?;
        writeln!(f, r#" font-size="12" text-anchor="middle">"#)?;
        for &tick in &ticks(limits.x) {
            let x = pixel_x(tick);
            writeln!(f, r#"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="gainsboro"/>"#)?;
            writeln!(f, r#"<text x="{x:.1}" y="{BOTTOM}" dy="18">{}</text>"#, (self.x_label)(tick))?;
        }
        for &tick in &ticks(limits.y) {
            let y = pixel_y(tick);
            writeln!(f, r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="gainsboro"/>"#)?;
            writeln!(f, r#"<text x="{LEFT}" y="{y:.1}" dx="-6" dy="4" text-anchor="end">{}</text>"#, number(tick))?;
        }
        writeln!(f, r#"<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="black"/>"#)?;
        writeln!(f, r#"<text x="{}" y="{BOTTOM}" dy="40">{}</text>"#, (LEFT + RIGHT) / 2.0, self.x_title)?;

        for (index, series) in self.series.iter().enumerate() {
            let colour = colour(index);
            let mut coordinates = String::new();
            for point in &series.points {
                let x = pixel_x(point.x);
                let y = pixel_y(point.y);
                coordinates += &format!("{x:.1},{y:.1} ");
                if series.points.len() < MAX_DOTS {
                    writeln!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)?;
                }
            }
            writeln!(f, r#"<polyline points="{coordinates}" fill="none" stroke="{colour}" stroke-width="2"/>"#)?;
        }
        writeln!(f, "</svg>")
    }
}

/// Returns the ticks of an axis from 0 to `limit`. Their spacing is 1, 2 or 5 times a power of ten.
fn ticks(limit: f64) -> Vec<f64> {
    let min_spacing = limit / MAX_TICKS;
    let power = 10_f64.powf(min_spacing.log10().floor());
    let spacing = match min_spacing / power {
        ..=1.0 => power,
        ..=2.0 => 2.0 * power,
        ..=5.0 => 5.0 * power,
        _ => 10.0 * power,
    };
    let mut ticks = Vec::new();
    for index in 0..=(limit / spacing) as u32 {
        ticks.push(f64::from(index) * spacing);
    }
    ticks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_numbers_within_the_axis() {
        let labels = |limit| ticks(limit).into_iter().map(number).collect::<Vec<_>>().join(" ");
        assert_eq!(labels(10.2), "0 2 4 6 8 10");
        assert_eq!(labels(21_400.0), "0 5000 10000 15000 20000");
        assert_eq!(labels(0.37), "0 0.1 0.2 0.3");
    }

    #[test]
    fn a_point_at_the_origin_is_drawn_in_the_corner_and_a_missing_one_is_left_out() {
        let mut series = PlotSeries::new("model");
        series.add(0.0, Some(0.0));
        series.add(1.0, None);
        let svg = Plot { x_title: "seconds", x_label: number, series: &[series] }.to_string();
        assert!(svg.contains(&format!("<polyline points=\"{LEFT:.1},{BOTTOM:.1} \"")), "{svg}");
    }
}
