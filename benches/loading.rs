//! Loads ONNX graphs of 1,000 and of 10,000 nodes on the CPU: `cargo bench --bench loading`.
//!
//! A ratio near 10 means that loading is linear in the graph, and one near 100 that something is quadratic.

#[allow(dead_code)]
#[path = "../tests/onnx/build.rs"]
mod build;
#[path = "../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use build::*;
use vkserve::{ModelSpec, Tensor};

const SIZES: [usize; 2] = [1_000, 10_000];
const ROUNDS: usize = 3;

/// Builds a graph of about this many nodes.
type GraphBuilder = fn(usize) -> GraphProto;

const GRAPHS: [(&str, GraphBuilder); 7] = [
    ("residual layers", layers),
    ("layers in reverse order", reversed),
    ("matmuls of one input", fan_out),
    ("shape arithmetic", reshapes),
    ("a run of biases", biases),
    ("an input and an output each", many_inputs),
    ("branches", branches),
];

fn main() {
    println!("{:<28} {:>12} {:>12} {:>6}", "graph", "1,000 nodes", "10,000 nodes", "ratio");
    for (name, build_graph) in GRAPHS {
        let specs = SIZES.map(|nodes| spec(&model(18, build_graph(nodes))));
        // The sizes take turns, so that a busy machine slows both.
        let mut small = Duration::MAX;
        let mut large = Duration::MAX;
        for _ in 0..ROUNDS {
            small = small.min(load_time(&specs[0]));
            large = large.min(load_time(&specs[1]));
        }
        println!("{name:<28} {small:>12.1?} {large:>12.1?} {:>6.1}", large.div_duration_f64(small));
    }
}

fn load_time(spec: &ModelSpec) -> Duration {
    let engine = cpu();
    let start = Instant::now();
    with_model(engine, spec.clone(), |_| Ok(start.elapsed())).unwrap()
}

/// Repeats `block` to make `nodes` nodes. `#` stands for the block's number and `@` for the next one's, so a block
/// leads from `x#` to `x@`. A block may read a matrix `w#` and a vector `b#`.
fn repeat(block: &[&str], nodes: usize) -> GraphProto {
    let count = nodes / block.len();
    let numbered = |line: &str, at: usize| line.replace('#', &at.to_string()).replace('@', &(at + 1).to_string());
    let lines = (0..count).flat_map(|at| block.iter().map(move |line| node(&numbered(line, at))));
    let weights = |at: usize| {
        let values = |count| (0..count).map(|index| (at + index) as f32).collect();
        let matrix = weight(&format!("w{at}"), &Tensor::new([8, 8], values(64)).unwrap());
        [matrix, weight(&format!("b{at}"), &Tensor::vector(values(8)))]
    };
    let graph = graph(vec![input("x0", F32, &[-1, 8])], lines.collect(), &format!("x{count}"));
    GraphProto { initializer: (0..count).flat_map(weights).collect(), ..graph }
}

fn layers(nodes: usize) -> GraphProto {
    repeat(&["p# = MatMul x# w#", "q# = Add p# b#", "s# = Sigmoid q#", "t# = Mul q# s#", "x@ = Add t# x#"], nodes)
}

fn reversed(nodes: usize) -> GraphProto {
    let mut graph = layers(nodes);
    graph.node.reverse();
    graph
}

fn fan_out(nodes: usize) -> GraphProto {
    repeat(&["p# = MatMul x0 w#", "x@ = Max x# p#"], nodes)
}

fn reshapes(nodes: usize) -> GraphProto {
    repeat(&["s# = Shape x#", "t# = Transpose x#", "r# = Reshape t# s#", "x@ = Tanh r#"], nodes)
}

fn biases(nodes: usize) -> GraphProto {
    let mut graph = repeat(&["x@ = Add x# b#"], nodes);
    graph.node[0] = node("x1 = MatMul x0 w0");
    graph
}

fn many_inputs(nodes: usize) -> GraphProto {
    let input = (0..nodes).map(|at| input(&format!("x{at}"), F32, &[-1, 8])).collect();
    let output = (0..nodes).flat_map(|at| untyped(&format!("y{at}"))).collect();
    GraphProto { input, output, ..repeat(&["y# = Relu x#"], nodes) }
}

fn branches(nodes: usize) -> GraphProto {
    let mut outer = repeat(&["x@ = If c"], nodes / 3);
    outer.input.push(input("c", BOOL, &[]));
    for (at, choice) in outer.node.iter_mut().enumerate() {
        let branch = |name, operator| subgraph(name, graph(vec![], vec![node(&format!("y = {operator} x{at}"))], "y"));
        choice.attribute = vec![branch("then_branch", "Tanh"), branch("else_branch", "Abs")];
    }
    outer
}
