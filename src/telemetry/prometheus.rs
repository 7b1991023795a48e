//! Renders the catalogue in Prometheus's text format, for the server's `/metrics`.

use std::fmt::{Display, Write};

use super::catalogue::{self, Metric};
use super::snapshot::{Reading, ServerSnapshot};
use crate::stats::Histogram;

pub fn render(server: &ServerSnapshot, with_triton_metrics: bool) -> String {
    let mut text = String::new();
    for metric in catalogue::ALL {
        if with_triton_metrics || !matches!(metric.reading, Reading::Triton(_)) {
            write_metric(&mut text, metric, server);
        }
    }
    text
}

fn write_metric(text: &mut String, metric: &Metric, server: &ServerSnapshot) {
    let Metric { name, kind, help, reading } = *metric;
    let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    let mut sample = |labels: &[(&str, &str)], value: u64| write_sample(text, name, "", labels, &value);
    match reading {
        Reading::Server(read) => sample(&[], read(server)),
        Reading::Labelled(read) => read(server, &mut sample),
        Reading::Device(read) => {
            for device in &server.engine.devices {
                if let Some(value) = read(device) {
                    sample(&[("device", &device.id)], value);
                }
            }
        }
        Reading::Model(read) => {
            for model in &server.models {
                sample(&[("model", &model.name)], read(model));
            }
        }
        Reading::Version(read) => {
            for version in server.versions_of_several() {
                if let Some(value) = read(version) {
                    sample(&version.labels(), value);
                }
            }
        }
        Reading::Triton(read) => {
            for version in &server.versions {
                if let Some(stats) = version.stats {
                    sample(&version.labels(), read(stats));
                }
            }
        }
        Reading::ModelHistogram(read) => {
            for model in &server.models {
                write_histogram(text, name, &[("model", &model.name)], read(model));
            }
        }
        Reading::VersionHistogram(read) => {
            for version in server.versions_of_several() {
                if let Some(stats) = version.stats {
                    write_histogram(text, name, &version.labels(), read(stats));
                }
            }
        }
    }
}

/// Prometheus's buckets are cumulative: each counts the values up to its bound, `le`.
fn write_histogram(text: &mut String, name: &str, labels: &[(&str, &str)], histogram: &Histogram) {
    let mut total = 0;
    for (index, count) in histogram.counts().iter().enumerate() {
        total += count;
        let bound = histogram.bounds().get(index).map_or_else(|| "+Inf".into(), f64::to_string);
        write_sample(text, name, "_bucket", &[labels, &[("le", &bound)]].concat(), &total);
    }
    write_sample(text, name, "_sum", labels, &histogram.sum());
    write_sample(text, name, "_count", labels, &total);
}

fn write_sample(text: &mut String, name: &str, suffix: &str, labels: &[(&str, &str)], value: &dyn Display) {
    text.push_str(name);
    text.push_str(suffix);
    for (index, (key, label)) in labels.iter().enumerate() {
        text.push(if index == 0 { '{' } else { ',' });
        text.push_str(key);
        text.push_str("=\"");
        for letter in label.chars() {
            match letter {
                '\\' => text.push_str("\\\\"),
                '"' => text.push_str("\\\""),
                '\n' => text.push_str("\\n"),
                _ => text.push(letter),
            }
        }
        text.push('"');
    }
    let _ = writeln!(text, "{} {value}", if labels.is_empty() { "" } else { "}" });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let mut histogram = Histogram::BATCH_SIZE;
        for rows in [1.0, 2.0, 3.0, 4.0, 5000.0] {
            histogram.record(rows);
        }
        let mut text = String::new();
        write_histogram(&mut text, "rows", &[("model", "m")], &histogram);
        let lines: Vec<_> = text.lines().collect();
        let bucket = |bound, count| format!("rows_bucket{{model=\"m\",le=\"{bound}\"}} {count}");
        assert_eq!(lines[..3], [bucket("1", 1), bucket("2", 2), bucket("4", 4)]);
        assert_eq!(lines[10..12], [bucket("1024", 4), bucket("+Inf", 5)]);
        assert_eq!(lines[12..], ["rows_sum{model=\"m\"} 5010", "rows_count{model=\"m\"} 5"]);
    }

    #[test]
    fn names_and_types_follow_the_conventions() {
        for (index, metric) in catalogue::ALL.iter().enumerate() {
            let name = metric.name;
            assert!(catalogue::ALL[..index].iter().all(|earlier| earlier.name != name), "{name} is there twice");
            let is_histogram = matches!(metric.reading, Reading::ModelHistogram(_) | Reading::VersionHistogram(_));
            assert_eq!(metric.kind == "histogram", is_histogram, "{name}");
            if name.starts_with("vkserve_") {
                assert_eq!(metric.kind == "counter", name.ends_with("_total"), "{name}");
            }
        }
    }
}
