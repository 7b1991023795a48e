//! Labels: the forms of their file, their fit to an output, and the version that they belong to.

use std::time::Duration;

use prost::Message;
use serde_json::{Value, json};
use vkserve::Tensor;
use vkserve::testing::backend::FaultSite;

use crate::build::{self, F32, graph, input, node};
use crate::http::{HttpResponse, pair};
use crate::rig::{Rig, eventually};
use crate::test_server::{TestRepository, TestServer, identity, scaler};

pub const WITH_LABELS: &str = "version = 1\nlabels = 'labels.txt'";

/// Asks a model of `test_server::scaler` for the best class of `y`, which is the first.
pub fn best_class() -> Value {
    let mut request = pair([1.0, 0.0]);
    request["outputs"] = json!([{"name": "y", "parameters": {"classification": 1}}]);
    request
}

#[track_caller]
pub fn class_of(reply: HttpResponse) -> String {
    reply.json()["outputs"][0]["data"][0].as_str().unwrap().into()
}

/// Asks a model of `test_server::identity` for all classes of a tensor whose values fall.
fn classes(server: &TestServer, model: &str, shape: &[usize]) -> HttpResponse {
    let data = Vec::from_iter((0..shape.iter().product::<usize>()).rev());
    let input = json!({"name": "x", "datatype": "FP32", "shape": shape, "data": data});
    server
        .http
        .infer(model, &json!({"inputs": [input], "outputs": [{"name": "y", "parameters": {"classification": 99}}]}))
}

#[test]
fn every_form_of_the_file_gives_the_same_labels() {
    let server =
        TestRepository::new().with("m/model.onnx", identity(F32, &[-1, 3])).with("m/config.toml", WITH_LABELS).serve();
    for text in [
        "cat\ndog\nfox",
        "\u{feff}cat\r\ndog\r\nfox\r\n",
        "cat\r\r\ndog\r\r\nfox\r\r\n",
        "cat\rdog\rfox\r",
        " cat \n\tdog\nfox\u{a0}\n\n\n",
        r#"["cat", " dog ", "fox"]"#,
        "[\n \"cat\",\n \"dog\",\n \"fox\"\n]\n",
        r#"{"2": "fox", "0": "cat", "1": "dog"}"#,
        r#"{"dog": 1, "fox": 2, "cat": 0}"#,
        r#"{"0": ["n01", "cat"], "1": ["n02", "dog"], "2": ["n03", "fox"]}"#,
        r#"{"model_type": "vit", "id2label": {"0": "cat", "1": "dog", "2": "fox"}}"#,
    ] {
        server.folder.write("m/labels.txt", text);
        server.http.control("m", "load").json();
        let found = classes(&server, "m", &[1, 3]).json()["outputs"][0]["data"].take();
        assert_eq!(found, json!(["2:0:cat", "1:1:dog", "0:2:fox"]), "{text:?}");
    }
    server.folder.write("m/labels.txt", "[PAD]\nword\n[MASK]\n");
    server.http.control("m", "load").json();
    assert_eq!(class_of(classes(&server, "m", &[1, 3])), "2:0:[PAD]");
}

#[test]
fn json_keys_are_ordered_as_numbers() {
    let labels = Value::from_iter((0..12).map(|class| (class.to_string(), format!("name{class}"))));
    let folder =
        TestRepository::new().with("m/model.onnx", identity(F32, &[-1, 12])).with("m/config.toml", WITH_LABELS);
    let server = folder.with("m/labels.txt", labels.to_string()).serve();
    let expected = Value::from_iter((0..12).map(|class| format!("{}:{class}:name{class}", 11 - class)));
    assert_eq!(classes(&server, "m", &[1, 12]).json()["outputs"][0]["data"], expected);
}

