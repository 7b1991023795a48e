//! Valid inference requests, in every form that the protocol has.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::{GzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};
use tonic::codec::CompressionEncoding;
use vkserve::{Tensor, f16};

use crate::build::{F32, TYPES};
use crate::grpc::{
    self, InferRequest, RUNTIME, RequestedOutput, StreamResponse, TensorContents, first_output, request,
};
use crate::http::{JSON_LENGTH, pair};
use crate::test_server::{TestRepository, identity, row};

pub fn compress(encoding: &str, bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    match encoding {
        "gzip" => GzEncoder::new(&mut packed, Compression::default()).write_all(bytes).unwrap(),
        _ => ZlibEncoder::new(&mut packed, Compression::default()).write_all(bytes).unwrap(),
    }
    packed
}

pub fn binary_request(x: &Tensor) -> Value {
    let datatype = grpc::datatype(x.dtype());
    let parameters = json!({"binary_data_size": x.as_bytes().len()});
    let input = json!({"name": "x", "datatype": datatype, "shape": x.shape(), "parameters": parameters});
    json!({"inputs": [input], "parameters": {"binary_data_output": true}})
}

#[test]
fn every_type_comes_back_as_it_went_in_every_form() {
    let none = TensorContents::default;
    let cases = [
        (
            "FP32",
            Tensor::vector(vec![0.1_f32, -3e38]),
            json!([0.1, -3e38]),
            Some(TensorContents { floats: vec![0.1, -3e38], ..none() }),
        ),
        (
            "FP64",
            Tensor::vector(vec![1_700_000_000.123_456_f64, -1e300]),
            json!([1_700_000_000.123_456, -1e300]),
            Some(TensorContents { doubles: vec![1_700_000_000.123_456, -1e300], ..none() }),
        ),
        ("FP16", Tensor::vector(vec![f16::MAX, f16::NEG_ONE]), json!([65504.0, -1.0]), None),
        (
            "INT64",
            Tensor::vector(vec![i64::MIN, i64::MAX]),
            json!([i64::MIN, i64::MAX]),
            Some(TensorContents { longs: vec![i64::MIN, i64::MAX], ..none() }),
        ),
        (
            "INT32",
            Tensor::vector(vec![i32::MIN, 7]),
            json!([i32::MIN, 7]),
            Some(TensorContents { ints: vec![i32::MIN, 7], ..none() }),
        ),
        (
            "INT8",
            Tensor::vector(vec![-128_i8, 127]),
            json!([-128, 127]),
            Some(TensorContents { ints: vec![-128, 127], ..none() }),
        ),
        (
            "UINT8",
            Tensor::vector(vec![0_u8, 255]),
            json!([0, 255]),
            Some(TensorContents { unsigned: vec![0, 255], ..none() }),
        ),
        (
            "BOOL",
            Tensor::vector(vec![true, false]),
            json!([true, false]),
            Some(TensorContents { bools: vec![true, false], ..none() }),
        ),
    ];
    let add =
        |folder: TestRepository, (element, dtype)| folder.with(&format!("{dtype}.onnx"), identity(element, &[-1]));
    let server = TYPES.into_iter().fold(TestRepository::new(), add).serve();
    for (datatype, tensor, data, contents) in cases {
        let model = tensor.dtype().to_string();
        let tensors = |name| json!([{"name": name, "datatype": datatype, "shape": [2], "data": data}]);
        let answer = server.http.infer(&model, &json!({"id": "a\"b", "inputs": tensors("x")})).json();
        assert_eq!(answer, json!({"model_name": model, "model_version": "1", "id": "a\"b", "outputs": tensors("y")}));
        assert_eq!(
            server.http.infer_binary(&model, &binary_request(&tensor), tensor.as_bytes()).binary().1,
            tensor.as_bytes()
        );

        let mut message = request(&model, &tensor);
        assert_eq!(first_output(server.grpc.infer(message.clone()).unwrap()), tensor);
        if contents.is_some() {
            message.inputs[0].contents = contents;
            message.raw_input_contents = Vec::new();
            assert_eq!(first_output(server.grpc.infer(message).unwrap()), tensor);
        }
    }
}

