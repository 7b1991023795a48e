//! Runs the example of a web service with the real MiniLM, a vocabulary of a few words, and a classifier of colours.

use std::fs;
use std::io::Cursor;
use std::path::Path;
use std::process::Command;

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;
use test_macros::test_needing;
use vkserve::{DeviceChoice, Engine, ModelSpec, Pooling, Tensor};

use crate::common;
use crate::common::programs::example;
use crate::offline::{self, Listening};

/// This classifier's logits are the means of the channels.
const COLOURS: &str = "7767517\n2 2\nInput in 0 1 x 0=224 1=224 2=3\nPooling mean 1 1 x y 0=1 4=1\n";

fn start(minilm: &Path, folder: &Path) -> Listening {
    let cache = folder.join("hub");
    let classifier = common::ncnn_models::write(&folder.join("colours.param"), COLOURS, &[]);
    let vocabulary = json!({ "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "red": 2417, "wine": 4511 });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": { "type": "WordPiece", "vocab": vocabulary },
    });
    let classes = json!({ "id2label": { "0": "red", "1": "green", "2": "blue" } });
    offline::put(&cache, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", fs::read(minilm).unwrap());
    offline::put(&cache, "sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json", tokenizer.to_string());
    offline::put(&cache, "microsoft/resnet-50", "config.json", classes.to_string());
    let mut command = Command::new(example("service"));
    Listening::start(command.env("XDG_CACHE_HOME", folder).arg(classifier).arg("127.0.0.1:0"), &cache)
}

#[test_needing(fixtures)]
fn the_service_embeds_texts_classifies_images_and_refuses_bad_input() {
    let minilm = common::fixture("minilm/model.onnx");
    let folder = tempfile::tempdir().unwrap();
    let service = start(&minilm, folder.path());
    assert_eq!(service.get("/ready"), (200, "ready\n".into()));

    let embed = |texts: &[&str]| service.post("/embed", "application/json", json!(texts).to_string().as_bytes());
    let (status, vectors) = embed(&["red wine", "wine"]);
    assert_eq!(status, 200, "{vectors}");
    let engine = Engine::builder().device(DeviceChoice::Cpu).start().unwrap();
    let spec = ModelSpec::file(minilm).pool("last_hidden_state", Pooling::masked_mean("attention_mask"));
    let unpadded = engine.load("minilm", spec).wait().unwrap();
    for (index, ids) in [vec![101_i64, 2417, 4511, 102], vec![101, 4511, 102]].into_iter().enumerate() {
        let length = ids.len();
        let rows = [ids, vec![1; length], vec![0; length]].map(|row| Tensor::new([1, length], row).unwrap());
        let outputs = unpadded.infer(["input_ids", "attention_mask", "token_type_ids"].into_iter().zip(rows));
        let vector: Vec<f32> = serde_json::from_value(vectors[index].clone()).unwrap();
        let error = common::relative_error(&vector, outputs.wait().unwrap()["last_hidden_state"].as_slice().unwrap());
        assert!(error < 1e-4, "text {index}: {error}");
    }

    // Only the middle square counts.
    let picture = RgbImage::from_fn(90, 30, |x, _| Rgb(if (30..60).contains(&x) { [0, 255, 0] } else { [255, 0, 0] }));
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).unwrap();
    let (_, ranked) = service.post("/classify", "image/png", png.get_ref());
    assert!(ranked[0]["class"] == "green" && ranked[0]["probability"].as_f64() > Some(0.9), "{ranked}");

    assert_eq!(service.post("/classify", "image/png", b"no picture").0, 400);
    assert_eq!(embed(&["red"; 257]), (400, json!({ "error": "send at most 256 texts at a time" })));
}
