//! The fusion of activations and norms.

use std::f32::consts::{FRAC_1_SQRT_2, SQRT_2};

use vkserve::Tensor;
use vkserve::testing::graph::Unary::*;
use vkserve::testing::graph::{Binary, Op, Unary};

use crate::net::{Function, Value, optimized};

const RELU6: Unary = Clip { min: 0.0, max: 6.0 };
const SLOPE: f32 = 0.797_884_6;

/// Returns the names of the nodes that are left of `function` after optimisation.
fn operators_of(function: Function) -> String {
    optimized(|net| function(net.input(&[-2, 3, 8]).map(Sinh))).strip_prefix("Sinh ").unwrap().to_owned()
}

pub fn layer_norm(x: Value) -> Value {
    let deviation = x - x.mean(&[-1]);
    deviation / (deviation.pow(2.0).mean(&[-1]) + 0.1).map(Sqrt)
}

#[test]
fn activations_are_found_in_any_order_of_their_factors() {
    let cases: &[(&str, Function)] = &[
        ("Silu", |x| x * x.map(Sigmoid)),
        ("Silu", |x| x.map(Sigmoid) * x),
        ("Mish", |x| x * x.map(Softplus).map(Tanh)),
        ("HardSwish", |x| x * x.map(HardSigmoid { alpha: 0.2, beta: 0.5 })),
        ("HardSwish", |x| x * (x + 3.0).map(RELU6) / 6.0),
        ("HardSwish", |x| x * ((x + 3.0).map(RELU6) / 6.0)),
        ("HardSigmoid", |x| (x + 3.0).map(RELU6) / 6.0),
        ("Gelu", |x| x * ((x / SQRT_2).map(Erf) + 1.0) * 0.5),
        ("Gelu", |x| (0.5 * x) * (1.0 + (x * FRAC_1_SQRT_2).map(Erf))),
        ("Gelu", |x| x * (((x / SQRT_2).map(Erf) + 1.0) / 2.0)),
        ("Gelu", |x| ((x / SQRT_2).map(Erf) * 0.5 + 0.5) * x),
        ("GeluTanh", |x| 0.5 * x * (1.0 + (SLOPE * (x + 0.044715 * x.pow(3.0))).map(Tanh))),
        ("GeluTanh", |x| x * (0.5 * ((SLOPE * (x * x * x * 0.044715 + x)).map(Tanh) + 1.0))),
        ("GeluTanh", |x| 0.5 * x * (1.0 + (x * SLOPE * (1.0 + 0.044715 * x * x)).map(Tanh))),
        ("LeakyRelu", |x| x.then(Op::Binary(Binary::PRelu), &[x.net.number(0.25)])),
    ];
    for (index, &(name, function)) in cases.iter().enumerate() {
        assert_eq!(operators_of(function), name, "case {index}");
    }
}

#[test]
fn functions_that_only_resemble_an_activation_are_left() {
    let cases: &[(&str, Function)] = &[
        ("Mul Sigmoid Mul", |x| x * (x * 1.702).map(Sigmoid)),
        ("Neg Sigmoid Mul", |x| x * x.map(Neg).map(Sigmoid)),
        ("Sigmoid Mul", |x| x * x.map(Sigmoid).output()),
        ("Tanh Mul", |x| x * x.map(Tanh)),
        ("Add Clip Mul Div", |x| x * (x + 3.0).map(RELU6) / 5.0),
        ("Div Erf Add Mul Mul", |x| x * ((x / 1.41).map(Erf) + 1.0) * 0.5),
        ("Div Erf Add Mul Mul", |x| x * ((x / SQRT_2).map(Erf) + 1.1) * 0.5),
        ("Div Erf Add Mul Mul", |x| (x * ((x / SQRT_2).map(Erf) + 1.0)).output() * 0.5),
        ("Div Erf Add Mul Mul", |x| x * ((x / SQRT_2).output().map(Erf) + 1.0) * 0.5),
        ("Mul Mul Tanh Add Mul", |x| 0.5 * x * ((SLOPE * x).map(Tanh) + 1.0)),
        // The half adds an axis.
        ("Div Erf Add Mul Mul", |x| {
            x * ((x / SQRT_2).map(Erf) + 1.0) * x.net.constant(Tensor::new([1; 4], vec![0.5_f32]).unwrap())
        }),
    ];
    for (index, &(names, function)) in cases.iter().enumerate() {
        assert_eq!(operators_of(function), names, "case {index}");
    }
}

#[test]
fn norms_are_found_with_their_scale_and_bias() {
    let cases: &[Function] = &[
        layer_norm,
        |x| layer_norm(x) * x.net.weight(&[8]) + x.net.weight(&[8]),
        |x| (x.net.weight(&[8]) + layer_norm(x)) * x.net.weight(&[1, 8]) * 2.0 + 1.0,
        |x| (x - x.mean(&[2])) / (((x - x.mean(&[2])) * (x - x.mean(&[2]))).mean(&[2]) + 0.1).map(Sqrt),
        |x| x.net.weight(&[8]) * (x * (1.0 / (x.pow(2.0).mean(&[-1]) + 0.1).map(Sqrt))),
        |x| (0.1 + (x * x).mean(&[1, 2])).map(Sqrt).map(Reciprocal) * x,
        |x| x * ((x * x).mean(&[1]) + 0.1).pow(-0.5),
        |x| x.then(Op::Normalize { axes: vec![2], epsilon: 0.1, center: true }, &[]) * x.net.weight(&[3, 1]),
    ];
    for (index, &function) in cases.iter().enumerate() {
        assert_eq!(operators_of(function), "Normalize", "case {index}");
    }
}

#[test]
fn a_norm_takes_only_what_belongs_to_it() {
    fn rms(x: Value) -> Value {
        x / ((x * x).mean(&[-1]) + 0.1).map(Sqrt)
    }
    let cases: &[(&str, Function)] = &[
        ("ReduceMean Sub Normalize", |x| rms(x - x.mean(&[1]))),
        ("ReduceMean Sub Normalize", |x| rms(x - x.mean(&[-1]).output())),
        ("Normalize Mul", |x| layer_norm(x).output() * x.net.weight(&[8])),
        ("Normalize Add", |x| layer_norm(x) + x.net.weight(&[3, 8])),
        ("Normalize Mul", |x| layer_norm(x) * x.net.weight(&[2, 1, 1, 8])),
        ("Normalize Mul", |x| layer_norm(x) * x.net.input(&[8])),
        ("Pow ReduceMean Add Sqrt Div", |x| x / (x.pow(4.0).mean(&[-1]) + 0.1).map(Sqrt)),
        ("Mul ReduceMean Add Sqrt Div", |x| x / ((x * x).mean(&[-1]).output() + 0.1).map(Sqrt)),
        ("Mul ReduceMean Sqrt Add Div", |x| x / ((x * x).mean(&[-1]).map(Sqrt) + 0.1)),
    ];
    for (index, &(names, function)) in cases.iter().enumerate() {
        assert_eq!(operators_of(function), names, "case {index}");
    }
}
