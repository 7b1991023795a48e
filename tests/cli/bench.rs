//! `vkserve bench`, from flags and from scenario files. No test depends on how fast anything is.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use test_macros::test_needing;
use vkserve::bench::Scenario;

use crate::common;
use crate::shell::{Shell, row};

const BRIEFLY: &str = "--device cpu --warm-up 0s --duration 300ms";

const WINE: &str = r#"version = 1
[[model]]
name = "wine"
path = "wine.onnx"
[[phase]]
[[phase.traffic]]
models = ["wine"]
rate = 100
"#;

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn run_scenario(shell: &Shell, text: &str) -> Value {
    fs::write(shell.path("scenario.toml"), text).unwrap();
    shell.json(&format!("bench --scenario scenario.toml {BRIEFLY} --json -"))
}

#[test]
fn a_closed_loop_gives_a_table_json_and_a_page() {
    let shell = Shell::new();
    fs::copy(shell.path("biopsy.onnx"), shell.path("a&b.onnx")).unwrap();
    let text = shell.succeeds(&format!("bench a&b.onnx --concurrency 40 {BRIEFLY} --json out.json --html out.html"));
    assert_eq!(row(&text, "a&b  ")[1..3], ["40", "callers"]);

    let report: Value = serde_json::from_slice(&fs::read(shell.path("out.json")).unwrap()).unwrap();
    let [model] = &report["models"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&model["name"], &model["answered"], &model["wrong"]), (&json!("a&b"), &model["sent"], &json!(0)));
    assert!(number(&model["throughput"]) > 0.0 && count(&model["checked"]) > 0, "{model}");
    assert!(number(&model["p50_ms"]) <= number(&model["p99_ms"]), "{model}");

    let page = fs::read_to_string(shell.path("out.html")).unwrap();
    assert!(page.contains("a&amp;b") && !page.contains("a&b") && page.contains("<polyline"));
    assert!(["<script", "<link", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)));
}

#[test]
fn an_open_loop_follows_the_weights_and_a_shape_goes_where_it_fits() {
    let line = "bench biopsy.onnx wine.onnx biopsy.onnx --rate 1000 --weights 8,1,1 --shape x=2x13 --json -";
    let report = Shell::new().json(&format!("{line} {BRIEFLY}"));
    let [first, wine, second] = &report["models"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&first["name"], &wine["name"], &second["name"]], ["biopsy", "wine", "biopsy-2"]);
    assert!(count(&first["sent"]) > 4 * count(&wine["sent"]).max(count(&second["sent"])), "{report}");
    let shapes = [0, 1].map(|model| report["hosted"][model]["shapes"]["x"].clone());
    assert_eq!(shapes, [json!([1, 30]), json!([2, 13])]);
}

#[test]
fn a_sweep_tries_lower_rates_until_its_steps_are_used_up() {
    let text = WINE.replace("[[phase]]", "[[phase]]\nsweep = { steps = 2 }") + "target = \"1us\"";
    let sweep = &run_scenario(&Shell::new(), &text)["phases"][0]["sweep"];
    assert_eq!([&sweep["steps"][0]["rate"], &sweep["steps"][1]["rate"]], [100.0, 50.0]);
    assert!(sweep["highest_rate"].is_null() && sweep["steps"][2].is_null(), "{sweep}");

    let sweep = &run_scenario(&Shell::new(), &text.replace("1us", "1h"))["phases"][0]["sweep"];
    assert_eq!(sweep["highest_rate"], 200.0);
}

#[test]
fn copies_under_a_budget_are_paged_in_and_each_gives_its_own_answers() {
    let report = run_scenario(
        &Shell::new(),
        r#"version = 1
        engine = { memory_budget = "800KB" }
        model = [{ name = "digits", path = "digits.onnx", copies = 16, pool = 2 }]
        phase = [{ traffic = [{ models = ["digits"], zipf = 0.5, rate = 50 }] }]"#,
    );
    let model = &report["models"][0];
    let device = &report["phases"][0]["devices"][0];
    assert!(count(&model["page_ins"]) > 0 && count(&model["parked"]["count"]) > 0, "{model}");
    assert_eq!((&model["checked"], &model["wrong"]), (&model["sent"], &json!(0)));
    assert!(!report["warnings"].to_string().contains("alike"), "{}", report["warnings"]);
    assert!(device["budget_bytes"] == 800_000 && count(&device["peak_reserved_bytes"]) <= 800_000, "{device}");
}

