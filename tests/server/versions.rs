//! Several versions of a model at once: the policies, the default version, changes under traffic, and broken versions.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use tonic::Code;
use vkserve::server::Loading;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{Health, ModelSpec, Residency};

use crate::grpc::{
    self, ConfigResponse, HealthFlag, InferRequest, ModelRequest, RUNTIME, StreamResponse, first_output, request,
};
use crate::http::pair;
use crate::labels::{best_class, class_of};
use crate::rig::{Rig, SetOnDrop, eventually};
use crate::test_server::{TestRepository, TestServer, row, scaler};

const ALL: &str = "version_policy { all {} }";

/// The model `m`, each of whose versions multiplies by its own number. `config` is in `config.EXTENSION`.
fn repository(numbers: &[u8], extension: &str, config: &str) -> TestRepository {
    let folder = TestRepository::new();
    configure(&folder, extension, config);
    for &number in numbers {
        folder.write(&format!("m/{number}/model.onnx"), scaler(number.into()));
    }
    folder
}

fn configure(folder: &TestRepository, extension: &str, config: &str) {
    let header = if extension == "toml" { "version = 1\n" } else { "" };
    folder.write(&format!("m/config.{extension}"), format!("{header}{config}"));
}

fn remove(server: &TestServer, number: u8) {
    std::fs::remove_dir_all(server.folder.path(&format!("m/{number}"))).unwrap();
}

fn index_entries(server: &TestServer) -> Vec<Value> {
    server.http.post("/v2/repository/index", "").json().as_array().unwrap().clone()
}

/// Lists each version as `number:STATE`, with spaces between them.
fn index(server: &TestServer) -> String {
    let line = |entry: &Value| format!("{}:{}", entry["version"].as_str().unwrap(), entry["state"].as_str().unwrap());
    Vec::from_iter(index_entries(server).iter().map(line)).join(" ")
}

fn factor(server: &TestServer, number: u8) -> f64 {
    server.http.factor(&format!("m/versions/{number}"))
}

fn versions(server: &TestServer) -> Vec<u64> {
    server.engine.model("m").unwrap().versions()
}

#[test]
fn each_policy_serves_its_versions_and_the_highest_by_default() {
    for (extension, config, serving) in [
        ("pbtxt", "", &[10][..]),
        ("pbtxt", "version_policy { latest {} }", &[10]),
        ("pbtxt", ALL, &[0, 1, 2, 10]),
        ("pbtxt", "version_policy: { latest: { num_versions: 2 } }", &[2, 10]),
        ("pbtxt", "version_policy { latest { num_versions: 9 } }", &[0, 1, 2, 10]),
        ("pbtxt", "version_policy { specific { versions: [2, 0, 2, 77] } }", &[0, 2]),
        ("toml", "version_policy = 'all'", &[0, 1, 2, 10]),
        ("toml", "version_policy = { latest = 3 }", &[1, 2, 10]),
        ("toml", "version_policy.specific = [1, 2]", &[1, 2]),
    ] {
        let server = repository(&[0, 1, 2, 10], extension, config).serve();
        let names = Vec::from_iter(serving.iter().map(u8::to_string));
        assert_eq!(server.http.get("/v2/models/m").json()["versions"], json!(names), "{config}");
        assert_eq!(index(&server), names.join(":READY ") + ":READY");
        assert_eq!(server.http.infer("m", &pair([0.0; 2])).json()["model_version"], names[names.len() - 1]);
        for number in [0, 1, 2, 10, 77] {
            let path = format!("/v2/models/m/versions/{number}");
            if serving.contains(&number) {
                assert_eq!(factor(&server, number), f64::from(number));
                assert_eq!(server.http.get(&path).json()["versions"], json!([number.to_string()]));
                assert_eq!(server.http.get(&format!("{path}/ready")).json()["ready"], true);
            } else {
                server.http.get(&format!("{path}/ready")).refuses(404, &names.join(", "));
            }
        }
        assert_eq!(server.http.get("/status").text().contains("names version 77"), config.contains("77"));
    }
}

