//! Random graphs of every family of operator give the reference's answers: optimised or not, on the CPU and on Vulkan.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use test_macros::test_needing;
use vkserve::testing::backend::{Device, DeviceDesc, Diagnostics, TestOverrides};
use vkserve::testing::cpu::{self, CpuPool};
use vkserve::testing::graph::{
    Cell, Coordinates, Direction, Filter, Graph, Op, PadMode, PoolKind, Recurrence, Reduction, Resampling, Unary,
    ValueId,
};
use vkserve::testing::vulkan;
use vkserve::{Axis, Precision, Tensor, TensorInfo};

use crate::common::{self, hazards};
use crate::net::{Net, Value, agree, names, optimize_graph, window};
use crate::random::{SIZE, grow, pick, step};
use crate::reference::{self, Array};

const TOLERANCE: f32 = 1e-4;

/// Adds a node that no rule looks for, and that leaves its result in some odd layout.
fn other_step<'a>(x: Value<'a>, other: Value<'a>) -> Option<Value<'a>> {
    let net = x.net;
    let shape = x.tensor().shape().to_vec();
    let axis = pick(net, &Vec::from_iter(0..shape.len().max(1)));
    let size = *shape.get(axis)? as i64;
    let along = net.list(&[axis as i64]);
    let apply = |op, inputs: &[Value]| net.try_apply(op, inputs).ok();
    let flag = || pick(net, &[false, true]);
    let indices = |shape: &[usize]| {
        let drawn = (0..shape.iter().product()).map(|_| net.random.borrow_mut().i64(-size..size));
        net.constant(Tensor::new(shape, drawn.collect()).unwrap())
    };
    let axis = axis as isize;
    match pick(net, &Vec::from_iter(0..12)) {
        0 => {
            let [start, end, step] = pick(net, &[[1, 9, 1], [0, 9, 2], [-1, -9, -1]]).map(|it| net.list(&[it]));
            apply(Op::Slice, &[x, start, end, along, step]).filter(|_| size > 1)
        }
        1 => apply(Op::Concat { axis }, &[x, pick(net, &[x, other])]),
        2 => apply(Op::Gather { axis }, &[x, indices(&[SIZE])]),
        3 => apply(Op::ScatterElements { axis, combine: None }, &[x, indices(&shape), net.weight(&shape)]),
        4 => {
            let kind = pick(net, &[Reduction::Sum, Reduction::Mean, Reduction::Max]);
            apply(Op::Reduce { kind, keep_axes: flag() }, &[x, along])
        }
        5 => apply(Op::CumSum { exclusive: flag(), reverse: flag() }, &[x, along]),
        6 => apply(Op::Softmax { axis, log: flag() }, &[x]),
        7 => {
            let mode = pick(net, &[PadMode::Constant, PadMode::Edge, PadMode::Wrap]);
            apply(Op::Pad(mode), &[x, net.list(&[1, pick(net, &[0, 1])]), net.number(0.5), along])
        }
        8 => {
            let kind = pick(net, &[PoolKind::Max, PoolKind::Average { count_padding: false }]);
            apply(Op::Pool { kind, kernel: vec![3; 2], window: window(1), ceil: false }, &[x])
        }
        9 => {
            let groups = *shape.get(1)?;
            let weight = net.weight(&[*shape.get(1)?, 1, 3, 3]);
            apply(Op::Conv { window: window(1), groups, activation: None }, &[x, weight])
        }
        10 => {
            let scales = (0..shape.len()).map(|at| if at == axis as usize { 2.0_f32 } else { 1.0 }).collect();
            let how = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::HalfPixel };
            apply(Op::Resize(how), &[x, net.constant(Tensor::vector(scales))])
        }
        _ => {
            let cell = Cell::Gru { linear_before_reset: flag() };
            let activations = vec![Unary::Sigmoid, Unary::Tanh];
            let direction = pick(net, &[Direction::Forward, Direction::Reverse]);
            let [w, r] = [*shape.last()?, SIZE].map(|depth| net.weight(&[1, 3 * SIZE, depth]));
            apply(Op::Recurrent(Recurrence { cell, direction, activations, clip: None }), &[x, w, r])
        }
    }
}

