//! Constant folding, branch inlining, and the limits on what folding may cost.

use std::sync::Arc;

use vkserve::testing::graph::{Binary, Fact, Graph, Op, Unary, ValueId};
use vkserve::{Axis, DType, Tensor, TensorInfo};

use crate::net::{MATMUL, Net, Value, names, optimize_graph, optimized};

fn constant_bytes(graph: &Graph) -> usize {
    graph.facts().iter().filter_map(Fact::constant).map(|tensor| tensor.as_bytes().len()).sum()
}

/// `number`, repeated to fill `shape`.
fn filled(graph: &mut Graph, number: f32, shape: &[i64]) -> ValueId {
    let inputs = [graph.add_constant(Tensor::scalar(number)), graph.add_constant(Tensor::vector(shape.to_vec()))];
    graph.apply("fill", Op::Expand, &inputs).unwrap()
}

fn finished(mut graph: Graph, outputs: &[ValueId]) -> Graph {
    outputs.iter().for_each(|&value| graph.add_output(&format!("{value:?}"), value));
    optimize_graph(graph)
}

fn branch(function: impl Fn(Value) -> Value) -> Arc<Graph> {
    let net = Net::new(1);
    function(net.input(&[-2, 4])).output();
    Arc::new(net.graph.take())
}

fn choose<'a>(condition: Value<'a>, x: Value<'a>) -> Value<'a> {
    let then = branch(|x| x * x.map(Unary::Sigmoid));
    let otherwise = branch(|x| x.matmul(x.net.weight(&[4, 4]) * 2.0) + 1.0);
    condition.then(Op::If { then, otherwise }, &[x])
}

#[test]
fn constants_and_fixed_sizes_are_computed_once() {
    assert_eq!(optimized(|net| net.input(&[4]) / (net.weight(&[3, 4]).map(Unary::Exp) + 1.0).mean(&[0])), "Div");
    assert_eq!(optimized(|net| net.input(&[-2, 9]).sizes(&[1]).then(Op::Cast(DType::F32), &[]).map(Unary::Sqrt)), "");
}

#[test]
fn only_the_constants_in_use_are_kept() {
    let net = Net::new(0);
    net.weight(&[100]);
    (net.input(&[-1, 8]).matmul(net.weight(&[5, 8]).transpose(&[1, 0])) * net.weight(&[5])).output();
    assert_eq!(constant_bytes(&net.check()), 5 * 8 * size_of::<f32>());
}

#[test]
fn a_branch_on_a_constant_is_inlined_and_fused_with_its_surroundings() {
    let taken = |bound| optimized(|net| choose(net.number(1.0).less(bound), net.input(&[-2, 4])).map(Unary::Relu));
    assert_eq!([taken(2.0), taken(0.0)], ["Silu Relu", "MatMul"]);

    let nested = branch(|x| choose(x.sizes(&[1]).then(Op::Cast(DType::Bool), &[]), x));
    let outer = Op::If { then: branch(|x| x), otherwise: nested };
    let taken = |bound| optimized(|net| net.number(1.0).less(bound).then(outer.clone(), &[net.input(&[-2, 4])]));
    assert_eq!([taken(2.0), taken(0.0)], ["", "Silu"]);
}

#[test]
fn both_sides_of_any_other_branch_are_optimised() {
    let net = Net::new(0);
    choose(net.input(&[]).less(0.0), net.input(&[-2, 4])).output();
    let graph = net.check();
    let Op::If { then, otherwise } = &graph.nodes()[1].op else { panic!("{}", names(&graph)) };
    assert_eq!([names(then), names(otherwise)], ["Silu", "MatMul"]);
}

#[test]
fn the_weights_of_nested_branches_become_those_of_the_outermost_graph() {
    let wide = |seed: f32| branch(move |x| x.matmul(x.net.weight(&[4, 20]) * seed));
    let inner = Op::If { then: wide(2.0), otherwise: wide(3.0) };
    let nested = branch(|x| x.mean(&[0, 1]).less(0.0).then(inner.clone(), &[x]));
    for bound in [-9.0, 9.0] {
        let net = Net::new(0);
        let outer = Op::If { then: nested.clone(), otherwise: wide(4.0) };
        net.input(&[]).less(bound).then(outer, &[net.input(&[-2, 4])]).output();
        assert_eq!(constant_bytes(&net.check()), (3 * 4 * 20 + 1) * size_of::<f32>());
    }
}

#[test]
fn an_operator_that_fails_on_constants_is_left_to_fail_in_a_run() {
    let mut graph = Graph::default();
    let operands = [7_i64, 0].map(|number| graph.add_constant(Tensor::scalar(number)));
    let quotient = graph.apply("divide", Op::Binary(Binary::Div), &operands).unwrap();
    assert_eq!(names(&finished(graph, &[quotient])), "Div");
}

#[test]
fn a_small_graph_cannot_fold_into_a_large_one() {
    let mut graph = Graph::default();
    let huge = filled(&mut graph, 1.0, &[1 << 15, 1 << 15]);
    assert_eq!(names(&finished(graph, &[huge])), "Expand");

    let mut graph = Graph::default();
    let many: Vec<_> = (0..500).map(|index| filled(&mut graph, index as f32, &[1 << 20])).collect();
    assert!(constant_bytes(&finished(graph, &many)) < 65 << 20);

    let mut graph = Graph::default();
    let seed = filled(&mut graph, 1.0, &[1 << 20]);
    let doubled = (0..20).fold(seed, |x, _| graph.apply("double", Op::Concat { axis: 0 }, &[x, x]).unwrap());
    assert!(constant_bytes(&finished(graph, &[doubled])) < 65 << 20);
}

#[test]
fn a_small_graph_cannot_demand_much_arithmetic() {
    let mut graph = Graph::default();
    let matrix = filled(&mut graph, 1.0, &[1024, 1024]);
    let product = graph.apply("square", MATMUL, &[matrix, matrix]).unwrap();
    assert_eq!(names(&finished(graph, &[product])), "MatMul");
}

#[test]
fn a_long_chain_needs_no_stack() {
    const LENGTH: usize = 20_000;
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None)])));
    let mut chain = |function| (0..LENGTH).fold(x, |x, _| graph.apply("link", Op::Unary(function), &[x]).unwrap());
    let read = chain(Unary::Tanh);
    let _unread = chain(Unary::Sin);
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let optimized = small_stack.spawn(move || finished(graph, &[read])).unwrap().join().unwrap();
    assert_eq!(optimized.nodes().len(), LENGTH);
}