#[test]
fn a_wrong_policy_is_refused_and_changes_nothing() {
    let server = repository(&[1, 2], "pbtxt", ALL).serve();
    for (extension, config, cause) in [
        ("pbtxt", "version_policy { all {} latest {} }", "only one of"),
        ("pbtxt", "version_policy { specific {} }", "names no version"),
        ("pbtxt", "version_policy { specific { versions: -1 } }", "cannot be \"-1\""),
        ("pbtxt", "version_policy { specific { versions: [7, 8] } }", "as version 8"),
        ("toml", "version_policy = 'latest'", "line 2: \"latest\" is not a version policy; write"),
        ("toml", "version_policy = { latest = 0 }", "is not a version policy"),
        ("toml", "version_policy = { latest = 1, specific = [1] }", "is not a version policy"),
        ("toml", "version_policy = { specific = [] }", "is not a version policy"),
        ("toml", "model_version = 1\ndefault_version = 1", "remove it"),
    ] {
        configure(&server.folder, extension, config);
        server.http.control("m", "load").refuses(400, cause);
        assert_eq!((server.http.factor("m"), versions(&server)), (2.0, vec![1, 2]), "{config}");
        assert!(index_entries(&server)[0]["reason"].as_str().unwrap().contains(cause));
        std::fs::remove_file(server.folder.path(&format!("m/config.{extension}"))).unwrap();
    }
}

#[test]
fn grpc_calls_and_streams_reach_the_version_that_they_name() {
    let server = repository(&[1, 2, 3], "pbtxt", "version_policy { specific { versions: [1, 2] } }").serve();
    let ask = |version: &str| InferRequest { model_version: version.into(), ..request("m", &row([1.0, 0.0])) };
    assert_eq!(first_output(server.grpc.infer(ask("1")).unwrap()), row([1.0, 0.0]));
    grpc::refuses(server.grpc.infer(ask("3")), Code::NotFound, "serves versions 1, 2");

    let messages = ["2", "1", "3", ""].map(|version| ask(version).into());
    let opened = server.grpc.clone().open("ModelStreamInfer", futures_util::stream::iter(messages));
    let mut replies = RUNTIME.block_on(opened).unwrap().into_inner();
    for answering in ["2", "1", "", "2"] {
        let StreamResponse { error_message, infer_response } = grpc::next(&mut replies).unwrap();
        let response = infer_response.unwrap();
        assert_eq!((&*response.model_version, error_message.is_empty()), (answering, !answering.is_empty()));
        assert!(answering.is_empty() || first_output(response) == row([answering.parse().unwrap(), 0.0]));
    }

    let about = |version: &str| ModelRequest { name: "m".into(), version: version.into() };
    let is_ready = |version| server.grpc.call::<HealthFlag>("ModelReady", about(version)).unwrap().value;
    assert_eq!(["1", "2", "3", ""].map(is_ready), [true, true, false, true]);
    let config = json!(server.grpc.call::<ConfigResponse>("ModelConfig", about("1")).unwrap().config);
    assert_eq!(config["version_policy"], json!({"specific": {"versions": [1, 2]}}));
}

#[test]
fn a_client_may_give_the_policy_with_its_load() {
    let server = repository(&[1, 2], "pbtxt", "").serve();
    let body = json!({"parameters": {"config": json!({"version_policy": {"all": {}}}).to_string()}});
    server.http.post("/v2/repository/models/m/load", body.to_string()).json();
    assert_eq!(versions(&server), [1, 2]);
    server.http.control("m", "load").json();
    assert_eq!(versions(&server), [2]);
}

