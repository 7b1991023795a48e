//! Formats a report as text. The HTML page uses the same sentences and table cells.

use std::fmt;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

use super::fields::{HostedModel, Latency, ModelReport, PhaseReport, Report, SweepReport};
use crate::collections::CollectSmall;
use crate::stats::summarize_fallbacks;

/// The cells of a table, row by row. The first row is the header.
pub type TableCells = Vec<Vec<String>>;
/// This many columns of a table hold words and are aligned left. The others hold numbers.
pub const TEXT_COLUMNS: usize = 2;

const PHASE_HEADER: [&str; 10] =
    ["Model", "Traffic", "Per second", "Goodput", "p50 ms", "p99 ms", "p99.9 ms", "Batch", "Refused", "Expired"];
const SWEEP_HEADER: [&str; 4] = ["Rate", "Holds", "In time", "p99 ms"];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.title.is_empty() {
            writeln!(f, "{}\n", self.title)?;
        }
        write_lines(f, &self.hosting_lines())?;
        for phase in &self.phases {
            writeln!(f, "\n{}", phase.heading())?;
            write_table(f, self.phase_table(phase))?;
            write_lines(f, &self.phase_remarks(phase))?;
            if let Some(sweep) = &phase.sweep {
                writeln!(f)?;
                write_table(f, sweep.table())?;
            }
        }
        Ok(())
    }
}

fn write_lines(f: &mut fmt::Formatter<'_>, lines: &[String]) -> fmt::Result {
    for line in lines {
        writeln!(f, "{line}")?;
    }
    Ok(())
}

fn write_table(f: &mut fmt::Formatter<'_>, cells: TableCells) -> fmt::Result {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(cells);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < TEXT_COLUMNS { CellAlignment::Left } else { CellAlignment::Right });
    }
    for line in table.lines() {
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

fn table_with_header(header: &[&str]) -> TableCells {
    vec![header.iter().map(|&title| title.to_owned()).collect_small()]
}

impl Report {
    /// Says where each model ran, why it was not batched, and which fallbacks it had.
    pub(super) fn hosting_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for hosted in &self.hosted {
            let name = &hosted.name;
            lines.push(hosted.summary());
            if let Some(reason) = &hosted.unbatchable {
                lines.push(format!("{name} is not batched: {reason}"));
            }
            for fallback in summarize_fallbacks(&hosted.fallbacks) {
                lines.push(format!("{name}: {fallback}"));
            }
        }
        lines
    }

    pub(super) fn phase_table(&self, phase: &PhaseReport) -> TableCells {
        let mut table = table_with_header(&PHASE_HEADER);
        for row in &self.rows_of(phase) {
            table.push(vec![
                row.name.clone(),
                row.traffic_summary(),
                figure(Some(row.throughput)),
                figure(Some(row.goodput)),
                figure(row.latency.p50_ms),
                figure(row.latency.p99_ms),
                figure(row.latency.p999_ms),
                figure(row.mean_batch),
                row.refused.to_string(),
                row.expired.to_string(),
            ]);
        }
        table
    }

    /// Returns sentences for the results that have no column in the phase's table.
    pub(super) fn phase_remarks(&self, phase: &PhaseReport) -> Vec<String> {
        let mut remarks = Vec::new();
        let mut checked = 0;
        let mut answered = 0;
        let mut wrong = 0;
        for row in &self.rows_of(phase) {
            row.add_remarks(&mut remarks);
            checked += row.checked;
            answered += row.answered;
            wrong += row.wrong;
        }
        remarks.push(format!("{checked} of {answered} answers were compared with solo runs, and {wrong} were wrong."));
        if phase.loads > 0 {
            let PhaseReport { loads, new_pipelines, .. } = phase;
            let churn = format!("Meanwhile there were {loads} loads and unloads, with {new_pipelines} new pipelines.");
            remarks.push(churn);
        }
        for device in &phase.devices {
            if device.peak_reserved_bytes > 0 {
                let peak = ByteSize(device.peak_reserved_bytes);
                remarks.push(match device.budget_bytes {
                    Some(budget) => {
                        format!("{} has held at most {peak} of a budget of {}.", device.id, ByteSize(budget))
                    }
                    None => format!("{} has held at most {peak}.", device.id),
                });
            }
        }
        if let Some(sweep) = &phase.sweep {
            remarks.push(sweep.conclusion());
        }
        remarks
    }
}

