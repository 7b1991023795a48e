//! A web service that embeds the engine: text embeddings from MiniLM, and the classes of an image from an ImageNet
//! model.
//!
//! ```sh
//! cargo run --release --example service -- resnet50.onnx 127.0.0.1:8080
//! curl localhost:8080/embed --json '["A cat sleeps on the mat.", "The kitten is napping."]'
//! curl localhost:8080/classify --data-binary @photo.jpg
//! ```
//!
//! The classifier is a file or `hf:OWNER/REPO[@REVISION][/FILE]`. It takes 224x224 RGB images, normalised as
//! torchvision's are, and gives 1,000 logits. MiniLM, its tokenizer and the names of the classes come from the Hugging
//! Face hub.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use image::imageops::FilterType;
use rten_text::Tokenizer;
use rten_text::tokenizer::EncodeOptions;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use vkserve::hub::Hub;
use vkserve::{Engine, Error, ErrorKind, Health, Model, ModelSpec, Picture, Pooling, Priority, Tensor};

const MINILM: &str = "hf:Xenova/all-MiniLM-L6-v2";
const TOKENIZER: &str = "hf:sentence-transformers/all-MiniLM-L6-v2/tokenizer.json";
const CLASSES: &str = "hf:microsoft/resnet-50/config.json";

const TEXT_INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const EMBEDDING: &str = "last_hidden_state";
const MAX_TEXTS: usize = 256;
/// The rest of a text is left out.
const MAX_TOKENS: usize = 256;
const SIDE: u32 = 224;
const TIMEOUT: Duration = Duration::from_secs(10);

struct Service {
    engine: Engine,
    minilm: Model,
    classifier: Model,
    tokenizer: flume::Sender<TokenizeJob>,
    classes: Value,
    /// A decoded image is large, so only a few exist at a time.
    decoders: Arc<Semaphore>,
}

struct TokenizeJob {
    texts: Vec<String>,
    /// Receives the token ids of each text.
    reply: flume::Sender<Result<Vec<Vec<i64>>, Error>>,
}

fn main() -> Result<()> {
    let [_, classifier, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: service CLASSIFIER ADDRESS");
    };
    let routes = Router::new()
        .route("/embed", post(embed))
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

        // With padding, texts of different lengths and from different callers share a batch.
        let minilm = ModelSpec::file(locate(MINILM)?).pool(EMBEDDING, Pooling::masked_mean("attention_mask"));
        let minilm = TEXT_INPUTS.into_iter().fold(minilm, |spec, input| spec.pad(input, 1, 0.0));
        let minilm = engine.load("minilm", minilm.length_buckets([16, 32, 64, 128, MAX_TOKENS])).wait()?;

        // The first load finds the name of the input. After the second load the model takes bytes, and the device
        // normalises them.
        let spec = ModelSpec::file(locate(classifier)?);
        let plain = engine.load("classifier", spec.clone()).wait()?;
        let [input] = plain.inputs() else { bail!("the classifier must have one input") };
        engine.unload("classifier").wait()?;
        let picture = Picture::new().size(SIDE as usize, SIDE as usize).mean([123.675, 116.28, 103.53]);
        let picture = picture.scale([58.395, 57.12, 57.375].map(f32::recip));
        let classifier = engine.load("classifier", spec.picture(input.name(), picture)).wait()?;

        let mut config: Value = serde_json::from_slice(&std::fs::read(locate(CLASSES)?)?)?;
        let classes = config["id2label"].take();
        let decoders = Arc::new(Semaphore::new(std::thread::available_parallelism()?.get()));
        Ok(Self { engine, minilm, classifier, tokenizer: start_tokenizer(locate(TOKENIZER)?)?, classes, decoders })
    }
}

fn locate(name: &str) -> Result<PathBuf> {
    let Some(on_hub) = name.strip_prefix("hf:") else { return Ok(name.into()) };
    Ok(Hub::from_env()?.fetch(on_hub, |_| ())?)
}

