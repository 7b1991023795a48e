//! The status page, and the JSON that it polls.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use crate::server::front::Shared;
use crate::server::repository::Row;
use crate::stats::Histogram;
use crate::telemetry::json;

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

/// The engine's statistics, with the server's own figures added.
pub fn status(shared: &Shared) -> Value {
    let survey = shared.repository.survey();
    let reason = shared.unready(&survey);
    let mut page = json::engine(&survey.engine);
    page["version"] = env!("CARGO_PKG_VERSION").into();
    page["uptime_seconds"] = shared.started.elapsed().as_secs_f64().into();
    page["ready"] = reason.is_none().into();
    page["reason"] = reason.into();
    page["latency_bounds"] = Histogram::LATENCY.bounds().into();
    page["models"] = survey.models.iter().map(model_json).collect();
    page
}

fn model_json(model: &Row) -> Value {
    // Indexing turns `Null` into an object.
    let mut fields = Value::Null;
    if let Some(stats) = &model.stats {
        fields = json::model(stats);
        fields["memory_bytes"] = (stats.weight_bytes + stats.working_bytes).into();
        fields["fallbacks"] = [&stats.fallbacks[..], &model.warnings].concat().as_slice().into();
        fields["latency"]["counts"] = model.counts.seconds.counts().into();
        fields["latency"]["sum_seconds"] = model.counts.seconds.sum().into();
    }
    fields["name"] = model.name.as_str().into();
    fields["state"] = model.standing.name().into();
    fields["reason"] = model.reason.clone().into();
    fields
}
