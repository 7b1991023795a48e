//! Finding, loading, swapping and unloading models.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::json;
use tonic::Code;
use vkserve::server::{Loading, Server};
use vkserve::testing::backend::FaultSite;
use vkserve::{ErrorKind, ModelSpec};

use crate::grpc::{self, ControlRequest, ControlResponse, IndexRequest, IndexResponse, control};
use crate::http::pair;
use crate::rig::{Rig, SetOnDrop, assert_fails, eventually};
use crate::test_server::{TestRepository, scaler};

const OFTEN: Duration = Duration::from_millis(20);
const NCNN_RELU: &str = "7767517\n2 2\nInput x 0 1 x 0=2\nReLU y 1 1 x y\n";

#[test]
fn every_layout_is_found_and_a_broken_model_stops_no_other() {
    let server = TestRepository::with_double()
        .with("v1.5.ONNX", scaler(1.5))
        .with("relu.param", NCNN_RELU)
        .with("relu.bin", "")
        .with("flat/net.onnx", scaler(3.0))
        .with("flat/net.toml", "version = 1\nmax_batch = 5")
        .with("flat/tokenizer.json", "{}")
        .with("numbered/2/model.onnx", scaler(2.0))
        .with("numbered/10/model.onnx", scaler(10.0))
        .with("numbered/11/.model.onnx", "still arriving")
        .with("nested/1/model.onnx/model.onnx", scaler(4.0))
        .with("broken.onnx", &scaler(1.0)[..20])
        .with("tensorrt/config.pbtxt", "")
        .with("tensorrt/1/model.plan", "")
        .with("lost+found/notes.txt", "")
        .with("..data/hidden.onnx", scaler(1.0))
        .serve();
    let ready = "double:READY flat:READY nested:READY numbered:READY relu:READY";
    assert_eq!(server.http.index(), format!("broken:UNAVAILABLE {ready} tensorrt:UNAVAILABLE v1.5:READY"));
    let factors = ["double", "v1.5", "relu", "flat", "numbered/versions/10", "nested"].map(|it| server.http.factor(it));
    assert_eq!(factors, [2.0, 1.5, 1.0, 3.0, 10.0, 4.0]);
    server.http.infer("numbered/versions/2", &pair([0.0; 2])).refuses(404, "serves version 10");
    server.http.infer("broken", &pair([0.0; 2])).refuses(503, "broken.onnx");
    server.http.get("/v2/models/tensorrt/ready").refuses(503, "load: tensorrt does not hold a model");
    assert_eq!(server.stats("flat").max_batch, 5);
    server.http.control("broken", "load").refuses(400, "broken.onnx");
    assert_eq!(server.http.metric(r#"vkserve_model_ready{model="broken"}"#), Some(0.0));
    assert!(server.handle.is_ready());
    assert_eq!(
        server.grpc.call::<IndexResponse>("RepositoryIndex", IndexRequest { ready: true }).unwrap().models.len(),
        6
    );
}

#[test]
fn options_are_followed_if_their_extension_is_in_capitals() {
    let server = TestRepository::new()
        .with("LOOSE.ONNX", scaler(1.0))
        .with("LOOSE.TOML", "version = 1\nmax_batch = 2")
        .with("beside/NET.ONNX", scaler(1.0))
        .with("beside/NET.TOML", "version = 1\nmax_batch = 3")
        .with("own/net.onnx", scaler(1.0))
        .with("own/config.TOML", "version = 1\nmax_batch = 4")
        .with("triton/1/model.onnx", scaler(1.0))
        .with("triton/config.PBTXT", "max_batch_size: 5")
        .serve();
    assert_eq!(["LOOSE", "beside", "own", "triton"].map(|model| server.stats(model).max_batch), [2, 3, 4, 5]);
}

#[test]
fn a_missing_path_or_a_name_given_twice_fails_the_start() {
    let engine = Rig::cpu().start();
    let folder = TestRepository::with_double();
    let builder = || Server::builder(&engine).model("a", folder.path("double.onnx"));
    assert_fails(builder().repository(folder.path("none")).start(), ErrorKind::NotFound, "none");
    assert_fails(builder().model("b", folder.path("none.onnx")).start(), ErrorKind::NotFound, "none.onnx");
    assert_fails(builder().model("a", folder.root()).start(), ErrorKind::InvalidInput, "two models");
    assert!(engine.models().is_empty());
}

#[test]
fn on_request_a_model_serves_from_its_load_to_its_unload() {
    let server = TestRepository::new().serve_with(|builder| builder.loading(Loading::OnRequest));
    assert!(server.handle.is_ready());
    server.folder.write("late/1/model.onnx", scaler(2.0));
    assert_eq!(server.http.index(), "late:UNAVAILABLE");
    server.http.infer("late", &pair([0.0; 2])).refuses(404, "late");
    server.http.post("/v2/repository/models/late/load", "{}").json();
    server.grpc.call::<()>("RepositoryModelLoad", control("late")).unwrap();
    assert_eq!(
        (server.http.factor("late"), server.http.metric(r#"vkserve_loads_total{outcome="succeeded"}"#)),
        (2.0, Some(1.0))
    );

    // A version that is broken leaves the old one serving.
    server.folder.write("late/2/model.onnx", "broken");
    grpc::refuses(server.grpc.call::<()>("RepositoryModelLoad", control("late")), Code::InvalidArgument, "model.onnx");
    assert_eq!((server.http.factor("late"), &*server.http.index()), (2.0, "late:READY"));
    server.folder.write("late/2/model.onnx", scaler(3.0));
    server.http.control("late", "load").json();
    assert_eq!(server.http.factor("late/versions/2"), 3.0);

    let kserve = ControlRequest { repository_name: "late".into(), ..ControlRequest::default() };
    assert!(server.grpc.call::<ControlResponse>("RepositoryModelUnload", kserve).unwrap().done);
    server.http.control("late", "unload").json();
    assert_eq!((&*server.http.index(), server.engine.models().len()), ("late:UNAVAILABLE", 0));
    ["load", "unload"].iter().for_each(|verb| server.http.control("none", verb).refuses(404, "none"));
}

#[test]
fn on_first_use_callers_share_one_load_that_outlives_them() {
    let rig = Rig::scripted();
    let server =
        TestRepository::with_double().with("broken.onnx", "no").serve_on(&rig, |it| it.loading(Loading::OnFirstUse));
    let hold = rig.script().hold(FaultSite::Allocate);
    let first = server.http.begin_infer("double", &pair([0.0; 2]));
    hold.reached();
    drop(first);
    let others = Vec::from_iter((0..4).map(|_| server.http.begin_infer("double", &pair([0.0; 2]))));
    let hurried = json!({"inputs": pair([0.0; 2])["inputs"], "parameters": {"timeout": 1000}});
    server.http.infer("double", &hurried).refuses(503, "still loading");
    assert_eq!((&*server.http.index(), server.handle.is_ready()), ("broken:UNAVAILABLE double:LOADING", true));
    drop(hold);
    others.into_iter().for_each(|mut other| _ = other.reply().json());

    server.http.control("double", "unload").json();
    (0..3).for_each(|_| server.http.infer("broken", &pair([0.0; 2])).refuses(503, "failed to load"));
    let loads =
        ["succeeded", "failed"].map(|it| server.http.metric(&format!("vkserve_loads_total{{outcome=\"{it}\"}}")));
    assert_eq!((loads, server.handle.is_ready()), ([Some(1.0); 2], true));
    server.folder.write("broken.onnx", scaler(5.0));
    assert_eq!(server.http.get("/v2/models/broken/ready").json()["ready"], true);
}

#[test]
fn watching_swaps_a_file_once_it_is_whole_and_fails_no_request() {
    let server = TestRepository::with_double().serve_with(|builder| builder.watch(OFTEN));
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&stop);
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                assert!((2.0..=5.0).contains(&server.http.factor("double")));
            }
        });
        for factor in [3.0, 4.0, 5.0] {
            let whole = scaler(factor);
            let reason = || server.http.get("/status").json()["models"][0]["reason"].take();
            server.folder.write("double.onnx", &whole[..whole.len() / 2]);
            eventually("half a file is refused", || reason().is_string());
            assert_eq!(server.http.factor("double"), f64::from(factor) - 1.0);
            server.folder.write("double.onnx", whole);
            eventually("it is swapped", || server.http.factor("double") == f64::from(factor) && reason().is_null());
        }
    });
    server.folder.write("double.toml", "version = 1\nmax_batch = 4");
    eventually("its options follow", || server.stats("double").max_batch == 4);
}

