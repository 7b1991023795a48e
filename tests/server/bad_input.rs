//! An invalid request gets a client error that names its cause, and does no harm.

use fastrand::Rng;
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;

use crate::grpc::{self, InferRequest, RequestedOutput, TensorContents, framed, request, signed};
use crate::http::{JSON_LENGTH, pair};
use crate::inference::{binary_request, compress};
use crate::test_server::{TestRepository, row};

const INFER: &str = "/v2/models/double/infer";

/// Changes, drops or repeats a few of the `bytes`.
pub fn mutate(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..4) {
            0 => bytes[at] = random.u8(..),
            1 => bytes.insert(at, random.choice(*b"[]{}\",:-09eN\\\xff\x80\0").unwrap()),
            2 => drop(bytes.splice(at..at, [bytes[at]; 19])),
            _ => drop(bytes.remove(at)),
        }
    }
    bytes
}

#[test]
fn wrong_json_is_refused_by_its_cause() {
    let server = TestRepository::with_double().serve();
    let with_input = |changes: Value| {
        let mut request = pair([1.0, 2.0]);
        request["inputs"][0].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        request.to_string()
    };
    let with = |key: &str, value: Value| json!({"inputs": pair([1.0, 2.0])["inputs"], key: value}).to_string();
    let input = pair([1.0, 2.0])["inputs"][0].take();
    let deep = "[".repeat(1_000_000);
    for (body, cause) in [
        (String::new(), "the JSON is wrong at byte 0"),
        ("[]".into(), "expected object"),
        ("{}".into(), "no \"inputs\""),
        ("{\"inputs\":[]} x".into(), "trailing"),
        ("{\"inputs\":[],\"inputs\":[]}".into(), "twice"),
        ("{\"inputs\":[]}".into(), "input \"x\" is missing"),
        (format!("{{\"other\":{deep}"), "recursion limit"),
        (format!("{{\"inputs\":[{{\"datatype\":\"FP32\",\"data\":{deep}"), "nested more than 32 deep"),
        (with("inputs", json!([input, input])), "given twice"),
        (with("inputs", json!(vec![&input; 1025])), "more than 1024 inputs"),
        (with("id", json!(7)), "expected string"),
        (with("outputs", json!([{"name": "z"}])), "no output \"z\""),
        (with("outputs", json!([{"name": "y"}, {"name": "y"}])), "asked for twice"),
        (with("outputs", json!([{"name": "y", "parameters": {"classification": -1}}])), "\"classification\""),
        (with("parameters", json!({"priority": "high"})), "\"priority\" must be a whole number"),
        (with("parameters", json!({"timeout": 1.5})), "\"timeout\" must be a whole number"),
        (with("parameters", json!({"sequence_id": 7})), "has no open sequence 7"),
        (with_input(json!({"name": "z"})), "no input \"z\""),
        (with_input(json!({"name": "z".repeat(100_000)})), "it has [\"x\"]"),
        (with_input(json!({"name": null})), "no \"name\""),
        (with_input(json!({"datatype": null})), "input \"x\": it has no \"datatype\""),
        (with_input(json!({"datatype": "BF16"})), "\"BF16\" is none of"),
        (with_input(json!({"datatype": "INT32", "data": [1, 2]})), "has type i32; the model expects f32"),
        (with_input(json!({"datatype": "INT32"})), "1.0 is not a whole number"),
        (with_input(json!({"datatype": "UINT8", "data": [1, 256]})), "256 is not a whole number in the range of UINT8"),
        (with_input(json!({"shape": [2]})), "has shape [2]"),
        (with_input(json!({"shape": [-1, 2]})), "negative size"),
        (with_input(json!({"shape": [i64::MAX, i64::MAX]})), "do not fill"),
        (with_input(json!({"shape": vec![1; 33]})), "more than 32 axes"),
        (with_input(json!({"data": [1]})), "its 1 values do not fill the shape [1, 2]"),
        (with_input(json!({"data": [1, "2"]})), "expected float"),
        (with_input(json!({"data": [1, null]})), "expected float"),
        (with_input(json!({"data": null})), "either \"data\" or"),
        (with_input(json!({"parameters": {"binary_data_size": 8}})), "either \"data\" or"),
        (with_input(json!({"parameters": {"shared_memory_region": "a"}})), "shared memory"),
    ] {
        server.http.post(INFER, body).refuses(400, cause);
    }
    server
        .http
        .infer("double", &serde_json::from_str(&with("parameters", json!({"timeout": u64::MAX}))).unwrap())
        .json();
    server.http.post(INFER, with("id", json!("a".repeat(2 << 20)))).refuses(413, "\"id\" has over");
    server.http.post("/v2/repository/index", "{\"ready\":1}").refuses(400, "JSON");
    server.http.post("/v2/repository/models/double/load", "[").refuses(400, "JSON");
}

