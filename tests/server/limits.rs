//! Requests that are too large or too slow, and connections that do nothing.

use std::io::Write;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::bytes::Bytes;
use serde_json::json;
use tonic::Code;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use vkserve::Tensor;
use vkserve::server::Loading;
use vkserve::testing::backend::FaultSite;

use crate::build::F32;
use crate::grpc::{self, HealthFlag, RUNTIME, StreamResponse, framed, request};
use crate::http::{HttpClient, JSON_LENGTH, pair};
use crate::inference::{binary_request, compress};
use crate::rig::{AMPLE, Rig, eventually};
use crate::test_server::{TestRepository, TestServer, identity};

const INFER: &str = "/v2/models/double/infer";

fn zeros(rows: usize) -> Tensor {
    Tensor::new([rows, 2], vec![0.0_f32; 2 * rows]).unwrap()
}

/// The open connections, not counting the one that asks for the metric.
fn connections(server: &TestServer) -> f64 {
    let open = |protocol| server.http.metric(&format!("vkserve_connections{{protocol=\"{protocol}\"}}")).unwrap();
    open("http") + open("grpc") - 1.0
}

fn incoming(server: &TestServer) -> f64 {
    server.http.metric("vkserve_incoming_bytes").unwrap()
}

#[test]
fn a_body_is_limited_as_it_is_announced_sent_and_decompressed() {
    let server = TestRepository::with_double().serve_with(|builder| builder.max_body(10_000));
    let padded = |size: usize| format!("{:size$}", pair([1.0, 2.0]).to_string());
    server.http.post(INFER, padded(10_000)).json();
    server.http.post(INFER, padded(10_001)).refuses(413, "the limit is 10000");
    let mut announced = server.http.connect();
    announced.send(server.http.head("POST", INFER, 1 << 40));
    announced.reply().refuses(413, "the limit is 10000");
    let mut chunked = server.http.connect();
    chunked.send(format!(
        "POST {INFER} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nffff\r\n{}",
        padded(10_001)
    ));
    chunked.reply().refuses(413, "limit of 10000");

    for (name, encoding) in [("gzip", CompressionEncoding::Gzip), ("deflate", CompressionEncoding::Deflate)] {
        let http = server.http.with("Content-Encoding", name);
        http.post(INFER, compress(name, padded(10_000).as_bytes())).json();
        http.post(INFER, compress(name, &vec![b' '; 5 << 20])).refuses(413, "decompressed");
        let mut grpc = server.grpc.clone();
        grpc.encoding = Some(encoding);
        grpc::refuses(grpc.infer(request("double", &zeros(100_000))), Code::ResourceExhausted, "10000");
    }
    server.grpc.infer(request("double", &zeros(1000))).unwrap();
    grpc::refuses(server.grpc.infer(request("double", &zeros(1300))), Code::ResourceExhausted, "10000");
}

#[test]
fn requests_that_are_still_arriving_share_a_limit() {
    let server = TestRepository::with_double().serve_with(|builder| builder.max_incoming(1000));
    let mut first = server.http.connect();
    first.send(server.http.head("POST", INFER, 3000) + &" ".repeat(2000));
    eventually("it has arrived", || incoming(&server) == 2000.0);
    server.http.infer("double", &pair([0.0; 2])).refuses(503, "arriving at once");
    grpc::refuses(server.grpc.infer(request("double", &zeros(1))), Code::Unavailable, "arriving at once");
    assert!(server.grpc.serves("liveness") && server.grpc.call::<HealthFlag>("ServerReady", ()).unwrap().value);
    drop(first);
    eventually("there is room", || server.http.infer("double", &pair([0.0; 2])).status == 200);
    assert_eq!(incoming(&server), 0.0);
}

#[test]
fn a_stream_counts_against_the_limit_from_the_first_byte_of_a_message() {
    let server = TestRepository::with_double().serve();
    let (end, ended) = tokio::sync::oneshot::channel::<()>();
    let start = Frame::data(Bytes::from(framed(&[0; 3000])).slice(..2000));
    let frames = stream::iter([Ok::<_, tonic::Status>(start)]).chain(stream::once(ended).filter_map(async |_| None));
    std::thread::scope(|scope| {
        let call = scope.spawn(|| server.grpc.body("ModelStreamInfer", Body::new(StreamBody::new(frames))));
        eventually("it has arrived", || incoming(&server) == 2000.0);
        drop(end);
        grpc::refuses(call.join().unwrap(), Code::InvalidArgument, "ends after 1995 of a message's 3000 bytes");
    });
    assert_eq!(incoming(&server), 0.0);
}