#[test]
fn watching_follows_models_that_come_and_go_but_not_against_a_client_or_the_application() {
    let server = TestRepository::with_double().serve_with(|builder| builder.watch(OFTEN));
    server.engine.load("own", ModelSpec::bytes(scaler(7.0))).wait().unwrap();
    assert_eq!(server.http.factor("own"), 7.0);
    server.http.control("double", "unload").json();
    server.folder.write("new/1/model.onnx", scaler(3.0));
    eventually("it is loaded", || server.http.index() == "double:UNAVAILABLE new:READY own:READY");

    // A folder that cannot be read has not lost its models.
    let away = server.folder.root().with_extension("away");
    std::fs::rename(server.folder.root(), &away).unwrap();
    std::thread::sleep(10 * OFTEN);
    std::fs::rename(away, server.folder.root()).unwrap();
    assert_eq!((server.http.factor("new"), server.stats("new").requests.succeeded), (3.0, 1));
    assert_eq!(server.http.metric(r#"vkserve_loads_total{outcome="succeeded"}"#), Some(2.0));

    std::fs::remove_dir_all(server.folder.path("new")).unwrap();
    eventually("it is unloaded", || server.http.index() == "double:UNAVAILABLE own:READY");
}

#[test]
fn watching_leaves_the_applications_model_alone_and_ends_with_the_shutdown() {
    let server = TestRepository::with_double().serve_with(|builder| builder.loading(Loading::OnRequest).watch(OFTEN));
    server.engine.load("own", ModelSpec::bytes(scaler(7.0))).wait().unwrap();
    server.http.control("double", "load").json();
    assert_eq!(server.http.factor("own"), 7.0);
    server.folder.write("own.onnx", scaler(8.0));
    for factor in [3.0, 4.0] {
        server.folder.write("double.onnx", scaler(factor));
        eventually("it is swapped", || server.http.factor("double") == f64::from(factor));
    }
    assert_eq!(server.http.factor("own"), 7.0);

    server.handle.shutdown();
    std::fs::remove_file(server.folder.path("double.onnx")).unwrap();
    std::thread::sleep(10 * OFTEN);
    assert_eq!(server.engine.models().len(), 2);
}

#[test]
fn loads_unloads_and_requests_may_race_on_one_name() {
    let server = TestRepository::with_double().serve_with(|builder| builder.loading(Loading::OnFirstUse));
    std::thread::scope(|scope| {
        for verb in ["load", "unload", "load", "unload"] {
            let http = &server.http;
            scope.spawn(move || (0..40).for_each(|_| _ = http.control("double", verb).json()));
            scope.spawn(|| {
                for reply in (0..40).map(|_| server.http.infer("double", &pair([1.0, 0.0]))) {
                    assert!([404, 503].contains(&reply.status) || reply.json()["outputs"][0]["data"][0] == 2.0);
                }
            });
        }
    });
    assert_eq!((server.http.factor("double"), &*server.http.index()), (2.0, "double:READY"));
}
