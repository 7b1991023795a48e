//! Clients that read their responses slowly or not at all.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};

use actix_web::{App, HttpServer};
use futures_util::stream;
use prost::Message;
use prost::bytes::Bytes;
use serde_json::json;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Streaming};
use vkserve::Tensor;
use vkserve::server::ServerBuilder;

use crate::build::{self, F32, constant, graph, input, node};
use crate::grpc::{self, GrpcClient, RUNTIME, StreamResponse, first_output, request};
use crate::http::{Connection, HttpClient};
use crate::rig::{AMPLE, eventually};
use crate::test_server::{TestRepository, TestServer, any_port};

const MIB: usize = 1 << 20;
/// The bytes of a row of the model `wide`'s answer.
const ROW: usize = 4 * MIB;
/// An answer of so many rows is more than the sockets and a client's window hold.
const ROWS: usize = 8;

fn serve(configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> TestServer {
    let nodes = vec![constant("shape", &Tensor::vector(vec![1, ROW as i64 / 4])), node("y = Expand x shape")];
    let wide = build::model(18, graph(vec![input("x", F32, &[-1, 1])], nodes, "y")).encode_to_vec();
    TestRepository::with_double().with("wide.onnx", wide).serve_with(configure)
}

fn rows(count: usize, value: f32) -> Tensor {
    Tensor::new([count, 1], vec![value; count]).unwrap()
}

fn outgoing(server: &TestServer) -> usize {
    server.http.metric("vkserve_outgoing_bytes").unwrap() as usize
}

fn begin(http: &HttpClient) -> Connection {
    let input = json!({"name": "x", "datatype": "FP32", "shape": [ROWS, 1], "data": vec![1; ROWS]});
    http.begin_infer("wide", &json!({"inputs": [input], "parameters": {"binary_data_output": true}}))
}

/// Returns once the answer has begun, and reads no more of it.
fn stall(http: &HttpClient) -> Connection {
    let mut connection = begin(http);
    let mut start = [0; 12];
    connection.0.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    connection
}

fn open(grpc: &GrpcClient, method: &str, inputs: Vec<Tensor>) -> Streaming<Bytes> {
    let messages = stream::iter(inputs.into_iter().map(|x| request("wide", &x).into()));
    RUNTIME.block_on(grpc.clone().open(method, messages)).unwrap().into_inner()
}

#[test]
fn unread_answers_share_a_limit_that_spares_small_ones() {
    let server = serve(|builder| builder.max_outgoing((ROWS * ROW + MIB) as u64));
    let is_full = || {
        assert!(outgoing(&server) > ROWS * ROW);
        begin(&server.http).reply().refuses(503, "wait for their clients");
        grpc::refuses(server.grpc.infer(request("wide", &rows(1, 1.0))), Code::Unavailable, "wait for their clients");
        assert_eq!(server.http.factor("double"), 2.0);
    };
    let unread = open(&GrpcClient::new(server.handle.grpc_address().unwrap()), "ModelInfer", vec![rows(ROWS, 1.0)]);
    is_full();
    drop(unread);
    eventually("its room is free", || outgoing(&server) == 0);

    let unread = stall(&server.http);
    eventually("only its tensor is left", || outgoing(&server) == ROWS * ROW);
    begin(&server.http).reply().refuses(503, "wait for their clients");
    drop(unread);
    eventually("its room is free", || outgoing(&server) == 0);
    assert_eq!(begin(&server.http).reply().binary().1.len(), ROWS * ROW);
}

#[test]
fn unread_answers_are_dropped_after_the_client_timeout() {
    let server = serve(|builder| builder.client_timeout(AMPLE));
    let _http = stall(&server.http);
    let calls = ["ModelInfer", "ModelStreamInfer"].map(|method| open(&server.grpc, method, vec![rows(ROWS, 1.0)]));
    eventually("all three have run", || server.stats("wide").requests.succeeded == 3);
    eventually("nothing is left of them", || outgoing(&server) == 0);
    for mut call in calls {
        RUNTIME.block_on(call.message()).unwrap_err();
    }
}

#[test]
fn a_stream_that_is_read_late_is_slowed_and_loses_nothing() {
    // The limit fits the first eight responses, which are a quarter of the total.
    let server = serve(|builder| builder.max_outgoing(10 * ROW as u64));
    let mut replies = open(&server.grpc, "ModelStreamInfer", (0..40_u8).map(|index| rows(1, index.into())).collect());
    eventually("the first have run", || server.stats("wide").requests.succeeded >= 8);
    for index in 0..40_u8 {
        assert!(server.stats("wide").requests.succeeded <= u64::from(index) + 10);
        let reply: StreamResponse = grpc::next(&mut replies).unwrap();
        assert_eq!(reply.error_message, "");
        let expected = Tensor::new([1, ROW / 4], vec![f32::from(index); ROW / 4]).unwrap();
        assert!(first_output(reply.infer_response.unwrap()).as_bytes() == expected.as_bytes());
    }
    assert!(grpc::next::<StreamResponse>(&mut replies).is_none());
}

#[test]
fn a_mount_drops_unread_answers_too() {
    let server = serve(|builder| builder.client_timeout(AMPLE));
    let listener = TcpListener::bind(any_port()).unwrap();
    let http = HttpClient::new(listener.local_addr().unwrap());
    let mounted = server.handle.clone();
    let application = HttpServer::new(move || App::new().service(mounted.actix_scope("")));
    let application = application.workers(1).disable_signals().listen(listener).unwrap().run();
    let handle = application.handle();
    let actix = RUNTIME.spawn(application);

    let _inside = RUNTIME.enter();
    let incoming = TcpIncoming::bind(any_port()).unwrap();
    let address: SocketAddr = incoming.local_addr().unwrap();
    let routes = tonic::transport::Server::builder().add_service(server.handle.grpc_service());
    let tonic = RUNTIME.spawn(routes.serve_with_incoming(incoming));

    assert!(begin(&http).reply().binary().1 == Tensor::vector(vec![1.0_f32; ROWS * ROW / 4]).as_bytes());
    let mut unread_http = stall(&http);
    let mut unread_grpc = open(&GrpcClient::new(address), "ModelInfer", vec![rows(ROWS, 1.0)]);
    eventually("only the chunks that the transports have taken are left", || outgoing(&server) < 2 * MIB);
    RUNTIME.block_on(unread_grpc.message()).unwrap_err();
    unread_http.ends();
    eventually("nothing is left", || outgoing(&server) == 0);

    tonic.abort();
    RUNTIME.block_on(handle.stop(false));
    RUNTIME.block_on(actix).unwrap().unwrap();
}