#[test]
fn statistics_and_metrics_tell_versions_apart_and_add_them_up() {
    let server = repository(&[1, 2], "pbtxt", ALL).serve_with(|builder| builder.triton_metrics(true));
    assert_eq!([factor(&server, 1), factor(&server, 2), server.http.factor("m")], [1.0, 2.0, 2.0]);
    server.http.post("/v2/models/m/versions/1/infer", "{").refuses(400, "JSON");

    let counts = |path: &str| {
        let of_version = |it: &Value| {
            let phases = &it["inference_stats"];
            json!([it["version"], it["inference_count"], phases["success"]["count"], phases["fail"]["count"]])
        };
        Vec::from_iter(server.http.get(path).json()["model_stats"].as_array().unwrap().iter().map(of_version))
    };
    let both = [json!(["1", 1, 1, 1]), json!(["2", 2, 2, 0])];
    assert_eq!(counts("/v2/models/m/stats"), both);
    assert_eq!(counts("/v2/models/stats"), both);
    assert_eq!(counts("/v2/models/m/versions/1/stats"), both[..1]);
    for (series, value) in [
        (r#"vkserve_model_version{model="m"}"#, 2.0),
        (r#"vkserve_requests_total{model="m",outcome="succeeded"}"#, 3.0),
        (r#"vkserve_request_seconds_count{model="m"}"#, 3.0),
        (r#"vkserve_version_requests_total{model="m",version="1",outcome="succeeded"}"#, 1.0),
        (r#"vkserve_version_requests_total{model="m",version="1",outcome="invalid"}"#, 1.0),
        (r#"vkserve_version_request_seconds_bucket{model="m",version="2",le="+Inf"}"#, 2.0),
        (r#"vkserve_version_ready{model="m",version="1"}"#, 1.0),
        (r#"nv_inference_count{model="m",version="1"}"#, 1.0),
        (r#"nv_inference_count{model="m",version="2"}"#, 2.0),
    ] {
        assert_eq!(server.http.metric(series), Some(value), "{series}");
    }
    assert_eq!(server.http.get("/status").json()["models"][0]["by_version"][1]["requests"]["succeeded"], 2);

    remove(&server, 1);
    server.http.control("m", "load").json();
    assert!(!server.http.get("/metrics").text().contains(r#"version="1""#));
    assert_eq!(server.http.metric(r#"vkserve_requests_total{model="m",outcome="succeeded"}"#), Some(3.0));
}

#[test]
fn versions_come_change_and_go_without_failing_a_request_to_the_others() {
    for is_watched in [false, true] {
        // A lazy version that is loaded again is no longer lazy, so version 0 shows that it is left alone.
        let folder = repository(&[0, 1, 2], "pbtxt", ALL).with("m/0/model.toml", "version = 1\nlazy = true");
        let server = folder.serve_with(|it| if is_watched { it.watch(Duration::from_millis(20)) } else { it });
        let expect = |what: &str, holds: &dyn Fn() -> bool| {
            if !is_watched {
                server.http.control("m", "load").json();
            }
            eventually(what, holds);
        };
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = SetOnDrop(&stop);
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    assert_eq!(factor(&server, 1), 1.0);
                    assert!([1.0, 2.0, 3.0, 20.0].contains(&server.http.factor("m")));
                }
            });
            server.folder.write("m/3/model.onnx", scaler(3.0));
            expect("version 3 is the default", &|| server.http.factor("m") == 3.0);
            server.folder.write("m/2/model.onnx", scaler(20.0));
            expect("version 2 has changed", &|| factor(&server, 2) == 20.0);
            assert_eq!(server.http.factor("m"), 3.0);
            remove(&server, 3);
            remove(&server, 2);
            expect("both have gone", &|| versions(&server) == [0, 1]);
        });
        assert_eq!(server.http.factor("m"), 1.0);
        server.http.infer("m/versions/3", &pair([0.0; 2])).refuses(404, "serves versions 0, 1");
        assert_eq!(server.engine.model("m").unwrap().at_version(0).unwrap().stats().residency, Residency::Registered);
    }
}

#[test]
fn a_request_waits_for_a_version_that_is_loading_and_the_others_do_not() {
    let rig = Rig::scripted();
    let server = repository(&[1], "pbtxt", ALL).serve_on(&rig, |builder| builder.strict_readiness(true));
    assert_eq!(server.http.factor("m"), 1.0);
    server.folder.write("m/2/model.onnx", scaler(2.0));
    let hold = rig.script().hold(FaultSite::Allocate);
    let mut load = server.http.begin("POST", "/v2/repository/models/m/load", b"");
    hold.reached();
    let mut early = server.http.begin_infer("m/versions/2", &pair([1.0, 0.0]));
    assert_eq!((&*index(&server), server.handle.is_ready()), ("1:READY 2:LOADING", true));
    server.http.get("/v2/models/m/versions/2/ready").refuses(503, "still loading");
    server.http.get("/v2/models/m/versions/3").refuses(404, "serves version 1");
    assert_eq!(server.http.get("/v2/models/m/ready").json()["ready"], true);
    drop(hold);
    assert_eq!(early.reply().json()["outputs"][0]["data"][0], 2.0);
    load.reply().json();
}

#[test]
fn a_broken_version_is_reported_and_stops_no_other() {
    for (loading, is_strict) in [(Loading::AtStart, false), (Loading::AtStart, true), (Loading::OnFirstUse, false)] {
        let folder = repository(&[1, 3], "pbtxt", ALL).with("m/2/model.onnx", "no").with("m/4/model.onnx", "no");
        let server = folder.serve_with(|builder| builder.loading(loading).strict_readiness(is_strict));
        assert_eq!([factor(&server, 1), server.http.factor("m")], [1.0, 3.0]);
        assert_eq!(index(&server), "1:READY 2:UNAVAILABLE 3:READY 4:UNAVAILABLE");
        let entries = index_entries(&server);
        assert!(entries[0]["reason"].is_null() && entries[1]["reason"].as_str().unwrap().contains("2/model.onnx"));
        server.http.infer("m/versions/2", &pair([0.0; 2])).refuses(503, "version 2: ");
        assert_eq!(server.http.metric(r#"vkserve_version_ready{model="m",version="4"}"#), Some(0.0));
        assert_eq!(server.handle.is_ready(), !is_strict);

        // A version whose new file is broken keeps serving its old one.
        server.folder.write("m/1/model.onnx", "no");
        server.folder.write("m/2/model.onnx", scaler(2.0));
        remove(&server, 4);
        server.http.control("m", "load").refuses(400, "version 1: ");
        assert_eq!((&*index(&server), server.handle.is_ready()), ("1:READY 2:READY 3:READY", true));
        assert_eq!([factor(&server, 1), factor(&server, 2), server.http.factor("m")], [1.0, 2.0, 3.0]);
    }
}

#[test]
fn the_oldest_of_the_latest_versions_goes_only_once_a_newer_one_has_loaded() {
    let config = "version_policy { latest { num_versions: 2 } }";
    let server = repository(&[1, 2, 3], "pbtxt", config).with("m/4/model.onnx", "no").serve();
    assert_eq!(index(&server), "2:READY 3:READY 4:UNAVAILABLE");
    server.http.control("m", "load").refuses(400, "version 4: ");
    assert_eq!(versions(&server), [2, 3]);
    server.folder.write("m/4/model.onnx", scaler(4.0));
    server.http.control("m", "load").json();
    assert_eq!((versions(&server), server.http.factor("m")), (vec![3, 4], 4.0));
    remove(&server, 4);
    server.http.control("m", "load").json();
    assert_eq!((versions(&server), server.http.factor("m")), (vec![2, 3], 3.0));
}

#[test]
fn a_version_that_fails_in_service_leaves_the_default_to_the_next_until_a_load_mends_it() {
    let rig = Rig::scripted();
    let server = repository(&[1, 2], "pbtxt", ALL).serve_on(&rig, |builder| builder);
    let second = server.engine.model("m").unwrap().at_version(2).unwrap();
    for _ in 0..4 {
        rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
        second.infer([("x", row([0.0; 2]))]).wait().unwrap_err();
    }
    eventually("it is given up", || second.stats().health == Health::Failed);
    eventually("the default has moved", || server.stats("m").version == 1);
    assert_eq!((server.http.factor("m"), &*index(&server)), (1.0, "1:READY 2:UNAVAILABLE"));
    assert_eq!(server.http.get("/v2/models/m").json()["versions"], json!(["1"]));
    server.http.control("m", "load").json();
    assert_eq!((server.http.factor("m"), &*index(&server)), (2.0, "1:READY 2:READY"));
}

#[test]
fn a_canary_takes_no_default_traffic_until_it_is_promoted() {
    let server = repository(&[1], "toml", "default_version = 1").serve();
    for canary in [2, 3] {
        server.folder.write(&format!("m/{canary}/model.onnx"), scaler(canary.into()));
        server.http.control("m", "load").json();
        assert_eq!((server.http.factor("m"), factor(&server, canary)), (1.0, canary.into()));
        assert_eq!(versions(&server), [1, canary.into()]);
    }

    configure(&server.folder, "toml", "default_version = 9");
    server.http.control("m", "load").refuses(400, "as version 9");
    assert_eq!((server.http.factor("m"), versions(&server)), (1.0, vec![1, 3]));
    configure(&server.folder, "toml", "default_version = 3");
    server.http.control("m", "load").json();
    assert_eq!((server.http.factor("m"), versions(&server)), (3.0, vec![3]));
}

#[test]
fn no_other_version_answers_for_a_named_default_that_has_never_loaded() {
    let server = repository(&[2], "toml", "default_version = 1").with("m/1/model.onnx", "no").serve();
    server.http.infer("m", &pair([0.0; 2])).refuses(503, "version 1: ");
    assert_eq!((factor(&server, 2), &*index(&server), server.handle.is_ready()), (2.0, "1:UNAVAILABLE 2:READY", false));

    server.folder.write("m/3/model.onnx", scaler(3.0));
    server.http.control("m", "load").refuses(400, "version 1: ");
    server.http.get("/v2/models/m/ready").refuses(503, "version 1: ");
    assert_eq!(versions(&server), [3]);
    server.folder.write("m/1/model.onnx", scaler(1.0));
    server.http.control("m", "load").json();
    assert_eq!((server.http.factor("m"), versions(&server), server.handle.is_ready()), (1.0, vec![1, 3], true));
}

#[test]
fn each_version_has_its_own_labels_and_options() {
    let server = repository(&[1, 2, 3], "toml", "version_policy = 'all'\nlabels = 'labels.txt'\nmax_batch = 4")
        .with("m/1/labels.txt", "one\n-")
        .with("m/2/names.txt", "two\n-")
        .with("m/2/model.toml", "version = 1\nlabels = 'names.txt'\noutputs = ['y']")
        .with("m/3/model.toml", "version = 1\ndefault_version = 3")
        .serve();
    assert_eq!(class_of(server.http.infer("m/versions/1", &best_class())), "1:0:one");
    assert_eq!(class_of(server.http.infer("m", &best_class())), "2:0:two");
    for (number, outputs) in [(1, 2), (2, 1)] {
        let config = server.http.get(&format!("/v2/models/m/versions/{number}/config")).json();
        assert_eq!((config["output"].as_array().unwrap().len(), &config["max_batch_size"]), (outputs, &json!(4)));
    }
    server.http.get("/v2/models/m/versions/3").refuses(503, "go in config.toml");
}

#[test]
fn the_versions_of_an_applications_model_are_served_too() {
    let server = TestRepository::new().serve();
    server.engine.load("m", ModelSpec::bytes(scaler(1.0))).wait().unwrap();
    server.engine.load_version("m", ModelSpec::bytes(scaler(2.0))).wait().unwrap();
    assert_eq!((server.http.factor("m"), factor(&server, 2), &*index(&server)), (1.0, 2.0, "1:READY 2:READY"));
}
