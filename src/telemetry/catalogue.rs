//! Every metric: its name, its Prometheus type, its help text, and how the server reads its value.
//!
//! A new row appears on `/metrics` with no other change. To push the metric to the application's recorder as well, make a
//! [`Series`](super::Series) from its constant at the place where the event happens.

#[cfg(feature = "server")]
use super::snapshot::Reading::{
    self, Device, Labelled, Model, ModelHistogram, Server, Triton, Version, VersionHistogram,
};
#[cfg(feature = "server")]
use crate::stats::{Health, Residency};

pub struct Metric {
    pub name: &'static str,
    /// `counter`, `gauge` or `histogram`.
    #[cfg(feature = "server")]
    pub kind: &'static str,
    #[cfg(feature = "server")]
    pub help: &'static str,
    #[cfg(feature = "server")]
    pub reading: Reading,
}

/// Declares a constant for each metric, and `ALL`.
macro_rules! catalogue {
    ($($constant:ident: $kind:ident $name:literal, $help:literal, $reading:expr;)+) => {
        $(
            // Without the server, only the metrics that the engine pushes are used.
            #[cfg_attr(not(feature = "server"), allow(dead_code))]
            pub const $constant: &Metric = &Metric {
                name: $name,
                #[cfg(feature = "server")]
                kind: stringify!($kind),
                #[cfg(feature = "server")]
                help: $help,
                #[cfg(feature = "server")]
                reading: $reading,
            };
        )+

        #[cfg(feature = "server")]
        pub const ALL: &[&Metric] = &[$($constant),+];
    };
}

