//! Readiness, queues, cancellation and the drain, on a scripted device that can be held.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tonic::Code;
use vkserve::ErrorKind;
use vkserve::testing::backend::scripted::Hold;
use vkserve::testing::backend::{Fault, FaultSite};

use crate::grpc::{
    self, HealthFlag, HealthRequest, HealthResponse, InferResponse, RUNTIME, StreamResponse, request, signed,
};
use crate::http::{Connection, pair};
use crate::rig::{Rig, eventually};
use crate::test_server::{TestRepository, TestServer, row};

fn with(parameters: Value, rows: usize) -> Value {
    let input = json!({"name": "x", "datatype": "FP32", "shape": [rows, 2], "data": vec![0; 2 * rows]});
    json!({"inputs": [input], "parameters": parameters})
}

/// Sends a request that stays on the device until the hold is dropped.
fn occupy(rig: &Rig, server: &TestServer) -> (Hold, Connection) {
    let hold = rig.script().hold(FaultSite::Wait);
    let running = server.http.begin_infer("double", &pair([1.0, 2.0]));
    hold.reached();
    (hold, running)
}

/// Returns the readiness, after checking that every way of asking for it agrees.
#[track_caller]
fn is_ready(server: &TestServer) -> bool {
    let ready = server.handle.is_ready();
    let reply = server.http.get("/v2/health/ready");
    assert_eq!((reply.status, reply.body), (if ready { 200 } else { 503 }, json!({"ready": ready}).to_string().into()));
    let others = [server.grpc.serves(""), server.grpc.call::<HealthFlag>("ServerReady", ()).unwrap().value];
    assert_eq!((others, server.http.metric("vkserve_ready")), ([ready; 2], Some(ready.into())));
    assert!(server.grpc.serves("liveness") && server.http.get("/v2/health/live").status == 200);
    ready
}

#[test]
fn the_server_is_unready_while_it_starts_while_its_device_is_lost_and_once_it_drains() {
    let rig = Rig::scripted();
    let mut hold = None;
    let server = TestRepository::with_double().start(&rig, |builder| {
        hold = Some(rig.script().hold(FaultSite::Allocate));
        builder
    });
    hold.as_ref().unwrap().reached();
    let mut early = server.http.begin_infer("double", &pair([1.0, 2.0]));
    assert!(!is_ready(&server));
    server.http.get("/v2/models/double/ready").refuses(503, "still loading");
    drop(hold);
    early.reply().json();
    eventually("it is ready", || server.handle.is_ready());
    assert!(is_ready(&server));

    let hold = rig.script().hold(FaultSite::OpenDevice);
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::DeviceLost));
    server.http.infer("double", &pair([1.0, 2.0])).refuses(503, "");
    hold.reached();
    assert!(!is_ready(&server));
    drop(hold);
    eventually("it is ready again", || server.handle.is_ready());

    server.handle.drain();
    assert_eq!((is_ready(&server), server.http.factor("double")), (false, 2.0));
    grpc::refuses(server.grpc.call::<()>("Check", HealthRequest { service: "other".into() }), Code::NotFound, "other");
}

#[test]
fn broken_models_make_the_server_unready_if_none_serves_or_readiness_is_strict() {
    assert!(!is_ready(&TestRepository::new().with("broken.onnx", "no").serve()));
    let strict =
        TestRepository::with_double().with("broken.onnx", "no").serve_with(|builder| builder.strict_readiness(true));
    assert!(!is_ready(&strict));
    strict.http.control("broken", "unload").json();
    assert!(is_ready(&strict));
    strict.engine.shutdown().wait().unwrap();
    assert!(!is_ready(&strict));
    strict.http.infer("double", &pair([1.0, 2.0])).refuses(503, "shut down");
}

#[test]
fn a_timeout_and_a_full_queue_are_answered_while_the_device_is_busy() {
    let rig = Rig::scripted();
    let server =
        TestRepository::with_double().with("double.toml", "version = 1\nqueue_capacity = 1").serve_on(&rig, |it| it);
    let (hold, mut running) = occupy(&rig, &server);
    server.http.infer("double", &with(json!({"timeout": 20_000}), 1)).refuses(503, "did not answer within");
    let mut message = request("double", &row([0.0; 2]));
    grpc::refuses(
        server.grpc.with("grpc-timeout", "20m").infer(message.clone()),
        Code::DeadlineExceeded,
        "did not answer",
    );
    message.parameters.insert("timeout".into(), signed(20_000));
    grpc::refuses(server.grpc.infer(message.clone()), Code::DeadlineExceeded, "did not answer");

    let mut queued = server.http.begin_infer("double", &pair([0.0; 2]));
    eventually("it is queued", || server.stats("double").queued == 1);
    server.http.infer("double", &pair([0.0; 2])).refuses(503, "is full");
    grpc::refuses(server.grpc.infer(message), Code::Unavailable, "is full");
    drop(hold);
    assert_eq!((running.reply().status, queued.reply().status), (200, 200));
}

