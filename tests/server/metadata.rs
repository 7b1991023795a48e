//! Metadata, configuration, statistics, metrics and the status page.

use serde_json::json;

use crate::build::I64;
use crate::grpc::{ConfigResponse, HealthFlag, ModelMetadata, ServerMetadata, StatisticsResponse, about, request};
use crate::http::pair;
use crate::test_server::{TestRepository, identity, row, scaler};

#[test]
fn both_protocols_describe_a_model_alike() {
    let server = TestRepository::with_double().with("fixed.onnx", identity(I64, &[3, -1])).serve();
    let tensor = |name| json!({"name": name, "datatype": "FP32", "shape": [-1, 2]});
    let inputs = [tensor("x")];
    let outputs = [tensor("y"), tensor("minus")];
    let metadata =
        json!({"name": "double", "versions": ["1"], "platform": "vkserve", "inputs": inputs, "outputs": outputs});
    assert_eq!(server.http.get("/v2/models/double").json(), metadata);
    assert_eq!(json!(server.grpc.call::<ModelMetadata>("ModelMetadata", about("double")).unwrap()), metadata);

    for (model, size, data_type, dims) in
        [("double", 32, "TYPE_FP32", json!([2])), ("fixed", 0, "TYPE_INT64", json!([3, -1]))]
    {
        let config = server.http.get(&format!("/v2/models/{model}/versions/1/config")).json();
        assert_eq!((&config["max_batch_size"], &config["output"][0]["dims"]), (&json!(size), &dims));
        assert_eq!(config["input"], json!([{"name": "x", "data_type": data_type, "dims": dims}]));
        assert_eq!(json!(server.grpc.call::<ConfigResponse>("ModelConfig", about(model)).unwrap().config), config);
    }
    let metadata = server.http.get("/v2").json();
    assert_eq!(json!(server.grpc.call::<ServerMetadata>("ServerMetadata", ()).unwrap()), metadata);
    assert!(metadata["extensions"].as_array().unwrap().contains(&json!("statistics")));
    assert_eq!(server.http.get("/v2/models").json(), json!({"models": ["double", "fixed"]}));

    assert_eq!(server.http.get("/v2/health/live").json(), json!({"live": true}));
    assert_eq!(server.http.get("/v2/health/ready").json(), json!({"ready": true}));
    assert_eq!(server.http.get("/v2/models/double/ready").json(), json!({"name": "double", "ready": true}));
    server.http.get("/v2/models/double/versions/2/ready").refuses(404, "serves version 1");
    let is_ready = |model| server.grpc.call::<HealthFlag>("ModelReady", about(model)).unwrap().value;
    assert_eq!((is_ready("double"), is_ready("none")), (true, false));
}

