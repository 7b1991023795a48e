//! What `stats()`, `metrics` and `tracing` show. The recorder and the subscriber are the whole process's, so each test
//! looks only at the models that it named.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex, Once};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use test_macros::test_needing;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;
use vkserve::testing::backend::scripted::{MODEL_BYTES, Script};
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{DeviceChoice, ErrorKind, Health, Precision, Tensor, Tier};

use crate::rig::*;

#[test]
fn stats_describe_each_model_and_device() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = engine.load("net", convolver(4).precision(Precision::F16)).wait().unwrap();
    convolve(&model, 4, 8).unwrap();
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::Internal));
    assert_fails(convolve(&model, 4, 8), ErrorKind::Internal, "injected");

    let stats = engine.stats();
    let ([gpu, cpu], [net]) = (&stats.devices[..], &stats.models[..]) else { panic!("{stats:?}") };
    assert_eq!([&gpu.id, &gpu.name, &cpu.id, &cpu.name], ["vulkan:0", "Scripted 0", "cpu", "CPU"]);
    assert_eq!([&net.name, &net.device, &net.device_name], ["net", "vulkan:0", "Scripted 0"]);
    assert_eq!([stats.health, gpu.health, cpu.health, net.health], [Health::Ready; 4]);
    assert_eq!([gpu.tier, net.tier, cpu.tier], [Some(Tier::Portable), Some(Tier::Portable), None]);
    assert_eq!((gpu.memory_bytes, net.weight_bytes, net.precision), (MODEL_BYTES, MODEL_BYTES, Precision::F16));
    assert_eq!(net.operators, BTreeMap::from([("Conv".into(), 2)]));
    assert_eq!((net.requests.succeeded, net.requests.failed, net.queue_time.count, net.run_time.count), (1, 1, 2, 2));
    assert!(net.run_time.mean() <= net.run_time.max && net.run_time.max < net.run_time.total);
}

/// The values given to each series, by `name{label=value,...}`.
static SERIES: Mutex<BTreeMap<String, Vec<f64>>> = Mutex::new(BTreeMap::new());

struct Recorder;
struct Series(String);

impl Series {
    fn new(key: &Key) -> Arc<Self> {
        let labels: Vec<_> = key.labels().map(|label| format!("{}={}", label.key(), label.value())).collect();
        Arc::new(Self(format!("{}{{{}}}", key.name(), labels.join(","))))
    }
}

impl metrics::HistogramFn for Series {
    fn record(&self, value: f64) {
        if self.0.contains("model=metered") {
            SERIES.lock().unwrap().entry(self.0.clone()).or_default().push(value);
        }
    }
}

impl metrics::CounterFn for Series {
    fn increment(&self, value: u64) {
        metrics::HistogramFn::record(self, value as f64);
    }

    fn absolute(&self, _: u64) {
        panic!("counters only grow");
    }
}

impl metrics::GaugeFn for Series {
    fn increment(&self, _: f64) {
        panic!("gauges are set");
    }

    fn decrement(&self, _: f64) {
        panic!("gauges are set");
    }

    fn set(&self, value: f64) {
        metrics::HistogramFn::record(self, value);
    }
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(Series::new(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(Series::new(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Series::new(key))
    }
}

#[test]
fn metrics_reach_a_recorder_that_is_installed_after_the_model_was_loaded() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "metered", 2);
    assert!(metrics::set_global_recorder(Recorder).is_ok());
    assert_serves(&model, 2);
    assert_fails(model.infer([("x", Tensor::scalar(0))]).wait(), ErrorKind::InvalidInput, "");
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "");
    assert_serves(&model, 2);
    assert!(engine.load("metered, but missing", vkserve::ModelSpec::file("missing.onnx")).wait().is_err());
    rig.finish(engine);

    let mut series = SERIES.lock().unwrap().clone();
    let memory = series.remove("vkserve_model_memory_bytes{model=metered}").unwrap();
    assert!(memory.contains(&(MODEL_BYTES as f64)) && memory.last() == Some(&0.0), "{memory:?}");
    assert_eq!(
        series.iter().map(|(name, values)| (name.as_str(), values.len())).collect::<Vec<_>>(),
        [
            ("vkserve_batch_rows{model=metered}", 3),
            ("vkserve_model_restarts_total{model=metered}", 1),
            ("vkserve_queue_seconds{model=metered}", 3),
            ("vkserve_requests_total{model=metered,outcome=failed}", 1),
            ("vkserve_requests_total{model=metered,outcome=invalid}", 1),
            ("vkserve_requests_total{model=metered,outcome=succeeded}", 2),
            ("vkserve_run_seconds{model=metered}", 3),
        ]
    );
}