#[test]
fn flags_override_the_engine_and_model_options_of_a_scenario() {
    let shell = Shell::new();
    let text = WINE.replace("version = 1", "version = 1\nengine = { device = 'vulkan:99', start_timeout = '1m' }");
    fs::write(shell.path("scenario.toml"), text.replace("[[phase]]", "outputs = ['missing']\n[[phase]]")).unwrap();
    shell.fails("bench --scenario scenario.toml", "vulkan:99");
    shell.fails(&format!("bench --scenario scenario.toml {BRIEFLY}"), "missing");
    shell.succeeds(&format!("bench --scenario scenario.toml {BRIEFLY} --extract probabilities"));
}

#[test]
fn a_scenarios_pool_is_a_number_of_requests_or_a_table_of_pooled_outputs() {
    let shell = Shell::new();
    for (line, cause) in [("pool = 5000", "pool is 5000"), ("pool.hidden = { mask = 'm' }", "no output \"hidden\"")] {
        fs::write(shell.path("scenario.toml"), WINE.replace("[[phase]]", &format!("{line}\n[[phase]]"))).unwrap();
        shell.fails(&format!("bench --scenario scenario.toml {BRIEFLY}"), cause);
    }
}

#[test]
fn copies_that_the_check_cannot_tell_apart_get_a_warning() {
    let report = run_scenario(&Shell::new(), &WINE.replace("[[phase]]", "copies = 2\ntolerance = 1\n[[phase]]"));
    assert!(report["warnings"].to_string().contains("copies of wine answer alike"), "{}", report["warnings"]);
}