/// A tokenizer cannot move between threads, so it gets one of its own.
fn start_tokenizer(path: PathBuf) -> Result<flume::Sender<TokenizeJob>> {
    let (sender, jobs) = flume::bounded::<TokenizeJob>(64);
    let (started, start) = flume::bounded(1);
    std::thread::spawn(move || {
        let tokenizer = Tokenizer::from_file(path);
        let _ = started.send(tokenizer.as_ref().map(drop).map_err(bad_input));
        let Ok(tokenizer) = tokenizer else { return };
        let encode = |text: &String| {
            let options = EncodeOptions { max_chunk_len: Some(MAX_TOKENS), overlap: 0 };
            let encoded = tokenizer.encode(text, Some(options)).map_err(bad_input)?;
            Ok(encoded.token_ids().iter().map(|&id| id.into()).collect())
        };
        for job in jobs {
            // The client may have gone away.
            let _ = job.reply.send(job.texts.iter().map(encode).collect());
        }
    });
    start.recv()?.context("cannot read the tokenizer")?;
    Ok(sender)
}

/// Answers with a unit vector for each text.
async fn embed(State(service): State<Arc<Service>>, Json(texts): Json<Vec<String>>) -> Result<Json<Value>, Failure> {
    if texts.len() > MAX_TEXTS {
        return Err(bad_input(format!("send at most {MAX_TEXTS} texts at a time")).into());
    }
    let (reply, tokens) = flume::bounded(1);
    service
        .tokenizer
        .try_send(TokenizeJob { texts, reply })
        .map_err(|_| Error::new(ErrorKind::Overloaded, "too many texts wait"))?;
    let tokens = tokens.recv_async().await.map_err(internal)??;

    // Short work goes ahead of the images. Each request starts at once, and is cancelled if the client goes away.
    let request = service.minilm.request().priority(Priority::High).timeout(TIMEOUT);
    let mut calls = Vec::new();
    for ids in tokens {
        let length = ids.len();
        let [ids, mask, types] = [ids, vec![1; length], vec![0; length]].map(|row| Tensor::new([1, length], row));
        calls.push(request.infer(TEXT_INPUTS.into_iter().zip([ids?, mask?, types?])));
    }
    let mut vectors = Vec::new();
    for call in calls {
        vectors.push(json!(call.await?[EMBEDDING].as_slice::<f32>()?));
    }
    Ok(Json(vectors.into()))
}

/// Answers with the five likeliest classes of a JPEG or a PNG.
async fn classify(State(service): State<Arc<Service>>, file: Bytes) -> Result<Json<Value>, Failure> {
    let permit = service.decoders.clone().acquire_owned().await.map_err(internal)?;
    let decoding = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        decode(&file)
    });
    let pixels = decoding.await.map_err(internal)??;
    let input = service.classifier.inputs()[0].name();
    let outputs = service.classifier.request().timeout(TIMEOUT).infer([(input, pixels)]).await?;
    let (_, logits) = outputs.iter().next().ok_or_else(|| internal("the classifier has no output"))?;

    let mut ranked: Vec<_> = logits.as_slice::<f32>()?.iter().copied().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let weight = |logit: f32| (logit - ranked[0].1).exp();
    let total: f32 = ranked.iter().map(|&(_, logit)| weight(logit)).sum();
    let best = ranked.iter().take(5).map(
        |&(class, logit)| json!({ "class": service.classes[class.to_string()], "probability": weight(logit) / total }),
    );
    Ok(Json(best.collect()))
}

/// Decodes the middle square of an image. The device could resize it, but only images of one size share a batch.
fn decode(file: &[u8]) -> Result<Tensor, Error> {
    let reader = image::ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(bad_input)?;
    let image = reader.decode().map_err(bad_input)?;
    let width = image.width();
    let height = image.height();
    let side = width.min(height);
    let square = image.crop_imm((width - side) / 2, (height - side) / 2, side, side);
    let pixels = square.resize_exact(SIDE, SIDE, FilterType::Triangle).into_rgb8().into_raw();
    Tensor::new([1, SIDE as usize, SIDE as usize, 3], pixels)
}

async fn ready(State(service): State<Arc<Service>>) -> (StatusCode, String) {
    let health = service.engine.stats().health;
    let status = if health == Health::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{health}\n"))
}

fn bad_input(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, cause.to_string())
}

fn internal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Internal, cause.to_string())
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
