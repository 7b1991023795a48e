//! `vkserve bench --url`.

use std::net::TcpListener;

use actix_web::http::KeepAlive;
use actix_web::{App, HttpResponse, HttpServer, web};
use serde_json::{Value, json};

use crate::command::{assert_exits, command};
use crate::grpc::{RUNTIME, StatisticsResponse};
use crate::rig::Rig;
use crate::test_server::{TOKEN, TestRepository, TestServer, any_port, identity};

const BRIEFLY: &str = "--duration 1s --warm-up 0s --json -";

fn urls(server: &TestServer) -> [String; 2] {
    [
        format!("http://{}", server.handle.http_address().unwrap()),
        format!("grpc://{}", server.handle.grpc_address().unwrap()),
    ]
}

fn bench(folder: &TestRepository, line: &str) -> Value {
    let output = command(folder, &format!("bench {line} {BRIEFLY}")).env("VKSERVE_TOKEN", TOKEN).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn bench_drives_a_server_over_both_protocols_and_checks_the_answers() {
    let server = TestRepository::with_double()
        .with("ids%.onnx", identity(crate::build::I64, &[-1, -1, 3]))
        .serve_with(|it| it.token(TOKEN));
    for url in urls(&server) {
        let before = server.stats("double").requests.succeeded;
        let report = bench(&server.folder, &format!("--url {url} double ids% --concurrency 4 --shape x=1x5x3"));
        for model in report["models"].as_array().unwrap() {
            assert!(model["checked"].as_u64() > Some(0) && model["mean_batch"].as_f64() >= Some(1.0), "{model}");
        }
        assert!(
            server.stats("double").requests.succeeded - before >= report["models"][0]["answered"].as_u64().unwrap()
        );
        assert_eq!(report["hosted"][1]["shapes"], json!({"x": [1, 5, 3]}));
        assert_exits(&mut command(&server.folder, &format!("bench --url {url} double")), 1, "Bearer");
    }
}

#[test]
fn bench_sends_and_checks_large_tensors() {
    let server = TestRepository::new().with("same.onnx", identity(crate::build::F32, &[1, 300_000])).serve();
    for url in urls(&server) {
        let model = bench(&server.folder, &format!("--url {url} same --concurrency 3"))["models"][0].take();
        assert!(model["checked"].as_u64() > Some(0), "{model}");
    }
}

#[cfg(unix)]
#[test]
fn bench_raises_its_limit_on_open_files() {
    let server = TestRepository::with_double().serve();
    let [url, _] = urls(&server);
    let bench = command(&server.folder, &format!("bench --url {url} double --concurrency 100 {BRIEFLY}"));
    assert_exits(&mut crate::command::with_ulimit("-Sn 32", bench), 0, "");
}

#[test]
fn bench_tells_expired_requests_from_refused_ones() {
    let toml = "version = 1\nqueue_capacity = 1\nbatch_delay = '50ms'";
    let server = TestRepository::with_double().with("double.toml", toml).serve_on(&Rig::scripted(), |builder| builder);
    for url in urls(&server) {
        let counts = |line| {
            let model = bench(&server.folder, &format!("--url {url} double {line}"))["models"][0].take();
            ["refused", "expired"].map(|count| model[count].as_u64() > Some(0))
        };
        assert_eq!((counts("--concurrency 16"), counts("--timeout 1us")[1]), ([true, false], true));
    }
}

#[test]
fn bench_speaks_json_to_a_server_without_tritons_extensions() {
    let metadata =
        async || HttpResponse::Ok().json(json!({"inputs": [{"name": "x", "datatype": "INT32", "shape": [-1, 2]}]}));
    let echo = async |request: web::Json<Value>| HttpResponse::Ok().json(json!({"outputs": request["inputs"]}));
    let app = move || {
        App::new().route("/a/v2/models/m", web::get().to(metadata)).route("/a/v2/models/m/infer", web::post().to(echo))
    };
    // Without keep-alive, the client finds each connection in its pool closed.
    for keep_alive in [KeepAlive::default(), KeepAlive::Disabled] {
        let listener = TcpListener::bind(any_port()).unwrap();
        let url = format!("http://{}/a/", listener.local_addr().unwrap());
        let server = HttpServer::new(app).workers(1).keep_alive(keep_alive).disable_signals();
        let server = server.listen(listener).unwrap().run();
        let handle = server.handle();
        RUNTIME.spawn(server);
        let model = bench(&TestRepository::new(), &format!("--url {url} m"))["models"][0].take();
        assert!(model["checked"].as_u64() > Some(0) && model["mean_batch"].is_null(), "{model}");
        RUNTIME.block_on(handle.stop(false));
    }
}

#[test]
fn what_a_server_cannot_do_is_one_clear_error() {
    let scenario = "version = 1\n[[model]]\nname = 'double'\npath = 'hf:a/b'\ncopies = 2\n\
                    [[phase]]\ntraffic = [{ models = ['double'], concurrency = 1 }]";
    let server = TestRepository::with_double().with(".copies", scenario).serve();
    let fails = |line: String, status, cause| {
        assert_exits(&mut command(&server.folder, &format!("bench {line}")), status, cause)
    };
    for url in urls(&server) {
        fails(format!("--url {url} none"), 1, "no model \"none\"");
        fails(format!("--url {url} --scenario .copies"), 1, "copies");
        fails(format!("--url {url} double --max-batch 2"), 2, "--max-batch");
        fails(format!("--url {url} double --device cpu"), 2, "--device");
    }
    fails("--url ftp://127.0.0.1 double".into(), 1, "write http://HOST:PORT");
}

#[test]
fn bench_reads_statistics_that_have_tritons_figures_for_each_batch_size() {
    // A model with 3 executions, and a `batch_stats` whose second field is a message.
    let bytes = [0x0a, 8, 0x28, 3, 0x3a, 4, 0x12, 2, 0x08, 1];
    assert_eq!(<StatisticsResponse as prost::Message>::decode(&bytes[..]).unwrap().model_stats[0].execution_count, 3);
}