#[test]
fn a_later_phase_takes_its_rate_from_an_earlier_one_and_has_churn_and_deadlines() {
    let report = run_scenario(
        &Shell::new(),
        r#"version = 1
        model = [{ name = "biopsy", path = "biopsy.onnx" }, { name = "guest", path = "digits.onnx" }]
        [[phase]]
        name = "base"
        traffic = [{ models = ["biopsy"], rate = 100 }]
        [[phase]]
        churn = ["guest"]
        traffic = [
            { models = ["biopsy"], relative_rate = { phase = "base", times = 3 }, timeout = "1us", priority = "high" },
            { models = ["biopsy"], concurrency = 1, priority = "low" },
        ]"#,
    );
    let [base, hurried, filler] = &report["models"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!((number(&hurried["rate"]) / number(&base["throughput"]) - 3.0).abs() < 1e-9);
    assert!(count(&hurried["expired"]) > 0 && hurried["expiry"]["count"] == hurried["expired"], "{hurried}");
    assert_eq!((&hurried["goodput"], &filler["expired"]), (&json!(0.0), &json!(0)));
    assert!(count(&report["phases"][1]["loads"]) > 0);
}

#[test_needing(fixtures)]
fn a_text_model_takes_the_made_up_requests_and_bad_values_are_named() {
    let model = common::fixture("minilm/model.onnx");
    let line = format!("bench {} {BRIEFLY} --json -", model.display());
    let report = Shell::new().json(&line);
    assert!(count(&report["models"][0]["answered"]) > 0);
    assert!(report["warnings"][0].as_str().unwrap().contains("no shape given for input_ids"), "{report}");
    Shell::new().fails(&format!("{line} --shape input_ids=1x4 --values input_ids=99999"), "a made-up request failed");
}

#[test]
fn bad_flags_are_named() {
    let shell = Shell::new();
    for flags in [
        "",
        "wine.onnx --rate 0",
        "wine.onnx --rate nan",
        "wine.onnx --rate 5 --concurrency 2",
        "wine.onnx --burst 2",
        "wine.onnx --memory-budget plenty",
        "wine.onnx --scenario scenario.toml",
        "--scenario scenario.toml --rate 5",
        "wine --url nowhere --keep-clocks-up 1s",
        "wine --url nowhere --max-batch 1",
    ] {
        shell.exits(2, &format!("bench {flags}"));
    }
    for (flags, cause) in [
        ("--weights 1,2", "2 weights for 1 models"),
        ("--shape x=1x12", "fits none of the inputs: x: f32[N,13]"),
        ("--values y=1", "\"y\", which is none of the inputs"),
        ("--duration 0s", "duration is 0ns"),
        ("--duration 100years", "duration is"),
        ("--time-scale 1e30", "duration is 18446744073709551615"),
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--memory-budget 1KiB", "budget"),
    ] {
        shell.fails(&format!("bench wine.onnx --device cpu {flags}"), cause);
    }
}

#[test]
fn a_bad_scenario_is_named() {
    let shell = Shell::new();
    for (old, new, cause) in [
        ("version = 1", "", "must begin with `version = 1`"),
        ("version = 1", "version = 2\nnew_key = 1", "has version 2"),
        ("version = 1", "version = 1\nengine.budget = 1", "line 2: unknown field `budget`"),
        ("rate", "rates", "line 8: unknown field `rates`"),
        ("rate = 100", "rate = nan", "rate is NaN"),
        ("rate = 100", "rate = 1\nconcurrency = 1", "exactly one of"),
        ("rate = 100", "rate = 1\ntimeout = 5", "line 9: write a time in quotes"),
        ("rate = 100", "rate = 1\npriority = \"top\"", "line 9: \"top\" is not low or normal or high"),
        ("rate = 100", "relative_rate = { phase = \"main\", times = 2 }", "no earlier phase \"main\""),
        ("[\"wine\"]", "[\"beer\"]", "there is no model \"beer\""),
        ("[[phase]]", "[[phase]]\nsweep = {}", "a sweep needs"),
        ("[[phase]]", "[[phase]]\nchurn = [\"wine\"]", "cannot be in a churn"),
        ("[[phase]]", "[[model]]\nname = \"spare\"\npath = \"x\"\n[[phase]]", "no traffic or churn names it"),
        ("[[phase]]", "shapes = [{ y = [1] }]\n[[phase]]", "the model's inputs are [\"x\"]"),
        ("wine.onnx", "missing.onnx", "missing.onnx"),
    ] {
        fs::write(shell.path("bad.toml"), WINE.replace(old, new)).unwrap();
        shell.fails("bench --scenario bad.toml --device cpu", cause);
    }
    fs::write(shell.path("bad.toml"), WINE.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    shell.fails("bench --scenario bad.toml", "save it as UTF-8");
}

#[test]
fn a_scenario_from_windows_finds_its_models_beside_it_or_in_a_named_folder() {
    let shell = Shell::new();
    fs::create_dir(shell.path("plans")).unwrap();
    fs::write(shell.path("plans/wine.toml"), format!("\u{feff}{}", WINE.replace('\n', "\r\n"))).unwrap();
    let line = format!("bench --scenario plans/wine.toml {BRIEFLY}");
    shell.fails(&line, "plans/wine.onnx");
    assert_eq!(row(&shell.succeeds(&format!("{line} --model-dir .")), "wine  ")[1], "100/s");
}

#[test]
fn the_scenarios_of_the_repository_and_of_the_manual_are_valid() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("benches/scenarios")).unwrap();
    let mut texts: Vec<_> = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let manual = fs::read_to_string(root.join("docs/benchmarking.md")).unwrap();
    texts.extend(manual.split("```toml").skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()));
    assert!(texts.len() > 6);
    for text in texts {
        let _ = Scenario::from_toml(&text, |path| Ok(PathBuf::from(path))).unwrap_or_else(|it| panic!("{it}\n{text}"));
    }
}
