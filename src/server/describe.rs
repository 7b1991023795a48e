//! The protocol's descriptive messages: server metadata, and a model's metadata, configuration and statistics.

use std::time::Duration;

use super::api_error::Result;
use super::repository::{Repository, ServedModel, TensorSide};
use crate::TensorInfo;
use crate::collections::CollectSmall;
use crate::protocol::{
    DynamicBatching, InferStatistics, InputConfig, ModelConfig, ModelMetadata, ModelStatistics, OutputConfig,
    ServerMetadata, StatisticDuration, StatisticsResponse, TensorMetadata, datatype, type_number,
};

const NAME: &str = "vkserve";
const EXTENSIONS: [&str; 6] = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
];

pub fn server() -> ServerMetadata {
    let extensions = EXTENSIONS.map(String::from).into();
    ServerMetadata { name: NAME.into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
}

pub fn metadata(served: &ServedModel) -> ModelMetadata {
    let mut metadata = ModelMetadata {
        name: served.model.name().into(),
        versions: vec![served.model.described_version().to_string()],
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
    let mut config = ModelConfig {
        name: served.model.name().into(),
        platform: NAME.into(),
        backend: NAME.into(),
        max_batch_size: max_batch_size.try_into().unwrap_or(i32::MAX),
        dynamic_batching: (max_batch_size > 1).then_some(DynamicBatching { max_queue_delay_microseconds }),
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

/// Triton's `max_batch_size`, which is 0 unless the first axis of every tensor is a batch axis.
pub fn max_batch_size(served: &ServedModel) -> usize {
    let shapes = &served.config.shapes;
    let has_batch_axis = |side, info| shapes.client_shape(side, info).is_some_and(|shape| shape.first() == Some(&-1));
    let inputs_have = served.model.inputs().iter().all(|info| has_batch_axis(TensorSide::Input, info));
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
    for info in served.model.inputs() {
        add(TensorSide::Input, info);
    }
    for info in served.visible_outputs() {
        add(TensorSide::Output, info);
    }
    tensors
}

/// The statistics of one model, or of all loaded models if `name` is empty.
pub async fn statistics(repository: &Repository, name: &str, version: &str) -> Result<StatisticsResponse> {
    let models = if name.is_empty() { repository.all() } else { vec![repository.model(name, version, None).await?] };
    Ok(StatisticsResponse { model_stats: models.iter().map(model_statistics).collect_small() })
}

fn model_statistics(served: &ServedModel) -> ModelStatistics {
    let stats = served.model.stats();
    let totals = served.entry.counters.totals();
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