#[test]
fn wrong_binary_data_headers_and_routes_are_refused_by_their_cause() {
    let server = TestRepository::with_double().serve();
    let http = &server.http;
    let good = binary_request(&row([1.0, 2.0]));
    let claiming = |shape: Value, bytes: u64| {
        let parameters = json!({"binary_data_size": bytes});
        json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "parameters": parameters}]})
    };
    http.infer_binary("double", &good, &[0; 7]).refuses(400, "ends after 7 of its 8 bytes");
    http.infer_binary("double", &good, &[0; 9]).refuses(400, "goes on after");
    http.infer("double", &good).refuses(400, "ends after 0 of its 8 bytes");
    http.infer_binary("double", &claiming(json!([1, 2]), 4), &[0; 4]).refuses(400, "4 bytes do not fill");
    http.infer_binary("double", &claiming(json!([1_u64 << 62, 4]), 0), &[]).refuses(400, "do not fill");
    http.infer_binary("double", &claiming(json!([1 << 20, 2]), 8 << 20), &[0; 9]).refuses(400, "ends after 9 of");
    http.infer_binary("double", &claiming(json!([1_u64 << 40, 2]), 8 << 40), &[]).refuses(413, "the limit is");
    for (length, cause) in [("-1", "must be a number"), ("0", "needs JSON"), ("3", "the body has 2 bytes")] {
        http.with(JSON_LENGTH, length).post(INFER, "{}").refuses(400, cause);
    }

    let packed = compress("gzip", pair([1.0, 2.0]).to_string().as_bytes());
    http.with("Content-Encoding", "br").post(INFER, &packed).refuses(415, "\"br\"");
    http.with("Content-Encoding", "deflate").post(INFER, &packed).refuses(400, "cannot be decompressed");
    http.with("Content-Encoding", "gzip")
        .post(INFER, &packed[..packed.len() - 4])
        .refuses(400, "cannot be decompressed");

    http.get(INFER).refuses(405, "takes POST");
    http.post("/v2/models/double", "").refuses(405, "takes GET");
    for path in ["/v1", "/v2/models//ready", "/v2/models/double/versions", "/v2/models/double/versions/1/infer/more"] {
        http.get(path).refuses(404, "no route");
    }
    http.get("/v2/models/%ff%00").refuses(404, "no model");
    http.get("/v2/models/double/versions/latest").refuses(404, "\"latest\"");
    for bytes in ["nonsense\r\n\r\n", "POST /v2 HTTP/1.1\r\nHost: localhost\r\nContent-Length: x\r\n\r\n"] {
        let mut connection = http.connect();
        connection.send(bytes);
        assert_eq!(connection.reply().status, 400);
    }
}

