//! On a GPU each value has at least the precision that its file gives it, and only the user's choice saturates one.

use test_macros::test_needing;
use vkserve::{ModelSpec, ModelStats, Precision, Tensor, f16};

use crate::build::*;
use crate::common::relative_error;

const WIDTH: usize = 64;

/// Seeded numbers from `-scale` to `scale`, which are exact in f16.
fn numbers(shape: &[usize], scale: f32) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(scale.to_bits().into());
    let values = (0..shape.iter().product()).map(|_| f16::from_f32(scale * (2.0 * rng.f32() - 1.0)).to_f32());
    Tensor::new(shape, values.collect()).unwrap()
}

fn as_f16(tensor: &Tensor) -> Tensor {
    halves(tensor.as_slice().unwrap()).reshape(tensor.shape()).unwrap()
}

fn as_f32(tensor: &Tensor) -> Vec<f32> {
    tensor.iter_f64().map(|value| value as f32).collect()
}

/// A model that starts with `m`, an f16 matmul of its input `x`. The elements of `m` are in the hundreds.
fn after_a_matmul(nodes: Vec<NodeProto>) -> ModelProto {
    let first = vec![constant("w", &as_f16(&numbers(&[WIDTH, WIDTH], 1.0))), node("m = MatMul x w")];
    model(23, graph(vec![input("x", F16, &[-1, 5, WIDTH as i64])], [first, nodes].concat(), "y"))
}

fn run_on_gpu(spec: ModelSpec, x: &Tensor) -> (Vec<f32>, ModelStats) {
    let run = |model: &_| Ok((as_f32(&infer(model, std::slice::from_ref(x))?[0]), vkserve::Model::stats(model)));
    with_model(&gpu(), spec, run).unwrap()
}

/// The CPU computes everything in f32. Asking for f16 must change nothing, since the file has made its own choice.
#[track_caller]
fn assert_matches_the_cpu(model: &ModelProto, tolerance: f64) {
    let x = as_f16(&numbers(&[2, 5, WIDTH], 100.0));
    let expected = as_f32(&run(model, std::slice::from_ref(&x))[0]);
    for spec in [spec(model), spec(model).precision(Precision::F16)] {
        let (actual, stats) = run_on_gpu(spec, &x);
        let error = relative_error(&actual, &expected);
        assert!(error < tolerance, "the error is {error}");
        assert_eq!((stats.precision, stats.saturated_batches, stats.fallbacks), (Precision::F16, 0, vec![]));
    }
}

#[test_needing(vulkan)]
fn an_f32_matmul_in_an_f16_file_keeps_its_range() {
    let nodes = vec![
        cast("wide = Cast m", F32),
        constant("v", &numbers(&[WIDTH, WIDTH], 500.0)),
        node("large = MatMul wide v"),
        constant("g", &numbers(&[WIDTH], 1.0)),
        node("normed = RMSNormalization large g"),
        cast("narrow = Cast normed", F16),
        node("y = MatMul narrow w"),
    ];
    assert_matches_the_cpu(&after_a_matmul(nodes), 2e-3);
}

#[test_needing(vulkan)]
fn an_f32_bias_residual_scale_or_activation_is_not_fused_into_an_f16_matmul() {
    let large = Tensor::vector(vec![1e6_f32; WIDTH]);
    for (operator, term) in [("Add", large.clone()), ("Add", numbers(&[5, WIDTH], 6e4)), ("Mul", large)] {
        let nodes = vec![
            cast("wide = Cast m", F32),
            constant("term", &term),
            node(&format!("large = {operator} wide term")),
            // A sum is large beside `m`, so any rounding of it shows once the term has been taken away.
            node("y = Sub large term"),
        ];
        assert_matches_the_cpu(&after_a_matmul(nodes), 1e-3);
    }
}

#[test_needing(vulkan)]
fn f32_angles_in_an_f16_file_keep_their_digits() {
    let frequencies = (0..WIDTH).map(|at| 1e4_f32.powf(-(at as f32) / WIDTH as f32)).collect();
    let nodes = vec![
        // The positions depend on the request, so that they are not folded.
        node_with("rows = Shape x", [int("end", 1)]),
        constant("first", &Tensor::new([5, 1], vec![1850_i64, 1851, 1852, 1853, 1854]).unwrap()),
        node("positions = Add first rows"),
        cast("real = Cast positions", F32),
        constant("frequencies", &Tensor::new([1, WIDTH], frequencies).unwrap()),
        node("angles = MatMul real frequencies"),
        node("cosines = Cos angles"),
        cast("narrow = Cast cosines", F16),
        node("y = Mul m narrow"),
    ];
    assert_matches_the_cpu(&after_a_matmul(nodes), 2e-3);
}

