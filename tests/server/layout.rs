//! The layout of a repository: which files of a folder are served, and the warnings for the others.

use serde_json::Value;
use vkserve::server::Loading;

use crate::labels::{WITH_LABELS, best_class, class_of};
use crate::test_server::{TestRepository, TestServer, scaler};

fn status(server: &TestServer, model: &str) -> Value {
    let models = server.http.get("/status").json()["models"].take();
    models.as_array().unwrap().iter().find(|row| row["name"] == model).unwrap().clone()
}

#[test]
fn names_may_be_in_any_letter_case() {
    let server = TestRepository::new()
        .with("own/Model.Onnx", scaler(2.0))
        .with("own/Config.toml", WITH_LABELS)
        .with("own/Labels.TXT", "cat\ndog")
        .with("triton/1/Net.onnx", scaler(3.0))
        .with("triton/CONFIG.pbtxt", "default_model_filename: 'net.onnx' max_batch_size: 5")
        .with("loose.onnx", scaler(1.0))
        .with("Loose.Toml", "version = 1\nmax_batch = 6")
        .serve();
    assert_eq!(class_of(server.http.infer("own", &best_class())), "2:0:cat");
    assert_eq!(["triton", "loose"].map(|model| server.stats(model).max_batch), [5, 6]);
    assert_eq!(status(&server, "own")["fallbacks"], Value::Array(Vec::new()));
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_does_not_take_the_files_of_one_whose_name_differs_by_case() {
    let param = "7767517\n1 1\nMemoryData y 0 1 y 0=1\n";
    let server = TestRepository::with_double()
        .with("Double.onnx", scaler(2.0))
        .with("double.toml", "version = 1\nmax_batch = 6")
        .with("net.param", param)
        .with("Net.param", param)
        .with("net.bin", [0; 4])
        .serve();
    assert_eq!(["double", "Double"].map(|model| server.stats(model).max_batch), [6, 32]);
    server.http.control("net", "load").json();
    server.http.control("Net", "load").refuses(400, "Net.bin: no such file");
}

#[test]
fn each_ignored_file_gets_a_warning() {
    let files = [
        ("config.toml.txt", "options go in config.toml"),
        ("config.yaml", "options go in config.toml"),
        ("options.toml", "options go in config.toml"),
        ("1/config.toml", "options go in config.toml"),
        ("1/config.pbtxt", "options go in config.toml"),
        ("labels.txt", "do not name it as `labels`"),
        ("002/model.onnx", "without leading zeros"),
        ("v2/model.onnx", "without leading zeros"),
        ("2/model.plan", "so version 1 serves"),
        ("2/model.onnx.part", "so version 1 serves"),
        ("2/export/model.onnx", "so version 1 serves"),
        ("model.onnx", "1/model.onnx serves"),
        ("1/other.onnx", "1/model.onnx serves"),
        ("1/model.safetensors", "vkserve reads models that end in"),
    ];
    let folder = TestRepository::new();
    for (index, (file, _)) in files.iter().enumerate() {
        folder.write(&format!("m{index}/1/model.onnx"), scaler(2.0));
        folder.write(&format!("m{index}/{file}"), "");
    }
    for file in ["README.md", "config.json", "1/model.onnx.data", "1/model.bin", "0/model.onnx", "data/input_0.pb"] {
        folder.write(&format!("quiet/{file}"), "");
    }
    let server = folder.with("quiet/1/model.onnx", scaler(2.0)).serve();
    for (index, (file, reason)) in files.into_iter().enumerate() {
        let model = format!("m{index}");
        let warnings = status(&server, &model)["fallbacks"].take();
        let [warning] = warnings.as_array().unwrap().as_slice() else { panic!("{file}: {warnings}") };
        let warning = warning.as_str().unwrap();
        assert!(
            warning.starts_with(&format!("{model}/{file} is passed over")) && warning.contains(reason),
            "{warning}"
        );
        assert_eq!(server.http.factor(&model), 2.0);
    }
    assert_eq!(status(&server, "quiet")["fallbacks"], Value::Array(Vec::new()));
}

#[test]
fn a_folder_whose_model_cannot_be_loaded_is_a_failed_model() {
    let files = ["1/model.plan", "model.pt", "1/model.savedmodel/saved_model.pb", "v1/model.onnx", "a/b/net.onnx"];
    let folder = TestRepository::with_double().with("docs/README.md", "").with("logs/2026/run.txt", "");
    files.iter().enumerate().for_each(|(index, file)| folder.write(&format!("m{index}/{file}"), ""));
    let server = folder.serve_with(|builder| builder.strict_readiness(true));
    let failed = Vec::from_iter((0..files.len()).map(|index| format!("m{index}:UNAVAILABLE")));
    assert_eq!(server.http.index(), format!("double:READY {}", failed.join(" ")));
    for (index, file) in files.iter().enumerate() {
        let named = file.trim_end_matches("/saved_model.pb");
        server.http.get(&format!("/v2/models/m{index}/ready")).refuses(503, &format!("; it has {named}"));
    }
    assert!(!server.handle.is_ready());
}

#[test]
fn a_hub_checkout_serves_from_its_onnx_folder() {
    let server = TestRepository::new()
        .with("m/config.json", r#"{"id2label": {"0": "cat", "1": "dog"}}"#)
        .with("m/config.toml", "version = 1\nlabels = 'config.json'")
        .with("m/onnx/model.onnx", scaler(2.0))
        .with("m/onnx/decoder.onnx", scaler(3.0))
        .serve();
    assert_eq!(class_of(server.http.infer("m", &best_class())), "2:0:cat");
    server.folder.write("m/config.toml", "version = 1\nfile = 'onnx/decoder.onnx'");
    server.http.control("m", "load").json();
    assert_eq!(server.http.factor("m"), 3.0);
}

#[test]
fn a_start_with_broken_newer_versions_serves_the_last_good_one_with_its_own_labels() {
    for loading in [Loading::AtStart, Loading::OnFirstUse] {
        let folder = TestRepository::new().with("m/config.toml", WITH_LABELS);
        for (version, model, labels) in [
            (1, scaler(1.0), "one\n-"),
            (2, scaler(2.0), "two\n-"),
            (3, scaler(3.0), "too\nmany\nlabels"),
            (4, b"<html>".into(), "four\n-"),
        ] {
            folder.write(&format!("m/{version}/model.onnx"), model);
            folder.write(&format!("m/{version}/labels.txt"), labels);
        }
        let server = folder.serve_with(|builder| builder.loading(loading));
        assert_eq!(class_of(server.http.infer("m/versions/2", &best_class())), "2:0:two");
        assert!(status(&server, "m")["reason"].as_str().unwrap().contains("4/model.onnx"));
        server.http.control("m", "load").refuses(400, "4/model.onnx");

        server.folder.write("m/4/model.onnx", scaler(4.0));
        server.http.control("m", "load").json();
        assert_eq!(class_of(server.http.infer("m", &best_class())), "4:0:four");
    }
}

#[test]
fn an_older_version_serves_with_its_own_options_but_not_against_a_named_version() {
    let server = TestRepository::new()
        .with("free/1/model.onnx", scaler(1.0))
        .with("free/1/model.toml", "version = 1\nmax_batch = 3")
        .with("free/2/model.onnx", scaler(2.0))
        .with("free/2/model.toml", "version = 1\nmax_bacth = 4")
        .with("named/config.toml", "version = 1\nmodel_version = 2")
        .with("named/1/model.onnx", scaler(1.0))
        .with("named/2/model.onnx", "broken")
        .serve();
    assert_eq!(server.http.index(), "free:READY named:UNAVAILABLE");
    assert_eq!((server.http.factor("free"), server.stats("free").max_batch), (1.0, 3));
}

#[cfg(unix)]
#[test]
fn options_that_are_a_broken_link_fail_the_load() {
    let folder = TestRepository::new().with("m/model.onnx", scaler(2.0));
    std::os::unix::fs::symlink("gone", folder.path("m/config.toml")).unwrap();
    folder.serve().http.control("m", "load").refuses(400, "config.toml");
}
