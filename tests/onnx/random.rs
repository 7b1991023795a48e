//! Random operators: fresh noise for each request and row, unless the file gives a seed.

use test_macros::test_on;
use vkserve::{Model, Tensor};

use crate::build::*;

/// Gives `check` the model of `graph`, loaded on `device`.
fn check_model(device: TestDevice, graph: GraphProto, check: impl Fn(&Model)) {
    let checked = with_model(&engine_on(device), spec(&model(18, graph)), |model| {
        check(model);
        Ok(())
    });
    checked.unwrap();
}

/// Adds to `x` the `n` that `nodes` make.
fn adding(shape: &[i64], mut nodes: Vec<NodeProto>) -> GraphProto {
    nodes.push(node("y = Add x n"));
    graph(vec![input("x", F32, shape)], nodes, "y")
}

fn draw(model: &Model, shape: [usize; 2]) -> Vec<f32> {
    let zeros = Tensor::new(shape, vec![0.0_f32; shape[0] * shape[1]]).unwrap();
    infer(model, &[zeros]).unwrap().remove(0).into_vec().unwrap()
}

fn have_nothing_in_common(a: &[f32], b: &[f32]) -> bool {
    a.iter().zip(b).filter(|(a, b)| a == b).count() < 2
}

#[test_on(cpu, vulkan)]
fn each_request_and_each_row_draws_its_own_noise_and_requests_still_merge(device: TestDevice) {
    for rows in [-1, 1] {
        check_model(device, adding(&[rows, 9], vec![node("n = RandomNormalLike x")]), |model| {
            assert!(have_nothing_in_common(&draw(model, [1, 9]), &draw(model, [1, 9])));
            assert_eq!(model.stats().unbatchable, None);
            assert_eq!(model.stats().fallbacks, [] as [String; 0]);
            if rows < 0 {
                let both = draw(model, [2, 9]);
                assert!(have_nothing_in_common(&both[..9], &both[9..]));
            }
        });
    }
}

#[test_on(cpu, vulkan)]
fn noise_of_a_fixed_shape_is_not_folded_and_not_shared_among_merged_requests(device: TestDevice) {
    check_model(device, adding(&[-1, 9], vec![node_with("n = RandomUniform", [ints("shape", &[9])])]), |model| {
        assert!(have_nothing_in_common(&draw(model, [1, 9]), &draw(model, [1, 9])));
        assert!(model.stats().unbatchable.unwrap().ends_with("would give all rows the same noise"));
    });
}

#[test_on(cpu, vulkan)]
fn two_equal_nodes_draw_different_numbers(device: TestDevice) {
    let nodes = vec![node("a = RandomUniformLike x"), node("b = RandomUniformLike x"), node("n = Sub a b")];
    check_model(device, adding(&[-1, 9], nodes), |model| {
        assert!(have_nothing_in_common(&draw(model, [1, 9]), &[0.0; 9]))
    });
}

#[test_on(cpu, vulkan)]
fn noise_in_a_branch_that_a_shape_chooses_is_fresh(device: TestDevice) {
    let branch = || graph(vec![], vec![node_with("r = RandomNormal", [ints("shape", &[9])])], "r");
    let choice = node_with("n = If c", [subgraph("then_branch", branch()), subgraph("else_branch", branch())]);
    let nodes = vec![node("size = Size x"), constant("few", &Tensor::scalar(5_i64)), node("c = Less few size"), choice];
    check_model(device, adding(&[-1, 9], nodes), |model| {
        assert!(have_nothing_in_common(&draw(model, [1, 9]), &draw(model, [1, 9])));
    });
}

#[test_on(cpu, vulkan)]
fn a_seed_repeats_and_gives_the_distribution_that_was_asked_for(device: TestDevice) {
    let normal = node_with("n = RandomNormalLike x", [float("seed", 7.0), float("mean", 3.0), float("scale", 2.0)]);
    let uniform = node_with("n = RandomUniformLike x", [float("seed", 7.0), float("low", -1.0), float("high", 5.0)]);
    for (noise, mean, variance, kurtosis) in [(normal, 3.0, 4.0, 3.0), (uniform, 2.0, 3.0, 1.8)] {
        check_model(device, adding(&[-1, -1], vec![noise]), |model| {
            let values = draw(model, [4, 25_000]);
            assert!(values == draw(model, [4, 25_000]));
            assert!(model.stats().unbatchable.is_some(), "in a batch, a request would get another row's noise");
            let moment = |power| values.iter().map(|&x| (f64::from(x) - mean).powi(power)).sum::<f64>() / 1e5;
            assert!(moment(1).abs() < 0.03, "{}", moment(1));
            assert!((moment(2) / variance - 1.0).abs() < 0.02, "{}", moment(2));
            assert!((moment(4) / moment(2).powi(2) - kurtosis).abs() < 0.07, "{}", moment(4));
        });
    }
}
