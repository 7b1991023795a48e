//! The unary gRPC methods that run no model: health, metadata, statistics, and the repository's index, load and unload.

use prost::bytes::Bytes;

use super::call::decode;
use super::health;
use super::methods::Method;
use super::response::EncodedMessage;
use crate::collections::CollectSmall;
use crate::protocol::{
    ConfigResponse, ControlRequest, ControlResponse, HealthFlag, IndexRequest, IndexResponse, ModelRequest,
};
use crate::server::api_error::{Result, api_error};
use crate::server::describe;
use crate::server::entry_point::EntryPoint;

pub async fn answer(server: &EntryPoint, method: Method, message: Bytes) -> Result<EncodedMessage> {
    let repository = &server.repository;
    Ok(match method {
        Method::Live => HealthFlag { value: true }.into(),
        Method::Ready => HealthFlag { value: server.is_ready() }.into(),
        Method::Check => health::check(server, &decode(message)?)?.into(),
        Method::Server => describe::server().into(),
        Method::Metadata => {
            let ModelRequest { name, version } = decode(message)?;
            describe::metadata(&repository.model(&name, &version, None).await?).into()
        }
        Method::Config => {
            let ModelRequest { name, version } = decode(message)?;
            let served = repository.model(&name, &version, None).await?;
            ConfigResponse { config: Some(describe::config(&served)) }.into()
        }
        Method::ModelReady => {
            let ModelRequest { name, version } = decode(message)?;
            HealthFlag { value: repository.check_ready(&name, &version).await.is_ok() }.into()
        }
        Method::Statistics => {
            let ModelRequest { name, version } = decode(message)?;
            describe::statistics(repository, &name, &version).await?.into()
        }
        Method::Index => {
            let IndexRequest { ready } = decode(message)?;
            IndexResponse { models: repository.index(ready).await? }.into()
        }
        Method::Load | Method::Unload => {
            let ControlRequest { repository_name, model_name, parameters } = decode(message)?;
            let model_name = if model_name.is_empty() { repository_name } else { model_name };
            if method == Method::Load {
                let parameters: Vec<_> =
                    parameters.iter().map(|(key, value)| (key.as_str(), value.text.as_deref())).collect_small();
                repository.load(&model_name, &parameters).await?;
            } else {
                repository.unload(&model_name).await?;
            }
            ControlResponse { model_name, done: true }.into()
        }
        Method::Infer | Method::StreamInfer | Method::Watch => {
            return Err(api_error!(Internal, "{} was routed to the wrong handler", method.name()));
        }
    })
}
