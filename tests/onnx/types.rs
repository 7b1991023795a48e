//! Floats of other widths than f32.

use std::slice;

use prost::Message;
use test_macros::test_on;
use vkserve::ErrorKind::InvalidModel;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_bytes;
use vkserve::{Tensor, f16};

use crate::build::*;

fn prefers_f16(model: &ModelProto) -> bool {
    let cpu_pool = CpuPool::new(Some(1));
    read_bytes(model.encode_to_vec().into(), &|op, inputs| cpu_pool.evaluate(op, inputs)).unwrap().has_f16_values()
}

#[test]
fn an_f16_graph_keeps_its_types_and_prefers_f16() {
    let nodes = vec![constant("w", &halves(&[0.5, 4.0])), node("y = Mul x w")];
    let model = model(18, graph(vec![input("x", F16, &[2])], nodes, "y"));
    assert_eq!(run(&model, &[halves(&[3.0, -1.5])]), [halves(&[1.5, -6.0])]);
    assert!(prefers_f16(&model));
}

#[test]
fn f16_inside_f32_ends_prefers_f16() {
    let model = model(18, x_to_y(vec![cast("a = Cast x", F16), node("b = Relu a"), cast("y = Cast b", F32)]));
    assert!(prefers_f16(&model));
}

#[test]
fn f16_weights_alone_leave_a_model_in_f32() {
    let nodes = vec![constant("h", &halves(&[1.0])), node("n = Neg h"), cast("w = Cast n", F32), node("y = Mul x w")];
    let model = model(18, x_to_y(nodes));
    assert_eq!(run(&model, &[floats(&[1.000_1])]), [floats(&[-1.000_1])]);
    assert!(!prefers_f16(&model));
}

#[test]
fn a_cast_to_f16_in_an_f32_graph_rounds() {
    let model = model(18, x_to_y(vec![cast("h = Cast x", F16), cast("y = Cast h", F32)]));
    assert_eq!(run(&model, &[floats(&[1.000_1, 1e5])]), [floats(&[1.0, f32::INFINITY])]);
    assert!(!prefers_f16(&model));
}

#[test_on(cpu, vulkan)]
fn f64_is_computed_in_f64_and_is_an_input_and_an_output(device: TestDevice) {
    let epoch = TensorProto { name: "epoch".into(), data_type: F64, double_data: vec![1.7e9], ..Default::default() };
    // Softsign is lowered with a literal 1, and Pow with casts.
    let nodes = vec![node("d = Sub x epoch"), node("s = Softsign d"), constant("two", &Tensor::scalar(2_i64))];
    let nodes = [nodes, vec![node("y = Pow s two"), cast("narrow = Cast d", F32)]].concat();
    let graph = GraphProto { initializer: vec![epoch], ..graph(vec![input("x", F64, &[-1])], nodes, "y narrow") };
    let stamps = Tensor::vector(vec![1.7e9 + 0.5, 1.7e9 + 6.0]);
    let expected = [Tensor::vector(vec![(0.5_f64 / 1.5).powi(2), (6.0_f64 / 7.0).powi(2)]), floats(&[0.5, 6.0])];
    let outputs =
        with_model(&engine_on(device), spec(&model(18, graph)), |model| infer(model, slice::from_ref(&stamps)));
    assert_eq!(outputs.unwrap(), expected);
}

#[test]
fn an_output_must_have_its_declared_type() {
    let graph = GraphProto { output: vec![input("y", I64, &[1])], ..x_to_y(vec![node("y = Abs x")]) };
    assert_refused(spec(&model(18, graph)), InvalidModel, "declared as i64 but computed as f32");
}

#[test]
fn f16_weights_of_any_length_are_widened_exactly() {
    for count in [1, 2, 3, 4095, 4096, 4097, 20_001] {
        let narrow: Vec<_> = (0..count).map(f16::from_bits).collect();
        let wide = narrow.iter().map(|value| value.to_f32()).collect();
        let narrow = Tensor::vector(narrow);
        let cast = node_with("y = Cast w", [int("to", F32)]);
        let expected = [Tensor::vector::<f32>(wide)];
        let listed = GraphProto { initializer: vec![weight("w", &narrow)], ..graph(vec![], vec![cast.clone()], "y") };
        assert_eq!(run(&model(18, listed), &[]), expected);
        assert_eq!(run(&model(18, graph(vec![], vec![constant("w", &narrow), cast], "y")), &[]), expected);
    }
}