/// Fixes the sizes of `graph` to those of `inputs`. With dynamic sizes a device would compile every variant of each
/// kernel.
fn with_fixed_sizes(graph: &Graph, inputs: &[Tensor]) -> Arc<Graph> {
    let mut fixed = Graph::default();
    let mut ids = HashMap::new();
    for (port, tensor) in graph.inputs().iter().zip(inputs) {
        let axes = tensor.shape().iter().copied().map(Axis::Fixed).collect();
        ids.insert(port.value, fixed.add_input(TensorInfo::new(port.info.name(), tensor.dtype(), Some(axes))));
    }
    for (at, fact) in graph.facts().iter().enumerate() {
        ids.extend(fact.constant().map(|tensor| (ValueId(at), fixed.add_constant(tensor.clone()))));
    }
    for node in graph.nodes() {
        let inputs = node.inputs.iter().map(|input| input.map(|value| ids[&value])).collect();
        ids.extend(node.outputs.iter().copied().zip(fixed.add_node(&node.name, node.op.clone(), inputs).unwrap()));
    }
    graph.outputs().iter().for_each(|port| fixed.add_output(port.info.name(), ids[&port.value]));
    Arc::new(fixed)
}

fn check(device: &Arc<dyn Device>, seeds: u64) {
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        let net = Net::new(seed);
        grow(&net, |x, other| pick(&net, &[step, step, other_step])(x, other));
        let original = net.graph.borrow().clone();
        let inputs: Vec<_> =
            original.inputs().iter().map(|port| Value { net: &net, id: port.value }.tensor()).collect();
        let expected = reference::run(&original, inputs.iter().map(Array::from_tensor).collect());
        for graph in [&original, &optimize_graph(original.clone())] {
            let label = format!("seed {seed}: {}", names(graph));
            let graph = with_fixed_sizes(graph, &inputs);
            for plan in hazards::plans(&graph, &Vec::from_iter(inputs.iter().map(|input| input.shape().to_vec()))) {
                assert_eq!(hazards::check(&plan), Ok(()), "{label}");
                seen.extend(plan.segments.iter().flat_map(|segment| &segment.steps).map(|step| step.label.to_string()));
            }
            let outputs = device.clone().load(graph, Precision::F32).and_then(|mut runner| runner.run(inputs.clone()));
            let outputs = outputs.unwrap_or_else(|error| panic!("{label}\n{error}"));
            assert_eq!(outputs.len(), expected.len());
            for (actual, expected) in outputs.iter().zip(expected.iter().map(Array::to_tensor)) {
                assert!(agree(actual, &expected, TOLERANCE), "{label}\n{actual:?} is not {expected:?}");
            }
        }
    }
    for op in ["Attention", "Conv", "CumSum", "Gru", "MaxPool", "Normalize", "Resize", "ScatterElements", "Silu"] {
        assert!(seen.contains(&format!("node \"node\" ({op})")), "no output needed {op}: {seen:?}");
    }
}

fn describe() -> DeviceDesc {
    DeviceDesc { diagnostics: Diagnostics::new(TestOverrides::default(), true), ..DeviceDesc::default() }
}

#[test]
fn random_graphs_match_the_reference_on_the_cpu() {
    check(&cpu::open(&describe(), CpuPool::new(Some(1))).unwrap(), 500);
}

#[test_needing(full)]
fn many_more_random_graphs_match_the_reference_on_the_cpu() {
    check(&cpu::open(&describe(), CpuPool::new(Some(1))).unwrap(), 5000);
}

#[test_needing(vulkan)]
fn random_graphs_match_the_reference_on_vulkan() {
    check(&vulkan::open(&common::adapter(), &describe(), CpuPool::new(Some(1))).unwrap(), 200);
}

#[test_needing(vulkan, full)]
fn many_more_random_graphs_match_the_reference_on_vulkan() {
    check(&vulkan::open(&common::adapter(), &describe(), CpuPool::new(Some(1))).unwrap(), 5000);
}
