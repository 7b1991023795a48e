//! Runs the example of a web service with two seeded checkpoints, and a classifier of colours.

use std::io::Cursor;
use std::path::Path;
use std::process::Command;

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{from_value, json};
use test_macros::test_needing;

use crate::common;
use crate::common::checkpoints::Checkpoint;
use crate::common::programs::example;
use crate::offline::{self, Listening};

/// This classifier's logits are the means of the channels.
const COLOURS: &str = "7767517\n2 2\nInput in 0 1 x 0=224 1=224 2=3\nPooling mean 1 1 x y 0=1 4=1\n";

fn start(folder: &Path) -> Listening {
    let cache = folder.join("hub");
    let classifier = common::ncnn_models::write(&folder.join("colours.param"), COLOURS, &[]);
    let models =
        [("sentence-transformers/all-MiniLM-L6-v2", "bert"), ("cross-encoder/ms-marco-MiniLM-L6-v2", "bert-reranker")];
    for (repository, name) in models {
        offline::put(&cache, repository, "modules.json", "[]");
        for (file, contents) in Checkpoint::named(name).files() {
            offline::put(&cache, repository, &file, contents);
        }
    }
    let classes = json!({ "id2label": { "0": "red", "1": "green", "2": "blue" } });
    offline::put(&cache, "microsoft/resnet-50", "config.json", classes.to_string());
    let mut command = Command::new(example("service"));
    Listening::start(command.env("XDG_CACHE_HOME", folder).arg(classifier).arg("127.0.0.1:0"), &cache)
}

#[test_needing(fixtures)]
fn the_service_embeds_reranks_classifies_and_refuses_bad_input() {
    let folder = tempfile::tempdir().unwrap();
    let service = start(folder.path());
    assert_eq!(service.get("/ready"), (200, "ready\n".into()));

    let post = |path, body: serde_json::Value| service.post(path, "application/json", body.to_string().as_bytes());
    let embedder = Checkpoint::named("bert");
    embedder.assert_rows(&from_value::<Vec<_>>(post("/embed", json!(embedder.texts)).1).unwrap());
    let Checkpoint { texts, query, rows, .. } = Checkpoint::named("bert-reranker");
    let best = (0..texts.len()).max_by(|&a, &b| rows[a][0].total_cmp(&rows[b][0])).unwrap();
    assert_eq!(post("/rerank", json!([query, texts])).1[0]["document"], texts[best]);

    // Only the middle square counts.
    let picture = RgbImage::from_fn(90, 30, |x, _| Rgb(if (30..60).contains(&x) { [0, 255, 0] } else { [255, 0, 0] }));
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).unwrap();
    let (_, ranked) = service.post("/classify", "image/png", png.get_ref());
    assert!(ranked[0]["class"] == "green" && ranked[0]["probability"].as_f64() > Some(0.9), "{ranked}");

    assert_eq!(service.post("/classify", "image/png", b"no picture").0, 400);
    assert_eq!(post("/embed", json!([])), (400, json!({ "error": "the list of texts is empty" })));
}
