//! f16 and bf16 weights stay in 16 bits from the file to the device, and give the same answers as f32 weights.

use std::slice;

use prost::Message;
use test_macros::test_needing;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_bytes;
use vkserve::testing::optimize::optimize;
use vkserve::{Engine, Precision, Tensor, f16};

use crate::build::*;
use crate::common::relative_error;

const BF16: i32 = 16;
const SIDE: usize = 96;

/// Seeded multiples of 1/128, which all three types hold exactly, stored as `code`.
fn stored(name: &str, shape: &[usize], code: i32) -> TensorProto {
    let mut rng = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
    let values: Vec<_> = (0..shape.iter().product()).map(|_| f32::from(rng.i8(..)) / 128.0).collect();
    let upper_half = |value: &f32| f16::from_bits((value.to_bits() >> 16) as u16);
    let tensor = match code {
        F32 => floats(&values),
        F16 => halves(&values),
        _ => Tensor::vector(values.iter().map(upper_half).collect()),
    };
    TensorProto { data_type: code, ..weight(name, &tensor.reshape(shape).unwrap()) }
}

/// Computes in f32, with a weight stored as `code` for every kind of reader.
fn network(code: i32) -> ModelProto {
    let weights: [(&str, &[usize]); 6] = [
        ("table", &[200, SIDE]),
        ("positions", &[64, SIDE]),
        ("queries", &[SIDE, SIDE]),
        ("keys", &[SIDE, SIDE]),
        ("filters", &[24, SIDE, 3]),
        ("spreading", &[24, 70, 3]),
    ];
    let mut nodes: Vec<_> =
        weights.iter().map(|(name, _)| cast(&format!("{name} = Cast stored_{name}"), F32)).collect();
    nodes.extend([
        node("rows = Gather table ids"),
        node("placed = Add rows positions"),
        node("turned = Transpose keys"),
        node("q = MatMul placed queries"),
        node("k = MatMul placed turned"),
        node("both = Sub q k"),
        node_with("planes = Transpose both", [ints("perm", &[0, 2, 1])]),
        node("filtered = Conv planes filters"),
        node_with("y = ConvTranspose filtered spreading", [ints("strides", &[2])]),
    ]);
    let initializer = weights.iter().map(|(name, shape)| stored(&format!("stored_{name}"), shape, code)).collect();
    model(18, GraphProto { initializer, ..graph(vec![input("ids", I64, &[-1, 64])], nodes, "y") })
}

/// The answer to one request, and the bytes of the weights on the device.
fn run_on(engine: &Engine, code: i32, precision: Precision) -> (Vec<f32>, u64) {
    let ids = Tensor::new([2, 64], (0..128).map(|at| at * 7 % 200).collect::<Vec<i64>>()).unwrap();
    let run = |model: &vkserve::Model| {
        let answer = infer(model, slice::from_ref(&ids))?.remove(0).into_vec()?;
        Ok((answer, model.stats().weight_bytes))
    };
    with_model(engine, spec(&network(code)).precision(precision), run).unwrap()
}

#[test]
fn weights_that_are_only_rearranged_keep_their_size_through_the_optimiser() {
    let cpu_pool = CpuPool::new(Some(1));
    let evaluate = |op: &_, inputs: &_| cpu_pool.evaluate(op, inputs);
    let bytes = |code| {
        let graph = read_bytes(network(code).encode_to_vec().into(), &evaluate).unwrap();
        optimize(graph, &evaluate).unwrap().weight_bytes()
    };
    for code in [F16, BF16] {
        assert!(bytes(code) < bytes(F32) / 2 + 100, "{} beside {}", bytes(code), bytes(F32));
    }
}

#[test]
fn the_cpu_gives_the_answer_of_f32_weights_in_less_memory() {
    let (expected, wide) = run_on(cpu(), F32, Precision::F32);
    for code in [F16, BF16] {
        let (answer, narrow) = run_on(cpu(), code, Precision::F32);
        assert!(answer == expected && narrow < wide);
    }
}

#[test_needing(vulkan)]
fn a_gpu_reads_16_bit_weights_as_stored_in_f32_and_in_f16() {
    let engine = gpu();
    let (expected, wide) = run_on(&engine, F32, Precision::F32);
    for code in [F16, BF16] {
        let (answer, narrow) = run_on(&engine, code, Precision::F32);
        assert!(relative_error(&answer, &expected) < 1e-6);
        assert!(narrow < wide * 6 / 10, "{narrow} beside {wide}");
        assert!(relative_error(&run_on(&engine, code, Precision::F16).0, &expected) < 2e-3);
    }
}
