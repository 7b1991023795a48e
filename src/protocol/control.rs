//! The messages about the server, its health and its repository.

use std::collections::BTreeMap;

use prost::Message;
use serde::Serialize;

/// The response of `ServerLive`, `ServerReady` and `ModelReady`.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct HealthFlag {
    #[prost(bool, tag = "1")]
    pub value: bool,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct ServerMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, repeated, tag = "3")]
    pub extensions: Vec<String>,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct IndexRequest {
    /// True lists only the models that are ready.
    #[prost(bool, tag = "2")]
    pub ready: bool,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct IndexResponse {
    #[prost(message, repeated, tag = "1")]
    pub models: Vec<IndexEntry>,
}

#[derive(Clone, Message, Serialize)]
#[prost(skip_debug)]
pub struct IndexEntry {
    #[prost(string, tag = "1")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub state: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    #[prost(string, tag = "4")]
    pub reason: String,
}

/// A request to load or unload a model.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControlRequest {
    /// Triton's clients leave this empty. KServe's clients put the model's name here, and have no other field.
    #[prost(string, tag = "1")]
    pub repository_name: String,
    #[prost(string, tag = "2")]
    pub model_name: String,
    #[prost(btree_map = "string, message", tag = "3")]
    pub parameters: BTreeMap<String, ControlParameter>,
}

/// KServe's clients read this response. Triton's clients ignore it.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControlResponse {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(bool, tag = "2")]
    pub done: bool,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct ControlParameter {
    #[prost(string, optional, tag = "3")]
    pub text: Option<String>,
}

/// The request of `grpc.health.v1`.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct HealthRequest {
    #[prost(string, tag = "1")]
    pub service: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct HealthResponse {
    /// 1 if the service is serving, 2 if it is not, and 3 if there is no such service.
    #[prost(int32, tag = "1")]
    pub status: i32,
}
