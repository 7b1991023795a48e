//! A report as one HTML page.

use std::fmt::{self, Display, Formatter};

use super::plot::{self, Line, Plot};
use super::text::{Cells, LEFT};
use super::{Hosting, ModelReport, PhaseReport, Report, Usage};

const STYLE: &str = "\
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: 0.25em 1.5em 0.25em 0; text-align: right; border-bottom: 1px solid #eee; white-space: nowrap }
.word { text-align: left }
.warning { background: #fff4dc; border-left: 4px solid #e69f00; padding: 0.5em 1em }
figure { display: inline-block; vertical-align: top; margin: 1em 1em 0 0; width: 520px; max-width: 100% }
figcaption span { margin-left: 1em; white-space: nowrap }
svg { max-width: 100%; height: auto }";

pub struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let title = escape(if report.title.is_empty() { "vkserve bench" } else { &report.title });
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
        writeln!(f, "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">")?;
        writeln!(f, "<title>{title}</title>\n<style>\n{STYLE}\n</style>\n<h1>{title}</h1>")?;
        write_list(f, report.hosted.iter().flat_map(Hosting::lines))?;
        report.warnings.iter().try_for_each(|warning| writeln!(f, "<p class=\"warning\">{}</p>", escape(warning)))?;
        for phase in &report.phases {
            writeln!(f, "<h2>{}</h2>", escape(&phase.heading()))?;
            write_table(f, report.cells(phase))?;
            write_list(f, report.remarks(phase))?;
            phase.sweep.iter().try_for_each(|sweep| write_table(f, sweep.cells()))?;
            plots(report, phase).iter().try_for_each(|plot| write_figure(f, plot))?;
        }
        writeln!(f, "</html>")
    }
}

fn plots(report: &Report, phase: &PhaseReport) -> Vec<Plot> {
    let each_model = |points: fn(&ModelReport) -> Vec<(f64, f64)>| {
        report.rows_of(phase).map(|model| Line { name: model.label(), points: points(model) }).collect()
    };
    let memory = |name: &str, bytes: fn(&Usage) -> Option<u64>| {
        let points = phase.memory.iter().filter_map(|it| Some((it.seconds, bytes(it)? as f64 / f64::from(1 << 20))));
        vec![Line { name: name.to_owned(), points: points.collect() }]
    };
    let over_time = |title, lines| Plot { title, x_title: "seconds", x_label: plot::number, lines };

    let mut plots = vec![
        Plot {
            title: "Latency, ms",
            x_title: "percentile",
            x_label: percentile,
            lines: each_model(|it| {
                it.quantiles_ms.iter().map(|&(share, time)| (-(1.0 - share).log10(), time)).collect()
            }),
        },
        over_time(
            "p99, ms",
            each_model(|it| it.timeline.iter().filter_map(|at| Some((at.seconds, at.p99_ms?))).collect()),
        ),
        over_time(
            "Answers per second",
            each_model(|it| it.timeline.iter().map(|at| (at.seconds, at.throughput)).collect()),
        ),
        over_time("Device memory, MiB", memory("reserved", |usage| Some(usage.device_bytes))),
        over_time("Host memory, MiB", memory("resident", |usage| usage.host_bytes)),
    ];
    if let Some(sweep) = &phase.sweep {
        let mut points: Vec<_> = sweep.steps.iter().filter_map(|step| Some((step.rate, step.p99_ms?))).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let lines = vec![Line { name: "slowest model".to_owned(), points }];
        plots
            .insert(0, Plot { title: "p99 by rate, ms", x_title: "requests per second", x_label: plot::number, lines });
    }
    plots
}

/// Labels an axis that counts nines: 2 is the 99th percentile.
fn percentile(nines: &f64) -> String {
    if nines.fract() == 0.0 { plot::number(&(100.0 - 10_f64.powf(2.0 - nines))) } else { String::new() }
}

fn write_figure(f: &mut Formatter<'_>, plot: &Plot) -> fmt::Result {
    let Some(svg) = plot.to_svg() else { return Ok(()) };
    write!(f, "<figure><figcaption><b>{}</b>", plot.title)?;
    for (index, line) in plot.lines.iter().enumerate() {
        write!(f, " <span><b style=\"color: {}\">&#9632;</b> {}</span>", plot::colour(index), escape(&line.name))?;
    }
    writeln!(f, "</figcaption>\n{svg}</figure>")
}

fn write_table(f: &mut Formatter<'_>, cells: Cells) -> fmt::Result {
    writeln!(f, "<table>")?;
    for (index, row) in cells.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        write!(f, "<tr>")?;
        for (column, cell) in row.iter().enumerate() {
            write!(f, "<{tag}{}>{}</{tag}>", if column < LEFT { " class=\"word\"" } else { "" }, escape(cell))?;
        }
        writeln!(f, "</tr>")?;
    }
    writeln!(f, "</table>")
}

fn write_list(f: &mut Formatter<'_>, items: impl IntoIterator<Item = String>) -> fmt::Result {
    writeln!(f, "<ul>")?;
    items.into_iter().try_for_each(|item| writeln!(f, "<li>{}</li>", escape(&item)))?;
    writeln!(f, "</ul>")
}

/// For the text of an element.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
