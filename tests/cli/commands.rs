//! `demo`, `devices` and `inspect`, and what all commands share.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use prost::Message;
use serde_json::{Value, json};
use test_macros::test_needing;
use vkserve::{AdapterKind, Tensor, Tier};

use crate::build::{F32, constant, graph, input, int, model, node, node_with, weight};
use crate::common;
use crate::mock_hub::{Fault, MockHub};
use crate::offline::{self, Listening};
use crate::shell::{Shell, demo_file, row};

#[test]
fn bad_usage_exits_with_2() {
    let shell = Shell::new();
    for line in [
        "",
        "train",
        "inspect",
        "devices --device cpu",
        "demo --device cuda",
        "demo --precision f64",
        "demo --tier fastest",
        "demo --pad x,1",
        "demo --no-cache --cache-dir cache",
        "demo --concurrency 0",
        "demo --duration soon",
        "inspect wine.onnx --shape x=1x-2",
        "run wine.onnx --input x.npy",
    ] {
        let (stdout, stderr) = shell.exits(2, line);
        assert!(stdout.is_empty() && stderr.contains("help"), "{line}: {stderr}");
    }
    assert_eq!(shell.succeeds("--version"), format!("vkserve {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_closed_pipe_is_no_failure_and_hides_none() {
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let shell = Shell::new();
    for (line, status) in [
        ("--help", 0),
        ("devices", 0),
        ("devices --json", 0),
        ("demo --device cpu --duration 0s -vv", 0),
        ("inspect wine.onnx --device cpu", 0),
        ("inspect missing.onnx --device cpu", 1),
    ] {
        assert_eq!(
            shell.command(line).stdout(closed()).stderr(closed()).status().unwrap().code(),
            Some(status),
            "{line}"
        );
    }
}

/// The demo itself fails if an answer is not PyTorch's.
#[track_caller]
fn check_demo(shell: &Shell, options: &str) -> String {
    let text = shell.succeeds(&format!("demo --duration 100ms --concurrency 4 {options}"));
    for name in ["digits", "wine", "biopsy"] {
        let manifest: Value = serde_json::from_slice(&fs::read(demo_file(&format!("{name}.json"))).unwrap()).unwrap();
        let samples = manifest["samples"].as_array().unwrap();
        let is_right = |sample: &&Value| {
            let reference: Vec<f64> = serde_json::from_value(sample["reference"].clone()).unwrap();
            reference.iter().all(|&other| other <= reference[sample["label"].as_u64().unwrap() as usize])
        };
        let row = row(&text, name);
        assert_eq!(row[1..4].join(" "), format!("{} of {}", samples.iter().filter(is_right).count(), samples.len()));
        assert!(row[4].replace(',', "").parse::<u64>().unwrap() >= 4, "every thread calls every model:\n{text}");
    }
    let count = |word: &str| word.trim_end_matches(',').replace(',', "").parse::<u64>().unwrap();
    let swap = row(&text, "Of");
    let eviction = row(&text, "After");
    assert!(count(swap[3]) > 0 && count(swap[9]) > 0, "each version answers:\n{text}");
    assert!(count(eviction[1]) > 0 && count(eviction[4]) > 0, "models are evicted and paged in:\n{text}");
    text
}

#[test]
fn without_a_driver_the_demo_runs_on_the_cpu_and_says_why() {
    let text = check_demo(&Shell::new().without_drivers(), "");
    assert_eq!(text.matches("cpu, f32").count(), 3, "{text}");
    assert_eq!(text.matches("Vulkan: ").count(), 1, "{text}");
}

#[test]
fn the_demo_ends_with_a_command_that_serves_a_model_of_the_hub() {
    let shell = Shell::new();
    let text = shell.succeeds("demo --device cpu --duration 0s");
    let cache = shell.path("hub");
    offline::put(&cache, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", fs::read(demo_file("wine.onnx")).unwrap());
    let line = format!("exec {} --device cpu --http 127.0.0.1:0 --grpc off", text.lines().last().unwrap());
    let server = Listening::start(Command::new("sh").args(["-c", &line]).env_remove("VKSERVE_TOKEN"), &cache);
    let ask = |_| (std::thread::sleep(Duration::from_millis(50)), server.get("/v2/models/minilm")).1;
    let (_, metadata) = (0..1200).map(ask).find(|answer| answer.0 == 200).expect("the model loads");
    assert!(metadata.contains("probabilities"), "{metadata}");
}

#[test_needing(vulkan)]
fn the_demo_runs_on_the_portable_tier() {
    check_demo_on(Tier::Portable, "f32");
}

#[test_needing(vulkan, matrix)]
fn the_demo_runs_on_the_matrix_tier() {
    check_demo_on(Tier::Matrix, "f16");
}

#[test_needing(vulkan, hopper)]
fn the_demo_runs_on_the_hopper_tier() {
    check_demo_on(Tier::Hopper, "f32");
}

fn check_demo_on(tier: Tier, precision: &str) {
    let adapter = common::adapter();
    let text = check_demo(&Shell::new(), &format!("--device {} --tier {tier} --precision {precision}", adapter.uuid));
    let placement = format!("vulkan:{} ({}), {tier} tier, {precision}", adapter.index, adapter.name);
    assert_eq!(text.matches(&placement).count(), 3, "{text}");
}

#[test]
fn a_device_that_is_demanded_and_missing_is_an_error() {
    Shell::new().without_drivers().fails("demo --device gpu", "Vulkan");
    Shell::new().fails("inspect wine.onnx --device vulkan:99", "vulkan:99");
}

#[test]
fn without_a_driver_devices_lists_the_cpu_and_the_reason() {
    let shell = Shell::new().without_drivers();
    let listing = shell.json("devices --json");
    assert_eq!(listing["version"], 1);
    let [cpu] = &listing["devices"].as_array().unwrap()[..] else { panic!("{listing}") };
    assert_eq!((&cpu["id"], &cpu["default"]), (&json!("cpu"), &json!(true)));
    let text = shell.succeeds("devices");
    assert!(text.contains(listing["vulkan_error"].as_str().unwrap()) && text.contains("used by default"), "{text}");
}

#[test_needing(vulkan)]
fn devices_gives_an_adapter_its_tier_and_says_if_it_is_passed_over() {
    let adapter = common::adapter();
    let shell = Shell::new();
    let tier = adapter.tier.unwrap().to_string();
    let listed = &shell.json("devices --json")["devices"][adapter.index];
    assert_eq!((&listed["uuid"], &listed["tier"]), (&json!(adapter.uuid), &json!(tier)));
    let software = adapter.kind == AdapterKind::Software;
    assert_eq!((&listed["default"], listed["reason"].is_string()), (&json!(!software), software));
    let text = shell.succeeds("devices");
    assert!(text.contains(&adapter.name) && text.contains(&format!("{tier} tier")), "{text}");
}

#[test]
fn inspect_describes_a_model_and_a_trial_run() {
    let shell = Shell::new();
    let report = shell.json("inspect digits.onnx --device cpu --shape x=5x1x8x8 --json");
    let x = json!({ "name": "x", "dtype": "f32", "shape": ["N", 1, 8, 8], "trial_shape": [5, 1, 8, 8] });
    assert_eq!((&report["name"], &report["device"], &report["inputs"]), (&json!("digits"), &json!("cpu"), &json!([x])));
    assert_eq!(report["outputs"][0]["trial_shape"], json!([5, 10]));
    assert_eq!(report["version"], 1);
    assert_eq!(report["operators"]["Conv"], 6);
    // The two 32-channel convolutions of the second block alone.
    assert!(report["weight_bytes"].as_u64().unwrap() > 2 * 32 * 32 * 9 * 4);

    let text = shell.succeeds("inspect digits.onnx --device cpu");
    assert_eq!(row(&text, "input"), ["input", "x", "f32[N,1,8,8]", "[1,1,8,8]"]);
    assert_eq!(row(&text, "Conv"), ["Conv", "6"]);
    assert!(report["batchable"] == true && text.contains("Its requests are batched"), "{text}");
}

#[test]
fn inspect_shows_what_quantising_the_weights_saves_and_costs() {
    let shell = Shell::new();
    let matrix = Tensor::new([256, 256], (0..1 << 16).map(|at| (at as f32 * 0.37).sin()).collect()).unwrap();
    let mut layer = graph(vec![input("x", F32, &[-1, 256])], vec![node("y = MatMul x w")], "y");
    layer.initializer.push(weight("w", &matrix));
    fs::write(shell.path("layer.onnx"), model(18, layer).encode_to_vec()).unwrap();
    assert!(shell.json("inspect layer.onnx --device cpu --json")["quantization"].is_null());
    for (format, share, errors) in [("int8", 3, 1e-4..5e-2), ("int4", 6, 5e-2..0.8)] {
        let report = shell.json(&format!("inspect layer.onnx --device cpu --weights {format} --json"));
        let effect = &report["quantization"];
        assert!(report["weight_bytes"].as_u64().unwrap() * share < matrix.as_bytes().len() as u64, "{report}");
        assert!(effect["unquantized_weight_bytes"].as_u64().unwrap() >= matrix.as_bytes().len() as u64, "{report}");
        assert!(errors.contains(&effect["error"].as_f64().unwrap()), "{report}");
    }
    assert!(shell.succeeds("inspect layer.onnx --device cpu --weights int8").contains("Quantising its weights saves"));
}

#[test]
fn inspect_names_the_node_that_prevents_batching() {
    let shell = Shell::new();
    let mixer = node_with("mixer = Softmax x", [int("axis", 0)]);
    let onnx = model(18, graph(vec![input("x", F32, &[-1, 4])], vec![mixer], "mixer"));
    fs::write(shell.path("rows.onnx"), onnx.encode_to_vec()).unwrap();
    let report = shell.json("inspect rows.onnx --device cpu --json");
    let reason = report["unbatchable"].as_str().unwrap();
    assert!(report["batchable"] == false && reason.contains("mixer"), "{report}");
    assert!(shell.succeeds("inspect rows.onnx --device cpu").contains(&format!("are not batched: {reason}")));
}

#[test]
fn a_profile_needs_a_gpu() {
    Shell::new().fails("inspect biopsy.onnx --device cpu --profile", "runs on the CPU");
}

#[test_needing(vulkan)]
fn a_profile_times_each_kernel() {
    let shell = Shell::new();
    let adapter = common::adapter();
    let report = shell.json(&format!("inspect biopsy.onnx --device {} --profile --json", adapter.uuid));
    let kernels = report["kernels"].as_array().unwrap();
    assert_eq!(report["dispatches"], kernels.len());
    assert!(kernels.iter().any(|kernel| kernel["flops"] != 0 && kernel["microseconds"] != 0.0), "{report}");
}

#[test]
fn model_flags_reach_the_model() {
    let shell = Shell::new();
    assert_eq!(shell.json("inspect wine.onnx --device cpu --max-batch 3 --json")["max_batch"], 3);
    let report = shell.json("inspect digits.onnx --device cpu --picture x={letterbox=0} --shape x=1x5x7x1 --json");
    assert_eq!((&report["inputs"][0]["dtype"], &report["trial_error"]), (&json!("u8"), &json!(null)));
    shell.fails("inspect wine.onnx --device cpu --warm-up-shapes z=1x13", "no input \"z\"");
}

#[test]
fn a_bad_shape_is_named() {
    let shell = Shell::new();
    let fails = |shapes, cause| shell.fails(&format!("inspect wine.onnx --device cpu --shape {shapes}"), cause);
    Shell::new().without_drivers().fails("inspect wine.onnx --shape x=13", "has shape [13]");
    fails("y=1x13", "the model's inputs are [\"x\"]");
    fails("x=1x12", "has shape [1,12]; the model expects [N,13]");
    fails("x=1x13 --shape x=2x13", "twice");
    fails("x=1000000000000x13", "over 2.00 GiB");
    fails("x=18446744073709551615x13", "over 2.00 GiB");
}

#[test]
fn a_bad_model_is_named() {
    let shell = Shell::new();
    fs::write(shell.path("cut.onnx"), &fs::read(shell.path("wine.onnx")).unwrap()[..9000]).unwrap();
    shell.fails("inspect missing.onnx --device cpu", "missing.onnx");
    shell.fails("inspect cut.onnx --device cpu", "cut.onnx");
    shell.fails("inspect . --device cpu", "wine.onnx");
}

fn hub_with_wine() -> MockHub {
    MockHub::new(&[("onnx/model.onnx", &fs::read(demo_file("wine.onnx")).unwrap())])
}

const INSPECT_HUB: &str = "inspect hf:owner/repo --device cpu";

#[test]
fn a_hub_model_is_downloaded_with_the_saved_token_and_then_works_offline() {
    let mock = hub_with_wine();
    let shell = Shell::new().with("HF_ENDPOINT", mock.url() + "/").with("HF_HOME", "home");
    mock.state().token = Some("saved");
    shell.fails(INSPECT_HUB, "set HF_TOKEN");
    fs::create_dir(shell.path("home")).unwrap();
    fs::write(shell.path("home/token"), "saved\n").unwrap();
    let (report, remarks) = shell.exits(0, INSPECT_HUB);
    assert!(report.contains("f32[N,13]") && remarks.starts_with("downloading onnx/model.onnx"), "{report}{remarks}");
    assert!(shell.path("home/hub/models--owner--repo/refs/main").exists());

    let shell = shell.with("HF_TOKEN", "another");
    shell.fails(INSPECT_HUB, "the token gives access");
    mock.state().fault = Some(Fault::HangUp);
    assert!(shell.exits(0, INSPECT_HUB).1.contains("using the cached copy of owner/repo"));

    mock.state().requests.clear();
    let shell = shell.with("HF_HUB_OFFLINE", "1");
    assert_eq!(shell.exits(0, INSPECT_HUB), (report, String::new()));
    let shell = shell.with("HF_HUB_CACHE", "elsewhere");
    shell.fails(INSPECT_HUB, "not in the cache");
    assert!(mock.state().requests.is_empty());
    shell.with("HF_HUB_DOWNLOAD_TIMEOUT", "soon").fails(INSPECT_HUB, "a whole number of seconds");
}

#[test]
fn processes_that_want_the_same_model_download_it_once() {
    let mock = hub_with_wine();
    let shell = Shell::new().with("HF_ENDPOINT", mock.url());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(shell.succeeds(INSPECT_HUB).contains("f32[N,13]")));
        }
    });
    assert_eq!(mock.downloads(), 1);
    assert_eq!(fs::read_dir(shell.path("cache/huggingface/hub/models--owner--repo/blobs")).unwrap().count(), 1);
}

#[test_needing(vulkan)]
fn nodes_on_the_cpu_are_one_line_for_people_and_a_list_in_json() {
    let shell = Shell::new();
    let mut nodes = vec![constant("k", &vkserve::Tensor::vector(vec![4_i64])), node("v0 = Neg x")];
    nodes.extend((1..=30).map(|at| node(&format!("v{at} i{at} = TopK v{} k", at - 1))));
    let network = model(18, graph(vec![input("x", F32, &[2, 4])], nodes, "v30"));
    fs::write(shell.path("sorts.onnx"), network.encode_to_vec()).unwrap();

    let inspect = format!("inspect sorts.onnx --device {}", common::adapter().uuid);
    let (report, log) = shell.exits(0, &format!("{inspect} -v"));
    for text in [report, log] {
        let lines = Vec::from_iter(text.lines().filter(|line| line.contains("on the CPU")));
        assert_eq!(lines.len(), 1, "{text}");
        assert!(lines[0].contains("30 nodes run on the CPU: 30 TopK (it has no GPU kernel)"), "{text}");
    }
    assert_eq!(shell.json(&format!("{inspect} --json"))["fallbacks"].as_array().unwrap().len(), 30);
}
