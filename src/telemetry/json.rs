//! Statistics as JSON, for the C API's reports, the command line's `--json` and the server's `/status`.
//!
//! Programs depend on these field names. Add to them, but do not change or remove any.

use serde_json::{Map, Value};

use crate::device::Adapter;
use crate::stats::{DeviceStats, EngineStats, ModelStats, PassedOver, RequestCounts, Timing};

/// Builds a JSON object from `"key": value` pairs. `json!` would expand to many times the code.
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {{
        let mut fields = Map::new();
        $(insert(&mut fields, $key, $value.into());)*
        Value::Object(fields)
    }};
}

fn insert(fields: &mut Map<String, Value>, key: &str, value: Value) {
    fields.insert(key.into(), value);
}

/// An adapter has either a `tier`, or in `unusable` the reason why it has none.
pub fn adapter(adapter: &Adapter) -> Value {
    object! {
        "index": adapter.index,
        "name": adapter.name.as_str(),
        "uuid": adapter.uuid.as_str(),
        "kind": adapter.kind.to_string(),
        "driver": adapter.driver.as_str(),
        "api_version": adapter.api_version.as_str(),
        "memory_bytes": adapter.memory_bytes,
        "notes": adapter.notes.as_slice(),
        "tier": adapter.tier.as_ref().ok().map(ToString::to_string),
        "unusable": adapter.tier.clone().err(),
    }
}

/// An engine, with its devices and its models.
pub fn engine(stats: &EngineStats) -> Value {
    object! {
        "health": stats.health.to_string(),
        "devices": list(&mut stats.devices.iter().map(device)),
        "passed_over": list(&mut stats.passed_over.iter().map(passed_over)),
        "models": list(&mut stats.models.iter().map(model)),
        "parked_bytes": stats.parked_bytes,
        "spilled_bytes": stats.spilled_bytes,
        "stuck_threads": stats.stuck_threads,
    }
}

fn passed_over(adapter: &PassedOver) -> Value {
    object! { "name": adapter.name.as_str(), "reason": adapter.reason.as_str() }
}

fn device(stats: &DeviceStats) -> Value {
    object! {
        "id": stats.id.as_str(),
        "name": stats.name.as_str(),
        "adapter": stats.adapter.as_ref().map(adapter),
        "health": stats.health.to_string(),
        "tier": stats.tier.map(|tier| tier.to_string()),
        "notes": stats.notes.as_slice(),
        "queues": stats.queues,
        "memory_bytes": stats.memory_bytes,
        "reserved_bytes": stats.reserved_bytes,
        "peak_reserved_bytes": stats.peak_reserved_bytes,
        "budget_bytes": stats.budget_bytes,
        "waiting": stats.waiting,
        "pipelines": stats.pipelines,
        "rebuilds": stats.rebuilds,
        "last_failure": stats.last_failure.clone(),
    }
}

/// A model. Times are in milliseconds.
pub fn model(stats: &ModelStats) -> Value {
    let mut operators = Map::new();
    for (operator, &nodes) in &stats.operators {
        insert(&mut operators, operator, nodes.into());
    }
    object! {
        "name": stats.name.as_str(),
        "version": stats.version,
        "versions": stats.versions.as_slice(),
        "health": stats.health.to_string(),
        "residency": stats.residency.to_string(),
        "device": stats.device.as_str(),
        "device_name": stats.device_name.as_str(),
        "replicas": stats.replicas.as_slice(),
        "tier": stats.tier.map(|tier| tier.to_string()),
        "precision": stats.precision.to_string(),
        "fallbacks": stats.fallbacks.as_slice(),
        "operators": operators,
        "weight_bytes": stats.weight_bytes,
        "working_bytes": stats.working_bytes,
        "plans": stats.plans,
        "untuned_plans": stats.untuned_plans,
        "dispatches": stats.dispatches,
        "max_batch": stats.max_batch,
        "unbatchable": stats.unbatchable.clone(),
        "batches": stats.batches,
        "rows": stats.rows,
        "evictions": stats.evictions,
        "page_ins": stats.page_ins,
        "saturated_batches": stats.saturated_batches,
        "queued": stats.queued,
        "sequences": stats.sequences,
        "state_bytes": stats.state_bytes,
        "restarts": stats.restarts,
        "last_failure": stats.last_failure.clone(),
        "requests": requests(&stats.requests),
        "queue_time": timing(&stats.queue_time),
        "run_time": timing(&stats.run_time),
    }
}

/// A shutdown report.
#[cfg(feature = "capi")]
pub fn shutdown(report: &crate::stats::ShutdownReport) -> Value {
    let mut live = Map::new();
    for (kind, &count) in &report.live {
        insert(&mut live, kind, count.into());
    }
    object! {
        "clean": report.is_clean(),
        "models": report.models,
        "devices": report.devices,
        "freed_bytes": report.freed_bytes,
        "refused_requests": report.refused_requests,
        "stuck_threads": report.stuck_threads,
        "live": live,
    }
}

fn requests(counts: &RequestCounts) -> Value {
    let mut fields = Map::new();
    for (outcome, count) in counts.by_outcome() {
        insert(&mut fields, outcome, count.into());
    }
    fields.into()
}

fn timing(timing: &Timing) -> Value {
    object! {
        "count": timing.count,
        "total_ms": timing.total.as_secs_f64() * 1e3,
        "max_ms": timing.max.as_secs_f64() * 1e3,
    }
}

fn list(items: &mut dyn Iterator<Item = Value>) -> Value {
    items.collect()
}