#[test]
fn statistics_and_metrics_count_what_happened() {
    let server = TestRepository::with_double().serve_with(|builder| builder.triton_metrics(true));
    server.http.infer("double", &pair([1.0, 2.0])).json();
    server.grpc.infer(request("double", &vkserve::Tensor::new([3, 2], vec![0.0_f32; 6]).unwrap())).unwrap();
    // The server refuses one, and the engine the other.
    server.http.post("/v2/models/double/infer", "{").refuses(400, "JSON");
    server.grpc.infer(request("double", &row([1.0, 2.0]).reshape([2]).unwrap())).unwrap_err();

    let statistics = server.http.get("/v2/models/double/stats").json();
    let model = &statistics["model_stats"][0];
    let phases = &statistics["model_stats"][0]["inference_stats"];
    assert_eq!(json!([model["inference_count"], model["execution_count"]]), json!([4, 2]));
    for phase in ["success", "fail", "queue", "compute_input", "compute_infer", "compute_output"] {
        assert_eq!(phases[phase]["count"], 2, "{phase}");
    }
    assert_eq!([&phases["cache_hit"], &phases["cache_miss"]], [&json!({"count": 0, "ns": 0}); 2]);
    assert!(phases["success"]["ns"].as_u64() > phases["compute_infer"]["ns"].as_u64());
    assert_eq!(server.http.get("/v2/models/stats").json(), statistics);
    assert_eq!(json!(server.grpc.call::<StatisticsResponse>("ModelStatistics", about("")).unwrap()), statistics);

    for (series, value) in [
        ("vkserve_ready", 1.0),
        (r#"vkserve_requests_total{model="double",outcome="succeeded"}"#, 2.0),
        (r#"vkserve_requests_total{model="double",outcome="invalid"}"#, 2.0),
        (r#"vkserve_requests_total{model="double",outcome="expired"}"#, 0.0),
        (r#"vkserve_request_seconds_bucket{model="double",le="+Inf"}"#, 2.0),
        (r#"vkserve_batch_rows_sum{model="double"}"#, 4.0),
        (r#"vkserve_batch_rows_count{model="double"}"#, 2.0),
        (r#"vkserve_batch_rows_bucket{model="double",le="2"}"#, 1.0),
        (r#"vkserve_batch_rows_bucket{model="double",le="4"}"#, 2.0),
        (r#"vkserve_queue_seconds_bucket{model="double",le="+Inf"}"#, 2.0),
        (r#"vkserve_run_seconds_bucket{model="double",le="+Inf"}"#, 2.0),
        (r#"vkserve_responses_total{protocol="http",status="400"}"#, 1.0),
        (r#"vkserve_responses_total{protocol="grpc",status="400"}"#, 1.0),
        (r#"vkserve_connections{protocol="grpc"}"#, 1.0),
        (r#"vkserve_device_ready{device="cpu"}"#, 1.0),
        (r#"nv_inference_count{model="double",version="1"}"#, 4.0),
    ] {
        assert_eq!(server.http.metric(series), Some(value), "{series}");
    }
    assert_eq!(server.http.get("/status").json()["models"][0]["requests"]["invalid"], 2);
    server.http.control("double", "unload").json();
    assert!(!server.http.get("/metrics").text().contains("double"));
}

#[test]
fn the_manual_lists_every_series() {
    let server = TestRepository::with_double().serve_with(|it| it.triton_metrics(true));
    let manual = include_str!("../../docs/serving.md");
    let text = server.http.get("/metrics").text();
    let names = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(Vec::from_iter(names.filter(|name| !manual.contains(&format!("`{name}`")))), [""; 0]);
}

#[test]
fn the_manual_lists_every_key_of_a_models_toml_file() {
    let server = TestRepository::with_double().with("double.toml", "version = 1\nunknown = 1").serve();
    let status = server.http.get("/status").json();
    let error = status["models"][0]["reason"].as_str().unwrap();
    let keys: Vec<_> = error.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2).collect();
    let manual = include_str!("../../docs/serving.md");
    let is_listed = |key: &&str| manual.contains(&format!("`{key}`")) || manual.contains(&format!("`{key}."));
    assert!(keys.len() > 20 && keys.iter().all(is_listed), "{keys:?}");
}

#[test]
fn a_model_may_be_called_stats() {
    let server = TestRepository::new().with("stats.onnx", scaler(2.0)).serve();
    assert_eq!(server.http.get("/v2/models/stats").json()["name"], "stats");
    assert_eq!(server.http.get("/v2/models/stats/stats").json()["model_stats"][0]["name"], "stats");
}

#[test]
fn the_page_may_run_nothing_but_its_own_script() {
    let server = TestRepository::with_double().serve();
    let nonce = || {
        let reply = server.http.get("/");
        let policy = reply.header("Content-Security-Policy").unwrap();
        let nonce = policy.strip_prefix("default-src 'none'; script-src 'nonce-").unwrap().split('\'').next().unwrap();
        assert!(reply.text().contains(&format!("<script nonce=\"{nonce}\">")) && !policy.contains("unsafe"));
        nonce.to_owned()
    };
    assert_ne!(nonce(), nonce());
}
