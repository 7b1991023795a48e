//! A model's TOML file, and Triton's `config.pbtxt`.

use std::time::Duration;

use serde_json::{Value, json};
use vkserve::Tensor;

use crate::build::F32;
use crate::inference::binary_request;
use crate::rig::eventually;
use crate::test_server::{TestRepository, TestServer, identity, scaler};

fn warnings(server: &TestServer) -> Value {
    server.http.get("/status").json()["models"][0]["fallbacks"].take()
}

#[test]
fn toml_sets_the_options_and_overrides_tritons() {
    let toml = "\u{feff}version = 1\r\nfile = 'b.onnx'\r\nmodel_version = 1\r\nmax_batch = 4\r\noutputs = ['y']\r\nlazy = true";
    let server = TestRepository::new()
        .with("m/1/a.onnx", scaler(2.0))
        .with("m/1/b.onnx", scaler(3.0))
        .with("m/2/b.onnx", scaler(4.0))
        .with("m/config.pbtxt", "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 70 }")
        .with("m/config.toml", toml)
        .serve();
    assert_eq!((server.stats("m").residency, server.stats("m").max_batch), (vkserve::Residency::Registered, 4));
    assert_eq!(server.http.factor("m"), 3.0);
    let config = server.http.get("/v2/models/m/config").json();
    assert_eq!(
        json!([config["max_batch_size"], config["dynamic_batching"]]),
        json!([4, {"max_queue_delay_microseconds": 70}])
    );
    assert_eq!(config["output"].as_array().unwrap().len(), 1);
}

#[test]
fn toml_gives_a_model_pictures_and_pooling() {
    let server = TestRepository::new()
        .with("eye.onnx", identity(F32, &[-1, 3, 1, 1]))
        .with("eye.toml", "version = 1\n[picture.x]\nswap_red_and_blue = true\nmean = [1]\nscale = [0.5]")
        .with("pool.onnx", identity(F32, &[-1, -1, 2]))
        .with("pool.toml", "version = 1\n[pool.y]\nnormalize = false")
        .serve();
    let run = |model, x: Tensor| crate::grpc::first_output(server.grpc.infer(crate::grpc::request(model, &x)).unwrap());
    assert_eq!(
        run("eye", Tensor::new([1, 1, 1, 3], vec![1_u8, 3, 5]).unwrap()).as_slice(),
        Ok(&[2.0_f32, 1.0, 0.0][..])
    );
    assert_eq!(
        run("pool", Tensor::new([1, 2, 2], vec![0.0_f32, 4.0, 9.0, 9.0]).unwrap()).as_slice(),
        Ok(&[0.0_f32, 4.0][..])
    );
}

#[test]
fn toml_gives_a_picture_its_filter_and_its_crop() {
    let options = [
        ("plain", ""),
        ("filtered", "filter = 'pillow_bilinear'"),
        ("cropped", "center_crop = 1"),
        ("rounded", "center_crop = 1\ncrop_rounding = 'torchvision'"),
    ];
    let folder = TestRepository::new();
    for (name, keys) in options {
        folder.write(&format!("{name}.onnx"), identity(F32, &[-1, 1, 1, 1]));
        folder.write(&format!("{name}.toml"), format!("version = 1\n[picture.x]\n{keys}"));
    }
    let server = folder.serve();
    let x = Tensor::new([1, 1, 4, 1], vec![0_u8, 48, 96, 0]).unwrap();
    let run = |model| crate::grpc::first_output(server.grpc.infer(crate::grpc::request(model, &x)).unwrap());
    // Pillow's triangle gives the four pixels the weights 5, 7, 7 and 5. The crop's margin is 1.5 pixels.
    assert_eq!(options.map(|(model, _)| run(model).as_slice::<f32>().unwrap()[0].round()), [72.0, 42.0, 48.0, 96.0]);
}