impl HostedModel {
    /// Returns a line such as `resnet in 8 copies on vulkan:0 (NVIDIA H100), matrix tier, f16, x [1, 3, 224, 224]`.
    fn summary(&self) -> String {
        let mut line = self.name.clone();
        if self.copies > 1 {
            line += &format!(" in {} copies", self.copies);
        }
        line += &format!(" on {}", self.device);
        if let Some(tier) = &self.tier {
            line += &format!(" ({}), {tier} tier", self.device_name);
        }
        if let Some(precision) = &self.precision {
            line += &format!(", {precision}");
        }
        for (input, shape) in &self.shapes {
            line += &format!(", {input} {shape:?}");
        }
        line
    }
}

impl PhaseReport {
    pub(super) fn heading(&self) -> String {
        format!("Phase {}, {} s", self.name, self.seconds)
    }
}

impl ModelReport {
    /// Returns the model's name, with the priority unless that is normal. A phase may send one model two priorities.
    pub(super) fn label(&self) -> String {
        if self.priority == "normal" { self.name.clone() } else { format!("{} ({})", self.name, self.priority) }
    }

    fn traffic_summary(&self) -> String {
        let load = match self.concurrency {
            Some(1) => "1 caller".to_owned(),
            Some(callers) => format!("{callers} callers"),
            None => format!("{}/s", figure(self.rate)),
        };
        if self.priority == "normal" { load } else { format!("{load}, {}", self.priority) }
    }

    fn add_remarks(&self, remarks: &mut Vec<String>) {
        let Self { page_ins, parked, expiry, .. } = self;
        let name = self.label();
        if let Some(target) = self.target_ms {
            remarks.push(format!("{name}: {} of requests were answered within {target} ms.", percent(self.on_time)));
        }
        if page_ins + parked.count > 0 {
            let times = quantiles(parked);
            remarks.push(format!("{name}: {page_ins} page-ins; {} requests found it parked: {times}.", parked.count));
        }
        if expiry.count > 0 {
            let times = quantiles(expiry);
            remarks.push(format!("{name}: expired requests were answered after their deadline by {times}."));
        }
    }
}

impl SweepReport {
    pub(super) fn table(&self) -> TableCells {
        let mut table = table_with_header(&SWEEP_HEADER);
        for step in &self.steps {
            let rate = format!("{}/s", figure(Some(step.rate)));
            let holds = if step.holds { "yes" } else { "no" };
            table.push(vec![rate, holds.to_owned(), percent(step.on_time), figure(step.p99_ms)]);
        }
        table
    }

    fn conclusion(&self) -> String {
        let goal = format!("{} answered within the target", percent(Some(self.quantile)));
        let rate = figure(self.highest_rate);
        if self.highest_rate.is_none() {
            format!("No rate had {goal}.")
        } else if self.steps.iter().all(|step| step.holds) {
            format!("Every rate up to {rate} requests/s had {goal}; no higher was tried.")
        } else {
            format!("The highest rate with {goal} was {rate} requests/s.")
        }
    }
}

fn quantiles(times: &Latency) -> String {
    format!("p50 {}, p99 {}, max {} ms", figure(times.p50_ms), figure(times.p99_ms), figure(times.max_ms))
}

/// Formats a value with three significant digits, but with no more than three decimals and no rounding of whole digits.
fn figure(value: Option<f64>) -> String {
    let Some(value) = value else { return "-".to_owned() };
    let decimals = match value {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

/// Formats a share as a percentage. The figure is rounded down, so that 100% means all.
fn percent(share: Option<f64>) -> String {
    share.map_or("-".to_owned(), |share| format!("{}%", (share * 1e4 + 1e-9).floor() / 1e2))
}