#[test_needing(vulkan)]
fn squares_inside_one_f16_operator_do_not_overflow() {
    let axes = constant("axes", &Tensor::vector(vec![-1_i64]));
    assert_matches_the_cpu(&after_a_matmul(vec![axes, node("y = ReduceL2 m axes")]), 1e-3);
    assert_matches_the_cpu(&after_a_matmul(vec![node("y = LpNormalization m")]), 1e-3);
}

#[test_needing(vulkan)]
fn an_f32_copy_of_an_f16_node_is_not_shared_with_it() {
    let nodes = vec![
        node("narrow = Sin m"),
        // This second reader makes `narrow` be stored. Inside a fused chain it would never be rounded.
        node("peak = GlobalMaxPool narrow"),
        node("stored = Min narrow peak"),
        cast("widened = Cast stored", F32),
        cast("wide = Cast m", F32),
        node("exact = Sin wide"),
        node("y = Sub widened exact"),
    ];
    let (differences, _) = run_on_gpu(spec(&after_a_matmul(nodes)), &as_f16(&numbers(&[2, 5, WIDTH], 100.0)));
    let largest = differences.into_iter().map(f32::abs).fold(0.0, f32::max);
    assert!((1e-4..3e-4).contains(&largest), "the two differ by {largest}, not by the rounding of one");
}

#[test_needing(vulkan)]
fn attention_whose_scores_are_f32_keeps_their_range() {
    let nodes = vec![
        cast("wide = Cast m", F32),
        constant("gain", &numbers(&[5, 1], 3000.0)),
        node("queries = Mul wide gain"),
        constant("keys", &numbers(&[WIDTH, 5], 1.0)),
        constant("tiny", &Tensor::scalar(1e-7_f32)),
        node("products = MatMul queries keys"),
        node("scores = Mul products tiny"),
        node("weights = Softmax scores"),
        cast("narrow = Cast weights", F16),
        node("y = MatMul narrow m"),
    ];
    assert_matches_the_cpu(&after_a_matmul(nodes), 2e-3);
}

#[test_needing(vulkan)]
fn an_f16_value_overflows_to_infinity_as_its_file_says() {
    let model = after_a_matmul(vec![node("y = Mul m m")]);
    let x = as_f16(&numbers(&[2, 5, WIDTH], 100.0));
    let (actual, stats) = run_on_gpu(spec(&model), &x);
    assert!(actual.contains(&f32::INFINITY) && !actual.contains(&65504.0));
    assert_eq!(stats.saturated_batches, 0);
}

#[test_needing(vulkan)]
fn saturation_of_a_result_an_input_or_a_weight_is_counted_where_the_user_asked_for_f16() {
    let engine = gpu();
    // Five columns leave part of a vector unused, and the values there must not count.
    let product = |factor: f32| {
        let weights = constant("w", &Tensor::new([1, 5], vec![1.0, 1.0, 1.0, 1.0, factor]).unwrap());
        spec(&model(18, graph(vec![input("x", F32, &[-1, 1])], vec![weights, node("y = MatMul x w")], "y")))
    };
    let cases = [
        (300.0, [(1.0, 300.0, 0), (300.0, 65504.0, 1), (2.0, 600.0, 1), (-400.0, -65504.0, 2)]),
        (0.5, [(6e4, 3e4, 0), (f32::INFINITY, f32::INFINITY, 0), (1e5, 32752.0, 1), (2.0, 1.0, 1)]),
        (1e5, [(0.5, 32752.0, 1), (0.0, 0.0, 2), (0.25, 16376.0, 3), (0.0, 0.0, 4)]),
    ];
    for (factor, requests) in cases {
        let checked = with_model(&engine, product(factor).precision(Precision::F16), |model| {
            for (x, last, count) in requests {
                let y = infer(model, &[Tensor::new([1, 1], vec![x])?])?;
                assert_eq!((y[0].as_slice::<f32>()?[4], model.stats().saturated_batches), (last, count), "{x}");
            }
            Ok(())
        });
        checked.unwrap();
    }
}
