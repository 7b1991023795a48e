//! `/metrics`: takes a snapshot of the server, which the metrics catalogue then renders for Prometheus.

use crate::server::counters::Protocol;
use crate::server::repository::ModelState;
use crate::server::state::ServerState;
use crate::telemetry::prometheus;
use crate::telemetry::snapshot::{ServerSnapshot, VersionSnapshot};

pub fn metrics(server: &ServerState) -> String {
    let status = server.repository.status();
    let mut models = Vec::new();
    let mut model_readiness = Vec::new();
    let mut versions = Vec::new();
    for model in &status.models {
        if model.state != ModelState::Loading {
            model_readiness.push((model.name.as_str(), model.state == ModelState::Ready));
        }
        models.extend(&model.stats);
        for version in model.versions.iter().filter(|version| version.state != ModelState::Loading) {
            versions.push(VersionSnapshot {
                model: &model.name,
                version: version.number.to_string(),
                is_ready: version.state == ModelState::Ready,
                is_one_of_several: model.has_several_versions,
                stats: version.stats.as_ref(),
            });
        }
    }
    let snapshot = ServerSnapshot {
        is_ready: server.unready_reason(&status).is_none(),
        engine: &status.engine,
        loads_succeeded: status.loads_succeeded,
        loads_failed: status.loads_failed,
        incoming_bytes: server.incoming.used_bytes(),
        outgoing_bytes: server.outgoing.used_bytes(),
        protocols: vec![server.traffic.snapshot(Protocol::Http), server.traffic.snapshot(Protocol::Grpc)],
        models,
        model_readiness,
        versions,
    };
    prometheus::render(&snapshot, server.options.triton_metrics)
}
