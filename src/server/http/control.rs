//! The HTTP routes that run no model: health, metadata, statistics, monitoring, and the repository's index, load and unload.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::body::{self, RequestBody};
use super::response;
use super::route::{HttpRoute, ModelAction};
use crate::collections::CollectSmall;
use crate::server::api_error::{ApiErrorKind, Result, api_error};
use crate::server::body_reader::MAX_SMALL_BODY;
use crate::server::entry_point::EntryPoint;
use crate::server::repository::Repository;
use crate::server::{describe, monitoring};

pub async fn answer(
    server: &EntryPoint,
    request: &HttpRequest,
    body: &mut RequestBody,
    route: &HttpRoute<'_>,
) -> Result<HttpResponse> {
    let repository = &server.repository;
    Ok(match route {
        HttpRoute::Live => ok(&json!({"live": true})),
        HttpRoute::Ready => {
            let is_ready = server.is_ready();
            let status = if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            response::json(status, &json!({"ready": is_ready}))
        }
        HttpRoute::Page => response::page(request),
        HttpRoute::Status => ok(&monitoring::status_json(server)),
        HttpRoute::Metrics => response::metrics(server, request, monitoring::metrics(server)).await?,
        HttpRoute::Server => ok(&describe::server()),
        HttpRoute::List => {
            let names: Value = repository.all().iter().map(|served| served.model.name()).collect();
            ok(&json!({"models": names}))
        }
        HttpRoute::Index => {
            let only_ready = match read_object(request, body).await?.get("ready") {
                None => false,
                Some(Value::Bool(only_ready)) => *only_ready,
                Some(_) => {
                    return Err(api_error!(Invalid, "the body's JSON is wrong: \"ready\" must be true or false"));
                }
            };
            ok(&repository.index(only_ready).await?)
        }
        HttpRoute::Load(name) => {
            let parameters = match read_object(request, body).await?.remove("parameters") {
                None | Some(Value::Null) => Map::new(),
                Some(Value::Object(parameters)) => parameters,
                Some(_) => {
                    return Err(api_error!(Invalid, "the body's JSON is wrong: \"parameters\" must be an object"));
                }
            };
            let parameters: Vec<_> =
                parameters.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect_small();
            repository.load(name, &parameters).await?;
            ok(&json!({"name": name, "load": true}))
        }
        HttpRoute::Unload(name) => {
            repository.unload(name).await?;
            ok(&json!({"name": name, "unload": true}))
        }
        HttpRoute::Text(_) => return Err(api_error!(Internal, "a text route was taken for another")),
        HttpRoute::Model { name, version, action } => describe_model(repository, name, version, action).await?,
    })
}

async fn describe_model(
    repository: &Repository,
    name: &str,
    version: &str,
    action: &ModelAction,
) -> Result<HttpResponse> {
    Ok(match action {
        // `/v2/models/stats` has the statistics of all models, unless a model is called `stats`.
        ModelAction::Metadata if name == "stats" && version.is_empty() && !repository.is_loaded(name) => {
            ok(&describe::statistics(repository, "", "").await?)
        }
        ModelAction::Metadata | ModelAction::Infer => {
            ok(&describe::metadata(&repository.model(name, version, None).await?))
        }
        ModelAction::Config => ok(&describe::config(&repository.model(name, version, None).await?)),
        ModelAction::Statistics => ok(&describe::statistics(repository, name, version).await?),
        ModelAction::Ready => match repository.check_ready(name, version).await {
            Ok(()) => ok(&json!({"name": name, "ready": true})),
            Err(error) if error.kind == ApiErrorKind::NotFound => return Err(error),
            Err(error) => {
                let body = json!({"name": name, "ready": false, "error": error.message});
                response::json(StatusCode::SERVICE_UNAVAILABLE, &body)
            }
        },
    })
}

fn ok(value: &impl Serialize) -> HttpResponse {
    response::json(StatusCode::OK, value)
}

/// Reads a body that is a JSON object. An empty body counts as an empty object.
async fn read_object(request: &HttpRequest, body: &mut RequestBody) -> Result<Map<String, Value>> {
    body.limit = body.limit.min(MAX_SMALL_BODY);
    body::prepare(request, body).await?;
    match body.take(usize::MAX).await?.trim_ascii() {
        [] => Ok(Map::new()),
        bytes => {
            let wrong = |cause: &dyn std::fmt::Display| api_error!(Invalid, "the body's JSON is wrong: {cause}");
            let text = str::from_utf8(bytes).map_err(|cause| wrong(&cause))?;
            serde_json::from_str(text).map_err(|cause| wrong(&cause))
        }
    }
}
