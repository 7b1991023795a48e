//! The gRPC methods, and the answers of those that take one message and run no model.

use prost::bytes::Bytes;

use super::call::decode;
use super::health;
use super::reply::Reply;
use crate::protocol::{
    ConfigResponse, ControlRequest, ControlResponse, HealthFlag, IndexRequest, IndexResponse, ModelRequest, SERVICE,
};
use crate::server::describe;
use crate::server::failure::{Result, failure};
use crate::server::front::Front;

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
    (health::SERVICE, "Check", Method::Check),
    (health::SERVICE, "Watch", Method::Watch),
];

impl Method {
    pub fn of(path: &str) -> Option<Self> {
        let (service, name) = path.strip_prefix('/')?.split_once('/')?;
        METHODS.iter().find(|row| row.1 == name && row.0 == service).map(|row| row.2)
    }

    pub fn name(self) -> &'static str {
        METHODS.iter().find(|row| row.2 == self).map_or("", |row| row.1)
    }

    pub fn is_health(self) -> bool {
        matches!(self, Self::Live | Self::Ready | Self::Check | Self::Watch)
    }

    pub async fn answer(self, front: &Front, message: Bytes) -> Result<Reply> {
        let repository = &front.repository;
        let about = || decode::<ModelRequest>(message.clone());
        let served = async || {
            let ModelRequest { name, version } = about()?;
            repository.serve(&name, &version, None).await
        };
        Ok(match self {
            Self::Live => HealthFlag { value: true }.into(),
            Self::Ready => HealthFlag { value: front.is_ready() }.into(),
            Self::Check => health::check(front, &decode(message)?)?.into(),
            Self::Server => describe::server().into(),
            Self::Metadata => describe::metadata(&served().await?).into(),
            Self::Config => ConfigResponse { config: Some(describe::config(&served().await?)) }.into(),
            Self::ModelReady => {
                let ModelRequest { name, version } = about()?;
                HealthFlag { value: repository.check_ready(&name, &version).await.is_ok() }.into()
            }
            Self::Statistics => {
                let ModelRequest { name, version } = about()?;
                describe::statistics(front, &name, &version).await?.into()
            }
            Self::Index => {
                IndexResponse { models: repository.index(decode::<IndexRequest>(message)?.ready).await? }.into()
            }
            Self::Load | Self::Unload => {
                let ControlRequest { repository_name, model_name, parameters } = decode(message)?;
                let model_name = if model_name.is_empty() { repository_name } else { model_name };
                if self == Self::Load {
                    let parameters =
                        Vec::from_iter(parameters.iter().map(|(key, it)| (key.as_str(), it.text.as_deref())));
                    repository.load(&model_name, parameters.into_iter()).await?;
                } else {
                    repository.unload(&model_name).await?;
                }
                ControlResponse { model_name, done: true }.into()
            }
            Self::Infer | Self::StreamInfer | Self::Watch => {
                return Err(failure!(Internal, "a call took the wrong way"));
            }
        })
    }
}
