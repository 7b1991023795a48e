//! `/metrics`, in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::{BOUNDS, Protocol, STATUSES, outcomes};
use crate::server::front::Shared;
use crate::server::repository::{Row, Standing, Survey};
use crate::{DeviceStats, Health, ModelStats, Residency};

/// A name, what it means, and how to read it off a `T`. A counter's name ends in `_total`.
type Series<T, Value = u64> = (&'static str, &'static str, fn(&T) -> Value);

const SERVER: [Series<Survey>; 3] = [
    ("vkserve_parked_bytes", "Weights of parked models in host memory.", |it| it.engine.parked_bytes),
    ("vkserve_spilled_bytes", "Weights of parked models on disk.", |it| it.engine.spilled_bytes),
    ("vkserve_stuck_threads", "Threads that have not come back from a driver.", |it| it.engine.stuck_threads as u64),
];

const DEVICE: [Series<DeviceStats, Option<u64>>; 5] = [
    ("vkserve_device_ready", "Whether the device can serve.", |it| Some((it.health == Health::Ready).into())),
    ("vkserve_device_memory_bytes", "Device memory in use.", |it| Some(it.memory_bytes)),
    ("vkserve_device_reserved_bytes", "Memory that counts against the budget.", |it| Some(it.reserved_bytes)),
    ("vkserve_device_budget_bytes", "The most that the device may reserve.", |it| it.budget_bytes),
    ("vkserve_device_rebuilds_total", "Times it was opened anew after a failure.", |it| Some(it.rebuilds)),
];

const MODEL: [Series<ModelStats>; 9] = [
    ("vkserve_model_version", "The version that serves.", |it| it.version),
    ("vkserve_model_resident", "Whether it is on its device.", |it| (it.residency == Residency::Resident).into()),
    ("vkserve_model_memory_bytes", "Its weights and working memory.", |it| it.weight_bytes + it.working_bytes),
    ("vkserve_model_fallbacks", "Reasons why it does not run as it was asked to.", |it| it.fallbacks.len() as u64),
    ("vkserve_queued_requests", "Requests that wait for their turn.", |it| it.queued as u64),
    ("vkserve_model_restarts_total", "Times it came back after a failure.", |it| it.restarts),
    ("vkserve_evictions_total", "Times it was parked.", |it| it.evictions),
    ("vkserve_page_ins_total", "Times it came back from being parked.", |it| it.page_ins),
    ("vkserve_saturated_batches_total", "Batches with a value too large for f16.", |it| it.saturated_batches),
];

/// Each gives a sum and a count.
const SUMMARIES: [Series<ModelStats, (f64, u64)>; 3] = [
    ("vkserve_queue_seconds", "Time in the queue.", |it| (it.queue_time.total.as_secs_f64(), it.queue_time.count)),
    ("vkserve_run_seconds", "Time in the run.", |it| (it.run_time.total.as_secs_f64(), it.run_time.count)),
    ("vkserve_batch_rows", "Rows in a batch.", |it| (it.rows as f64, it.batches)),
];

type TritonSeries = (&'static str, &'static str, fn(&Row, &ModelStats) -> u64);

const TRITON: [TritonSeries; 8] = [
    ("nv_inference_request_success", "counter", |_, it| it.requests.succeeded),
    ("nv_inference_request_failure", "counter", |_, it| outcomes(&it.requests)[1..].iter().map(|it| it.1).sum()),
    ("nv_inference_count", "counter", |_, it| it.rows),
    ("nv_inference_exec_count", "counter", |_, it| it.batches),
    ("nv_inference_request_duration_us", "counter", |row, _| row.counts.time.as_micros() as u64),
    ("nv_inference_queue_duration_us", "counter", |_, it| it.queue_time.total.as_micros() as u64),
    ("nv_inference_compute_infer_duration_us", "counter", |_, it| it.run_time.total.as_micros() as u64),
    ("nv_inference_pending_request_count", "gauge", |_, it| it.queued as u64),
];