#[test]
fn priority_1_goes_first_and_those_over_2_go_last() {
    let rig = Rig::scripted();
    let server = TestRepository::with_double().serve_on(&rig, |builder| builder);
    let (hold, running) = occupy(&rig, &server);
    rig.runs();
    let send = |(priority, rows)| server.http.begin_infer("double", &with(json!({"priority": priority}), rows));
    let waiting = [(u64::MAX, 4), (0, 1), (2, 1), (1, 8)].map(send);
    eventually("they are queued", || server.stats("double").queued == 4);
    drop(hold);
    waiting.into_iter().chain([running]).for_each(|mut it| _ = it.reply().json());
    assert_eq!(rig.runs(), [8, 2, 4]);
}

#[test]
fn a_client_that_leaves_cancels_its_request() {
    let rig = Rig::scripted();
    let server = TestRepository::with_double().serve_on(&rig, |builder| builder);
    let (hold, mut running) = occupy(&rig, &server);
    let over_http = server.http.begin_infer("double", &pair([0.0; 2]));
    let over_grpc =
        RUNTIME.spawn(server.grpc.clone().start::<InferResponse>("ModelInfer", request("double", &row([0.0; 2]))));
    eventually("both are queued", || server.stats("double").queued == 2);
    drop(over_http);
    over_grpc.abort();
    eventually("both are cancelled", || server.stats("double").requests.cancelled == 2);
    drop(hold);
    running.reply().json();
    assert_eq!(server.stats("double").rows, 1);
}

#[test]
fn a_shutdown_answers_what_is_under_way_and_ends_what_is_idle() {
    let rig = Rig::scripted();
    let server =
        TestRepository::with_double().serve_on(&rig, |builder| builder.drain_timeout(Duration::from_secs(3600)));
    let (hold, mut running) = occupy(&rig, &server);
    let mut idle = server.http.begin("GET", "/v2", b"");
    let message = || request("double", &row([0.0; 2]));
    idle.reply().json();
    let open = |method, first: grpc::OutgoingMessage, stays_open: bool| {
        let messages = stream::iter([first]).chain(stream::pending().take(stays_open.into()));
        RUNTIME.block_on(server.grpc.clone().open(method, messages)).unwrap().into_inner()
    };
    let mut watch = open("Watch", HealthRequest::default().into(), false);
    let mut stream = open("ModelStreamInfer", message().into(), true);
    let unary = RUNTIME.spawn(server.grpc.clone().start::<InferResponse>("ModelInfer", message()));
    eventually("both are queued", || server.stats("double").queued == 2);

    std::thread::scope(|scope| {
        let shutdown = scope.spawn(|| server.handle.shutdown());
        let statuses = std::iter::from_fn(|| grpc::next::<HealthResponse>(&mut watch).map(|it| it.status));
        assert_eq!(Vec::from_iter(statuses), [1, 2]);
        idle.ends();
        eventually("it takes no connections", || server.http.is_refused());
        assert!(!shutdown.is_finished());
        drop(hold);
        assert_eq!(running.reply().header("Connection"), Some("close"));
        RUNTIME.block_on(unary).unwrap().unwrap();
        assert_eq!(grpc::next::<StreamResponse>(&mut stream).unwrap().error_message, "");
        // The stream's client may have sent more, and must not take the end for a success.
        grpc::refuses(RUNTIME.block_on(stream.message()), Code::Unavailable, "shutting down");
    });
    assert_eq!(server.stats("double").requests.succeeded, 3);
}

#[test]
fn a_shutdown_gives_up_on_a_request_after_its_timeout() {
    let rig = Rig::scripted();
    let server = TestRepository::with_double().serve_on(&rig, |builder| builder.drain_timeout(Duration::from_secs(1)));
    let (_hold, mut running) = occupy(&rig, &server);
    server.handle.shutdown();
    running.ends();
    eventually("it is cancelled", || server.stats("double").requests.cancelled == 1);
}

#[test]
fn a_models_timeout_holds_under_a_longer_grpc_deadline() {
    let rig = Rig::scripted();
    let server = TestRepository::with_double()
        .with("double.toml", "version = 1\ntimeout = '20ms'")
        .serve_on(&rig, |builder| builder);
    let hold = rig.script().hold(FaultSite::Wait);
    let mut patient = server.http.begin_infer("double", &with(json!({"timeout": 600_000_000}), 1));
    hold.reached();
    let answer = server.grpc.with("grpc-timeout", "1H").infer(request("double", &row([0.0; 2])));
    grpc::refuses(answer, Code::DeadlineExceeded, "did not answer");
    drop(hold);
    patient.reply().json();
}
