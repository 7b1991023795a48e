//! What the server says of itself and of its models, in the protocol's messages.

use std::time::Duration;

use super::failure::Result;
use super::front::Shared;
use super::repository::{Served, Side};
use crate::TensorInfo;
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

pub fn metadata(served: &Served) -> ModelMetadata {
    let describe = |side| {
        let tensors = tensors(served, side);
        tensors.map(|(info, shape)| TensorMetadata {
            name: info.name().into(),
            datatype: datatype(info.dtype()).into(),
            shape,
        })
    };
    ModelMetadata {
        name: served.model.name().into(),
        versions: vec![served.model.described_version().to_string()],
        platform: NAME.into(),
        inputs: describe(Side::Input).collect(),
        outputs: describe(Side::Output).collect(),
    }
}

pub fn config(served: &Served) -> ModelConfig {
    let max_batch_size = max_batch_size(served);
    let describe = |side| {
        let rows = usize::from(max_batch_size > 0);
        tensors(served, side)
            .map(move |(info, shape)| (info.name().into(), type_number(info.dtype()), shape[rows..].into()))
    };
    let max_queue_delay_microseconds = served.notes.batch_delay.as_micros() as u64;
    ModelConfig {
        name: served.model.name().into(),
        platform: NAME.into(),
        backend: NAME.into(),
        max_batch_size: max_batch_size.try_into().unwrap_or(i32::MAX),
        input: describe(Side::Input).map(|(name, data_type, dims)| InputConfig { name, data_type, dims }).collect(),
        output: describe(Side::Output).map(|(name, data_type, dims)| OutputConfig { name, data_type, dims }).collect(),
        dynamic_batching: (max_batch_size > 1).then_some(DynamicBatching { max_queue_delay_microseconds }),
    }
}

/// 0 unless clients may take the first axis of every tensor for rows.
pub fn max_batch_size(served: &Served) -> usize {
    let has_rows = |side| {
        let mut shapes = infos(served, side).map(|info| served.notes.faces.shape(side, info));
        shapes.all(|shape| shape.is_some_and(|shape| shape.first() == Some(&-1)))
    };
    if !has_rows(Side::Input) || !has_rows(Side::Output) {
        return 0;
    }
    served.notes.faces.max_batch_size.or(served.model.max_batch()).unwrap_or(0)
}

fn infos(served: &Served, side: Side) -> impl Iterator<Item = &TensorInfo> {
    let inputs = served.model.inputs().iter().filter(move |_| side == Side::Input);
    inputs.chain(served.notes.shown(served.model.outputs()).filter(move |_| side == Side::Output))
}

fn tensors(served: &Served, side: Side) -> impl Iterator<Item = (&TensorInfo, Vec<i64>)> {
    // The protocol cannot say that a rank is unknown.
    infos(served, side).map(move |info| (info, served.notes.faces.shape(side, info).unwrap_or(vec![-1])))
}

/// Of one model, or with no `name` of all that are loaded.
pub async fn statistics(shared: &Shared, name: &str, version: &str) -> Result<StatisticsResponse> {
    let repository = &shared.repository;
    let models = if name.is_empty() { repository.all() } else { vec![repository.serve(name, version, None).await?] };
    Ok(StatisticsResponse { model_stats: models.iter().map(statistics_of).collect() })
}

fn statistics_of(served: &Served) -> ModelStatistics {
    let stats = served.model.stats();
    let tally = served.entry.tally.read();
    let spent = |count, time: Duration| Some(StatisticDuration { count, ns: time.as_nanos() as u64 });
    // The engine times a run as a whole, with its copies.
    let runs = stats.run_time.count;
    let none = Duration::ZERO;
    let phases = InferStatistics {
        success: spent(tally.succeeded(), tally.time),
        fail: spent(tally.refused + stats.requests.unsuccessful(), none),
        queue: spent(runs, stats.queue_time.total),
        compute_input: spent(runs, none),
        compute_infer: spent(runs, stats.run_time.total),
        compute_output: spent(runs, none),
        cache_hit: spent(0, none),
        cache_miss: spent(0, none),
    };
    ModelStatistics {
        name: stats.name,
        version: stats.version.to_string(),
        last_inference: tally.latest.as_millis() as u64,
        inference_count: stats.rows,
        execution_count: stats.batches,
        inference_stats: Some(phases),
        batch_stats: Vec::new(),
    }
}
