//! `ModelSpec::pool`, against loops over the tokens.

use test_macros::test_on;
use vkserve::testing::graph::Graph;
use vkserve::{DType, ErrorKind, ModelSpec, Pooling, Tensor, TensorInfo};

use crate::common::fixtures::Fixture;
use crate::common::hosting::assert_refused;
use crate::common::target::{Target, axes};

/// A model whose output `y` is its input `x`, and that also takes a `mask`.
fn identity_model(dtype: DType, shape: &[usize], mask: &[usize]) -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", dtype, Some(axes(shape))));
    graph.add_input(TensorInfo::new("mask", DType::I64, Some(axes(mask))));
    graph.add_output("y", x);
    ModelSpec::graph(graph)
}

/// The mean of the tokens of `x` that `keeps` picks by row and position.
fn reference(x: &Tensor, normalize: bool, keeps: impl Fn(usize, usize) -> bool) -> Tensor {
    let &[rows, tokens, features] = x.shape() else { panic!() };
    let values = x.as_slice::<f32>().unwrap();
    let pool = |row: usize| {
        let kept: Vec<_> = (0..tokens).filter(|&token| keeps(row, token)).collect();
        let share = |token, feature| f64::from(values[(row * tokens + token) * features + feature]) / kept.len() as f64;
        let mean: Vec<f64> = (0..features).map(|at| kept.iter().map(|&token| share(token, at)).sum()).collect();
        let norm = mean.iter().map(|value| value * value).sum::<f64>().sqrt();
        mean.into_iter().map(move |value| if normalize && norm > 0.0 { value / norm } else { value } as f32)
    };
    Tensor::new([rows, features], (0..rows).flat_map(pool).collect()).unwrap()
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn tokens_are_pooled_whatever_the_padding_holds(target: Target) {
    // The squares of these values are too large for f16, and the last row is all padding.
    let lengths = [5, 2, 0];
    let tokens = 5;
    let features = 7;
    let keeps = |row: usize, token: usize| token < lengths[row];
    let mask: Vec<_> = (0..3 * tokens).map(|at| i64::from(keeps(at / tokens, at % tokens))).collect();
    let is_nan_token = |token: usize| mask[token] == 0 && !token.is_multiple_of(tokens);
    let value = |at: usize| if is_nan_token(at / features) { f32::NAN } else { (at as f32).sin() * 900.0 };
    let x = Tensor::new([3, tokens, features], (0..3 * tokens * features).map(value).collect()).unwrap();
    let inputs = vec![("x", x.clone()), ("mask", Tensor::new([3, tokens], mask).unwrap())];
    for normalize in [true, false] {
        for (pooling, expected) in [
            (Pooling::masked_mean("mask"), reference(&x, normalize, keeps)),
            (Pooling::first_token(), reference(&x, normalize, |_, token| token == 0)),
        ] {
            let spec = identity_model(DType::F32, &[0; 3], &[0; 2]).pool("y", pooling.normalize(normalize));
            target.check_examples(spec, "y", &[(inputs.clone(), expected)]);
        }
    }
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16; fixtures)]
fn minilm_gives_the_pooled_answer_of_onnx_runtime(target: Target) {
    const OUTPUT: &str = "last_hidden_state";
    let fixture = Fixture::named("minilm");
    let cases = fixture.cases();
    let short = cases.iter().filter(|case| !case.is_large());
    let pooled = short.map(|case| {
        let mask = &case.inputs["attention_mask"];
        let keeps = |row, token: usize| mask.as_slice::<i64>().unwrap()[row * mask.shape()[1] + token] != 0;
        let inputs = case.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
        (inputs, reference(&case.outputs[OUTPUT], true, keeps))
    });
    let spec = ModelSpec::file(fixture.model()).pool(OUTPUT, Pooling::masked_mean("attention_mask"));
    target.check_examples(spec, OUTPUT, &pooled.collect::<Vec<_>>());
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_pooled_output_keeps_its_name_and_type(target: Target) {
    let spec = identity_model(DType::F16, &[2, 0, 8], &[2, 0]).pool("y", Pooling::masked_mean("mask"));
    target.with_model(spec, |model| assert_eq!(model.outputs()[0].to_string(), "y: f16[2,8]"));
}

#[test]
fn a_pooled_output_may_be_f64() {
    let spec = identity_model(DType::F64, &[2, 0, 8], &[2, 0]).pool("y", Pooling::masked_mean("mask"));
    let engine = Target::Cpu.start();
    let doubles = engine.load("doubles", spec).wait().unwrap();
    assert_eq!(doubles.outputs()[0].to_string(), "y: f64[2,8]");
}

#[test]
fn pooling_that_does_not_fit_the_model_is_refused_at_load() {
    let model = |shape, mask| identity_model(DType::F32, shape, mask);
    for (spec, output, mask, words) in [
        (model(&[2, 5, 8], &[2, 5]), "z", "mask", "the model has no output \"z\"; it has [\"y\"]"),
        (model(&[2, 5, 8], &[2, 5]), "y", "m", "the model has no input \"m\"; it has [\"x\", \"mask\"]"),
        (model(&[2, 8], &[2, 5]), "y", "mask", "output y: f32[2,8] cannot be pooled: it has 2 axes"),
        (model(&[2, 5, 8], &[5]), "y", "mask", "mask: i64[5] is not its [N,tokens]"),
        (model(&[2, 5, 8], &[2, 1]), "y", "mask", "mask: i64[2,1] is not its [N,tokens]"),
        (identity_model(DType::I64, &[2, 5, 8], &[2, 5]), "y", "mask", "it does not hold floats"),
    ] {
        assert_refused(spec.pool(output, Pooling::masked_mean(mask)), ErrorKind::InvalidInput, words);
    }
}
