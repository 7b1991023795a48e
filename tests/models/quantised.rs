//! Quantised models of every format: `tests/fixtures/quantised.py`, and the hub's int8 MiniLM.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use test_macros::{test_needing, test_on};
use vkserve::testing::graph::Op;
use vkserve::testing::plan::Kernel;
use vkserve::{ErrorKind, ModelSpec, Residency, Tensor, WeightFormat};

use crate::common::fixtures::Fixture;
use crate::common::hosting::{cpu, with_model};
use crate::common::tables::entries;
use crate::common::target::{LONG_TIMEOUT, Target, compare};
use crate::common::twins::{computing, optimised};
use crate::common::{self, relative_error};

fn case(name: &str) -> PathBuf {
    common::fixture("quantised").join(name)
}

#[test_on(cpu, portable_f32, hopper_f32; fixtures)]
fn every_case_matches_its_own_engine(target: Target) {
    let engine = target.start();
    let check = |folder: &Path| {
        let fixture = Fixture::at(folder);
        let tolerance = std::fs::read_to_string(folder.join("tolerance.txt")).unwrap().parse().unwrap();
        let stats = with_model(&engine, ModelSpec::file(fixture.model()).cpu_fallback(false), |model| {
            compare(model, &fixture.cases()[0], tolerance);
            Ok(model.stats())
        });
        assert_eq!(stats.unwrap().fallbacks, [""; 0]);
    };
    let mut failed = entries(&common::fixture("quantised"));
    assert!(failed.len() > 30);
    failed.retain(|folder| {
        eprintln!("{}", folder.display());
        catch_unwind(AssertUnwindSafe(|| check(folder))).is_err()
    });
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test_needing(fixtures)]
fn no_damage_to_a_quantised_file_is_an_internal_error() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut refusals = 0;
    for folder in entries(&common::fixture("quantised")) {
        let fixture = Fixture::at(&folder);
        let inputs = fixture.cases().swap_remove(0).inputs;
        let whole = std::fs::read(fixture.model()).unwrap();
        for byte in [0, 1, 2, 3, 4, 7, 16, 127, 255].repeat(2) {
            let mut damaged = whole.clone();
            // The structure lies mostly at the two ends, and the weights between them.
            let distance = random.usize(..whole.len().min(1500));
            damaged[if random.bool() { distance } else { whole.len() - 1 - distance }] = byte;
            let spec = match std::fs::read(folder.join("model.bin")) {
                Ok(weights) => ModelSpec::ncnn(damaged, weights),
                Err(_) => ModelSpec::bytes(damaged),
            };
            if let Err(error) = with_model(cpu(), spec, |model| model.infer(inputs.clone()).wait()) {
                assert_ne!(error.kind(), ErrorKind::Internal, "{}: {error}", folder.display());
                refusals += 1;
            }
        }
    }
    assert!(refusals > 100);
}

#[test_needing(fixtures)]
fn qdq_and_qlinear_networks_become_the_same_few_operators() {
    // The input, the sum, the depthwise layer and the average have a quantisation. Other layers do it themselves.
    let expected = [("Add", 1), ("Conv", 4), ("MatMul", 1), ("MaxPool", 1), ("Quantize", 4), ("ReduceMean", 1)];
    for name in ["onnx-qdq", "onnx-qdq-signed", "onnx-qlinear"] {
        let graph = optimised(&case(name).join("model.onnx"));
        assert_eq!(computing(&graph), expected.map(|(name, count)| (name.into(), count)).into(), "{name}");
    }
}

#[test_needing(fixtures)]
fn a_gpu_multiplies_their_layers_in_integers() {
    for (name, shape) in [("onnx-qdq", vec![2, 3, 16, 16]), ("onnx-dynamic", vec![2, 6])] {
        let graph = optimised(&case(name).join("model.onnx"));
        let plan = common::hazards::plans(&graph, &[shape]).remove(0);
        common::hazards::check(&plan).unwrap();
        let in_integers = Vec::from_iter(plan.steps().filter_map(|step| match step.kernel {
            Kernel::Gemm(gemm) if gemm.quantized.is_some() => Some(gemm.integers.is_some()),
            _ => None,
        }));
        assert!(in_integers.len() >= 2 && !in_integers.contains(&false), "{name}: {in_integers:?}");
    }
}

#[test_needing(fixtures)]
fn a_recurrent_layers_weights_stay_quantised_in_every_format() {
    for name in ["onnx-dynamic-lstm", "ncnn-lstm", "mnn-lstm"] {
        let graph = optimised(&Fixture::at(&case(name)).model());
        let layers = Vec::from_iter(graph.nodes().iter().filter(|node| matches!(node.op, Op::Recurrent(_))));
        assert!(!layers.is_empty(), "{name}");
        for weights in layers.iter().flat_map(|node| [1, 2].map(|at| graph.constant(node.input(at).unwrap()).unwrap()))
        {
            assert!(weights.as_bytes().len() < 4 * weights.len(), "{name}: {weights:?}");
        }
    }
}

#[test_needing(fixtures)]
fn dynamic_quantisation_is_one_operator_and_its_scales_join_the_matmuls() {
    let expected =
        [("Attention", 1), ("Gather", 1), ("MatMul", 3), ("Normalize", 1), ("QuantizeDynamic", 3), ("Add", 1)];
    for name in ["onnx-dynamic", "onnx-dynamic-fused"] {
        let graph = optimised(&case(name).join("model.onnx"));
        assert_eq!(computing(&graph), expected.map(|(name, count)| (name.into(), count)).into(), "{name}");
    }
}

