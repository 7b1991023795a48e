//! The fields of each report. Programs depend on these names: add to them, and change none.

use serde_json::{Value, json};

use super::inference::Answer;
use crate::{Adapter, DeviceStats, EngineStats, ModelStats, RequestCounts, ShutdownReport, Timing};

pub fn adapter(adapter: &Adapter) -> Value {
    json!({
        "index": adapter.index,
        "name": adapter.name,
        "uuid": adapter.uuid,
        "kind": adapter.kind.to_string(),
        "driver": adapter.driver,
        "api_version": adapter.api_version,
        "memory_bytes": adapter.memory_bytes,
        "notes": adapter.notes,
        "tier": adapter.tier.as_ref().ok().map(ToString::to_string),
        "unusable": adapter.tier.as_ref().err(),
    })
}

pub fn engine(stats: &EngineStats) -> Value {
    let passed_over = stats.passed_over.iter().map(|it| json!({ "name": it.name, "reason": it.reason }));
    json!({
        "health": stats.health.to_string(),
        "devices": stats.devices.iter().map(device).collect::<Value>(),
        "passed_over": passed_over.collect::<Value>(),
        "models": stats.models.iter().map(model).collect::<Value>(),
        "parked_bytes": stats.parked_bytes,
        "spilled_bytes": stats.spilled_bytes,
        "stuck_threads": stats.stuck_threads,
    })
}

fn device(stats: &DeviceStats) -> Value {
    json!({
        "id": stats.id,
        "name": stats.name,
        "adapter": stats.adapter.as_ref().map(adapter),
        "health": stats.health.to_string(),
        "tier": stats.tier.map(|tier| tier.to_string()),
        "notes": stats.notes,
        "queues": stats.queues,
        "memory_bytes": stats.memory_bytes,
        "reserved_bytes": stats.reserved_bytes,
        "peak_reserved_bytes": stats.peak_reserved_bytes,
        "budget_bytes": stats.budget_bytes,
        "waiting": stats.waiting,
        "pipelines": stats.pipelines,
        "rebuilds": stats.rebuilds,
        "last_failure": stats.last_failure,
    })
}

pub fn model(stats: &ModelStats) -> Value {
    json!({
        "name": stats.name,
        "health": stats.health.to_string(),
        "device": stats.device,
        "device_name": stats.device_name,
        "tier": stats.tier.map(|tier| tier.to_string()),
        "precision": stats.precision.to_string(),
        "fallbacks": stats.fallbacks,
        "operators": stats.operators,
        "weight_bytes": stats.weight_bytes,
        "working_bytes": stats.working_bytes,
        "plans": stats.plans,
        "dispatches": stats.dispatches,
        "version": stats.version,
        "replicas": stats.replicas,
        "max_batch": stats.max_batch,
        "unbatchable": stats.unbatchable,
        "batches": stats.batches,
        "rows": stats.rows,
        "evictions": stats.evictions,
        "page_ins": stats.page_ins,
        "saturated_batches": stats.saturated_batches,
        "queued": stats.queued,
        "residency": stats.residency.to_string(),
        "restarts": stats.restarts,
        "last_failure": stats.last_failure,
        "requests": requests(&stats.requests),
        "queue_time": timing(&stats.queue_time),
        "run_time": timing(&stats.run_time),
    })
}

pub fn answer(answer: &Answer) -> Value {
    json!({ "version": answer.version })
}

fn requests(counts: &RequestCounts) -> Value {
    json!({
        "succeeded": counts.succeeded,
        "invalid": counts.invalid,
        "overloaded": counts.overloaded,
        "expired": counts.expired,
        "cancelled": counts.cancelled,
        "failed": counts.failed,
    })
}

fn timing(timing: &Timing) -> Value {
    let [total, max] = [timing.total, timing.max].map(|time| time.as_secs_f64() * 1e3);
    json!({ "count": timing.count, "total_ms": total, "max_ms": max })
}

pub fn shutdown(report: &ShutdownReport) -> Value {
    json!({
        "clean": report.is_clean(),
        "models": report.models,
        "devices": report.devices,
        "freed_bytes": report.freed_bytes,
        "refused_requests": report.refused_requests,
        "stuck_threads": report.stuck_threads,
        "live": report.live,
    })
}
