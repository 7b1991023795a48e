//! The text routes, in the APIs of OpenAI, Cohere and text-embeddings-inference (TEI). They are thin over
//! [`crate::text`]: each API's file reads its options from the `body`, and spells the answer and the errors.

mod body;
mod call;
mod cohere;
mod openai;
mod tei;

use std::time::Instant;

use actix_web::{HttpRequest, HttpResponse};
use serde_json::Value;

use self::call::TextCall;
use super::body::RequestBody;
use super::route::TextRoute;
use crate::server::api_error::{ApiError, Result};
use crate::server::entry_point::EntryPoint;
use crate::server::offload::run_cpu_work;

pub async fn answer(
    server: &EntryPoint,
    request: &HttpRequest,
    reader: &mut RequestBody,
    route: &TextRoute<'_>,
) -> Result<HttpResponse> {
    let started = Instant::now();
    let mut read = async |list_key: &'static str| {
        super::body::prepare(request, reader).await?;
        let json = reader.take(usize::MAX).await?;
        let body = run_cpu_work(json.len(), move || body::parse(&json, list_key)).await??;
        Ok::<_, ApiError>(TextCall { server, request, body, started })
    };
    match route {
        TextRoute::Models => Ok(openai::models(server)),
        TextRoute::Model(name) => openai::model(server, name).await,
        TextRoute::Embeddings => openai::embeddings(read("input").await?).await,
        TextRoute::CohereRerank => cohere::rerank(read("documents").await?).await,
        TextRoute::Info => tei::info(server),
        TextRoute::Embed => tei::embed(read("inputs").await?).await,
        TextRoute::Rerank => tei::rerank(read("texts").await?).await,
        TextRoute::Predict => tei::predict(read("inputs").await?).await,
        TextRoute::Tokenize => tei::tokenize(read("inputs").await?).await,
        TextRoute::Pipeline(name) => tei::pipeline(read("inputs").await?, name.as_deref()).await,
    }
}

/// The body of an error, in the shape of the route's API.
pub fn error_json(error: &ApiError, route: &TextRoute) -> Value {
    match route {
        TextRoute::Models | TextRoute::Model(_) | TextRoute::Embeddings => openai::error_json(error),
        TextRoute::CohereRerank => cohere::error_json(error),
        _ => tei::error_json(error),
    }
}
