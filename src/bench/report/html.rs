//! Formats a report as one self-contained HTML page, with tables and plots.

use std::fmt::{self, Display, Formatter};

use super::fields::{PhaseReport, Report};
use super::plot::{self, Plot, PlotPoint, PlotSeries};
use super::text::{TEXT_COLUMNS, TableCells};
use crate::collections;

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

const MIB: f64 = (1 << 20) as f64;

impl Report {
    /// Returns the tables and their plots as one page that needs no other file, no script and no network.
    pub fn to_html(&self) -> String {
        HtmlReport(self).to_string()
    }
}

struct HtmlReport<'a>(&'a Report);

impl Display for HtmlReport<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let title = escape(if report.title.is_empty() { "vkserve bench" } else { &report.title });
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
        writeln!(f, "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">")?;
        writeln!(f, "<title>{title}</title>\n<style>\n{STYLE}\n</style>\n<h1>{title}</h1>")?;
        write_list(f, &report.hosting_lines())?;
        for warning in &report.warnings {
            writeln!(f, "<p class=\"warning\">{}</p>", escape(warning))?;
        }
        for phase in &report.phases {
            writeln!(f, "<h2>{}</h2>", escape(&phase.heading()))?;
            write_table(f, &report.phase_table(phase))?;
            write_list(f, &report.phase_remarks(phase))?;
            if let Some(sweep) = &phase.sweep {
                write_table(f, &sweep.table())?;
            }
            write_sweep_plot(f, phase)?;
            write_model_plots(f, report, phase)?;
            write_memory_plots(f, phase)?;
        }
        writeln!(f, "</html>")
    }
}

fn write_sweep_plot(f: &mut Formatter<'_>, phase: &PhaseReport) -> fmt::Result {
    let Some(sweep) = &phase.sweep else { return Ok(()) };
    let mut p99 = PlotSeries::new("slowest model");
    for step in &sweep.steps {
        p99.add(step.rate, step.p99_ms);
    }
    collections::sort_by(&mut p99.points, |a: &PlotPoint, b| a.x.total_cmp(&b.x));
    let plot = Plot { x_title: "requests per second", x_label: plot::number, series: &[p99] };
    write_figure(f, "p99 by rate, ms", &plot)
}

fn write_model_plots(f: &mut Formatter<'_>, report: &Report, phase: &PhaseReport) -> fmt::Result {
    let mut all_latencies = Vec::new();
    let mut all_p99s = Vec::new();
    let mut all_throughputs = Vec::new();
    for row in &report.rows_of(phase) {
        let label = row.label();
        let mut latency = PlotSeries::new(&label);
        for &(quantile, latency_ms) in &row.quantiles_ms {
            let nines = -(1.0 - quantile).log10();
            latency.add(nines, Some(latency_ms));
        }
        let mut p99 = PlotSeries::new(&label);
        let mut throughput = PlotSeries::new(&label);
        for point in &row.timeline {
            p99.add(point.seconds, point.p99_ms);
            throughput.add(point.seconds, Some(point.throughput));
        }
        all_latencies.push(latency);
        all_p99s.push(p99);
        all_throughputs.push(throughput);
    }
    write_figure(f, "Latency, ms", &Plot { x_title: "percentile", x_label: percentile, series: &all_latencies })?;
    write_figure(f, "p99, ms", &over_time(&all_p99s))?;
    write_figure(f, "Answers per second", &over_time(&all_throughputs))
}

fn write_memory_plots(f: &mut Formatter<'_>, phase: &PhaseReport) -> fmt::Result {
    let mut device = PlotSeries::new("reserved");
    let mut host = PlotSeries::new("resident");
    for sample in &phase.memory {
        device.add(sample.seconds, Some(sample.device_bytes as f64 / MIB));
        host.add(sample.seconds, sample.host_bytes.map(|bytes| bytes as f64 / MIB));
    }
    write_figure(f, "Device memory, MiB", &over_time(&[device]))?;
    write_figure(f, "Host memory, MiB", &over_time(&[host]))
}

fn over_time(series: &[PlotSeries]) -> Plot<'_> {
    Plot { x_title: "seconds", x_label: plot::number, series }
}

/// Labels an axis that counts nines: 2 is the 99th percentile.
fn percentile(nines: f64) -> String {
    if nines.fract() == 0.0 { plot::number(100.0 - 10_f64.powf(2.0 - nines)) } else { String::new() }
}

fn write_figure(f: &mut Formatter<'_>, title: &str, plot: &Plot) -> fmt::Result {
    if plot.is_empty() {
        return Ok(());
    }
    write!(f, "<figure><figcaption><b>{title}</b>")?;
    for (index, series) in plot.series.iter().enumerate() {
        write!(f, " <span><b style=\"color: {}\">&#9632;</b> {}</span>", plot::colour(index), escape(&series.name))?;
    }
    writeln!(f, "</figcaption>\n{plot}</figure>")
}

fn write_table(f: &mut Formatter<'_>, cells: &TableCells) -> fmt::Result {
    writeln!(f, "<table>")?;
    for (index, row) in cells.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        write!(f, "<tr>")?;
        for (column, cell) in row.iter().enumerate() {
            let class = if column < TEXT_COLUMNS { " class=\"word\"" } else { "" };
            write!(f, "<{tag}{class}>{}</{tag}>", escape(cell))?;
        }
        writeln!(f, "</tr>")?;
    }
    writeln!(f, "</table>")
}

fn write_list(f: &mut Formatter<'_>, items: &[String]) -> fmt::Result {
    writeln!(f, "<ul>")?;
    for item in items {
        writeln!(f, "<li>{}</li>", escape(item))?;
    }
    writeln!(f, "</ul>")
}

/// Escapes the text of an element. The result is not safe inside an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
