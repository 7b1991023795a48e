//! Checks that TOML, flags and the C API agree on every option, and that no builder method lacks a row.

use std::fmt::Debug;
use std::time::Duration;

use super::*;
use crate::{DeviceChoice, Engine, ModelSpec, Picture};

/// One value, spelt for TOML, for a flag and for the C API.
fn spellings(name: &str, kind: ValueKind) -> [&'static str; 3] {
    let placeholder = match kind {
        ValueKind::Switch if name == "cache" => return ["false", "true", "false"],
        ValueKind::Switch if ["truncate", "tune_kernels"].contains(&name) => return ["false"; 3],
        ValueKind::Switch => return ["true"; 3],
        ValueKind::Duration => return ["'1500us'", "1500us", "1.5"],
        ValueKind::Other(placeholder) => placeholder,
    };
    match (placeholder, name) {
        ("N", _) => ["7"; 3],
        ("N,N", _) | (_, "size") => ["[8, 4]", "8,4", "8, 4"],
        ("SIZE", _) => ["'3KiB'", "3KiB", "3072"],
        ("NAME" | "PATH", _) => ["'a,b'", "a,b", "a,b"],
        ("DEVICE", _) => ["'vulkan:3'", "vulkan:3", "vulkan:3"],
        ("f32|f16", _) => ["'f16'", "f16", "f16"],
        ("file|int8|int4", _) => ["'int4'", "int4", "int4"],
        ("portable|matrix|hopper", _) => ["'matrix'", "matrix", "matrix"],
        ("FILTER", _) => ["'pillow_bicubic'", "pillow_bicubic", "pillow_bicubic"],
        ("ROUNDING", _) => ["'torchvision'", "torchvision", "torchvision"],
        ("LIMIT,FIRST_DELAY", _) => ["{ limit = 2, first_delay = '3ms' }", "2,3ms", "2,3"],
        ("INPUT,AXIS,FILL", _) => ["{ 'a,b' = { axis = 1, fill = -1 } }", "a,b,1,-1", "a,b,1,-1"],
        ("INPUT,OUTPUT", _) => ["{ 'a,b' = 'c' }", "a,b,c", "a,b,c"],
        ("NAME=1x128,...", _) => ["[{ x = [1, 3], y = [2] }]", "x=1x3,y=2", r#"{"x": [1, 3], "y": [2]}"#],
        (_, "picture") => ["{ x.letterbox = 114 }", "x={letterbox=114}", ""],
        (_, "pool") => ["{ y.mask = 'm' }", "y={mask='m'}", ""],
        _ => panic!("this test has no sample of the type of `{name}`"),
    }
}

fn from_toml<B: 'static>(options: &[OptionDef<B>], lines: &str) -> crate::Result<Overrides<B>> {
    let mut table = toml::read_versioned(&format!("version = 1\n{lines}"), "file", 1)?;
    let overrides = Overrides::read(options, &mut table)?;
    table.finish()?;
    Ok(overrides)
}

fn assert_interfaces_agree<B: Clone + Debug + 'static>(options: &[OptionDef<B>], blank: B) {
    let mut effects = vec![format!("{blank:?}")];
    for option in options {
        let [in_toml, in_flag, in_c] = spellings(option.name(), option.kind());
        let mut results = Vec::new();
        if let Some(key) = option.toml_key() {
            results.push(from_toml(options, &format!("{key} = {in_toml}")).unwrap().apply(blank.clone()));
        }
        if option.flag().is_some() {
            results.push(option.parse_flag(&[in_flag.as_ref()]).unwrap().apply(blank.clone()));
        }
        if option.c_key().is_some() {
            results.push(option.set_from_c(blank.clone(), in_c).unwrap());
        }
        let mut results: Vec<_> = results.iter().map(|builder| format!("{builder:?}")).collect();
        results.dedup();
        assert_eq!(results.len(), 1, "{option:?} differs between interfaces: {results:#?}");
        assert!(!effects.contains(&results[0]), "{option:?} does nothing, or the same as another option");
        effects.extend(results);
    }
}

#[test]
fn toml_flags_and_c_keys_set_each_option_alike() {
    assert_interfaces_agree(ENGINE_OPTIONS, Engine::builder().cache_dir("cache"));
    assert_interfaces_agree(MODEL_OPTIONS, ModelSpec::file("model.onnx"));
    assert_interfaces_agree(PICTURE_OPTIONS, Picture::new());
}

#[test]
fn text_gives_what_the_builders_methods_give() {
    let lines = "queue_bytes = '2KB'\nload_timeout = '3s'\npad.x = { axis = 1, fill = 2 }\nwarm_up = [{ x = [4] }]";
    let blank = ModelSpec::file("model.onnx");
    let parsed = from_toml(MODEL_OPTIONS, lines).unwrap().apply(blank.clone());
    let built = blank.queue_bytes(2000).timeout(Duration::from_secs(3)).pad("x", 1, 2.0).warm_up([("x", vec![4])]);
    assert_eq!(format!("{parsed:?}"), format!("{built:?}"));
}

#[test]
fn lists_of_devices_and_outputs_replace_earlier_ones() {
    let engine = from_toml(ENGINE_OPTIONS, "device = ['cpu', 'vulkan:1']").unwrap();
    let expected = Engine::builder().device(DeviceChoice::Cpu).device(DeviceChoice::Vulkan(1));
    assert_eq!(format!("{:?}", engine.apply(Engine::builder().device(DeviceChoice::Gpu))), format!("{expected:?}"));

    let model = from_toml(MODEL_OPTIONS, "outputs = ['b', 'c']").unwrap();
    assert_eq!(model.apply(ModelSpec::file("model.onnx").outputs(["a"])).options.outputs, ["b", "c"]);
}

#[test]
fn a_wrong_value_is_reported_with_its_line() {
    for (lines, message) in [
        ("max_batch = '4'", "line 2: \"4\" is not a whole number in range"),
        ("max_batch = -1", "line 2: -1 is not a whole number in range"),
        ("length_buckets = [\n1,\n2.5]", "line 4: 2.5 is not a whole number in range"),
        ("\n[pad.x]\naxis = 1", "line 3: missing field `fill`"),
        ("[pool.y]\nmasks = 'm'", "line 3: unknown field `masks`, expected one of `mask`, `normalize`"),
    ] {
        assert_eq!(from_toml(MODEL_OPTIONS, lines).unwrap_err().to_string(), message);
    }
}

/// The names of the public methods in `source` that take and return the builder, but for those hidden from users.
fn builder_methods(source: &str) -> Vec<&str> {
    let methods = source.split("\n\n").filter(|item| !item.contains("#[doc(hidden)]"));
    methods.filter_map(|item| Some(item.split_once("pub fn ")?.1.split_once("(mut self")?.0)).collect()
}

fn assert_has_rows<B>(options: &[OptionDef<B>], source: &str) {
    let methods = builder_methods(source);
    assert!(methods.len() >= 9, "{methods:?}");
    for method in methods {
        let name = match method {
            "no_cache" => "cache",
            "timeout" => "load_timeout",
            same => same,
        };
        assert!(options.iter().any(|option| option.name() == name), "`{method}` has no row in its option table");
    }
}

#[test]
fn every_builder_method_has_a_row() {
    assert_has_rows(ENGINE_OPTIONS, include_str!("../engine/builder.rs"));
    assert_has_rows(MODEL_OPTIONS, include_str!("../options/spec.rs"));
    assert_has_rows(PICTURE_OPTIONS, include_str!("../options/picture.rs"));
}
