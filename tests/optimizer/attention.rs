//! The fusion of attention, in the forms that exporters write.

use vkserve::Tensor;
use vkserve::testing::graph::{Op, Unary};

use crate::net::{Value, optimized};

/// Computes the weight of each value from the queries `[N,2,5,4]` and the keys `[N,2,L,4]`.
type Weights = for<'a> fn(Value<'a>, Value<'a>) -> Value<'a>;

fn operators_of(weights: Weights) -> String {
    optimized(|net| {
        let queries = net.input(&[-3, 2, 5, 4]);
        let keys = net.input(&[-3, 2, -6, 4]);
        weights(queries, keys).matmul(keys.map(Unary::Sin))
    })
    .replace("Sin ", "")
}

fn transposed(k: Value) -> Value {
    k.transpose(&[0, 1, 3, 2])
}

/// Returns a mask that is true for all of the first query's keys, and for some keys of the other queries.
fn hidden(q: Value) -> Value {
    q.net.constant(Tensor::new([5, 6], (0..30).map(|index| index < 6 || index % 4 == 0).collect()).unwrap())
}

fn guarded(weights: Value) -> Value {
    weights.map(Unary::IsNan).select(weights.net.number(0.0), weights)
}

#[test]
fn scales_are_gathered_from_queries_keys_and_scores() {
    let cases: &[Weights] = &[
        |q, k| q.matmul(transposed(k)).softmax(3),
        |q, k| (q.matmul(transposed(k)) / 2.0).softmax(-1),
        |q, k| (q * 0.7).matmul(transposed(k) * 0.7).softmax(-1),
        |q, k| (0.5 * (q / 3.0).matmul(transposed(k * 2.0))).softmax(-1),
        |q, k| {
            let flat = k.reshape(&[k.net.list(&[-1]), k.sizes(&[2, 3])]).transpose(&[0, 2, 1]);
            q.matmul(flat.reshape(&[k.sizes(&[0, 1, 3, 2])]) * 0.5).softmax(-1)
        },
    ];
    for (index, &weights) in cases.iter().enumerate() {
        assert_eq!(operators_of(weights), "Attention", "case {index}");
    }
}

#[test]
fn masks_become_one_term() {
    let cases: &[(&str, Weights)] = &[
        ("", |q, k| (q.matmul(transposed(k)) * 0.5 + q.net.input(&[-3, 1, 1, -6])).softmax(-1)),
        ("Mul ", |q, k| ((q.net.input(&[-6]) + q.matmul(transposed(k))) * 0.5).softmax(-1)),
        ("Add ", |q, k| (q.matmul(transposed(k)) + q.net.weight(&[2, 5, 6]) + q.net.input(&[-3, 1, 1, 6])).softmax(-1)),
        ("", |q, k| hidden(q).select(q.net.number(f32::MIN), q.matmul(transposed(k))).softmax(-1)),
        ("", |q, k| hidden(q).select(q.matmul(transposed(k)), q.net.number(f32::NEG_INFINITY)).softmax(-1)),
        ("Less Select ", |q, k| {
            q.net.input(&[6]).less(0.0).select(q.net.number(f32::MIN), q.matmul(transposed(k))).softmax(-1)
        }),
    ];
    for (index, &(mask, weights)) in cases.iter().enumerate() {
        assert_eq!(operators_of(weights), format!("{mask}Attention"), "case {index}");
    }
}

#[test]
fn a_mask_may_repeat_a_lone_query_or_key() {
    for (queries, keys) in [(-1, -6), (-5, -1), (1, 1)] {
        let names = optimized(|net| {
            let scores = net.input(&[1, 2, queries, 4]).matmul(transposed(net.input(&[1, 2, keys, 4])));
            (scores + net.input(&[-5, -6])).softmax(-1).matmul(net.input(&[-6, 3]))
        });
        assert!(names.ends_with("Attention"), "{names}");
    }
}

#[test]
fn a_row_that_is_wholly_masked_is_zero_only_behind_a_guard() {
    fn masked<'a>(q: Value<'a>, k: Value<'a>) -> Value<'a> {
        (q.matmul(transposed(k)) + hidden(q).select(q.net.number(f32::NEG_INFINITY), q.net.number(0.0))).softmax(-1)
    }
    assert_eq!(operators_of(masked), "Attention");
    assert_eq!(operators_of(|q, k| guarded(masked(q, k))), "Attention");
}

#[test]
fn reading_the_shape_of_the_scores_does_not_keep_them() {
    let names = optimized(|net| {
        let x = net.input(&[-3, 2, -5, 4]);
        let scores = x.matmul(transposed(x));
        scores.shape().output();
        scores.softmax(-1).matmul(x)
    });
    assert!(names.ends_with("Concat Attention"), "{names}");
}

#[test]
fn what_differs_from_attention_or_is_read_elsewhere_is_left() {
    let cases: &[Weights] = &[
        |q, k| q.matmul(transposed(k)).softmax(2),
        |q, k| q.matmul(transposed(k)).then(Op::Softmax { axis: -1, log: true }, &[]),
        |q, k| q.matmul(transposed(k)).softmax(-1).output(),
        |q, k| (q.matmul(transposed(k)).output() * 0.5).softmax(-1),
        |q, k| guarded(q.matmul(transposed(k)).softmax(-1).output()),
        |q, k| (q.matmul(transposed(k)) * q.net.weight(&[2, 1, 1])).softmax(-1),
        // Scores are not lost in this fill, so a wholly hidden row would differ.
        |q, k| hidden(q).select(q.net.number(-1e4), q.matmul(transposed(k))).softmax(-1),
        |q, k| (hidden(q).select(q.net.number(f32::MIN), q.matmul(transposed(k))) * 1e-38).softmax(-1),
        |q, k| {
            let weights = q.matmul(transposed(k)).softmax(-1);
            weights.map(Unary::IsNan).select(q.net.number(1.0), weights)
        },
    ];
    for (index, &weights) in cases.iter().enumerate() {
        let names = operators_of(weights);
        assert!(names.contains("Softmax") && !names.contains("Attention"), "case {index}: {names}");
    }
}
