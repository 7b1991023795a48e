//! Checkpoints from the hub, and the commands `embed`, `rerank` and `classify`.

use std::fs;
use std::process::Command;

use serde_json::{Value, from_value, json};
use test_macros::test_needing;
use vkserve::ErrorKind;

use crate::common;
use crate::common::checkpoints::Checkpoint;
use crate::hub::Setup;
use crate::offline::Listening;
use crate::shell::Shell;

fn on_hub(files: &[(String, Vec<u8>)]) -> Setup {
    Setup::new(&files.iter().map(|(name, contents)| (&**name, &**contents)).collect::<Vec<_>>())
}

#[test_needing(fixtures)]
fn a_checkpoint_comes_with_its_shards_modules_and_tokenizer_and_nothing_else() {
    for name in ["bert", "bert-reranker"] {
        let mut files = Checkpoint::named(name).files();
        files.push(("pytorch_model.bin".into(), "pickle".into()));
        let setup = on_hub(&files);
        let path = setup.fetch("owner/repo").unwrap();
        for (file, _) in &files {
            let is_needed = !["answers.json", "pytorch_model.bin"].contains(&&**file);
            assert_eq!(path.with_file_name(file).exists(), is_needed, "{file}");
        }
        assert_eq!(setup.fetch_offline("owner/repo").unwrap(), path);
    }
}

#[test_needing(fixtures)]
fn weights_that_another_client_cached_without_their_modules_are_not_used_offline() {
    let setup = on_hub(&Checkpoint::named("bert").files());
    fs::remove_file(setup.fetch("owner/repo").unwrap().with_file_name("modules.json")).unwrap();
    assert!(setup.fetch_offline("owner/repo").unwrap_err().to_string().contains("modules.json is not in the cache"));
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_are_downloaded() {
    let files: [(&str, &[u8]); 3] =
        [("config.json", br#"{"model_type": "t5"}"#), ("model.safetensors", b"weights"), ("model.onnx", b"graph")];
    let alone = Setup::new(&files[..2]);
    assert_eq!((alone.fetch("owner/repo").unwrap_err().kind(), alone.blobs().len()), (ErrorKind::Unsupported, 1));
    let exported = Setup::new(&files);
    assert!(exported.hub().fetch_for_text("owner/repo", |_| ()).unwrap().ends_with("model.onnx"));
}

#[test_needing(fixtures)]
fn a_repository_with_both_kinds_of_file_keeps_its_tensors_and_packs_its_texts() {
    let checkpoint = Checkpoint::named("bert");
    let mut files = checkpoint.files();
    files.push(("onnx/model.onnx".into(), fs::read(crate::shell::demo_file("wine.onnx")).unwrap()));
    let setup = on_hub(&files);
    assert!(setup.fetch("owner/repo").unwrap().ends_with("onnx/model.onnx"));
    assert!(setup.hub().fetch_for_text("owner/repo", |_| ()).unwrap().ends_with("model.safetensors"));

    let mut command = Command::new(env!("CARGO_BIN_EXE_vkserve"));
    command.args(["serve", "hf:owner/repo", "--device=cpu", "--http=127.0.0.1:0", "--grpc=off"]);
    let server = Listening::start(&mut command, setup.cache.path());
    for name in ["repo", "owner/repo"] {
        let body = json!({"model": name, "inputs": checkpoint.texts}).to_string();
        let (status, vectors) = server.post("/embed", "application/json", body.as_bytes());
        assert_eq!(status, 200, "{vectors}");
        checkpoint.assert_rows(&from_value::<Vec<_>>(vectors).unwrap());
    }
    assert!(server.get("/v2/models/repo").1.contains("probabilities"));
    assert_eq!(server.get("/v1/models").1.matches("\"id\":\"repo").count(), 1);
}

/// Runs a text command on a checkpoint, with the texts in a file, and returns its lines.
fn lines(shell: &Shell, command: &str, name: &str, file: impl AsRef<[u8]>, more: &[&str]) -> Vec<Value> {
    fs::write(shell.path("texts.txt"), file).unwrap();
    let mut vkserve = Command::new(env!("CARGO_BIN_EXE_vkserve"));
    vkserve.current_dir(shell.path("")).arg(command).arg(Checkpoint::named(name).folder).args(more);
    let output = vkserve.args(["--device=cpu", "--file=texts.txt"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

#[test_needing(fixtures)]
fn each_line_of_a_file_is_a_text_however_it_was_saved() {
    let shell = Shell::new();
    let Checkpoint { texts, rows, .. } = Checkpoint::named("bert");
    let plain = texts[..5].join("\n");
    let printed = lines(&shell, "embed", "bert", &plain, &[]);
    let vectors: Vec<Vec<f32>> = from_value(printed.clone().into()).unwrap();
    assert!(common::relative_error(&vectors.concat(), &rows[..5].concat()) < 1e-4);
    let windows = format!("\u{feff}{}\r\n", plain.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [windows.into_bytes(), utf16] {
        assert_eq!(lines(&shell, "embed", "bert", file, &[]), printed);
    }

    lines(&shell, "embed", "bert", format!("{plain}\n").repeat(700), &["--output=all.npy"]);
    let array = npyz::NpyFile::new(fs::File::open(shell.path("all.npy")).unwrap()).unwrap();
    assert_eq!(array.shape(), [3500, 19]);
    assert!(common::relative_error(&array.into_vec().unwrap(), &rows[..5].concat().repeat(700)) < 1e-4);
}

#[test_needing(fixtures)]
fn rerank_orders_a_whole_file_and_classify_labels_each_line() {
    let shell = Shell::new();
    let Checkpoint { texts, query, rows, .. } = Checkpoint::named("bert-reranker");
    let (worse, better) = if rows[0][0] < rows[2][0] { (0, 2) } else { (2, 0) };
    let file = format!("{}\n", texts[worse]).repeat(1500) + &texts[better];
    let ranked = lines(&shell, "rerank", "bert-reranker", file, &[&query, "--top=2"]);
    assert_eq!((ranked.len(), &ranked[0]["index"], &ranked[0]["text"]), (2, &json!(1500), &json!(texts[better])));

    let classes = lines(&shell, "classify", "distilbert", "one\ntwo\n", &[]);
    let total: f64 = classes[1].as_array().unwrap().iter().map(|class| class["score"].as_f64().unwrap()).sum();
    assert!(classes.len() == 2 && (total - 1.0).abs() < 1e-5);
}

#[test_needing(fixtures)]
fn inspect_gives_a_checkpoint_its_trial_run() {
    let mut vkserve = Command::new(env!("CARGO_BIN_EXE_vkserve"));
    vkserve.arg("inspect").arg(Checkpoint::named("bert").folder);
    let output = vkserve.args(["--device=cpu", "--shape=input_ids=2x9", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["outputs"][0]["trial_shape"], json!([2, 19]), "{report}");
}