/// Writes each span as the path from its root, and each event as its level and fields.
#[derive(Clone, Default)]
struct Journal(Arc<Mutex<Vec<String>>>);

impl Layer<Registry> for Journal {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let path: Vec<_> = context.span_scope(id).unwrap().from_root().map(|span| span.name()).collect();
        let mut line = path.join(" > ");
        attributes.record(&mut |field: &Field, value: &dyn Debug| write!(line, " {field}={value:?}").unwrap());
        if path[0] == "host" {
            self.0.lock().unwrap().push(line);
        }
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, Registry>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| write!(line, " {field}={value:?}").unwrap());
        if line.contains("model=\"logged") {
            self.0.lock().unwrap().push(line);
        }
    }
}

/// The journal of the process's subscriber.
fn global_journal() -> Journal {
    static JOURNAL: std::sync::LazyLock<Journal> = std::sync::LazyLock::new(Journal::default);
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Registry::default().with(JOURNAL.clone())).unwrap());
    JOURNAL.clone()
}

#[test]
fn spans_nest_under_the_callers_also_with_a_subscriber_of_its_thread_alone() {
    global_journal();
    let engine = Rig::cpu().start();
    let journal = Journal::default();
    tracing::subscriber::with_default(Registry::default().with(journal.clone()), || {
        tracing::info_span!("host").in_scope(|| assert_serves(&load(&engine, "traced", 2), 2));
    });
    assert_eq!(
        *journal.0.lock().unwrap(),
        [
            "host",
            "host > load model=\"traced\"",
            "host > load > attempt device=\"cpu\"",
            "host > infer model=\"traced\"",
            "host > infer > queue",
            "host > infer > run",
        ]
    );
}

#[test]
fn every_fallback_is_logged_once() {
    let journal = global_journal();
    let rig = Rig::with(Script::gpus(1), DeviceChoice::Auto);
    rig.script().set_max_models(0);
    let model = rig.start().load("logged", scaler(2).precision(Precision::F16)).wait().unwrap();
    (0..3).for_each(|tag| assert_scaled(ask(&model, tag).wait(), tag, 2));

    let fallbacks = model.stats().fallbacks;
    assert_mentions(&fallbacks, "the scripted device is full");
    assert_mentions(&fallbacks, "the CPU computes in f32");
    let is_warning = |line: &&String| line.starts_with("WARN") && line.ends_with("model=\"logged\"");
    let warnings: Vec<_> = journal.0.lock().unwrap().iter().filter(is_warning).cloned().collect();
    let line = |reason| format!("WARN message=fallback: {reason} model=\"logged\"");
    assert_eq!(warnings, fallbacks.iter().map(line).collect::<Vec<_>>());
}

#[test]
fn restarts_for_one_cause_are_logged_once_and_all_counted() {
    let journal = global_journal();
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "logged-restarts", 2);
    for _ in 0..3 {
        rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
        assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "");
        assert_serves(&model, 2);
    }
    let lines = journal.0.lock().unwrap().clone();
    let logged = lines.iter().filter(|line| line.contains("will be restarted") && line.contains("logged-restarts"));
    assert_eq!((model.stats().restarts, logged.count()), (3, 1));
}

#[test_needing(vulkan)]
fn saturation_is_counted_for_each_batch_and_logged_once() {
    let journal = global_journal();
    let rig = Rig::vulkan();
    let engine = rig.start();
    let model = engine.load("logged-f16", convolver(4).precision(Precision::F16)).wait().unwrap();
    for (pixel, batches, warnings) in [(1.0_f32, 0, 0), (100.0, 1, 1), (100.0, 2, 1), (1.0, 2, 1)] {
        model.infer([("x", Tensor::new([1, 3, 5, 5], vec![pixel; 75]).unwrap())]).wait().unwrap();
        let lines = journal.0.lock().unwrap();
        let logged = lines.iter().filter(|line| line.contains("too large for f16") && line.contains("logged-f16"));
        assert_eq!((model.stats().saturated_batches, logged.count()), (batches, warnings));
    }
}
