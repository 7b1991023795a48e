//! The API of text-embeddings-inference, and the one address at which `huggingface_hub`'s client expects every task.

use std::num::NonZeroUsize;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::body::InputForm;
use super::call::{NUMBER_BYTES, TextCall};
use crate::server::api_error::{ApiError, ApiErrorKind, Result, api_error, require};
use crate::server::entry_point::EntryPoint;
use crate::server::http::response;
use crate::server::text_models::{self, ServedText};
use crate::text::{Class, Input, MAX_CALL_TEXTS, Ranked, Task, Token};

#[derive(Serialize)]
struct Prediction {
    label: String,
    score: f32,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Predictions {
    OfOne(Vec<Prediction>),
    OfEach(Vec<Vec<Prediction>>),
}

#[derive(Serialize)]
struct ListedToken {
    id: u32,
    text: String,
    special: bool,
    /// The tokenizer gives no offsets, so these two are null.
    start: (),
    stop: (),
}

/// Describes the first model as TEI describes its only one, and all of them under `models`.
pub fn info(server: &EntryPoint) -> Result<HttpResponse> {
    let describe = |ServedText { name, info, served }: &ServedText| {
        let labels: Map<_, _> = (0..).zip(&info.labels).map(|(id, label)| (format!("{id}"), json!(label))).collect();
        let kind = match info.task {
            Task::Embed => json!({"embedding": {}}),
            Task::Rerank => json!({"reranker": {"id2label": labels}}),
            Task::Classify => json!({"classifier": {"id2label": labels}}),
        };
        json!({
            "model_id": info.hub_id.as_ref().unwrap_or(name),
            "served_model_name": name,
            "model_dtype": served.model.stats().precision.to_string().replace('f', "float"),
            "model_type": kind,
            "max_input_length": info.max_length,
            "max_client_batch_size": MAX_CALL_TEXTS,
            "version": env!("CARGO_PKG_VERSION"),
        })
    };
    let models: Vec<_> = text_models::all(&server.repository).iter().map(describe).collect();
    let mut first =
        models.first().cloned().ok_or_else(|| api_error!(NotFound, "no model that takes text is loaded"))?;
    first["models"] = models.into();
    Ok(response::json(StatusCode::OK, &first))
}

/// Does the task of the model that the path or the body names.
pub async fn pipeline(call: TextCall<'_>, name: Option<&str>) -> Result<HttpResponse> {
    let model = match name {
        Some(name) => text_models::find(&call.server.repository, Some(name), None).await?,
        // Only a classification has `parameters`.
        None if call.body.has("parameters") && call.body.query.is_none() => call.model(Some(Task::Classify)).await?,
        None => call.model(Some(Task::Embed)).await?,
    };
    if model.info.task == Task::Embed { embed_with(call, &model).await } else { predict_with(call, &model, true).await }
}

pub async fn embed(call: TextCall<'_>) -> Result<HttpResponse> {
    let model = call.model(Some(Task::Embed)).await?;
    embed_with(call, &model).await
}

/// With a source sentence, the answer is its cosine similarity to each of the others.
async fn embed_with(mut call: TextCall<'_>, model: &ServedText) -> Result<HttpResponse> {
    if let Some(source) = call.body.query.take() {
        call.body.inputs.push(source.into());
        let mut vectors = call.embed(model, true).await?.results;
        let source = vectors.pop().unwrap_or_default();
        let cosine = move |vector: &Vec<f32>| vector.iter().zip(&source).map(|(a, b)| a * b).sum::<f32>();
        let bytes = NUMBER_BYTES * vectors.len();
        return call.respond(model, bytes, move || vectors.iter().map(cosine).collect::<Vec<_>>()).await;
    }
    let normalize = call.body.option("normalize")?.unwrap_or(true);
    let vectors = call.embed(model, normalize).await?.results;
    call.respond(model, NUMBER_BYTES * vectors.len() * vectors[0].len(), move || vectors).await
}

pub async fn rerank(mut call: TextCall<'_>) -> Result<HttpResponse> {
    let is_raw = call.body.option("raw_scores")? == Some(true);
    let model = call.model(Some(Task::Rerank)).await?;
    let (ranking, texts) = call.rerank(&model, "return_text").await?;
    let bytes = 48 * ranking.len() + texts.iter().map(String::len).sum::<usize>();
    let entry = move |ranked: &Ranked| {
        let mut entry = json!({"index": ranked.index, "score": if is_raw { ranked.logit } else { ranked.score }});
        if let Some(text) = texts.get(ranked.index) {
            entry["text"] = text.as_str().into();
        }
        entry
    };
    call.respond(&model, bytes, move || ranking.iter().map(entry).collect::<Value>()).await
}

/// In TEI a plain list of two strings is one pair. `huggingface_hub`'s client, known by its `parameters`, instead means
/// two texts, and expects a list for each text even if there is one.
pub async fn predict(mut call: TextCall<'_>) -> Result<HttpResponse> {
    let model = call.model(Some(Task::Classify)).await?;
    let is_hub_client = call.body.has("parameters");
    let body = &mut call.body;
    if body.form == InputForm::Strings && !is_hub_client {
        match &body.inputs[..] {
            [_] => {}
            [Input::Text(first), Input::Text(second)] => body.inputs = vec![(first, second).into()],
            _ => {
                return Err(api_error!(
                    Invalid,
                    "a plain list is one pair of texts; write several as [[\"a\"],[\"b\"]]"
                ));
            }
        }
    }
    let lists_each = is_hub_client || body.form == InputForm::Nested;
    predict_with(call, &model, lists_each).await
}

async fn predict_with(mut call: TextCall<'_>, model: &ServedText, lists_each: bool) -> Result<HttpResponse> {
    let function = call.body.option::<String>("function_to_apply")?;
    require!(function.as_ref().is_none_or(|it| it == "none"), Invalid, "\"function_to_apply\" can only be \"none\"");
    let is_raw = function.is_some() || call.body.option("raw_scores")? == Some(true);
    let top_k = call.body.option("top_k")?.map_or(usize::MAX, NonZeroUsize::get);
    let answer = call.options(model)?.classify(std::mem::take(&mut call.body.inputs));
    let answer = call.wait(model, answer).await?;
    let bytes = answer.len() * answer[0].iter().take(top_k).map(|class| class.label.len() + 40).sum::<usize>();
    let spell = move || {
        let prediction = |class: &Class| Prediction {
            label: class.label.to_string(),
            score: if is_raw { class.logit } else { class.score },
        };
        let mut lists = answer.iter().map(|classes| classes.iter().take(top_k).map(prediction).collect());
        if lists_each {
            Predictions::OfEach(lists.collect())
        } else {
            Predictions::OfOne(lists.next().unwrap_or_default())
        }
    };
    call.respond(model, bytes, spell).await
}

pub async fn tokenize(mut call: TextCall<'_>) -> Result<HttpResponse> {
    let model = match call.model(None).await {
        Err(error) if error.kind == ApiErrorKind::Invalid => call.model(Some(Task::Embed)).await.map_err(|_| error)?,
        model => model?,
    };
    let options = call.options(&model)?.truncate(call.body.option("truncate")?.unwrap_or(false));
    let options = options.special_tokens(call.body.option("add_special_tokens")?.unwrap_or(true));
    let answer = options.tokenize(std::mem::take(&mut call.body.inputs)).await?;
    let bytes = 80 * answer.tokens;
    let token =
        |token: Token| ListedToken { id: token.id, text: token.text, special: token.is_special, start: (), stop: () };
    let list = move |tokens: Vec<Token>| tokens.into_iter().map(token).collect::<Vec<_>>();
    call.respond(&model, bytes, move || answer.results.into_iter().map(list).collect::<Vec<_>>()).await
}

pub fn error_json(error: &ApiError) -> Value {
    let kind = match error.kind {
        ApiErrorKind::Unavailable | ApiErrorKind::DeadlineExceeded => "Overloaded",
        ApiErrorKind::Internal => "Backend",
        _ => "Validation",
    };
    json!({"error": error.message, "error_type": kind})
}
