//! The messages that describe a model: its metadata, its configuration and its statistics.

use prost::Message;
use serde::{Serialize, Serializer};

use super::types::datatype_of_number;

/// The request of `ModelMetadata`, `ModelConfig`, `ModelStatistics` and `ModelReady`.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ModelRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct ModelMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "2")]
    pub versions: Vec<String>,
    #[prost(string, tag = "3")]
    pub platform: String,
    #[prost(message, repeated, tag = "4")]
    pub inputs: Vec<TensorMetadata>,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<TensorMetadata>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct TensorMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    /// -1 stands for any size.
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ConfigResponse {
    #[prost(message, optional, tag = "1")]
    pub config: Option<ModelConfig>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct ModelConfig {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub platform: String,
    #[prost(string, tag = "17")]
    pub backend: String,
    /// If this is over 0, each tensor's `dims` leave out the batch axis.
    #[prost(int32, tag = "4")]
    pub max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    pub input: Vec<InputConfig>,
    #[prost(message, repeated, tag = "6")]
    pub output: Vec<OutputConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "11")]
    pub dynamic_batching: Option<DynamicBatching>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "13")]
    pub sequence_batching: Option<SequenceBatchingConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "3")]
    pub version_policy: Option<VersionPolicyConfig>,
}

/// Tells a client that requests need a sequence.
#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct SequenceBatchingConfig {}

/// Exactly one field is set.
#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct VersionPolicyConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "1")]
    pub latest: Option<LatestVersions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "2")]
    pub all: Option<AllVersions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[prost(message, optional, tag = "3")]
    pub specific: Option<SpecificVersions>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct LatestVersions {
    #[prost(uint32, tag = "1")]
    pub num_versions: u32,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct AllVersions {}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct SpecificVersions {
    #[prost(uint64, repeated, tag = "1")]
    pub versions: Vec<u64>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct InputConfig {
    #[prost(string, tag = "1")]
    pub name: String,
    #[serde(serialize_with = "type_name")]
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(int64, repeated, tag = "4")]
    pub dims: Vec<i64>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct OutputConfig {
    #[prost(string, tag = "1")]
    pub name: String,
    #[serde(serialize_with = "type_name")]
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct DynamicBatching {
    #[prost(uint64, tag = "2")]
    pub max_queue_delay_microseconds: u64,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct StatisticsResponse {
    #[prost(message, repeated, tag = "1")]
    pub model_stats: Vec<ModelStatistics>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct ModelStatistics {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
    /// The time of the latest inference, in milliseconds since the Unix epoch.
    #[prost(uint64, tag = "3")]
    pub last_inference: u64,
    /// The number of rows that have run.
    #[prost(uint64, tag = "4")]
    pub inference_count: u64,
    /// The number of batches that have run.
    #[prost(uint64, tag = "5")]
    pub execution_count: u64,
    #[prost(message, optional, tag = "6")]
    pub inference_stats: Option<InferStatistics>,
    /// vkserve neither sends nor reads these, but some clients expect the key.
    #[prost(message, repeated, tag = "7")]
    pub batch_stats: Vec<()>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct InferStatistics {
    #[prost(message, optional, tag = "1")]
    pub success: Option<StatisticDuration>,
    #[prost(message, optional, tag = "2")]
    pub fail: Option<StatisticDuration>,
    #[prost(message, optional, tag = "3")]
    pub queue: Option<StatisticDuration>,
    #[prost(message, optional, tag = "4")]
    pub compute_input: Option<StatisticDuration>,
    #[prost(message, optional, tag = "5")]
    pub compute_infer: Option<StatisticDuration>,
    #[prost(message, optional, tag = "6")]
    pub compute_output: Option<StatisticDuration>,
    #[prost(message, optional, tag = "7")]
    pub cache_hit: Option<StatisticDuration>,
    #[prost(message, optional, tag = "8")]
    pub cache_miss: Option<StatisticDuration>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct StatisticDuration {
    #[prost(uint64, tag = "1")]
    pub count: u64,
    #[prost(uint64, tag = "2")]
    pub ns: u64,
}

fn type_name<S: Serializer>(number: &i32, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&format!("TYPE_{}", datatype_of_number(*number)))
}