#[test]
fn wrong_grpc_messages_are_refused_by_their_cause() {
    let server = TestRepository::with_double().serve();
    type Change = fn(&mut InferRequest);
    let cases: [(Change, &str); 16] = [
        (|it| it.inputs[0].name = "z".into(), "no input \"z\""),
        (|it| it.inputs[0].name = "é\n".repeat(50_000), "it has [\"x\"]"),
        (|it| it.inputs[0].datatype = "TEXT".into(), "\"TEXT\" is none of"),
        (|it| it.inputs[0].datatype = "BYTES".into(), "its data ends inside value 0"),
        (|it| it.inputs[0].datatype = "INT32".into(), "the model expects f32"),
        (|it| it.inputs[0].shape = vec![2, 2], "takes 16 bytes, not 8"),
        (|it| it.inputs[0].shape = vec![-1, 2], "negative size"),
        (|it| it.inputs[0].shape = vec![i64::MAX; 2], "too large"),
        (|it| it.inputs[0].shape = vec![1; 33], "more than 32 axes"),
        (
            |it| it.inputs[0].contents = Some(TensorContents { floats: vec![1.0; 2], ..Default::default() }),
            "raw contents too",
        ),
        (|it| it.raw_input_contents.clear(), "holds 2 elements, not 0"),
        (|it| it.raw_input_contents.push(Default::default()), "2 raw contents for 1 inputs"),
        (|it| it.inputs.resize(5000, Default::default()), "more than 4096 fields"),
        (|it| it.outputs.push(RequestedOutput::default()), "no output \"\""),
        (|it| _ = it.parameters.insert("priority".into(), signed(-1)), "\"priority\""),
        (|it| _ = it.parameters.insert("timeout".into(), Default::default()), "\"timeout\""),
    ];
    let good = request("double", &row([1.0, 2.0]));
    for (change, cause) in cases {
        let mut message = good.clone();
        change(&mut message);
        grpc::refuses(server.grpc.infer(message), Code::InvalidArgument, cause);
    }
    grpc::refuses(server.grpc.infer(InferRequest::default()), Code::NotFound, "no model \"\"");
    grpc::refuses(
        server.grpc.infer(InferRequest { model_version: "2".into(), ..good.clone() }),
        Code::NotFound,
        "version",
    );
    grpc::refuses(
        server.grpc.infer(InferRequest { id: "a".repeat(2 << 20), ..good.clone() }),
        Code::ResourceExhausted,
        "beside",
    );

    let frame = framed(&good.encode_to_vec());
    for (body, cause) in [
        (Vec::new(), "no message"),
        (frame[..frame.len() - 1].into(), "the call ends after"),
        (frame[..3].into(), "ends inside a message's length"),
        ([&[2], &frame[1..]].concat(), "0 or 1, not 2"),
        (frame.repeat(2), "second message"),
        ([&[1], &frame[1..]].concat(), "no grpc-encoding"),
        (framed(&[0xff; 9]), "decode"),
        (framed(&[0x0a, 1, 0xff]), "UTF-8"),
        (framed(&[0x7b; 100_000]), "recursion limit"),
    ] {
        grpc::refuses(server.grpc.raw("ModelInfer", body), Code::InvalidArgument, cause);
    }
    let packed = [&[1], &frame[1..]].concat();
    grpc::refuses(
        server.grpc.with("grpc-encoding", "gzip").raw("ModelInfer", packed),
        Code::InvalidArgument,
        "decompress",
    );
    grpc::refuses(
        server.grpc.with("grpc-encoding", "zstd").raw("ModelInfer", frame.clone()),
        Code::Unimplemented,
        "zstd",
    );
    grpc::refuses(server.grpc.raw("ModelInfer", vec![0, 255, 255, 255, 255]), Code::ResourceExhausted, "the limit is");
    grpc::refuses(server.grpc.raw("Watch", framed(&[0; 2000])), Code::ResourceExhausted, "the limit is 1024");
    grpc::refuses(server.grpc.raw("TraceSetting", frame.clone()), Code::Unimplemented, "TraceSetting");
    for timeout in ["", "S", "-1S", "99999999H", "4294967295H"] {
        server.grpc.with("grpc-timeout", timeout).raw("ModelInfer", frame.clone()).unwrap();
    }
}

#[test]
fn a_mutated_request_never_causes_a_server_error() {
    let server = TestRepository::with_double().serve();
    let mut random = Rng::with_seed(7);
    let series = || {
        Vec::from_iter(server.http.get("/metrics").text().lines().map(|it| it.rsplit_once(' ').unwrap().0.to_owned()))
    };
    let before = series();
    let mut json = pair([1.0, 2.0]);
    json["parameters"] = json!({"priority": 1});
    json["outputs"] = json!([{"name": "y", "parameters": {"classification": 1}}]);
    let text = json.to_string();
    let binary = binary_request(&row([1.0, 2.0])).to_string();
    let mut message = request("double", &row([1.0, 2.0]));
    message
        .outputs
        .push(RequestedOutput { name: "y".into(), parameters: [("classification".into(), signed(1))].into() });

    let mut answered = 0;
    for _ in 0..1000 {
        let binary = mutate(&mut random, binary.as_bytes());
        let replies = [
            server.http.post(INFER, mutate(&mut random, text.as_bytes())),
            server.http.with(JSON_LENGTH, binary.len()).post(INFER, [&binary[..], &[0; 8]].concat()),
        ];
        for reply in replies {
            if reply.status == 200 { answered += 1 } else { reply.refuses(400, "") }
        }
        let method =
            random.choice(["ModelInfer", "ModelInfer", "ModelConfig", "RepositoryModelLoad", "Check"]).unwrap();
        if let Err(status) = server.grpc.raw(method, framed(&mutate(&mut random, &message.encode_to_vec()))) {
            assert!([Code::InvalidArgument, Code::NotFound].contains(&status.code()), "{status:?}");
        }
    }
    assert!((1..1000).contains(&answered), "{answered}");
    assert_eq!((server.http.factor("double"), series()), (2.0, before));
}
