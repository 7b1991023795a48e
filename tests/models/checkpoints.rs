//! Checkpoints of every architecture, against sentence-transformers, and the checkpoints that are refused.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;
use test_macros::{test_needing, test_on};
use vkserve::text::{Input, Task};
use vkserve::{ErrorKind, Model, ModelSpec};

use crate::common;
use crate::common::checkpoints::Checkpoint;
use crate::common::target::Target;

/// Between them, these have every kind of attention and pooling.
const DISTINCT_KERNELS: [&str; 4] = ["bert", "mpnet", "modernbert-classifier", "qwen3"];
const OTHER_SEEDED: [&str; 6] =
    ["bert-reranker", "distilbert", "roberta", "xlm-roberta", "modernbert", "qwen3-classifier"];
const TRAINED: [&str; 2] = ["minilm", "ms-marco"];
const LARGE: [&str; 6] = ["all-mpnet", "multilingual", "e5", "xlm-r", "modernbert-base", "sst-2"];

/// Each text's embedding, or its logits in the model's order.
pub fn rows(model: &Model, checkpoint: &Checkpoint) -> Vec<Vec<f32>> {
    let texts = &checkpoint.texts;
    match model.text_info().unwrap().task {
        Task::Embed => model.embed(texts).wait().unwrap().results,
        Task::Rerank => {
            let mut ranking = model.rerank(&checkpoint.query, texts).wait().unwrap().results;
            assert!(ranking.is_sorted_by(|a, b| a.score >= b.score));
            ranking.sort_by_key(|ranked| ranked.index);
            ranking.iter().map(|ranked| vec![ranked.logit]).collect()
        }
        _ => {
            let mut lists = model.classify(texts).wait().unwrap().results;
            lists.iter_mut().for_each(|classes| classes.sort_by_key(|class| class.index));
            lists.iter().map(|classes| classes.iter().map(|class| class.logit).collect()).collect()
        }
    }
}

