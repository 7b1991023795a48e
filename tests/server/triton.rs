//! The limits, shapes and timeouts of a `config.pbtxt`, which mean what they mean to Triton.

use prost::Message;
use serde_json::{Value, json};
use tonic::Code;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{ErrorKind, Tensor};

use crate::build::{self, F32, graph, input};
use crate::grpc;
use crate::http::{HttpResponse, pair};
use crate::rig::{AMPLE, Rig, SHORT, eventually};
use crate::test_server::{TestRepository, TestServer, identity, scaler};

fn serve(model: Vec<u8>, pbtxt: &str) -> TestServer {
    TestRepository::new().with("m/1/model.onnx", model).with("m/config.pbtxt", pbtxt).serve()
}

fn zeros(name: &str, shape: &[usize]) -> Value {
    json!({"name": name, "datatype": "FP32", "shape": shape, "data": vec![0; shape.iter().product()]})
}

fn send(server: &TestServer, shape: &[usize]) -> HttpResponse {
    server.http.infer("m", &json!({"inputs": [zeros("x", shape)]}))
}

#[test]
fn a_request_must_fit_max_batch_size_and_dims() {
    // 0x2 and 010 are 2 and 8.
    let server = serve(identity(F32, &[-1, -1, -1]), "max_batch_size: 0x2 input { name: 'x' dims: [010, -1] }");
    send(&server, &[2, 8, 5]).json();
    send(&server, &[3, 8, 5]).refuses(400, "has 3 rows, and max_batch_size is 2");
    send(&server, &[1, 10, 5]).refuses(400, "the configuration expects [-1, 8, -1]");
    send(&server, &[]).refuses(400, "no batch axis");
    let large = Tensor::new([3, 8, 1], vec![0.0_f32; 24]).unwrap();
    grpc::refuses(server.grpc.infer(grpc::request("m", &large)), Code::InvalidArgument, "max_batch_size is 2");
}

#[test]
fn all_inputs_of_a_batch_have_the_same_rows() {
    let inputs = vec![input("a", F32, &[-1, 2]), input("b", F32, &[-1, 2])];
    let model = build::model(18, graph(inputs, vec![build::node_with("y = Concat a b", [build::int("axis", 0)])], "y"))
        .encode_to_vec();
    let request = json!({"inputs": [zeros("a", &[2, 2]), zeros("b", &[1, 2])]});
    serve(model, "max_batch_size: 4").http.infer("m", &request).refuses(400, "has 1 rows, but input \"a\" has 2");
}

#[test]
fn a_scalar_has_dims_of_1() {
    let warm_up = "model_warmup { inputs { key: 'x' value { dims: 1 } } }";
    for tensors in ["", "input { name: 'x' dims: 1 } output { name: 'y' dims: 1 }"] {
        let server = serve(identity(F32, &[]), &format!("{tensors} {warm_up}"));
        assert_eq!(send(&server, &[1]).json()["outputs"][0]["shape"], json!([1]));
        assert_eq!(server.http.get("/v2/models/m/config").json()["input"][0]["dims"], json!([1]));
        send(&server, &[]).refuses(400, "the configuration expects [1]");
    }
    let server = serve(identity(F32, &[-1]), "max_batch_size: 4 input { name: 'x' dims: 1 reshape { shape: [] } }");
    assert_eq!(send(&server, &[3, 1]).json()["outputs"][0]["shape"], json!([3]));
}

#[test]
fn clients_see_only_the_outputs_that_are_listed_and_in_their_order() {
    let names = |json: Value| Value::from_iter(json["outputs"].as_array().unwrap().iter().map(|it| it["name"].clone()));
    let server = serve(scaler(2.0), "output { name: 'minus' } output { name: 'y' }");
    assert_eq!(names(server.http.get("/v2/models/m").json()), json!(["minus", "y"]));

    server.folder.write("m/config.pbtxt", "output { name: 'minus' }");
    server.http.control("m", "load").json();
    assert_eq!(names(send(&server, &[1, 2]).json()), json!(["minus"]));
    server.http.infer("m", &crate::labels::best_class()).refuses(400, "no output \"y\"");
}