#[test]
fn tritons_settings_are_followed_or_warned_of() {
    let pbtxt = r#"# As people write them.
        name: "m" platform: "onnxruntime_onnx"; max_batch_size : 8
        default_model_filename: 'net' ".bin"
        version_policy: { specific: { versions: [ 3 ] } }
        input [ { name: "x", data_type: TYPE_FP32, dims: [ 2 ], allow_ragged_batch: false } ]
        output < name: "y" dims: 2 label_filename: "\303\251.txt" >
        instance_group [ { count: 2 kind: KIND_CPU } ]
        dynamic_batching { preferred_batch_size: [ 4, 8 ] priority_levels: 3 default_queue_policy { max_queue_size: 5 } }
        model_warmup { batch_size: 2 inputs { key: "x" value: { dims: 2 zero_data: true } } }
        parameters { key: "a" value { string_value: "} \" #" } } response_cache { enable: true }"#;
    let folder = TestRepository::new().with("m/3/net.bin", scaler(3.0)).with("m/4/net.bin", scaler(4.0));
    let server = folder.with("m/é.txt", "first\nsecond").with("m/config.pbtxt", pbtxt).serve();
    assert_eq!((server.http.factor("m/versions/3"), server.stats("m").max_batch), (3.0, 8));
    let lacking = ["dynamic_batching.preferred_batch_size", "instance_group.count", "parameters", "response_cache"];
    assert_eq!(warnings(&server), json!(lacking.map(|key| format!("Triton's `{key}` has no effect here"))));

    let mut request = crate::http::pair([0.0, 1.0]);
    request["outputs"] = json!([{"name": "y", "parameters": {"classification": 1}}]);
    assert_eq!(server.http.infer("m", &request).json()["outputs"][0]["data"], json!(["3:1:second"]));
}

#[test]
fn clients_see_the_shapes_of_tritons_reshape() {
    let pbtxt = r#"max_batch_size: 0
        input { name: "x" dims: [2, -1] reshape { shape: [1, 2, -1] } }
        output { name: "y" dims: [-1, 2] reshape { shape: [1, 2, -1] } }"#;
    let server =
        TestRepository::new().with("m/1/model.onnx", identity(F32, &[1, 2, -1])).with("m/config.pbtxt", pbtxt).serve();
    assert_eq!(server.http.get("/v2/models/m").json()["inputs"][0]["shape"], json!([2, -1]));
    let send = |shape: &[usize]| {
        let x = Tensor::new(shape, vec![0.0_f32; 6]).unwrap();
        server.http.infer_binary("m", &binary_request(&x), x.as_bytes())
    };
    assert_eq!(send(&[2, 3]).binary().0["outputs"][0]["shape"], json!([3, 2]));
    send(&[1, 2, 3]).refuses(400, "the configuration expects [2, -1]");
}

#[test]
fn a_load_may_bring_its_configuration_but_no_files() {
    let server = TestRepository::with_double().with("m/1/model.onnx", scaler(2.0)).serve();
    let load = |parameters: Value| {
        server.http.post("/v2/repository/models/m/load", json!({"parameters": parameters}).to_string())
    };
    let config = |config: Value| load(json!({"config": config.to_string()}));
    config(json!({"max_batch_size": "3", "model_warmup": [{"inputs": {"x": {"dims": [2]}}}]})).json();
    assert_eq!(server.stats("m").max_batch, 3);
    config(json!({"default_model_filename": "../../double.onnx"})).refuses(400, "outside the model's folder");
    config(json!({"output": [{"name": "y", "label_filename": server.folder.path("double.onnx")}]}))
        .refuses(400, "outside");
    load(json!({"config": "{"})).refuses(400, "no JSON object");
    load(json!({"file:1/model.onnx": "AAAA"})).refuses(400, "files must be in the repository");
    load(json!({})).json();
    assert_eq!(server.stats("m").max_batch, 32);
}

#[test]
fn a_client_cannot_name_the_files_beside_a_loose_model() {
    let server = TestRepository::with_double().with("private/key", "secret").serve();
    let load = |config: Value| {
        let body = json!({"parameters": {"config": config.to_string()}});
        server.http.post("/v2/repository/models/double/load", body.to_string())
    };
    load(json!({"output": [{"name": "y", "label_filename": "private/key"}]})).refuses(400, "a folder of its own");
    load(json!({"default_model_filename": "private/key"})).refuses(400, "a folder of its own");
    load(json!({"max_batch_size": 3})).json();
    assert_eq!(server.stats("double").max_batch, 3);
}

