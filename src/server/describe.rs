//! The protocol's descriptive messages: server metadata, and a model's metadata, configuration and statistics.

use std::time::Duration;

use super::api_error::Result;
use super::repository::{Repository, ServedModel, TensorSide, VersionPolicy};
use crate::collections::CollectSmall;
use crate::protocol::{
    AllVersions, DynamicBatching, InferStatistics, InputConfig, LatestVersions, ModelConfig, ModelMetadata,
    ModelStatistics, OutputConfig, SequenceBatchingConfig, ServerMetadata, SpecificVersions, StatisticDuration,
    StatisticsResponse, TensorMetadata, VersionPolicyConfig, datatype, type_number,
};
use crate::{Health, Model, TensorInfo};

const NAME: &str = "vkserve";
const EXTENSIONS: [&str; 7] = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "statistics",
];

pub fn server() -> ServerMetadata {
    let extensions = EXTENSIONS.map(String::from).into();
    ServerMetadata { name: NAME.into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
}

/// Lists the version that the client named, or else every version that has not failed.
pub fn metadata(served: &ServedModel) -> ModelMetadata {
    let mut versions = served.model.each_version();
    versions.retain(|version| version.stats().health != Health::Failed);
    let mut metadata = ModelMetadata {
        name: served.model.name().into(),
        versions: versions.iter().map(|version| version.version().to_string()).collect_small(),
        platform: NAME.into(),
        ..ModelMetadata::default()
    };
    for ClientTensor { side, info, shape } in client_tensors(served) {
        let tensor = TensorMetadata { name: info.name().into(), datatype: datatype(info.dtype()).into(), shape };
        match side {
            TensorSide::Input => metadata.inputs.push(tensor),
            TensorSide::Output => metadata.outputs.push(tensor),
        }
    }
    metadata
}

pub fn config(served: &ServedModel) -> ModelConfig {
    let max_batch_size = max_batch_size(served);
    let max_queue_delay_microseconds = served.config.batch_delay.as_micros() as u64;
    let takes_sequences = served.config.sequences.is_some();
    let mut config = ModelConfig {
        name: served.model.name().into(),
        platform: NAME.into(),
        backend: NAME.into(),
        max_batch_size: max_batch_size.try_into().unwrap_or(i32::MAX),
        dynamic_batching: (max_batch_size > 1 && !takes_sequences)
            .then_some(DynamicBatching { max_queue_delay_microseconds }),
        sequence_batching: takes_sequences.then_some(SequenceBatchingConfig {}),
        version_policy: version_policy(&served.config.version_policy),
        ..ModelConfig::default()
    };
    for ClientTensor { side, info, shape } in client_tensors(served) {
        let name = info.name().into();
        let data_type = type_number(info.dtype());
        let dims = shape[usize::from(max_batch_size > 0)..].into();
        match side {
            TensorSide::Input => config.input.push(InputConfig { name, data_type, dims }),
            TensorSide::Output => config.output.push(OutputConfig { name, data_type, dims }),
        }
    }
    config
}

/// The default policy is left out.
fn version_policy(policy: &VersionPolicy) -> Option<VersionPolicyConfig> {
    let mut config = VersionPolicyConfig::default();
    match policy {
        VersionPolicy::Latest(1) => return None,
        VersionPolicy::Latest(count) => {
            config.latest = Some(LatestVersions { num_versions: (*count).try_into().unwrap_or(u32::MAX) });
        }
        VersionPolicy::All => config.all = Some(AllVersions {}),
        VersionPolicy::Specific(numbers) => config.specific = Some(SpecificVersions { versions: numbers.clone() }),
    }
    Some(config)
}

/// Triton's `max_batch_size`, which is 0 unless the first axis of every tensor is a batch axis.
pub fn max_batch_size(served: &ServedModel) -> usize {
    let shapes = &served.config.shapes;
    let has_batch_axis = |side, info| shapes.client_shape(side, info).is_some_and(|shape| shape.first() == Some(&-1));
    let inputs_have = served.visible_inputs().all(|info| has_batch_axis(TensorSide::Input, info));
    let outputs_have = served.visible_outputs().all(|info| has_batch_axis(TensorSide::Output, info));
    if inputs_have && outputs_have { shapes.max_batch_size.or(served.model.max_batch()).unwrap_or(0) } else { 0 }
}

/// An input or an output with the shape that clients see.
struct ClientTensor<'a> {
    side: TensorSide,
    info: &'a TensorInfo,
    shape: Vec<i64>,
}

fn client_tensors<'a>(served: &'a ServedModel) -> Vec<ClientTensor<'a>> {
    let mut tensors = Vec::new();
    let mut add = |side, info: &'a TensorInfo| {
        // The protocol has no way to say that a rank is unknown.
        let shape = served.config.shapes.client_shape(side, info).unwrap_or(vec![-1]);
        tensors.push(ClientTensor { side, info, shape });
    };
    for info in served.visible_inputs() {
        add(TensorSide::Input, info);
    }
    for info in served.visible_outputs() {
        add(TensorSide::Output, info);
    }
    tensors
}

/// The statistics of one version, or of each version if `version` is empty, and of every model if `name` is.
pub async fn statistics(repository: &Repository, name: &str, version: &str) -> Result<StatisticsResponse> {
    let models = if name.is_empty() { repository.all() } else { vec![repository.model(name, version, None).await?] };
    let mut model_stats = Vec::new();
    for served in models {
        model_stats.extend(served.model.each_version().iter().map(version_statistics));
    }
    Ok(StatisticsResponse { model_stats })
}

fn version_statistics(version: &Model) -> ModelStatistics {
    let stats = version.stats();
    let totals = stats.responses;
    let statistic = |count, time: Duration| Some(StatisticDuration { count, ns: time.as_nanos() as u64 });
    let runs = stats.run_time.count;
    let inference_stats = InferStatistics {
        success: statistic(totals.succeeded(), totals.latency_total),
        fail: statistic(totals.rejected + stats.requests.unsuccessful(), Duration::ZERO),
        queue: statistic(runs, stats.queue_time.total),
        // The engine times a run as a whole, so the copies in and out are part of `compute_infer`.
        compute_input: statistic(runs, Duration::ZERO),
        compute_infer: statistic(runs, stats.run_time.total),
        compute_output: statistic(runs, Duration::ZERO),
        cache_hit: statistic(0, Duration::ZERO),
        cache_miss: statistic(0, Duration::ZERO),
    };
    ModelStatistics {
        name: stats.name,
        version: stats.version.to_string(),
        last_inference: totals.last_success.as_millis() as u64,
        inference_count: stats.rows,
        execution_count: stats.batches,
        inference_stats: Some(inference_stats),
        batch_stats: Vec::new(),
    }
}