#[test]
fn only_an_incomplete_configuration_takes_its_batch_size_from_the_model() {
    let input = "input { name: 'x' dims: [-1, 2] }";
    for (pbtxt, size) in [(input.to_owned(), 32), (format!("{input} output {{ name: 'y' dims: [-1, 2] }}"), 0)] {
        assert_eq!(serve(scaler(2.0), &pbtxt).http.get("/v2/models/m/config").json()["max_batch_size"], size);
    }
}

#[test]
fn what_does_not_describe_the_model_or_cannot_be_done_fails_the_load() {
    let server = serve(scaler(2.0), "");
    for (pbtxt, cause) in [
        ("input { name: 'X' }", "the model has no input \"X\"; it has [\"x\"]"),
        ("output { name: 'output0' }", "the model has no output \"output0\""),
        ("output { dims: 2 }", "an output has no name"),
        ("input { name: 'x' } input { name: 'x' }", "listed twice"),
        ("input { name: 'x' data_type: TYPE_INT64 }", "the type TYPE_INT64, but the model has TYPE_FP32"),
        ("max_batch_size: 4 input { name: 'x' dims: 3 }", "the shape [-1, 3], counting the batch axis"),
        ("max_batch_size: 4 output { name: 'y' dims: [-1, 2] }", "but the model has [-1, 2]"),
        ("input { name: 'x' dims: [-2, 2] }", "write -1 for any size"),
        ("max_batch_size: 4 max_batch_size: 8", "is given 2 times"),
        ("sequence_batching { iterative_sequence: true }", "does not have `iterative_sequence`"),
        ("platform: 'ensemble'", "needs its `ensemble_scheduling`"),
        ("backend: 'python'", "does not have Triton's backend \"python\""),
        ("batch_input { target_name: 'x' }", "`batch_input`"),
    ] {
        server.folder.write("m/config.pbtxt", pbtxt);
        server.http.control("m", "load").refuses(400, cause);
    }
}

#[test]
fn pictures_and_outputs_of_the_toml_file_override_tritons_tensors() {
    let server = TestRepository::new()
        .with("eye/model.onnx", identity(F32, &[-1, 3, 1, 1]))
        .with("eye/config.pbtxt", "max_batch_size: 2 input { name: 'x' data_type: TYPE_FP32 dims: [3, 1, 1] }")
        .with("eye/config.toml", "version = 1\n[picture.x]")
        .with("cut/model.onnx", scaler(2.0))
        .with("cut/config.pbtxt", "output { name: 'minus' }")
        .with("cut/config.toml", "version = 1\noutputs = ['y']")
        .serve();
    server.grpc.infer(grpc::request("eye", &Tensor::new([1, 2, 2, 3], vec![0_u8; 12]).unwrap())).unwrap();
    assert_eq!(server.http.factor("cut"), 2.0);
}

/// Serves a model with these settings of `dynamic_batching`, on a device that can be held.
fn serve_batching(rig: &Rig, settings: &str) -> TestServer {
    let folder = TestRepository::new().with("m/model.onnx", scaler(2.0));
    // With batching off, a request stays in the queue while another runs.
    let pbtxt = format!("max_batch_size: 1 dynamic_batching {{ {settings} }}");
    folder.with("m/config.pbtxt", pbtxt).serve_on(rig, |builder| builder)
}

fn with_parameters(parameters: Value) -> Value {
    json!({"inputs": pair([1.0, 0.0])["inputs"], "parameters": parameters})
}