#[test]
fn a_configuration_that_was_refused_is_not_kept_for_the_next_swap() {
    let server = TestRepository::with_double().serve_with(|builder| builder.watch(Duration::from_millis(20)));
    let body = json!({"parameters": {"config": r#"{"max_batch_size": -1}"#}});
    server.http.post("/v2/repository/models/double/load", body.to_string()).refuses(400, "max_batch_size");
    server.folder.write("double.onnx", scaler(3.0));
    eventually("it is swapped", || server.http.factor("double") == 3.0);
}

#[cfg(unix)]
#[test]
fn a_pipe_or_a_huge_file_for_a_configuration_stops_no_other_model() {
    let folder = TestRepository::with_double().with("a.onnx", scaler(1.0)).with("b.onnx", scaler(1.0));
    assert!(std::process::Command::new("mkfifo").arg(folder.path("a.toml")).status().unwrap().success());
    std::fs::File::create(folder.path("b.toml")).unwrap().set_len(17 << 20).unwrap();
    let server = folder.serve();
    server.http.control("a", "load").refuses(400, "a.toml is not a plain file");
    server.http.control("b", "load").refuses(400, "b.toml has over");
    assert_eq!(server.http.factor("double"), 2.0);
}

#[test]
fn a_wrong_configuration_is_refused_with_its_file_and_its_cause() {
    let server = TestRepository::new().with("m/model.onnx", scaler(2.0)).serve();
    let deep = "a {".repeat(100_000);
    for (file, text, cause) in [
        ("config.toml", "max_batch = 4", "config.toml: a configuration must begin with `version = 1`"),
        ("config.toml", "version = 2\nnew = 1", "has version 2"),
        ("config.toml", "version = 1\nmax_bacth = 4", "line 2: unknown field `max_bacth`"),
        ("config.toml", "version = 1\nbatch_delay = 4", "line 2: write a time in quotes"),
        ("config.toml", "version = 1\nmax_batch = 0", "at least 1 row"),
        ("config.toml", "version = 1\nlabels = 'none.txt'", "none.txt"),
        ("config.toml", "version = 1\nlabels.Y = 'config.toml'", "labels: the model has no output \"Y\""),
        ("config.toml", "version = 1\nmax_batch = 1\npad.z = { axis = 1, fill = 0 }", "no input \"z\""),
        ("config.toml", "version = 1\nwarm_up = [{ z = [1] }]", "no input \"z\""),
        ("config.toml", "version = 1\npicture.x.filter = 'lanczos'", "line 2: \"lanczos\" is not opencv_bilinear or"),
        ("config.toml", "version\u{a0}= 1", "no-break"),
        ("config.toml", "version = 1\ndevice = “cpu”", "curly quotes"),
        ("config.toml", "```toml\nversion = 1\n```", "Markdown fence"),
        ("config.toml", "version = 1\nlabels = 3", "write a file's name"),
        ("config.toml", "version = 1\nmodel_version = 7", "as version 7"),
        ("config.toml", "v\0e\0r\0", "save it as UTF-8"),
        ("config.pbtxt", "\ninput [ { name: \"x\" ]", "config.pbtxt: line 2: expected a field's name"),
        ("config.pbtxt", "input {", "a `}` is missing"),
        ("config.pbtxt", "name: \"m", "a string has no end"),
        ("config.pbtxt", "max_batch_size: -1", "`max_batch_size` cannot be \"-1\""),
        ("config.pbtxt", "input: 3", "`input` takes fields in braces"),
        ("config.pbtxt", &deep, "nested more than 32 deep"),
    ] {
        server.folder.write(&format!("m/{file}"), text);
        server.http.control("m", "load").refuses(400, cause);
        std::fs::remove_file(server.folder.path("m").join(file)).unwrap();
    }
    assert_eq!(server.http.factor("m"), 2.0);
}

#[test]
fn max_batch_size_is_0_unless_the_client_shapes_have_a_batch_axis() {
    let server = TestRepository::new().with("m/model.onnx", scaler(2.0)).serve();
    for (input, size, dims) in
        [("dims: [-1, 2]", 32, json!([2])), ("dims: [1, 2]", 0, json!([1, 2])), ("dims: 2", 32, json!([2]))]
    {
        server.folder.write("m/config.pbtxt", format!("input {{ name: 'x' {input} }}"));
        server.http.control("m", "load").json();
        let config = server.http.get("/v2/models/m/config").json();
        assert_eq!(json!([config["max_batch_size"], config["input"][0]["dims"]]), json!([size, dims]));
    }
}

#[test]
fn a_mutated_configuration_never_causes_a_server_error() {
    let server = TestRepository::new().with("m/model.onnx", scaler(2.0)).serve();
    let mut random = fastrand::Rng::with_seed(3);
    let pbtxt = r#"max_batch_size: 8 input [{ name: "\170" dims: [-1] reshape { shape: [2] } }] # é
        output { name: 'y' dims: 2 } dynamic_batching { default_queue_policy { max_queue_size: 1 } }"#;
    for _ in 0..300 {
        server.folder.write("m/config.pbtxt", crate::bad_input::mutate(&mut random, pbtxt.as_bytes()));
        let replies = [server.http.control("m", "load"), server.http.infer("m", &crate::http::pair([0.0; 2]))];
        assert!(replies.iter().all(|reply| [200, 400].contains(&reply.status)), "{replies:?}");
        server.http.get("/v2/models/m/config").json();
    }
}
