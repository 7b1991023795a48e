//! The text routes, and text on the protocol's own. tests/serving has the real clients, and pictures.

use std::net::TcpListener;

use actix_web::{App, HttpServer};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, from_value, json};
use test_macros::test_needing;
use vkserve::ModelSpec;
use vkserve::server::{Server, ServerBuilder};

use crate::common::checkpoints::Checkpoint;
use crate::grpc::RUNTIME;
use crate::http::HttpClient;
use crate::rig::Rig;
use crate::test_server::{TOKEN, TestRepository, TestServer, any_port};

/// Serves these checkpoints from a repository, beside a model that takes no text.
fn serve(names: &[&str], configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> TestServer {
    let repository = TestRepository::with_double();
    names.iter().for_each(|name| Checkpoint::named(name).copy_to(&repository.path(name)));
    repository.serve_with(configure)
}

#[track_caller]
fn post(http: &HttpClient, path: &str, body: Value) -> Value {
    http.post(path, body.to_string()).json()
}

fn sigmoid(logit: f32) -> f64 {
    f64::from(1.0 / (1.0 + (-logit).exp()))
}

#[test_needing(fixtures)]
fn embeddings_come_as_floats_or_base64_with_true_usage() {
    let server = serve(&["bert", "bert-reranker"], |builder| builder);
    let http = &server.http;
    let checkpoint = Checkpoint::named("bert");
    let vectors = |answer: &Value, read: &dyn Fn(&Value) -> Vec<f32>| -> Vec<_> {
        answer["data"].as_array().unwrap().iter().map(|entry| read(&entry["embedding"])).collect()
    };
    let floats = post(http, "/v1/embeddings", json!({"input": checkpoint.texts, "user": "x"}));
    checkpoint.assert_rows(&vectors(&floats, &|list| from_value(list.clone()).unwrap()));
    let encoded = post(http, "/v1/embeddings", json!({"input": checkpoint.texts, "encoding_format": "base64"}));
    let decode = |text: &Value| bytemuck::pod_collect_to_vec(&BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap());
    checkpoint.assert_rows(&vectors(&encoded, &decode));
    checkpoint.assert_rows(&from_value::<Vec<_>>(post(http, "/embed", json!({"inputs": checkpoint.texts}))).unwrap());

    let of_text = post(http, "/v1/embeddings", json!({"input": "red wine", "model": "bert", "dimensions": 4}));
    assert_eq!(of_text["usage"], json!({"prompt_tokens": 4, "total_tokens": 4}));
    assert_eq!((&of_text["model"], of_text["data"][0]["embedding"].as_array().unwrap().len()), (&json!("bert"), 4));
    for ids in [json!([101, 2417, 4511, 102]), json!([[101, 2417, 4511, 102]])] {
        assert_eq!(post(http, "/v1/embeddings", json!({"input": ids, "dimensions": 4})), of_text);
    }
    let listed = http.get("/v1/models").json();
    assert_eq!(
        [&listed["data"][0]["id"], &listed["data"][1]["id"], &listed["data"][2]],
        [&json!("bert"), &json!("bert-reranker"), &Value::Null]
    );
    assert_eq!(http.get("/v2/models/bert/stats").json()["model_stats"][0]["inference_stats"]["success"]["count"], 6);
}

#[test_needing(fixtures)]
fn rankings_come_best_first_in_each_api() {
    let server = serve(&["bert", "bert-reranker"], |builder| builder);
    let Checkpoint { texts, query, rows, .. } = Checkpoint::named("bert-reranker");
    let mut order: Vec<_> = (0..texts.len()).collect();
    order.sort_by(|&a, &b| rows[b][0].total_cmp(&rows[a][0]));
    let objects: Vec<_> = texts.iter().map(|text| json!({"text": text})).collect();
    let answers = [
        ("/v2/rerank", json!({"documents": texts, "top_n": 3}), "/results", "relevance_score", 3),
        (
            "/v1/rerank",
            json!({"documents": objects, "return_documents": true}),
            "/results",
            "relevance_score",
            texts.len(),
        ),
        ("/rerank", json!({"texts": texts}), "", "score", texts.len()),
    ];
    for (path, mut body, list, score, count) in answers {
        body["query"] = query.as_str().into();
        let answer = post(&server.http, path, body);
        let results = answer.pointer(list).unwrap().as_array().unwrap();
        assert_eq!(results.len(), count);
        for (result, &index) in results.iter().zip(&order) {
            assert_eq!(result["index"], index);
            assert!((result[score].as_f64().unwrap() - sigmoid(rows[index][0])).abs() < 1e-4);
            assert_eq!(result["document"]["text"].as_str(), (path == "/v1/rerank").then_some(&*texts[index]));
        }
    }
}

#[test_needing(fixtures)]
fn predict_tokenize_and_info_follow_text_embeddings_inference() {
    let server = serve(&["bert", "distilbert"], |builder| builder);
    let http = &server.http;
    let Checkpoint { texts, rows, .. } = Checkpoint::named("distilbert");
    let single = post(http, "/predict", json!({"inputs": texts[0]}));
    let best = rows[0].iter().copied().fold(f32::MIN, f32::max);
    let expected = 1.0 / rows[0].iter().map(|logit| (logit - best).exp()).sum::<f32>();
    assert_eq!(single[0]["label"], ["a", "b", "c"][rows[0].iter().position(|&logit| logit == best).unwrap()]);
    assert!((single[0]["score"].as_f64().unwrap() - f64::from(expected)).abs() < 1e-4);
    assert_eq!(post(http, "/predict", json!({"inputs": [[texts[0]]]})), json!([single]));
    assert_eq!(
        post(http, "/predict", json!({"inputs": ["a", "b"]})),
        post(http, "/predict", json!({"inputs": [["a", "b"]]}))[0]
    );

    let tokens = post(http, "/tokenize", json!({"inputs": "Red wine"}));
    assert_eq!(tokens[0][0], json!({"id": 101, "text": "[CLS]", "special": true, "start": null, "stop": null}));
    assert_eq!(post(http, "/tokenize", json!({"inputs": ["red"], "add_special_tokens": false}))[0][0]["id"], 2417);
    let info = http.get("/info").json();
    assert_eq!(
        (&info["max_input_length"], &info["models"][1]["model_type"]["classifier"]["id2label"]["2"]),
        (&json!(77), &json!("c"))
    );
    assert_eq!(http.get("/health").status, 200);
}

#[test_needing(fixtures)]
fn errors_name_their_cause_in_each_apis_shape() {
    let server = serve(&["bert", "mpnet", "bert-reranker"], |builder| builder.token(TOKEN));
    let many = json!({"model": "bert", "input": vec![""; 16385]}).to_string();
    let long = json!({"model": "bert", "inputs": "a ".repeat(99), "truncate": false}).to_string();
    let cases: [(&str, &[u8], u16, &str); 17] = [
        ("/v1/embeddings", br#"{"model": "bert", "input": []}"#, 400, "\"input\" is empty"),
        ("/v1/embeddings", br#"{"model": "bert"}"#, 400, "has no \"input\""),
        ("/v1/embeddings", many.as_bytes(), 400, "more than 16384 texts"),
        ("/v1/embeddings", b"{\"input\": \"\xff\"}", 400, "not UTF-8"),
        ("/v1/embeddings", br#"{"input": "\ud800"}"#, 400, "the JSON is wrong"),
        ("/v1/embeddings", br#"{"input": [1.5]}"#, 400, "1.5 is no token id"),
        ("/v1/embeddings", br#"{"input": [null]}"#, 400, "neither a text nor"),
        ("/v1/embeddings", br#"{"input": "a"}"#, 400, "give one of [\"bert\", \"mpnet\"]"),
        ("/v1/embeddings", br#"{"model": "other/bert", "input": "a"}"#, 404, "other/bert"),
        ("/v1/embeddings", br#"{"model": "double", "input": "a"}"#, 400, "takes no text"),
        ("/v1/embeddings", br#"{"model": "bert-reranker", "input": "a"}"#, 400, "cannot embed"),
        ("/v1/embeddings", br#"{"model": "bert", "input": "a", "dimensions": 0}"#, 400, "the model has 19"),
        ("/v1/embeddings", br#"{"input": "a", "encoding_format": "int8"}"#, 400, "encoding_format"),
        ("/v2/rerank", br#"{"documents": ["a"]}"#, 400, "no \"query\""),
        ("/v2/rerank", br#"{"query": "a", "documents": ["a"], "top_n": 0}"#, 400, "top_n"),
        ("/embed", long.as_bytes(), 400, "101 tokens, and the model takes at most 77"),
        ("/predict", br#"{"inputs": ["a", "b", "c"]}"#, 400, "one pair of texts"),
    ];
    let operator = server.http.with("Authorization", format!("Bearer {TOKEN}"));
    for (path, body, status, cause) in cases {
        let member = match path {
            "/v1/embeddings" => "/error/message",
            "/v2/rerank" => "/message",
            _ => "/error",
        };
        for (http, status, cause) in [(&operator, status, cause), (&server.http, 401, "Authorization")] {
            let response = http.post(path, body);
            let error: Value = serde_json::from_slice(&response.body).unwrap();
            let message = error.pointer(member).and_then(Value::as_str).unwrap_or_default();
            assert!(response.status == status && message.contains(cause), "{cause}: {} {error}", response.status);
        }
    }
}

#[test_needing(fixtures)]
fn bytes_inputs_are_text_and_are_checked() {
    let server = serve(&["bert"], |builder| builder);
    let checkpoint = Checkpoint::named("bert");
    let input =
        json!({"name": "text", "datatype": "BYTES", "shape": [checkpoint.texts.len()], "data": checkpoint.texts});
    let answer = server.http.infer("bert", &json!({"inputs": [input]})).json();
    let values: Vec<f32> = from_value(answer["outputs"][0]["data"].clone()).unwrap();
    checkpoint.assert_rows(&values.chunks(19).map(Vec::from).collect::<Vec<_>>());

    let cases: [(&str, &[u8], &str); 4] = [
        ("bert", b"\x01\0\0\0\xff", "text 0 is not UTF-8"),
        ("bert", b"\x09\0\0\0a", "ends inside value 0"),
        ("bert", b"\0\0\0\0\0\0\0\0", "2 values do not fill the shape [1]"),
        ("double", b"\x01\0\0\0a", "takes no text"),
    ];
    for (model, bytes, cause) in cases {
        let input =
            json!({"name": "text", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": bytes.len()}});
        server.http.infer_binary(model, &json!({"inputs": [input]}), bytes).refuses(400, cause);
    }
}

#[test_needing(fixtures)]
fn the_routes_work_when_mounted() {
    let engine = Rig::cpu().start();
    let checkpoint = Checkpoint::named("bert");
    engine.load("own", ModelSpec::file(&checkpoint.folder)).wait().unwrap();
    let server = Server::builder(&engine).start().unwrap();
    let listener = TcpListener::bind(any_port()).unwrap();
    let http = HttpClient::new(listener.local_addr().unwrap());
    let app = move || App::new().service(server.actix_scope("/ml"));
    let host = HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run();
    let handle = host.handle();
    let running = RUNTIME.spawn(host);
    for path in ["/ml/embed", "/ml/", "/ml/models/own"] {
        checkpoint.assert_rows(&from_value::<Vec<_>>(post(&http, path, json!({"inputs": checkpoint.texts}))).unwrap());
    }
    RUNTIME.block_on(async { (handle.stop(false).await, running.await).1.unwrap().unwrap() });
}

#[test_needing(fixtures)]
fn bench_drives_each_text_route() {
    use vkserve::bench::{Remote, Scenario};
    let names = ["bert", "bert-reranker", "distilbert"];
    let server = serve(&names, |builder| builder);
    let scenario = names.iter().fold(Scenario::closed_loop(3), |scenario, &name| scenario.remote_model(name, 1.0));
    let scenario = scenario.text("3x2..20".parse().unwrap()).warm_up(Default::default());
    let remote = Remote::new(&format!("http://{}", server.handle.http_address().unwrap())).unwrap();
    let report = scenario.duration(std::time::Duration::from_millis(300)).run_remote(&remote, |_| ()).unwrap();
    assert!(report.models.iter().all(|model| model.wrong + model.failed == 0), "{report}");
    assert!(names.iter().all(|name| server.stats(name).rows >= 3));
}
