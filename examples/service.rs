//! A web service that embeds the engine: embeddings and reranking of text, and the classes of a picture.
//!
//! ```sh
//! cargo run --release --example service -- resnet50.onnx 127.0.0.1:8080
//! curl localhost:8080/embed --json '["A cat sleeps on the mat.", "The kitten is napping."]'
//! curl localhost:8080/rerank --json '["Who sleeps?", ["A dog barks.", "A cat sleeps."]]'
//! curl localhost:8080/classify --data-binary @photo.jpg
//! ```
//!
//! The classifier is a file or `hf:OWNER/REPO[@REVISION][/FILE]`. It takes 224x224 RGB images, normalised as
//! torchvision's are, and gives 1,000 logits. The text models and the names of the classes come from the Hugging Face hub.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use vkserve::hub::Hub;
use vkserve::text::TextRequest;
use vkserve::{Engine, Error, ErrorKind, Health, Model, ModelSpec, Picture, Priority, ResizeFilter};

const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
const CLASSES: &str = "hf:microsoft/resnet-50/config.json";
const SIDE: usize = 224;
const TIMEOUT: Duration = Duration::from_secs(10);

struct Service {
    engine: Engine,
    embedder: TextRequest,
    reranker: TextRequest,
    classifier: Model,
    classes: Value,
}

fn main() -> Result<()> {
    let [_, classifier, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: service CLASSIFIER ADDRESS");
    };
    let routes = Router::new()
        .route("/embed", post(embed))
        .route("/rerank", post(rerank))
        .route("/classify", post(classify).layer(DefaultBodyLimit::max(16 << 20)))
        .route("/ready", get(ready))
        .with_state(Arc::new(Service::start(classifier)?));
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = tokio::net::TcpListener::bind(address).await?;
        println!("listening on {}", listener.local_addr()?);
        Ok(axum::serve(listener, routes).await?)
    })
}

impl Service {
    fn start(classifier: &str) -> Result<Self> {
        let engine = Engine::builder().start()?;
        // Text is short work, and goes ahead of the pictures.
        let load_for_text = |name: &str| -> Result<TextRequest> {
            let model = engine.load(name, ModelSpec::file(Hub::from_env()?.fetch_for_text(name, |_| ())?)).wait()?;
            Ok(model.request().priority(Priority::High).timeout(TIMEOUT).text())
        };
        let embedder = load_for_text(EMBEDDER)?;
        let reranker = load_for_text(RERANKER)?;

        // The first load finds the name of the input. After the second, the device crops and normalises the pictures.
        let spec = ModelSpec::file(locate(classifier)?);
        let plain = engine.load("classifier", spec.clone()).wait()?;
        let [input] = plain.inputs() else { bail!("the classifier must have one input") };
        engine.unload("classifier").wait()?;
        let picture = Picture::new().size(SIDE, SIDE).filter(ResizeFilter::PillowBilinear).center_crop(SIDE);
        let picture = picture.mean([123.675, 116.28, 103.53]).scale([58.395, 57.12, 57.375].map(f32::recip));
        let classifier = engine.load("classifier", spec.picture(input.name(), picture)).wait()?;

        let mut config: Value = serde_json::from_slice(&std::fs::read(locate(CLASSES)?)?)?;
        Ok(Self { engine, embedder, reranker, classifier, classes: config["id2label"].take() })
    }
}

fn locate(name: &str) -> Result<PathBuf> {
    let Some(on_hub) = name.strip_prefix("hf:") else { return Ok(name.into()) };
    Ok(Hub::from_env()?.fetch(on_hub, |_| ())?)
}

/// Answers with a unit vector for each text. A call is cancelled if its client goes away.
async fn embed(State(service): State<Arc<Service>>, Json(texts): Json<Vec<String>>) -> Result<Json<Value>, Failure> {
    Ok(Json(service.embedder.embed(texts).await?.results.into()))
}

/// Answers with the documents, the best for the query first.
async fn rerank(
    State(service): State<Arc<Service>>,
    Json((query, documents)): Json<(String, Vec<String>)>,
) -> Result<Json<Value>, Failure> {
    let ranking = service.reranker.rerank(&query, &documents).await?;
    Ok(Json(
        ranking.iter().map(|ranked| json!({ "document": documents[ranked.index], "score": ranked.score })).collect(),
    ))
}

/// Answers with the five likeliest classes of a JPEG, PNG or WebP file.
async fn classify(State(service): State<Arc<Service>>, file: Bytes) -> Result<Json<Value>, Failure> {
    let input = service.classifier.inputs()[0].name();
    let outputs = service.classifier.request().timeout(TIMEOUT).infer_pictures(input, [file], Vec::new()).await?;
    let logits = &outputs[service.classifier.outputs()[0].name()];

    let mut ranked: Vec<_> = logits.as_slice::<f32>()?.iter().copied().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let weight = |logit: f32| (logit - ranked[0].1).exp();
    let total: f32 = ranked.iter().map(|&(_, logit)| weight(logit)).sum();
    let best = ranked.iter().take(5).map(
        |&(class, logit)| json!({ "class": service.classes[class.to_string()], "probability": weight(logit) / total }),
    );
    Ok(Json(best.collect()))
}

async fn ready(State(service): State<Arc<Service>>) -> (StatusCode, String) {
    let health = service.engine.stats().health;
    let status = if health == Health::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{health}\n"))
}

/// An error of the engine, which becomes an HTTP status in this one place.
struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            ErrorKind::InvalidInput => StatusCode::BAD_REQUEST,
            ErrorKind::Overloaded | ErrorKind::ModelUnavailable | ErrorKind::Stopped => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(json!({ "error": self.0.to_string() }))).into_response()
    }
}