pub fn metrics(shared: &Shared) -> String {
    let survey = shared.repository.survey();
    let mut page = Page::default();
    page.server(shared, &survey);
    for (name, help, value) in DEVICE {
        page.family(name, help);
        for device in &survey.engine.devices {
            value(device).into_iter().for_each(|value| page.sample("", &[("device", &device.id)], value));
        }
    }
    page.family("vkserve_model_ready", "Whether the model can serve.");
    for row in survey.models.iter().filter(|row| row.standing != Standing::Loading) {
        page.sample("", &[("model", &row.name)], u8::from(row.standing == Standing::Ready));
    }
    let loaded: Vec<_> = survey.models.iter().filter_map(|row| Some((row, row.stats.as_ref()?))).collect();
    page.models(&loaded);
    for (name, kind, value) in TRITON.into_iter().filter(|_| shared.settings.triton_metrics) {
        page.typed(name, kind, "As in Triton.");
        for (row, stats) in &loaded {
            page.sample("", &[("model", &row.name), ("version", &stats.version.to_string())], value(row, stats));
        }
    }
    page.text
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn server(&mut self, shared: &Shared, survey: &Survey) {
        self.family("vkserve_build_info", "The server's version.");
        self.sample("", &[("version", env!("CARGO_PKG_VERSION"))], 1);
        self.family("vkserve_ready", "Whether the server is ready.");
        self.sample("", &[], u8::from(shared.unready(survey).is_none()));
        for (name, help, value) in SERVER {
            self.family(name, help);
            self.sample("", &[], value(survey));
        }
        self.family("vkserve_loads_total", "Loads and swaps of models.");
        for (outcome, count) in ["succeeded", "failed"].into_iter().zip(survey.loads) {
            self.sample("", &[("outcome", outcome)], count);
        }
        self.family("vkserve_incoming_bytes", "Requests that have not reached their model's queue.");
        self.sample("", &[], shared.incoming.bytes());
        self.family("vkserve_outgoing_bytes", "Answers that their clients have not read.");
        self.sample("", &[], shared.outgoing.bytes());
        self.family("vkserve_connections", "Open connections.");
        for (protocol, count) in Protocol::NAMES.into_iter().zip(&shared.traffic.connections) {
            self.sample("", &[("protocol", protocol)], count.load(Relaxed));
        }
        self.family(
            "vkserve_responses_total",
            "Answers to the protocol's calls. gRPC codes count as their HTTP status.",
        );
        for (protocol, counts) in Protocol::NAMES.into_iter().zip(&shared.traffic.responses) {
            for (status, count) in STATUSES.iter().zip(counts) {
                self.sample("", &[("protocol", protocol), ("status", &status.to_string())], count.load(Relaxed));
            }
        }
    }

    fn models(&mut self, loaded: &[(&Row, &ModelStats)]) {
        for (name, help, value) in MODEL {
            self.family(name, help);
            loaded.iter().for_each(|(row, stats)| self.sample("", &[("model", &row.name)], value(stats)));
        }
        self.family("vkserve_requests_total", "Inferences, by how they ended.");
        for (row, stats) in loaded {
            for (outcome, count) in outcomes(&stats.requests) {
                self.sample("", &[("model", &row.name), ("outcome", outcome)], count);
            }
        }
        for (name, help, value) in SUMMARIES {
            self.typed(name, "summary", help);
            loaded.iter().for_each(|(row, stats)| self.totals(&row.name, value(stats)));
        }
        self.typed("vkserve_request_seconds", "histogram", "From a request's head to its outputs, if it succeeded.");
        let bounds: Vec<_> = BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]).collect();
        for (row, _) in loaded {
            let mut below = 0;
            for (bound, count) in bounds.iter().zip(row.counts.buckets) {
                below += count;
                self.sample("_bucket", &[("model", &row.name), ("le", bound)], below);
            }
            self.totals(&row.name, (row.counts.time.as_secs_f64(), below));
        }
    }

    fn family(&mut self, name: &'static str, help: &str) {
        self.typed(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
    }

    fn typed(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn totals(&mut self, model: &str, (sum, count): (f64, u64)) {
        self.sample("_sum", &[("model", model)], sum);
        self.sample("_count", &[("model", model)], count);
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        self.text.extend([self.family, suffix]);
        for (index, (key, text)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, key, "=\""]);
            text.chars().for_each(|next| match next {
                '\\' | '"' => self.text.extend(['\\', next]),
                '\n' => self.text.push_str("\\n"),
                _ => self.text.push(next),
            });
            self.text.push('"');
        }
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}
