//! `/metrics`: gathers a snapshot of the server, which the metrics catalogue then renders for Prometheus.

use super::Protocol;
use crate::server::front::Shared;
use crate::server::repository::Standing;
use crate::telemetry::prometheus;
use crate::telemetry::snapshot::{ModelSnapshot, ServerSnapshot};

pub fn metrics(shared: &Shared) -> String {
    let survey = shared.repository.survey();
    let mut models = Vec::new();
    let mut model_readiness = Vec::new();
    for model in &survey.models {
        if model.standing != Standing::Loading {
            model_readiness.push((model.name.as_str(), model.standing == Standing::Ready));
        }
        if let Some(stats) = &model.stats {
            models.push(ModelSnapshot {
                stats,
                request_seconds: &model.counts.seconds,
                request_time: model.counts.time,
            });
        }
    }
    let snapshot = ServerSnapshot {
        is_ready: shared.unready(&survey).is_none(),
        engine: &survey.engine,
        loads_succeeded: survey.loads[0],
        loads_failed: survey.loads[1],
        incoming_bytes: shared.incoming.bytes(),
        outgoing_bytes: shared.outgoing.bytes(),
        protocols: vec![shared.traffic.snapshot(Protocol::Http), shared.traffic.snapshot(Protocol::Grpc)],
        models,
        model_readiness,
    };
    prometheus::render(&snapshot, shared.settings.triton_metrics)
}
