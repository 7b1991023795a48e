//! The host memory that a load takes.
#![cfg(target_os = "linux")]

use prost::Message;
use test_macros::test_needing;
use vkserve::Tensor;

use crate::build::*;
use crate::common::peak_memory::{MIB, On, assert_load_takes_at_most, bound};

/// Bytes of weights in the file. Four copies of `LARGE` exceed the memory bound.
const SMALL: usize = 64 * MIB;
const LARGE: usize = 192 * MIB;
/// Four copies of `SMALL` would fit in the memory bound, so those models get this tighter limit.
const TWO_COPIES: usize = SMALL * 5 / 2 + 16 * MIB;
const WIDTH: i64 = 1024;
const U8: i32 = 2;
const I8: i32 = 3;

/// `count` matrices, named `w0`, `w1` and so on, that together take `bytes`.
fn matrices(data_type: i32, count: usize, bytes: usize) -> Vec<TensorProto> {
    let bytes = bytes / count;
    let dtype = TYPES.iter().find(|(code, _)| *code == data_type).unwrap().1;
    let dims = vec![(bytes / dtype.size()) as i64 / WIDTH, WIDTH];
    let raw_data = [1, 2, 3, 4, 5, 6, 7, 8].repeat(bytes / 8).into();
    let first = TensorProto { dims, data_type, raw_data, ..Default::default() };
    (0..count).map(|at| TensorProto { name: format!("w{at}"), ..first.clone() }).collect()
}

/// Applies `layer` to `x` and each of the weights, and adds up the results.
fn sum_of(x: ValueInfoProto, initializer: Vec<TensorProto>, layer: impl Fn(usize) -> NodeProto) -> GraphProto {
    let terms: Vec<_> = (0..initializer.len()).map(|at| format!("y{at}")).collect();
    let nodes = (0..terms.len()).map(layer).chain([node(&format!("y = Sum {}", terms.join(" ")))]);
    GraphProto { initializer, ..graph(vec![x], nodes.collect(), "y") }
}

fn lookups(data_type: i32, count: usize) -> GraphProto {
    sum_of(input("x", I64, &[-1]), matrices(data_type, count, SMALL), |at| node(&format!("y{at} = Gather w{at} x")))
}

/// Linear layers as PyTorch exports them, so that each weight is transposed when the model loads.
fn matmuls(data_type: i32, count: usize, bytes: usize) -> GraphProto {
    let layer = |at| node_with(&format!("y{at} = Gemm x w{at}"), [int("transB", 1)]);
    sum_of(input("x", data_type, &[-1, WIDTH]), matrices(data_type, count, bytes), layer)
}

fn in_constant_nodes(mut graph: GraphProto) -> GraphProto {
    let constants = graph.initializer.drain(..).map(|weight| constant_of(&weight.name.clone(), weight));
    graph.node.splice(..0, constants);
    graph
}

fn quantised_matmuls(data_type: i32, count: usize, bytes: usize) -> GraphProto {
    let layer = |at| node_with(&format!("y{at} = Gemm x real{at}"), [int("transB", 1)]);
    let mut graph = sum_of(input("x", F32, &[-1, WIDTH]), matrices(data_type, count, bytes), layer);
    graph.node.splice(..0, (0..count).map(|at| node(&format!("real{at} = DequantizeLinear w{at} scale"))));
    graph.initializer.push(weight("scale", &Tensor::scalar(0.5_f32)));
    graph
}

/// A hundred layers with one square matrix of 4 MiB.
fn matmuls_sharing_a_weight() -> GraphProto {
    let layers = (0..100).map(|at| node(&format!("x{} = MatMul x{at} w0", at + 1))).collect();
    GraphProto { initializer: matrices(F32, 1, 4 * MIB), ..graph(vec![input("x0", F32, &[-1, WIDTH])], layers, "x100") }
}

