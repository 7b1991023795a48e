//! Terminal output that the commands share: styles, tables, JSON, sizes and durations.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{CellAlignment, Table, presets};
use vkserve::cli_support::summarize_fallbacks;
use vkserve::{EngineStats, ModelStats};

pub const HEADING: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Prints a line on stderr. Unlike `eprintln!`, this does not panic if stderr is closed.
pub fn eprint_line(line: impl Display) {
    let _ = writeln!(anstream::stderr(), "{line}");
}

/// Prints aligned columns. A title that starts with `>` right-aligns its column.
pub fn table<const N: usize>(
    out: &mut dyn Write,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header.map(|title| title.trim_start_matches('>'))).add_rows(rows);
    for (column, title) in table.column_iter_mut().zip(header) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if title.starts_with('>') { CellAlignment::Right } else { CellAlignment::Left });
    }
    for (index, line) in table.lines().enumerate() {
        writeln!(out, "{}", styled(if index == 0 { HEADING } else { Style::new() }, line.trim_end()))?;
    }
    Ok(())
}

/// Prints `object` with the `version` of its format. The version stays the same as long as fields are only added.
pub fn json(out: &mut dyn Write, version: u32, mut object: serde_json::Value) -> io::Result<()> {
    object["version"] = version.into();
    writeln!(out, "{object:#}")
}

/// Keeps only these `fields` of a JSON object.
pub fn select_fields(mut object: serde_json::Value, fields: &[&str]) -> serde_json::Value {
    fields.iter().map(|&field| (field, object[field].take())).collect()
}

pub fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

pub fn duration(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds < 1e-3 => format!("{:.0} µs", seconds * 1e6),
        seconds if seconds < 1.0 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{seconds:.1} s"),
    }
}

/// Formats a tensor's type, as in `f32[N,3]`.
pub fn tensor_type(dtype: impl Display, axes: &[impl ToString]) -> String {
    format!("{dtype}[{}]", axes.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

/// Formats where a model runs, as in `vulkan:0 (NVIDIA H100), matrix tier, f16`.
pub fn placement(model: &ModelStats) -> String {
    match model.tier {
        Some(tier) => format!("{} ({}), {tier} tier, {}", model.device, model.device_name, model.precision),
        None => format!("{}, {}", model.device, model.precision),
    }
}

/// As [`all_reasons`], with one line for all the nodes that a model runs on the CPU.
pub fn reasons(engine: &EngineStats) -> Vec<String> {
    let mut engine = engine.clone();
    for model in &mut engine.models {
        model.fallbacks = summarize_fallbacks(&model.fallbacks);
    }
    all_reasons(&engine)
}

/// Lists the fallbacks, failures and unused adapters of an engine. A reason that an earlier one contains is left out.
pub fn all_reasons(engine: &EngineStats) -> Vec<String> {
    let mut reasons: Vec<String> = Vec::new();
    let mut add = |prefix: &str, reason: &str| {
        if !reasons.iter().any(|earlier| earlier.contains(reason)) {
            reasons.push(format!("{prefix}{reason}"));
        }
    };
    for model in &engine.models {
        model.fallbacks.iter().for_each(|fallback| add("", fallback));
        model.last_failure.iter().for_each(|error| add(&format!("{} was restarted: ", model.name), error));
    }
    for device in &engine.devices {
        device.notes.iter().chain(&device.last_failure).for_each(|note| add(&format!("{}: ", device.id), note));
    }
    engine.passed_over.iter().for_each(|adapter| add("not using ", &adapter.to_string()));
    reasons
}
