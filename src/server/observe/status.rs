//! The status page, and the JSON that it polls.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use super::{BOUNDS, outcomes};
use crate::DeviceStats;
use crate::server::front::Shared;
use crate::server::repository::Row;

const PAGE: &str = include_str!("../page/index.html");

/// The page, and a content security policy under which nothing runs but its own script and style.
pub fn page() -> (String, String) {
    // A hash under a key that the system's generator has seeded.
    let keyed = RandomState::new();
    let nonce = format!("{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1));
    let mark = |page: String, tag| page.replace(&format!("<{tag}>"), &format!("<{tag} nonce=\"{nonce}\">"));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    (["script", "style"].into_iter().fold(PAGE.into(), mark), policy)
}

pub fn status(shared: &Shared) -> Value {
    let survey = shared.repository.survey();
    let reason = shared.unready(&survey);
    let engine = &survey.engine;
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_seconds": shared.started.elapsed().as_secs_f64(),
        "ready": reason.is_none(),
        "reason": reason,
        "parked_bytes": engine.parked_bytes,
        "spilled_bytes": engine.spilled_bytes,
        "latency_bounds": BOUNDS,
        "passed_over": Vec::from_iter(engine.passed_over.iter().map(|it| json!({"name": it.name, "reason": it.reason}))),
        "devices": Vec::from_iter(engine.devices.iter().map(device)),
        "models": Vec::from_iter(survey.models.iter().map(model)),
    })
}

fn device(device: &DeviceStats) -> Value {
    json!({
        "id": device.id,
        "name": device.name,
        "health": device.health.to_string(),
        "tier": device.tier.map(|tier| tier.to_string()),
        "memory_bytes": device.memory_bytes,
        "reserved_bytes": device.reserved_bytes,
        "budget_bytes": device.budget_bytes,
        "last_failure": device.last_failure,
    })
}

fn model(row: &Row) -> Value {
    let Some(stats) = &row.stats else { return json!({"name": row.name, "state": row.standing, "reason": row.reason}) };
    json!({
        "name": row.name,
        "state": row.standing,
        "reason": row.reason,
        "version": stats.version,
        "device": stats.device,
        "residency": stats.residency.to_string(),
        "precision": stats.precision.to_string(),
        "memory_bytes": stats.weight_bytes + stats.working_bytes,
        "queued": stats.queued,
        "batches": stats.batches,
        "rows": stats.rows,
        "evictions": stats.evictions,
        "fallbacks": Vec::from_iter(stats.fallbacks.iter().chain(&row.warnings)),
        "requests": BTreeMap::from(outcomes(&stats.requests)),
        "latency": {"counts": row.counts.buckets, "sum_seconds": row.counts.time.as_secs_f64()},
    })
}