fn check(target: Target, names: &[&str]) {
    let mut misses = Vec::new();
    for name in names {
        let checkpoint = Checkpoint::named(name);
        target.with_model(ModelSpec::file(&checkpoint.folder), |model| {
            let is_reranker = model.text_info().unwrap().task == Task::Rerank;
            let input = |text: &String| if is_reranker { Input::from((&checkpoint.query, text)) } else { text.into() };
            let tokens = model.request().text().tokenize(checkpoint.texts.iter().map(input)).wait().unwrap();
            for ((tokens, expected), text) in tokens.iter().zip(&checkpoint.tokens).zip(&checkpoint.texts) {
                let ids: Vec<_> = tokens.iter().map(|token| token.id).collect();
                if crc32fast::hash(bytemuck::cast_slice(&ids)) != *expected {
                    misses.push(format!("{name} has other tokens for {text:.80}: {ids:?}"));
                }
            }
            let error = checkpoint.error(&rows(model, &checkpoint));
            eprintln!("{name} is off by {error:.1e}");
            misses.extend((error > target.tolerance()).then(|| format!("{name} is off by {error:e}")));
        });
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test_on(cpu, portable_f32, matrix_f16, hopper_f32, hopper_f16; fixtures)]
fn each_kind_of_attention_matches(target: Target) {
    check(target, &DISTINCT_KERNELS);
}

#[test_on(portable_f16; fixtures, gpu_or_full)]
fn each_kind_of_attention_matches_without_matrix_units(target: Target) {
    check(target, &DISTINCT_KERNELS);
}

#[test_needing(fixtures)]
fn the_other_architectures_and_trained_models_match_on_the_cpu() {
    check(Target::Cpu, &[&OTHER_SEEDED[..], &TRAINED].concat());
}

#[test_on(portable_f32, portable_f16, matrix_f16, hopper_f32, hopper_f16; fixtures, gpu_or_full)]
fn the_other_architectures_and_trained_models_match(target: Target) {
    check(target, &[&OTHER_SEEDED[..], &TRAINED].concat());
}

#[test_on(cpu, portable_f32, matrix_f16, hopper_f32, hopper_f16; fixtures, full)]
fn large_models_match(target: Target) {
    check(target, &LARGE);
}

#[test_needing(fixtures)]
fn an_onnx_file_follows_its_repository_and_keeps_its_tensors() {
    let checkpoint = Checkpoint::named("minilm");
    let folder = TempDir::new().unwrap();
    checkpoint.copy_to(folder.path());
    fs::create_dir(folder.path().join("onnx")).unwrap();
    let file = folder.path().join("onnx/model.onnx");
    fs::copy(common::fixture("minilm/model.onnx"), &file).unwrap();
    Target::Cpu.with_model(ModelSpec::file(&file), |model| {
        assert_eq!(model.outputs()[0].name(), "last_hidden_state");
        checkpoint.assert_rows(&rows(model, &checkpoint));
    });

    // A tokenizer that is broken costs only the text.
    fs::write(folder.path().join("tokenizer.json"), "{").unwrap();
    Target::Cpu.with_model(ModelSpec::file(&file), |model| {
        let refusal = model.embed(["a"]).wait().unwrap_err().to_string();
        assert!(refusal.contains("takes no text: tokenizer.json: EOF"), "{refusal}");
    });
}

/// Sets some members of a JSON file.
fn with(members: Value) -> impl Fn(Vec<u8>) -> Option<Vec<u8>> {
    move |old| {
        let mut settings: Value = serde_json::from_slice(&old).unwrap();
        members.as_object().unwrap().iter().for_each(|(key, value)| settings[key] = value.clone());
        Some(settings.to_string().into())
    }
}

#[test_needing(fixtures)]
fn what_cannot_be_computed_is_refused_by_name() {
    use ErrorKind::{InvalidModel, NotFound, Unsupported};
    type Change<'a> = &'a dyn Fn(Vec<u8>) -> Option<Vec<u8>>;
    let replace = |from: &'static str, to: &'static str| {
        move |old| Some(String::from_utf8(old).unwrap().replace(from, to).into())
    };
    let config = "config.json";
    let weights = "model.safetensors";
    let cases: [(&str, &str, Change, ErrorKind, &str); 17] = [
        ("bert", config, &with(json!({"model_type": "t5"})), Unsupported, "optimum-cli export onnx"),
        ("bert", config, &with(json!({"position_embedding_type": "alibi"})), Unsupported, "position_embedding_type"),
        ("bert", config, &with(json!({"hidden_act": "mish"})), Unsupported, "\"hidden_act\": \"mish\""),
        ("bert", config, &with(json!({"is_decoder": true})), Unsupported, "is_decoder"),
        ("bert", config, &with(json!({"num_attention_heads": 7})), InvalidModel, "30 features do not make 7 heads"),
        ("bert", config, &with(json!({"num_hidden_layers": 60000})), InvalidModel, "no tensor \"encoder.layer.2."),
        ("bert", config, &with(json!({"num_hidden_layers": "two"})), InvalidModel, "num_hidden_layers"),
        ("bert", weights, &|_| None, NotFound, "Pickled weights"),
        ("bert", weights, &|old| Some(old[..old.len() - 1].into()), InvalidModel, "may be truncated"),
        ("bert", weights, &|_| Some("version https://git-lfs.github.com/spec/v1\n".into()), InvalidModel, "Git LFS"),
        ("bert", "1_Pooling/config.json", &|_| None, NotFound, "1_Pooling/config.json"),
        ("bert", "modules.json", &replace("Dense\"}", "CNN\"}"), Unsupported, "models.CNN"),
        ("bert", "modules.json", &replace("2_Dense", "../2_Dense"), InvalidModel, "not a path inside"),
        ("bert", "tokenizer.json", &|_| Some("{}".into()), InvalidModel, "tokenizer"),
        ("mpnet", config, &with(json!({"architectures": ["MPNetForTokenClassification"]})), Unsupported, "the head of"),
        ("qwen3", config, &with(json!({"rope_scaling": {"rope_type": "yarn"}})), Unsupported, "rope_scaling/rope_type"),
        ("qwen3", config, &with(json!({"quantization_config": {"bits": 4}})), Unsupported, "quantization_config"),
    ];
    let engine = Target::Cpu.start();
    for (name, file, change, kind, cause) in cases {
        let folder = TempDir::new().unwrap();
        Checkpoint::named(name).copy_to(folder.path());
        fs::write(folder.path().join("pytorch_model.bin"), "a pickle").unwrap();
        let path = folder.path().join(file);
        match change(fs::read(&path).unwrap()) {
            Some(contents) => fs::write(path, contents).unwrap(),
            None => fs::remove_file(path).unwrap(),
        }
        let error = engine.load("changed", ModelSpec::file(folder.path())).wait().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{cause}: {error:?}");
    }
}

#[test_needing(fixtures)]
fn settings_saved_on_windows_give_the_same_model() {
    let checkpoint = Checkpoint::named("distilbert");
    let folder = TempDir::new().unwrap();
    for (name, mut contents) in checkpoint.files() {
        if !name.ends_with(".safetensors") {
            contents = format!("\u{feff}{}", String::from_utf8(contents).unwrap().replace('\n', "\r\n")).into();
        }
        fs::write(folder.path().join(name), contents).unwrap();
    }
    Target::Cpu.with_model(ModelSpec::file(folder.path()), |model| checkpoint.assert_rows(&rows(model, &checkpoint)));
}

/// Writes MiniLM with its weights rounded to bf16, and stored as `dtype`.
fn write_rounded_minilm(folder: &Path, dtype: Dtype) -> PathBuf {
    Checkpoint::named("minilm").copy_to(folder);
    let path = folder.join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let store = |[_, _, low, high]: [u8; 4]| [0, 0, low, high].into_iter().skip(4 - dtype.bitsize() / 8);
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.retain(|(_, tensor)| tensor.dtype() == Dtype::F32);
    let data: Vec<Vec<u8>> = tensors
        .iter()
        .map(|(_, tensor)| tensor.data().as_chunks().0.iter().copied().flat_map(store).collect())
        .collect();
    let views = tensors
        .iter()
        .zip(&data)
        .map(|((name, old), data)| (name, TensorView::new(dtype, old.shape().into(), data).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    folder.into()
}

#[test_needing(fixtures)]
fn weights_that_stay_in_16_bits_give_the_same_answers_also_after_parking() {
    let texts = Checkpoint::named("minilm").texts;
    let folder = TempDir::new().unwrap();
    let spec = |dtype| ModelSpec::file(write_rounded_minilm(folder.path(), dtype));
    let engine = Target::Cpu.start();
    let expected = engine.load("wide", spec(Dtype::F32)).wait().unwrap().embed(&texts).wait().unwrap().concat();

    let engine = Target::Cpu.builder().memory_budget(80 << 20).start().unwrap();
    let narrow = spec(Dtype::BF16);
    let [first, second] = ["first", "second"].map(|name| engine.load(name, narrow.clone()).wait().unwrap());
    for model in [&first, &second, &first] {
        assert!(common::relative_error(&model.embed(&texts).wait().unwrap().concat(), &expected) < 1e-5);
    }
    assert!(first.stats().evictions >= 2);
}

#[cfg(target_os = "linux")]
mod a_load_takes_at_most_one_and_a_half_times_the_weights {
    use super::*;
    use crate::common::peak_memory::{On, assert_load_takes_at_most};

    fn check(dtype: Dtype) {
        let size = Checkpoint::named("minilm").folder.join("model.safetensors").metadata().unwrap().len() as usize;
        let size = size / 32 * dtype.bitsize();
        assert_load_takes_at_most(size * 3 / 2, On::Cpu, |folder| write_rounded_minilm(folder, dtype));
    }

    #[test_needing(fixtures)]
    fn in_f32() {
        check(Dtype::F32);
    }

    #[test_needing(fixtures)]
    fn in_bf16() {
        check(Dtype::BF16);
    }
}
