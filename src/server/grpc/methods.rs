//! The gRPC methods, and their paths.

use crate::protocol::SERVICE;

pub const HEALTH_SERVICE: &str = "grpc.health.v1.Health";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Infer,
    StreamInfer,
    Live,
    Ready,
    Server,
    ModelReady,
    Metadata,
    Config,
    Statistics,
    Index,
    Load,
    Unload,
    Check,
    Watch,
}

/// Each method with its service and its name.
const METHODS: [(&str, &str, Method); 14] = [
    (SERVICE, "ModelInfer", Method::Infer),
    (SERVICE, "ModelStreamInfer", Method::StreamInfer),
    (SERVICE, "ServerLive", Method::Live),
    (SERVICE, "ServerReady", Method::Ready),
    (SERVICE, "ServerMetadata", Method::Server),
    (SERVICE, "ModelReady", Method::ModelReady),
    (SERVICE, "ModelMetadata", Method::Metadata),
    (SERVICE, "ModelConfig", Method::Config),
    (SERVICE, "ModelStatistics", Method::Statistics),
    (SERVICE, "RepositoryIndex", Method::Index),
    (SERVICE, "RepositoryModelLoad", Method::Load),
    (SERVICE, "RepositoryModelUnload", Method::Unload),
    (HEALTH_SERVICE, "Check", Method::Check),
    (HEALTH_SERVICE, "Watch", Method::Watch),
];

impl Method {
    pub fn from_path(path: &str) -> Option<Self> {
        let (service, name) = path.strip_prefix('/')?.split_once('/')?;
        let known =
            METHODS.iter().find(|(known_service, known_name, _)| *known_name == name && *known_service == service);
        known.map(|&(_, _, method)| method)
    }

    pub fn name(self) -> &'static str {
        METHODS.iter().find(|(_, _, method)| *method == self).map_or("", |(_, name, _)| name)
    }

    pub fn is_health(self) -> bool {
        matches!(self, Self::Live | Self::Ready | Self::Check | Self::Watch)
    }
}