#[test]
fn json_may_be_nested_in_any_order_and_hold_what_is_not_finite() {
    let server = TestRepository::with_double().with("scalar.onnx", identity(F32, &[])).serve();
    let body = r#" {"outputs":[{"name":"y","parameters":null}], "id":null, "other":{"a":[1]},
        "inputs":[{"data":[[1, NaN], [Infinity, -Infinity]], "shape":[2,2], "datatype":"FP32", "name":"\u0078"}]} "#;
    assert!(server.http.post("/v2/models/double/infer", body).text().contains("[2.0,NaN,Infinity,-Infinity]"));

    let one = |shape, data| json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]});
    assert_eq!(server.http.infer("scalar", &one(json!([]), json!(1.5))).json()["outputs"][0]["data"], json!([1.5]));
    assert_eq!(
        server.http.infer("double", &one(json!([0, 2]), json!([]))).json()["outputs"][0]["shape"],
        json!([0, 2])
    );
}

#[test]
fn outputs_come_in_the_order_and_the_form_that_were_asked_for() {
    let server = TestRepository::with_double().serve();
    let mut json = pair([1.0, 2.0]);
    json["outputs"] = json!([{"name": "minus", "parameters": {"binary_data": true}}, {"name": "y"}]);
    let reply = server.http.infer("double/versions/1", &json);
    let (answer, bytes) = reply.binary();
    assert_eq!(answer["outputs"][0]["parameters"], json!({"binary_data_size": 8}));
    assert_eq!((bytes, &answer["outputs"][1]["data"]), (row([-1.0, -2.0]).as_bytes(), &json!([2.0, 4.0])));

    let outputs = vec![RequestedOutput { name: "minus".into(), ..Default::default() }];
    let answer =
        server.grpc.infer(InferRequest { outputs, id: "7".into(), ..request("double", &row([1.0, 2.0])) }).unwrap();
    assert_eq!((answer.outputs.len(), &*answer.id, &*answer.model_version), (1, "7", "1"));
    assert_eq!(first_output(answer), row([-1.0, -2.0]));
}

#[test]
fn classification_gives_the_top_k_of_each_row_with_their_labels() {
    let folder =
        TestRepository::new().with("rows.onnx", identity(F32, &[-1, 3])).with("flat.onnx", identity(F32, &[2, 3]));
    let server = folder
        .with("rows.toml", "version = 1\nlabels = 'names.txt'")
        .with("names.txt", r#"["cat", "dog", ""]"#)
        .serve();
    let x = Tensor::new([2, 3], vec![f32::NAN, 0.5, 2.0, 1.0, 1.0, -1.0]).unwrap();
    let classes = |model, count: u64| {
        let outputs = json!([{"name": "y", "parameters": {"classification": count}}]);
        let json = json!({"inputs": binary_request(&x)["inputs"], "outputs": outputs});
        let output = server.http.infer_binary(model, &json, x.as_bytes()).json()["outputs"][0].take();
        assert_eq!(output["datatype"], "BYTES");
        json!([output["shape"], output["data"]])
    };
    assert_eq!(classes("rows", 2), json!([[2, 2], ["2:2", "0.5:1:dog", "1:0:cat", "1:1:dog"]]));
    assert_eq!(classes("flat", u64::MAX), json!([[6], ["2:2", "1:3", "1:4", "0.5:1", "-1:5", "NaN:0"]]));

    let outputs =
        vec![RequestedOutput { name: "y".into(), parameters: [("classification".into(), grpc::signed(1))].into() }];
    let answer = server.grpc.infer(InferRequest { outputs, ..request("rows", &x) }).unwrap();
    assert_eq!(answer.raw_output_contents[0], b"\x03\0\0\x002:2\x07\0\0\x001:0:cat"[..]);
}

#[test]
fn large_tensors_pass_whole_whether_or_not_they_are_compressed() {
    let server = TestRepository::new().with("same.onnx", identity(F32, &[1, -1])).serve();
    let x = Tensor::new([1, 300_001], (0..300_001).map(|at| at as f32).collect()).unwrap();
    assert!(server.http.infer_binary("same", &binary_request(&x), x.as_bytes()).binary().1 == x.as_bytes());
    let data = json!(x.as_slice::<f32>().unwrap());
    let text = json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape(), "data": data}]});
    assert!(server.http.infer("same", &text).json()["outputs"][0]["data"] == data);

    let json = binary_request(&x).to_string();
    for (name, encoding) in [("gzip", CompressionEncoding::Gzip), ("deflate", CompressionEncoding::Deflate)] {
        let http =
            server.http.with("Content-Encoding", name).with("Accept-Encoding", name).with(JSON_LENGTH, json.len());
        let mut reply = http.post("/v2/models/same/infer", compress(name, &[json.as_bytes(), x.as_bytes()].concat()));
        assert_eq!(reply.header("Content-Encoding"), Some(name));
        let packed = &*std::mem::take(&mut reply.body);
        let unpacker: &mut dyn Read =
            if name == "gzip" { &mut GzDecoder::new(packed) } else { &mut ZlibDecoder::new(packed) };
        unpacker.read_to_end(&mut reply.body).unwrap();
        assert!(reply.binary().1 == x.as_bytes());

        let mut grpc = server.grpc.clone();
        grpc.encoding = Some(encoding);
        assert!(first_output(grpc.infer(request("same", &x)).unwrap()) == x);
    }
}

