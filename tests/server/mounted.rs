//! The routes inside a program's own actix-web and tonic servers.

use std::net::TcpListener;

use actix_web::{App, HttpServer, web};
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use vkserve::ModelSpec;
use vkserve::server::Server;

use crate::grpc::{self, GrpcClient, RUNTIME, control, first_output, request};
use crate::http::{HttpClient, pair};
use crate::rig::{Rig, eventually};
use crate::test_server::{any_port, row, scaler};

#[test]
fn actix_web_serves_the_applications_models_under_a_prefix() {
    let engine = Rig::cpu().start();
    let server = Server::builder(&engine).start().unwrap();
    let listener = TcpListener::bind(any_port()).unwrap();
    let http = HttpClient::new(listener.local_addr().unwrap());
    let app = move || App::new().service(server.actix_scope("/ml")).route("/own", web::get().to(async || "mine"));
    let host = HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run();
    let handle = host.handle();
    let running = RUNTIME.spawn(host);

    let ask = || http.post("/ml/v2/models/own/infer", pair([1.0, 2.0]).to_string());
    engine.load("own", ModelSpec::bytes(scaler(2.0))).wait().unwrap();
    assert_eq!((ask().json()["outputs"][0]["data"][1].as_f64(), &*http.get("/own").text()), (Some(4.0), "mine"));
    let swapped = engine.swap("own", ModelSpec::bytes(scaler(3.0))).wait().unwrap();
    assert_eq!((swapped.version(), &ask().json()["model_version"]), (2, &"2".into()));
    http.post("/ml/v2/repository/models/own/unload", "").refuses(403, "are off");
    assert_eq!((http.get("/ml").header("Location"), http.get("/ml/").status), (Some("./ml/"), 200));
    engine.unload("own").wait().unwrap();
    ask().refuses(404, "own");
    assert!(!http.get("/ml/metrics").text().contains("\"own\""));
    RUNTIME.block_on(async { (handle.stop(false).await, running.await).1.unwrap().unwrap() });
}

#[test]
fn tonic_serves_the_models_beside_its_own_services() {
    let engine = Rig::cpu().start();
    engine.load("own", ModelSpec::bytes(scaler(2.0))).wait().unwrap();
    let server = Server::builder(&engine).start().unwrap();
    let _inside = RUNTIME.enter();
    let incoming = TcpIncoming::bind(any_port()).unwrap();
    let grpc = GrpcClient::new(incoming.local_addr().unwrap());
    let routes =
        tonic::transport::Server::builder().add_service(server.grpc_service()).add_service(server.grpc_health());
    let running = RUNTIME.spawn(routes.serve_with_incoming(incoming));

    assert_eq!(first_output(grpc.infer(request("own", &row([1.0, 2.0]))).unwrap()), row([2.0, 4.0]));
    assert!(grpc.serves(""));
    grpc::refuses(grpc.call::<()>("RepositoryModelUnload", control("own")), Code::PermissionDenied, "are off");
    running.abort();
}

#[test]
fn a_server_starts_and_ends_inside_a_task() {
    let engine = Rig::cpu().start();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let server = Server::builder(&engine).http(any_port()).grpc(any_port()).start().unwrap();
        let http = HttpClient::new(server.http_address().unwrap());
        eventually("the server is ready", || http.get("/v2/health/ready").status == 200);
        let mut connection = http.begin("GET", "/v2/health/ready", b"");
        connection.reply().json();
        drop(server);
        connection.ends();
    });
}