#[test]
fn a_request_counts_at_its_full_size_until_its_model_has_it() {
    let rig = Rig::scripted();
    let server = TestRepository::with_double()
        .serve_on(&rig, |builder| builder.loading(Loading::OnFirstUse).max_incoming(100_000));
    let loading = rig.script().hold(FaultSite::Allocate);
    let packed = compress("gzip", format!("{:60000}", pair([1.0, 2.0]).to_string()).as_bytes());
    let http = server.http.with("Content-Encoding", "gzip");
    let mut grpc = server.grpc.clone();
    let mut first = http.begin("POST", INFER, &packed);
    loading.reached();
    assert_eq!(incoming(&server), (60_000 + packed.len()) as f64);

    http.post(INFER, &packed).refuses(503, "arriving at once");
    grpc.encoding = Some(CompressionEncoding::Gzip);
    grpc::refuses(grpc.infer(request("double", &zeros(7500))), Code::Unavailable, "arriving at once");
    let input = json!({"name": "x", "datatype": "FP32", "shape": [7500, 2], "data": vec![0; 15_000]});
    server.http.infer("double", &json!({"inputs": [input]})).refuses(503, "arriving at once");
    drop(loading);
    first.reply().json();

    let running = rig.script().hold(FaultSite::Wait);
    let mut second = http.begin("POST", INFER, &packed);
    running.reached();
    eventually("its room is free", || incoming(&server) == 0.0);
    drop(running);
    second.reply().json();
}

#[test]
fn a_discarded_body_does_not_count_against_the_limit() {
    let server = TestRepository::with_double().serve_with(|builder| builder.max_incoming(1000));
    let mut probe = server.http.connect();
    // This is more than the socket buffers hold, so the server has read some.
    probe.send(server.http.head("GET", "/v2/health/live", 64 << 20) + &" ".repeat(32 << 20));
    assert_eq!((incoming(&server), server.http.factor("double")), (0.0, 2.0));
}

#[test]
fn a_client_that_stalls_or_drips_is_dropped() {
    let folder = TestRepository::with_double().with("same.onnx", identity(F32, &[1, -1]));
    let server = folder.serve_with(|builder| builder.client_timeout(AMPLE).idle_timeout(AMPLE));
    let mut silent = server.http.connect();
    let mut half_a_head = server.http.connect();
    let mut idle = server.http.begin("GET", "/v2", b"");
    half_a_head.send("GET /v2 HTTP/1.1\r\nHo");
    let mut silent_grpc = HttpClient::new(server.handle.grpc_address().unwrap()).connect();
    let large = zeros(4 << 20).reshape([1, 8 << 20]).unwrap();
    let json = binary_request(&large).to_string();
    let body = [json.as_bytes(), large.as_bytes()].concat();
    let _never_reads = server.http.with(JSON_LENGTH, json.len()).begin("POST", "/v2/models/same/infer", &body);

    let mut dripping = server.http.connect();
    dripping.send(server.http.head("POST", INFER, 100_000));
    let mut writer = dripping.0.get_ref().try_clone().unwrap();
    std::thread::spawn(move || {
        while writer.write_all(b" ").is_ok() {
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    let message = || request("double", &zeros(1)).into();
    let (resume, resumed) = tokio::sync::oneshot::channel::<()>();
    let messages = stream::iter([message()]).chain(stream::once(async move { (resumed.await, message()).1 }));
    let mut resting = RUNTIME.block_on(server.grpc.clone().open("ModelStreamInfer", messages)).unwrap().into_inner();
    for (method, start) in [("ModelInfer", &[0, 0, 0, 0, 9, 1][..]), ("ModelStreamInfer", &[0, 0, 0, 0, 0, 0, 0])] {
        let start = stream::iter([Ok::<_, tonic::Status>(Frame::data(Bytes::from_static(start)))]);
        let stalled = Body::new(StreamBody::new(start.chain(stream::pending())));
        grpc::refuses(server.grpc.body(method, stalled), Code::DeadlineExceeded, "too slow");
    }
    // A stream may pause between its messages.
    drop(resume);
    let errors = std::iter::from_fn(|| grpc::next::<StreamResponse>(&mut resting).map(|it| it.error_message));
    assert_eq!(Vec::from_iter(errors), ["", ""]);

    dripping.reply().refuses(408, "too slow");
    assert_eq!((half_a_head.reply().status, idle.reply().status), (408, 200));
    [&mut silent, &mut half_a_head, &mut idle, &mut silent_grpc].into_iter().for_each(|it| it.ends());
    eventually("every connection is closed", || connections(&server) == 0.0);
    server.grpc.infer(request("double", &zeros(1))).unwrap();
}

#[test]
fn a_connection_over_the_limit_waits_for_another_to_end() {
    let server = TestRepository::with_double().serve_with(|builder| builder.workers(1).max_connections(1));
    let mut first = server.http.begin("GET", "/v2", b"");
    first.reply().json();
    let mut second = server.http.begin("GET", "/metrics", b"");
    drop(first);
    assert!(second.reply().text().contains("vkserve_connections{protocol=\"http\"} 1\n"));
}
