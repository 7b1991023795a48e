//! The status page, and the JSON at `/status` that the page polls.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use crate::server::repository::{ModelStatus, VersionStatus};
use crate::server::state::ServerState;
use crate::stats::{Histogram, summarize_fallbacks};
use crate::telemetry::json;

pub struct StatusPage {
    pub html: String,
    /// Allows only the page's own script and style, by a nonce that is new for each request.
    pub content_security_policy: String,
}

pub fn status_page() -> StatusPage {
    // `RandomState` has a key from the system's random number generator.
    let hasher = RandomState::new();
    let nonce = format!("{:016x}{:016x}", hasher.hash_one(0), hasher.hash_one(1));
    let html = include_str!("status.html")
        .replace("<script>", &format!("<script nonce=\"{nonce}\">"))
        .replace("<style>", &format!("<style nonce=\"{nonce}\">"));
    let content_security_policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    StatusPage { html, content_security_policy }
}

/// The engine's statistics, with the server's own figures added.
pub fn status_json(server: &ServerState) -> Value {
    let status = server.repository.status();
    let reason = server.unready_reason(&status);
    let mut fields = json::engine(&status.engine);
    fields["version"] = env!("CARGO_PKG_VERSION").into();
    fields["uptime_seconds"] = server.started.elapsed().as_secs_f64().into();
    fields["ready"] = reason.is_none().into();
    fields["reason"] = reason.into();
    fields["latency_bounds"] = Histogram::LATENCY.bounds().into();
    fields["models"] = status.models.iter().map(model_json).collect();
    fields
}

fn model_json(model: &ModelStatus) -> Value {
    // Assigning to a field of `Null` turns it into an object.
    let mut fields = Value::Null;
    if let Some(stats) = &model.stats {
        fields = json::model(stats);
        fields["memory_bytes"] = (stats.weight_bytes + stats.working_bytes).into();
        fields["fallbacks"] = [&summarize_fallbacks(&stats.fallbacks)[..], &model.warnings].concat().as_slice().into();
        fields["latency"]["counts"] = stats.responses.latency_seconds.counts().into();
        fields["latency"]["sum_seconds"] = stats.responses.latency_seconds.sum().into();
    }
    fields["name"] = model.name.as_str().into();
    fields["state"] = model.state.name().into();
    fields["reason"] = model.reason.clone().into();
    if model.has_several_versions {
        fields["by_version"] = model.versions.iter().map(version_json).collect();
    }
    fields
}

fn version_json(version: &VersionStatus) -> Value {
    let mut fields = version.stats.as_ref().map(json::model).unwrap_or_default();
    fields["version"] = version.number.into();
    fields["state"] = version.state.name().into();
    fields["reason"] = version.reason.clone().into();
    fields
}