#[test]
fn a_response_is_compressed_only_if_it_is_large_or_one_encoding_is_asked_for() {
    let server = TestRepository::with_double().serve();
    let encoding = |accepted| {
        let reply = server.http.with("Accept-Encoding", accepted).infer("double", &pair([1.0, 2.0]));
        reply.header("Content-Encoding").map(String::from)
    };
    assert_eq!(["GZIP", "gzip;q=0", "gzip, deflate", "br"].map(encoding), [Some("gzip".into()), None, None, None]);
    server.http.with("Accept-Encoding", "gzip").infer("none", &pair([1.0, 2.0])).refuses(404, "none");

    for (sent, expected) in [(None, None), (Some(CompressionEncoding::Gzip), Some("gzip"))] {
        let mut grpc = server.grpc.clone();
        let message = request("double", &row([1.0, 2.0])).into();
        grpc.encoding = sent;
        let response = RUNTIME.block_on(grpc.open("ModelInfer", futures_util::stream::iter([message]))).unwrap();
        assert_eq!(response.metadata().get("grpc-encoding").map(|name| name.to_str().unwrap()), expected);
    }
}

#[test]
fn a_body_may_come_in_chunks_and_a_connection_outlasts_a_refusal() {
    let server = TestRepository::with_double().serve();
    let mut connection = server.http.connect();
    let body = pair([1.0, 2.0]).to_string();
    for (path, status) in [("double/infer", 200), ("none/infer", 404), ("double/none", 404), ("double/infer", 200)] {
        connection
            .send(format!("POST /v2/models/{path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"));
        body.chars().for_each(|next| connection.send(format!("1\r\n{next}\r\n")));
        connection.send("0\r\n\r\n");
        assert_eq!(connection.reply().status, status);
    }
}

#[test]
fn a_stream_answers_in_order_and_goes_on_after_a_bad_request() {
    let server = TestRepository::with_double().serve();
    let model = |index: u8| if index == 3 { "none" } else { "double" };
    let message = move |index: u8| {
        InferRequest { id: index.to_string(), ..request(model(index), &row([index.into(), 0.0])) }.into()
    };
    let opened = server.grpc.clone().open("ModelStreamInfer", futures_util::stream::iter((0..200).map(message)));
    let mut replies = RUNTIME.block_on(opened).unwrap().into_inner();
    for index in 0..200_u8 {
        let StreamResponse { error_message, infer_response } = grpc::next(&mut replies).unwrap();
        let response = infer_response.unwrap();
        assert_eq!((&response.id, error_message.contains("none")), (&index.to_string(), index == 3));
        assert!(index == 3 || first_output(response) == row([2.0 * f32::from(index), 0.0]));
    }
    assert!(grpc::next::<StreamResponse>(&mut replies).is_none());
}