fn check(limit: usize, on: On, graph: impl FnOnce() -> GraphProto) {
    assert_load_takes_at_most(limit, on, |folder| {
        std::fs::write(folder.join("model.onnx"), model(18, graph()).encode_to_vec()).unwrap();
        folder.join("model.onnx")
    });
}

macro_rules! loads {
    ($($test:ident: $limit:expr, $on:ident, $graph:expr;)+) => {$(
        loads!(@test $test, $on, check($limit, On::$on, || $graph));
    )+};
    (@test $test:ident, Cpu, $body:expr) => {
        #[test]
        fn $test() {
            $body;
        }
    };
    (@test $test:ident, $vulkan:ident, $body:expr) => {
        #[test_needing(vulkan)]
        fn $test() {
            $body;
        }
    };
}

loads! {
    f32_layers_take_little_more_than_two_copies: TWO_COPIES, Cpu, matmuls(F32, 16, SMALL);
    one_f32_layer_takes_little_more_than_two_copies: TWO_COPIES, Cpu, matmuls(F32, 1, SMALL);
    f32_constant_nodes_take_little_more_than_two_copies: TWO_COPIES, Cpu, in_constant_nodes(matmuls(F32, 16, SMALL));
    f16_tables_take_little_more_than_two_copies: TWO_COPIES, Cpu, lookups(F16, 16);
    one_f16_table_takes_little_more_than_two_copies: TWO_COPIES, Cpu, lookups(F16, 1);
    f16_constant_nodes_take_little_more_than_two_copies: TWO_COPIES, Cpu, in_constant_nodes(lookups(F16, 16));
    f16_layers_load_within_the_bound: bound(LARGE), Cpu, matmuls(F16, 16, LARGE);
    one_f16_layer_loads_within_the_bound: bound(LARGE), Cpu, matmuls(F16, 1, LARGE);
    quantised_layers_load_within_the_bound: bound(SMALL), Cpu, quantised_matmuls(U8, 16, SMALL);
    layers_that_share_a_weight_load_within_the_bound: bound(4 * MIB), Cpu, matmuls_sharing_a_weight();
    f32_layers_load_within_the_bound_on_vulkan: bound(LARGE), Vulkan, matmuls(F32, 16, LARGE);
    f16_layers_load_within_the_bound_on_vulkan: bound(LARGE), Vulkan, matmuls(F16, 16, LARGE);
    f16_layers_are_freed_as_they_are_packed_for_vulkan: 2 * LARGE + 128 * MIB, VulkanWithTwoCompilers, matmuls(F16, 16, LARGE);
    quantised_layers_load_within_the_bound_on_vulkan: bound(LARGE), Vulkan, quantised_matmuls(I8, 48, LARGE);
    one_f16_layer_is_packed_in_parts_for_vulkan: 2 * LARGE + 128 * MIB, VulkanWithTwoCompilers, matmuls(F16, 1, LARGE);
}

#[test]
fn a_tiny_file_whose_constants_would_fold_into_gigabytes_loads_in_little_memory() {
    // Ten constants of 512 MiB, each within the importer's limit, and 2 GiB more in parts small enough to fold.
    let sizes = [[128 * MIB; 10].as_slice(), &[MIB; 500]].concat();
    let term = |(at, size): (usize, usize)| {
        let shape = constant(&format!("shape{at}"), &Tensor::vector(vec![size as i64]));
        let fill = constant(&format!("fill{at}"), &Tensor::scalar(at as f32));
        let spread = node(&format!("big{at} = Expand fill{at} shape{at}"));
        [shape, fill, spread, node(&format!("y{at} = Gather big{at} x"))]
    };
    let outputs: Vec<_> = (0..sizes.len()).map(|at| format!("y{at}")).collect();
    let nodes = sizes.into_iter().enumerate().flat_map(term).collect();
    check(bound(0), On::Cpu, || graph(vec![input("x", I64, &[1])], nodes, &outputs.join(" ")));
}