#[test]
fn the_default_timeout_bounds_only_the_queue_and_cannot_be_lengthened() {
    let rig = Rig::scripted();
    let policy = format!("default_timeout_microseconds: {} allow_timeout_override: true", AMPLE.as_micros());
    let server = serve_batching(&rig, &format!("default_queue_policy {{ {policy} }}"));
    let hold = rig.script().hold(FaultSite::Wait);
    let mut running = server.http.begin_infer("m", &pair([1.0, 0.0]));
    hold.reached();
    server.http.infer("m", &with_parameters(json!({"timeout": SHORT.as_micros()}))).refuses(503, "waited 50ms");
    server.http.infer("m", &with_parameters(json!({"timeout": 3_600_000_000_u64}))).refuses(503, "waited 2s");
    drop(hold);
    running.reply().json();
}

#[test]
fn the_default_timeout_spares_a_split_request_that_has_begun() {
    let rig = Rig::scripted();
    let policy = format!("default_queue_policy {{ default_timeout_microseconds: {} }}", AMPLE.as_micros());
    let pbtxt = format!("max_batch_size: 8 dynamic_batching {{ {policy} }}");
    // A batch holds two rows of length 2.
    let options = "version = 1\npad.x = { axis = 1, fill = 0 }\ntoken_budget = 4";
    let folder = TestRepository::new().with("m/model.onnx", identity(F32, &[-1, -1])).with("m/config.toml", options);
    let server = folder.with("m/config.pbtxt", pbtxt).serve_on(&rig, |builder| builder);
    let mut four_rows = pair([1.0, 0.0]);
    four_rows["inputs"][0]["shape"] = json!([4, 2]);
    four_rows["inputs"][0]["data"] = json!([1, 2, 3, 4, 5, 6, 7, 8]);
    let hold = rig.script().hold(FaultSite::Wait);
    let mut split = server.http.begin_infer("m", &four_rows);
    hold.reached();
    assert_eq!(server.stats("m").queued, 1);
    server.http.infer("m", &pair([1.0, 0.0])).refuses(503, "waited 2s");
    drop(hold);
    assert_eq!(split.reply().json()["outputs"][0]["shape"], json!([4, 2]));
}

#[test]
fn a_request_whose_default_timeout_passed_during_a_run_is_not_requeued() {
    let rig = Rig::scripted();
    let policy = format!("default_queue_policy {{ default_timeout_microseconds: {} }}", AMPLE.as_micros());
    let server = serve_batching(&rig, &policy);
    let hold = rig.script().hold(FaultSite::Wait);
    let mut running = server.http.begin_infer("m", &pair([1.0, 0.0]));
    hold.reached();
    // Timers fire in order, so the running request's has fired once this is refused.
    server.http.infer("m", &pair([1.0, 0.0])).refuses(503, "waited 2s");
    // A batch that ends with this error goes back to the queue.
    rig.diagnostics.faults.inject(FaultSite::Wait, 0, Fault::Fail(ErrorKind::ModelUnavailable));
    drop(hold);
    running.reply().refuses(503, "waited 2s");
    server.http.infer("m", &pair([1.0, 0.0])).json();
}

#[test]
fn a_late_request_is_answered_if_its_policy_does_not_reject_it() {
    let rig = Rig::scripted();
    let server = serve_batching(
        &rig,
        "priority_levels: 3 default_priority_level: 2
         default_queue_policy { default_timeout_microseconds: 3600000000 }
         priority_queue_policy { key: 1 value { default_timeout_microseconds: 50000 } }
         priority_queue_policy { key: 3 value { default_timeout_microseconds: 1 timeout_action: DELAY } }",
    );
    let hold = rig.script().hold(FaultSite::Wait);
    let running = server.http.begin_infer("m", &pair([1.0, 0.0]));
    hold.reached();
    let not_overridden = server.http.begin_infer("m", &with_parameters(json!({"timeout": 1})));
    let delayed = server.http.begin_infer("m", &with_parameters(json!({"priority": 3})));
    eventually("both wait", || server.stats("m").queued == 2);
    server.http.infer("m", &with_parameters(json!({"priority": 1}))).refuses(503, "waited 50ms");
    drop(hold);
    [running, not_overridden, delayed].into_iter().for_each(|mut call| _ = call.reply().json());
}
