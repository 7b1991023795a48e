//! A report in words and tables, for a terminal and for the HTML page.

use std::fmt;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

use super::{Hosting, Latency, ModelReport, PhaseReport, Report, SweepReport};

/// A header and rows. The first `LEFT` columns hold words, and the others numbers.
pub type Cells = Vec<Vec<String>>;
pub const LEFT: usize = 2;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.title.is_empty() {
            writeln!(f, "{}\n", self.title)?;
        }
        self.hosted.iter().flat_map(Hosting::lines).try_for_each(|line| writeln!(f, "{line}"))?;
        for phase in &self.phases {
            writeln!(f, "\n{}", phase.heading())?;
            write_table(f, self.cells(phase))?;
            self.remarks(phase).iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
            if let Some(sweep) = &phase.sweep {
                writeln!(f)?;
                write_table(f, sweep.cells())?;
            }
        }
        Ok(())
    }
}

fn write_table(f: &mut fmt::Formatter<'_>, cells: Cells) -> fmt::Result {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(cells);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < LEFT { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.lines().try_for_each(|line| writeln!(f, "{}", line.trim_end()))
}

impl Report {
    pub(super) fn cells(&self, phase: &PhaseReport) -> Cells {
        let header = [
            "Model",
            "Traffic",
            "Per second",
            "Goodput",
            "p50 ms",
            "p99 ms",
            "p99.9 ms",
            "Batch",
            "Refused",
            "Expired",
        ];
        let rows = self.rows_of(phase).map(|model| {
            let Latency { p50_ms, p99_ms, p999_ms, .. } = model.latency;
            let figures = [Some(model.throughput), Some(model.goodput), p50_ms, p99_ms, p999_ms, model.mean_batch];
            let counts = [model.refused, model.expired].map(|count| count.to_string());
            [model.name.clone(), model.traffic()].into_iter().chain(figures.map(figure)).chain(counts).collect()
        });
        [header.map(String::from).into()].into_iter().chain(rows).collect()
    }

    /// What does not fit the table.
    pub(super) fn remarks(&self, phase: &PhaseReport) -> Vec<String> {
        let mut remarks: Vec<_> = self.rows_of(phase).flat_map(ModelReport::remarks).collect();
        let sum = |count: fn(&ModelReport) -> u64| self.rows_of(phase).map(count).sum::<u64>();
        let checked = sum(|it| it.checked);
        let answered = sum(|it| it.answered);
        let wrong = sum(|it| it.wrong);
        remarks.push(format!("{checked} of {answered} answers were compared with solo runs, and {wrong} were wrong."));
        if phase.loads > 0 {
            let PhaseReport { loads, new_pipelines, .. } = phase;
            remarks
                .push(format!("Meanwhile there were {loads} loads and unloads, with {new_pipelines} new pipelines."));
        }
        for device in phase.devices.iter().filter(|device| device.peak_reserved_bytes > 0) {
            let budget =
                device.budget_bytes.map_or(String::new(), |bytes| format!(" of a budget of {}", ByteSize(bytes)));
            remarks.push(format!("{} has held at most {}{budget}.", device.id, ByteSize(device.peak_reserved_bytes)));
        }
        if let Some(SweepReport { quantile, highest_rate, steps }) = &phase.sweep {
            let share = format!("{} answered within the target", percent(Some(*quantile)));
            remarks.push(match highest_rate {
                None => format!("No rate had {share}."),
                Some(_) if steps.iter().all(|step| step.holds) => {
                    format!("Every rate up to {} requests/s had {share}; no higher was tried.", figure(*highest_rate))
                }
                Some(_) => format!("The highest rate with {share} was {} requests/s.", figure(*highest_rate)),
            });
        }
        remarks
    }
}

impl Hosting {
    pub(super) fn lines(&self) -> Vec<String> {
        let Self { name, copies, device, device_name, precision, .. } = self;
        let copies = if *copies > 1 { format!(" in {copies} copies") } else { String::new() };
        let tier = self.tier.as_ref().map_or(String::new(), |tier| format!(" ({device_name}), {tier} tier"));
        let precision: String = precision.iter().map(|precision| format!(", {precision}")).collect();
        let shapes: String = self.shapes.iter().map(|(input, shape)| format!(", {input} {shape:?}")).collect();
        let unbatchable = self.unbatchable.iter().map(|reason| format!("{name} is not batched: {reason}"));
        let fallbacks = self.fallbacks.iter().map(|fallback| format!("{name}: {fallback}"));
        let first = format!("{name}{copies} on {device}{tier}{precision}{shapes}");
        [first].into_iter().chain(unbatchable).chain(fallbacks).collect()
    }
}

impl PhaseReport {
    pub(super) fn heading(&self) -> String {
        format!("Phase {}, {} s", self.name, self.seconds)
    }
}

impl ModelReport {
    /// Its name, told apart from the same model's at another priority.
    pub(super) fn label(&self) -> String {
        if self.priority == "normal" { self.name.clone() } else { format!("{} ({})", self.name, self.priority) }
    }

    fn traffic(&self) -> String {
        let pace = match self.concurrency {
            Some(1) => "1 caller".to_owned(),
            Some(callers) => format!("{callers} callers"),
            None => format!("{}/s", figure(self.rate)),
        };
        if self.priority == "normal" { pace } else { format!("{pace}, {}", self.priority) }
    }

    fn remarks(&self) -> Vec<String> {
        let Self { page_ins, parked, expiry, .. } = self;
        let times = |it: &Latency| {
            format!("p50 {}, p99 {}, max {} ms", figure(it.p50_ms), figure(it.p99_ms), figure(it.max_ms))
        };
        let name = self.label();
        let mut remarks = Vec::new();
        if let Some(target) = self.target_ms {
            remarks.push(format!("{name}: {} of requests were answered within {target} ms.", percent(self.on_time)));
        }
        if page_ins + parked.count > 0 {
            let count = parked.count;
            remarks.push(format!("{name}: {page_ins} page-ins; {count} requests found it parked: {}.", times(parked)));
        }
        if expiry.count > 0 {
            remarks.push(format!("{name}: expired requests were answered after their deadline by {}.", times(expiry)));
        }
        remarks
    }
}

impl SweepReport {
    pub(super) fn cells(&self) -> Cells {
        let rows = self.steps.iter().map(|step| {
            let holds = if step.holds { "yes" } else { "no" };
            vec![format!("{}/s", figure(Some(step.rate))), holds.to_owned(), percent(step.on_time), figure(step.p99_ms)]
        });
        [["Rate", "Holds", "In time", "p99 ms"].map(String::from).into()].into_iter().chain(rows).collect()
    }
}

/// At least three digits, or two below 0.1.
fn figure(value: Option<f64>) -> String {
    let Some(value) = value else { return "-".to_owned() };
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound && value != 0.0).count();
    format!("{value:.decimals$}")
}

/// Rounded down, so that 100% means all.
fn percent(share: Option<f64>) -> String {
    share.map_or("-".to_owned(), |share| format!("{}%", (share * 1e4 + 1e-9).floor() / 1e2))
}
