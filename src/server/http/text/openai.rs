//! OpenAI's API: `/v1/models` and `/v1/embeddings`.

use std::time::{SystemTime, UNIX_EPOCH};

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

use super::call::{NUMBER_BYTES, TextCall};
use crate::server::api_error::{ApiError, ApiErrorKind, Result, api_error};
use crate::server::entry_point::EntryPoint;
use crate::server::http::response;
use crate::server::text_models::{self, ServedText};
use crate::text::Task;

#[derive(Serialize)]
struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Numbers,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Numbers {
    Floats(Vec<f32>),
    /// Little-endian f32.
    Base64(String),
}

pub fn models(server: &EntryPoint) -> HttpResponse {
    let models: Value = text_models::all(&server.repository).iter().map(|model| describe(server, model)).collect();
    response::json(StatusCode::OK, &json!({"object": "list", "data": models}))
}

pub async fn model(server: &EntryPoint, name: &str) -> Result<HttpResponse> {
    let model = text_models::find(&server.repository, Some(name), None).await?;
    Ok(response::json(StatusCode::OK, &describe(server, &model)))
}

fn describe(server: &EntryPoint, model: &ServedText) -> Value {
    let created =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(server.started.elapsed());
    let owner = model.info.hub_id.as_deref().and_then(|id| id.split('/').next()).unwrap_or("vkserve");
    json!({"id": model.name, "object": "model", "created": created.as_secs(), "owned_by": owner})
}

pub async fn embeddings(mut call: TextCall<'_>) -> Result<HttpResponse> {
    let is_base64 = match call.body.option::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(api_error!(Invalid, "\"encoding_format\" is {other:?}, and not float or base64")),
    };
    let model = call.model(Some(Task::Embed)).await?;
    let answer = call.embed(&model, false).await?;
    let name = model.name.clone();
    let bytes = answer.len() * (64 + answer[0].len() * if is_base64 { 6 } else { NUMBER_BYTES }) + 256;
    let spell = move || {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match is_base64 {
                true => Numbers::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice(&vector))),
                false => Numbers::Floats(vector),
            };
            Embedding { object: "embedding", index, embedding }
        };
        let usage = json!({"prompt_tokens": answer.tokens, "total_tokens": answer.tokens});
        Embeddings {
            object: "list",
            data: answer.results.into_iter().enumerate().map(entry).collect(),
            model: name,
            usage,
        }
    };
    call.respond(&model, bytes, spell).await
}

pub fn error_json(error: &ApiError) -> Value {
    let kind = if error.kind.http_status() >= 500 { "server_error" } else { "invalid_request_error" };
    let code = match error.kind {
        ApiErrorKind::NotFound => Some("model_not_found"),
        ApiErrorKind::Unauthorized => Some("invalid_api_key"),
        _ => None,
    };
    json!({"error": {"message": error.message, "type": kind, "param": null, "code": code}})
}