catalogue! {
    BUILD_INFO: gauge "vkserve_build_info", "Always 1. The label has the server's version.",
        Labelled(|_, sample| sample(&[("version", env!("CARGO_PKG_VERSION"))], 1));
    READY: gauge "vkserve_ready", "1 if the server is ready.",
        Server(|server| server.is_ready.into());
    PARKED_BYTES: gauge "vkserve_parked_bytes", "Weights of parked models in host memory.",
        Server(|server| server.engine.parked_bytes);
    SPILLED_BYTES: gauge "vkserve_spilled_bytes", "Weights of parked models on disk.",
        Server(|server| server.engine.spilled_bytes);
    STUCK_THREADS: gauge "vkserve_stuck_threads", "Threads that have not returned from a driver.",
        Server(|server| server.engine.stuck_threads as u64);
    LOADS: counter "vkserve_loads_total", "Loads and swaps of models.",
        Labelled(|server, sample| {
            sample(&[("outcome", "succeeded")], server.loads_succeeded);
            sample(&[("outcome", "failed")], server.loads_failed);
        });
    INCOMING_BYTES: gauge "vkserve_incoming_bytes", "Requests that have not reached their model's queue.",
        Server(|server| server.incoming_bytes as u64);
    OUTGOING_BYTES: gauge "vkserve_outgoing_bytes", "Responses that their clients have not read.",
        Server(|server| server.outgoing_bytes as u64);
    CONNECTIONS: gauge "vkserve_connections", "Open connections.",
        Labelled(|server, sample| {
            for protocol in &server.protocols {
                sample(&[("protocol", protocol.name)], protocol.connections);
            }
        });
    RESPONSES: counter "vkserve_responses_total", "Responses by HTTP status. A gRPC code counts as its HTTP status.",
        Labelled(|server, sample| {
            for protocol in &server.protocols {
                for (status, count) in &protocol.responses {
                    sample(&[("protocol", protocol.name), ("status", &status.to_string())], *count);
                }
            }
        });

    DEVICE_READY: gauge "vkserve_device_ready", "1 if the device can serve.",
        Device(|device| Some((device.health == Health::Ready).into()));
    DEVICE_MEMORY_BYTES: gauge "vkserve_device_memory_bytes", "Device memory in use.",
        Device(|device| Some(device.memory_bytes));
    DEVICE_RESERVED_BYTES: gauge "vkserve_device_reserved_bytes", "Memory that counts against the device's budget.",
        Device(|device| Some(device.reserved_bytes));
    DEVICE_BUDGET_BYTES: gauge "vkserve_device_budget_bytes", "The most memory that the device may reserve.",
        Device(|device| device.budget_bytes);
    DEVICE_REBUILDS: counter "vkserve_device_rebuilds_total", "Times that the device was reopened after a failure.",
        Device(|device| Some(device.rebuilds));

    MODEL_READY: gauge "vkserve_model_ready", "1 if the model can serve.",
        Labelled(|server, sample| {
            for &(name, is_ready) in &server.model_readiness {
                sample(&[("model", name)], is_ready.into());
            }
        });
    MODEL_VERSION: gauge "vkserve_model_version", "The version that takes the requests which name none.",
        Model(|model| model.version);
    MODEL_RESIDENT: gauge "vkserve_model_resident", "1 if the model's weights are on its device.",
        Model(|model| (model.residency == Residency::Resident).into());
    MODEL_MEMORY_BYTES: gauge "vkserve_model_memory_bytes", "The model's weights and working memory.",
        Model(|model| model.weight_bytes + model.working_bytes);
    MODEL_FALLBACKS: gauge "vkserve_model_fallbacks", "Reasons why the model does not run where or as it was asked to.",
        Model(|model| model.fallbacks.len() as u64);
    FALLBACKS: counter "vkserve_fallbacks_total", "Fallbacks of the model in all its versions and replicas.",
        Model(|model| model.fallback_count);
    QUEUED_REQUESTS: gauge "vkserve_queued_requests", "Requests in the model's queue.",
        Model(|model| model.queued as u64);
    OPEN_SEQUENCES: gauge "vkserve_open_sequences", "Sequences that are open on the model.",
        Model(|model| model.sequences as u64);
    STATE_BYTES: gauge "vkserve_state_bytes", "The states of the model's open sequences.",
        Model(|model| model.state_bytes);
    MODEL_RESTARTS: counter "vkserve_model_restarts_total", "Times that the model was restarted after a failure.",
        Model(|model| model.restarts);
    EVICTIONS: counter "vkserve_evictions_total", "Times that the model was evicted from its device and parked.",
        Model(|model| model.evictions);
    PAGE_INS: counter "vkserve_page_ins_total", "Times that the parked model was moved back to its device.",
        Model(|model| model.page_ins);
    SATURATED_BATCHES: counter "vkserve_saturated_batches_total", "Batches with a value too large for f16.",
        Model(|model| model.saturated_batches);
    REQUESTS: counter "vkserve_requests_total", "Inference requests by outcome.",
        Labelled(|server, sample| {
            for model in &server.models {
                for (outcome, count) in model.requests.by_outcome() {
                    sample(&[("model", &model.name), ("outcome", outcome)], count);
                }
            }
        });
    QUEUE_SECONDS: histogram "vkserve_queue_seconds", "The time that a request waited in the queue.",
        ModelHistogram(|model| &model.histograms.queue_seconds);
    RUN_SECONDS: histogram "vkserve_run_seconds", "The time that a request's batch took to run.",
        ModelHistogram(|model| &model.histograms.run_seconds);
    BATCH_ROWS: histogram "vkserve_batch_rows", "The rows in a batch.",
        ModelHistogram(|model| &model.histograms.batch_rows);
    REQUEST_SECONDS: histogram "vkserve_request_seconds", "The time from a successful request's headers to its outputs.",
        ModelHistogram(|model| &model.responses.latency_seconds);

    VERSION_READY: gauge "vkserve_version_ready", "1 if the version can serve.",
        Version(|version| Some(version.is_ready.into()));
    VERSION_MEMORY_BYTES: gauge "vkserve_version_memory_bytes", "The version's weights and working memory.",
        Version(|version| version.stats.map(|stats| stats.weight_bytes + stats.working_bytes));
    VERSION_REQUESTS: counter "vkserve_version_requests_total", "The version's inference requests by outcome.",
        Labelled(|server, sample| {
            for version in server.versions_of_several() {
                let [model, number] = version.labels();
                for (outcome, count) in version.stats.iter().flat_map(|stats| stats.requests.by_outcome()) {
                    sample(&[model, number, ("outcome", outcome)], count);
                }
            }
        });
    VERSION_REQUEST_SECONDS: histogram "vkserve_version_request_seconds", "As vkserve_request_seconds, for the version.",
        VersionHistogram(|version| &version.responses.latency_seconds);

    TRITON_SUCCESSES: counter "nv_inference_request_success", "Successful requests.",
        Triton(|model| model.requests.succeeded);
    TRITON_FAILURES: counter "nv_inference_request_failure", "Requests with any other outcome.",
        Triton(|model| model.requests.unsuccessful());
    TRITON_ROWS: counter "nv_inference_count", "Rows that have run.",
        Triton(|model| model.rows);
    TRITON_BATCHES: counter "nv_inference_exec_count", "Batches that have run.",
        Triton(|model| model.batches);
    TRITON_REQUEST_TIME: counter "nv_inference_request_duration_us", "The total time of successful requests.",
        Triton(|model| model.responses.latency_total.as_micros() as u64);
    TRITON_QUEUE_TIME: counter "nv_inference_queue_duration_us", "The total time of requests in the queue.",
        Triton(|model| model.queue_time.total.as_micros() as u64);
    TRITON_RUN_TIME: counter "nv_inference_compute_infer_duration_us", "The total time of requests in their runs.",
        Triton(|model| model.run_time.total.as_micros() as u64);
    TRITON_PENDING: gauge "nv_inference_pending_request_count", "Requests in the model's queue.",
        Triton(|model| model.queued as u64);
}