#[test_needing(fixtures)]
fn a_bias_that_is_added_to_the_integer_sums_leaves_the_convolution_quantised() {
    let operators = computing(&optimised(&case("onnx-integer-bias").join("model.onnx")));
    assert_eq!(operators.get("QuantizeDynamic"), Some(&1), "{operators:?}");
}

#[test_on(cpu, portable_f32; fixtures)]
fn shared_codes_are_held_once_and_blocks_stay_quantised(target: Target) {
    for (file, limit) in
        [("onnx-dynamic-shared/model.onnx", 2 * 64 * 64), ("mnn-blocks-of-taps/model.mnn", 32 * 64 * 9)]
    {
        target.with_model(ModelSpec::file(case(file)), |model| {
            assert!(model.stats().weight_bytes < limit, "{:?}", model.stats());
        });
    }
}

/// A request of `rows` texts, whose tokens and so whose ranges depend on `seed`.
fn texts(seed: i64, rows: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::new([rows, 6], (0..6 * rows as i64).map(|at| (at * 7 + seed * 31) % 300).collect()).unwrap())]
}

#[test_on(cpu, portable_f32, hopper_f32; fixtures)]
fn merged_requests_are_each_quantised_over_their_own_range(target: Target) {
    let engine = target.start();
    let load = |name: &str, spec: ModelSpec| engine.load(name, spec.timeout(LONG_TIMEOUT)).wait().unwrap();
    let spec = || ModelSpec::file(case("onnx-dynamic").join("model.onnx"));
    let alone = load("alone", spec().max_batch(1));
    let merging = load("merging", spec().max_batch(8).batch_delay(Duration::from_millis(200)).pad("x", 1, 0.0));
    // The last request has more rows than a batch, and must not be split.
    let requests = [1, 3, 1, 2, 11].into_iter().zip(0..).map(|(rows, seed)| texts(seed, rows));
    let pending = Vec::from_iter(requests.clone().map(|request| merging.infer(request)));
    for (request, pending) in requests.zip(pending) {
        let expected = alone.infer(request).wait().unwrap();
        let error = relative_error(pending.wait().unwrap()["y"].as_slice().unwrap(), expected["y"].as_slice().unwrap());
        assert!(error <= 1e-5, "{error}");
    }
    assert!(merging.stats().batches < 5, "{:?}", merging.stats());
}

#[test_on(cpu, portable_f32, matrix_f16, hopper_f32, hopper_f16; fixtures)]
fn a_merged_answer_of_the_hubs_int8_minilm_has_the_bits_of_its_solo_answer(target: Target) {
    let request = |seed: i64| {
        let tokens = |of: &dyn Fn(i64) -> i64| Tensor::new([1, 9], (0..9).map(of).collect()).unwrap();
        let ids = tokens(&|at| 2000 + (at * 733 + seed * 1571) % 9000);
        [("input_ids", ids), ("attention_mask", tokens(&|_| 1)), ("token_type_ids", tokens(&|_| 0))]
    };
    let spec = ModelSpec::file(Fixture::named("minilm-quantised").model());
    target.with_model(spec.max_batch(4).batch_delay(Duration::from_millis(300)), |model| {
        let merged = [0, 1, 2, 3].map(|seed| model.infer(request(seed))).map(|pending| pending.wait().unwrap());
        assert!(model.stats().batches < 4, "{:?}", model.stats());
        for seed in [0, 3] {
            let alone = model.infer(request(seed)).wait().unwrap();
            assert!(alone["last_hidden_state"] == merged[seed as usize]["last_hidden_state"]);
        }
    });
}

#[test_on(cpu, portable_f32, hopper_f16; fixtures)]
fn the_hubs_int8_minilm_keeps_its_files_size_also_when_parked(target: Target) {
    let fixture = Fixture::named("minilm-quantised");
    let case = &fixture.cases()[0];
    let file_bytes = fixture.model().metadata().unwrap().len();
    let engine = target.builder().memory_budget(file_bytes * 3 / 2).start().unwrap();
    let load = |name| engine.load(name, ModelSpec::file(fixture.model()).timeout(LONG_TIMEOUT)).wait().unwrap();
    let first = load("first");
    assert_eq!(first.stats().unbatchable, None);
    assert!(first.stats().weight_bytes * 10 <= file_bytes * 11, "{:?}", first.stats());

    let _second = load("second");
    assert_eq!(first.stats().residency, Residency::Parked);
    assert!(engine.stats().parked_bytes * 10 <= file_bytes * 11, "{}", engine.stats().parked_bytes);
    crate::applications::assert_similar_by_cosine(&first, case);
}

#[test_on(cpu, portable_f32; fixtures)]
fn the_weights_option_shrinks_a_float_model(target: Target) {
    let fixture = Fixture::named("minilm");
    let case = fixture.cases().into_iter().find(|case| !case.is_large()).unwrap();
    let file_bytes = fixture.model().metadata().unwrap().len() as f64;
    for (format, share, tolerance) in [(WeightFormat::Int8, 0.27, 0.03), (WeightFormat::Int4, 0.17, 0.4)] {
        target.with_model(ModelSpec::file(fixture.model()).weights(format), |model| {
            compare(model, &case, tolerance);
            assert!(model.stats().weight_bytes as f64 <= share * file_bytes, "{}", model.stats().weight_bytes);
        });
    }
}