#[test]
fn wrong_labels_fail_the_load_and_leave_the_earlier_ones() {
    let folder = TestRepository::new().with("m/model.onnx", scaler(2.0)).with("m/config.toml", WITH_LABELS);
    let server = folder.with("m/labels.txt", "cat\ndog").serve();
    for (text, cause) in [
        ("label\ncat\ndog", "has 3 labels, but output \"y\" of shape [-1, 2] has 2 classes"),
        ("cat,dog", "has 1 labels"),
        ("cat\n\ndog\n", "has 3 labels"),
        ("\n", "has no labels"),
        ("{0: 'cat',\n 1: 'dog'}", "not valid JSON"),
        (r#"{"1": "cat", "2": "dog"}"#, "class 0 has no label"),
        (r#"{"cat": 0, "dog": 0}"#, "class 0 has two labels"),
        (r#"{"0": 1, "1": 0}"#, "both keys and values are numbers"),
        (r#"{"names": ["cat", "dog", "fox"]}"#, "\"names\" is no class"),
        ("[null, null]", "a label must be a string"),
    ] {
        server.folder.write("m/labels.txt", text);
        server.http.control("m", "load").refuses(400, cause);
        assert_eq!(class_of(server.http.infer("m", &best_class())), "2:0:cat");
    }
}

#[test]
fn labels_fit_the_axes_at_the_end_of_a_shape() {
    let server = TestRepository::new().with("m/config.toml", WITH_LABELS).with("m/labels.txt", "a\nb\nc\nd").serve();
    let load = |dims: &[i64]| {
        server.folder.write("m/model.onnx", identity(F32, dims));
        server.http.control("m", "load")
    };
    for dims in [&[4][..], &[1, 4], &[3, 4], &[-1, 4, 1, 1], &[-1, 2, 2], &[-1, -1, 4]] {
        load(dims).json();
    }
    for (dims, classes) in [(&[5][..], 5), (&[-1, 1], 1), (&[-1, 2], 2), (&[-1, 5, 1, 1], 5), (&[-1, -1, 3], 3)] {
        load(dims).refuses(400, &format!("has 4 labels, but output \"y\" of shape {dims:?} has {classes} classes"));
    }

    load(&[-1, -1]).json();
    assert_eq!(class_of(classes(&server, "m", &[1, 4])), "3:0:a");
    classes(&server, "m", &[1, 5]).refuses(400, "has 4 labels, but output \"y\" of shape [1, 5] has 5 classes");
}

#[test]
fn one_file_for_all_outputs_labels_those_that_it_fits() {
    let nodes = vec![node("y = Identity x"), build::node_with("wide = Concat x x", [build::int("axis", 1)])];
    let model = build::model(18, graph(vec![input("x", F32, &[-1, 2])], nodes, "y wide")).encode_to_vec();
    let server =
        TestRepository::new().with("m.onnx", model).with("m.toml", WITH_LABELS).with("labels.txt", "cat\ndog").serve();
    let mut request = best_class();
    assert_eq!(class_of(server.http.infer("m", &request)), "1:0:cat");
    request["outputs"][0]["name"] = "wide".into();
    assert_eq!(class_of(server.http.infer("m", &request)), "1:0");
}

#[test]
fn a_new_version_has_its_own_labels_and_shapes_while_the_old_one_finishes() {
    let pbtxt = "max_batch_size: 0 output { name: 'y' dims: [-1, 2] label_filename: 'labels.txt' }";
    let reshaped = "max_batch_size: 0 input { name: 'x' dims: 2 reshape { shape: [1, 2] } }";
    for (new_file, swaps) in [("m/1/model.onnx", "in place"), ("m/2/model.onnx", "by a new version")] {
        let rig = Rig::scripted();
        let folder = TestRepository::new().with("m/1/model.onnx", scaler(2.0)).with("m/labels.txt", "old\nother");
        let server = folder.with("m/config.pbtxt", pbtxt).serve_on(&rig, |builder| builder);
        let hold = rig.script().hold(FaultSite::Wait);
        let mut running = server.http.begin_infer("m", &best_class());
        hold.reached();

        server.folder.write(new_file, scaler(3.0));
        server.folder.write("m/labels.txt", "new\nother");
        server.folder.write("m/config.pbtxt", reshaped);
        server.folder.write("m/config.toml", WITH_LABELS);
        let mut swap = server.http.begin("POST", "/v2/repository/models/m/load", b"");
        let shape = || server.http.get("/v2/models/m").json()["inputs"][0]["shape"].take();
        eventually("the traffic has moved", || shape() == json!([2]));
        let mut request = best_class();
        request["inputs"][0]["shape"] = json!([2]);
        assert_eq!(class_of(server.http.infer("m", &request)), "3:0:new", "{swaps}");
        drop(hold);
        assert_eq!(class_of(running.reply()), "2:0:old", "{swaps}");
        swap.reply().json();
    }
}

#[test]
fn a_lazy_model_reads_its_labels_again_with_its_weights() {
    let folder = TestRepository::with_double().with("double.toml", format!("{WITH_LABELS}\nlazy = true"));
    let server = folder.with("labels.txt", "old\nother").serve();
    server.folder.write("double.onnx", scaler(3.0));
    server.folder.write("labels.txt", "newer\nother");
    assert_eq!(class_of(server.http.infer("double", &best_class())), "3:0:newer");
}

#[test]
fn a_swap_by_the_application_drops_the_labels() {
    let server = TestRepository::with_double().with("double.toml", WITH_LABELS).with("labels.txt", "cat\ndog").serve();
    server.engine.swap("double", vkserve::ModelSpec::bytes(scaler(3.0)).version(1)).wait().unwrap();
    assert_eq!(class_of(server.http.infer("double", &best_class())), "3:0");
}

/// A model that computes `y = x * w`, with `w` in the file `location`.
fn with_external_weights(location: &str) -> Vec<u8> {
    let external_data = vec![build::StringEntry { key: "location".into(), value: location.into() }];
    let weights =
        build::TensorProto { name: "w".into(), data_type: F32, data_location: 1, external_data, ..Default::default() };
    let mut graph = graph(vec![input("x", F32, &[-1, 2])], vec![node("y = Mul x w")], "y");
    graph.initializer.push(weights);
    build::model(18, graph).encode_to_vec()
}

#[test]
fn loads_and_watching_follow_every_file_that_was_read() {
    for is_watched in [false, true] {
        let weights = "far/below/the/folder/weights.bin";
        let folder = TestRepository::new().with("m.onnx", with_external_weights(weights)).with("m.toml", WITH_LABELS);
        let server = folder.with("labels.txt", "cat\ndog").serve_with(|builder| match is_watched {
            true => builder.watch(Duration::from_millis(20)),
            false => builder,
        });
        let expect = |class: &str| {
            if !is_watched {
                server.http.control("m", "load").json();
            }
            eventually(class, || {
                let reply = server.http.infer("m", &best_class());
                reply.status == 200 && class_of(reply) == class
            });
        };
        server.http.infer("m", &best_class()).refuses(503, "weights.bin: no such file");
        server.folder.write(weights, Tensor::scalar(2.0_f32).as_bytes());
        expect("2:0:cat");
        server.folder.write("labels.txt", "lion\nwolf");
        expect("2:0:lion");
        // The length differs too, for file systems whose clock is coarse.
        server.folder.write(weights, Tensor::vector(vec![5.0_f32, 0.0]).as_bytes());
        expect("5:0:lion");
    }
}

#[cfg(unix)]
#[test]
fn labels_cannot_be_a_link_out_of_the_folder() {
    let outside = TestRepository::new().with("secret", "user\npassword");
    let folder = TestRepository::new().with("m/model.onnx", scaler(2.0)).with("m/config.toml", WITH_LABELS);
    std::os::unix::fs::symlink(outside.path("secret"), folder.path("m/labels.txt")).unwrap();
    folder.serve().http.infer("m", &best_class()).refuses(503, "labels.txt is a link that leads outside");
}
