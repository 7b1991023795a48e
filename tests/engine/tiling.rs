//! An image whose layers would not fit the CPU's budget is run in tiles, and gives the same answer.

use vkserve::testing::graph::{Binary, Graph, Op, Padding, PoolKind, Reduction, Unary, ValueId, Window};
use vkserve::{Axis, DType, ErrorKind, ModelSpec, Tensor, TensorInfo};

use crate::common;
use crate::rig::*;

const CHANNELS: usize = 16;
const WIDTH: usize = 16;
const BUDGET: u64 = 300_000;

fn noise(shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| random.f32() - 0.4).collect()).unwrap()
}

fn window(stride: usize, dilation: usize, above: isize, below: isize) -> Window {
    let padding = Padding::Explicit(vec![(above, below), (0, 0)]);
    Window { strides: vec![stride, 1], dilations: vec![dilation, 1], padding }
}

/// `channels` are those of the output and of the input.
fn conv(graph: &mut Graph, x: ValueId, channels: [usize; 2], kernel: usize, window: Window) -> ValueId {
    let weight = graph.add_constant(noise(&[channels[0], channels[1], kernel, 1]));
    graph.apply("convolve", Op::Conv { window, groups: 1, activation: None }, &[x, weight]).unwrap()
}

fn pool_globally(graph: &mut Graph, x: ValueId, kind: Reduction) -> ValueId {
    let axes = graph.add_constant(Tensor::vector(vec![2_i64, 3]));
    graph.apply("pool globally", Op::Reduce { kind, keep_axes: true }, &[x, axes]).unwrap()
}

/// `layers` gives the outputs, from an image with [`CHANNELS`] channels.
fn network(layers: fn(&mut Graph, ValueId) -> Vec<ValueId>) -> ModelSpec {
    let mut graph = Graph::default();
    let axes = vec![Axis::Fixed(1), Axis::Fixed(1), Axis::Dynamic(None), Axis::Fixed(WIDTH)];
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(axes)));
    let stem = conv(&mut graph, x, [CHANNELS, 1], 3, window(1, 1, 1, 1));
    for (index, output) in layers(&mut graph, stem).into_iter().enumerate() {
        graph.add_output(&index.to_string(), output);
    }
    ModelSpec::graph(graph)
}

fn classifier(graph: &mut Graph, x: ValueId) -> Vec<ValueId> {
    let pool = Op::Pool { kind: PoolKind::Max, kernel: vec![3, 1], window: window(2, 1, 0, 0), ceil: true };
    let pooled = graph.apply("pool", pool, &[x]).unwrap();
    vec![pool_globally(graph, pooled, Reduction::Mean)]
}

fn residual_block_with_two_heads(graph: &mut Graph, x: ValueId) -> Vec<ValueId> {
    let curved = graph.apply("curve", Op::Unary(Unary::Abs), &[x]).unwrap();
    let average = PoolKind::Average { count_padding: false };
    let blur = Op::Pool { kind: average, kernel: vec![3, 1], window: window(1, 1, 2, 0), ceil: false };
    let blurred = graph.apply("blur", blur, &[curved]).unwrap();
    let sum = graph.apply("add", Op::Binary(Binary::Add), &[x, blurred]).unwrap();
    let same = Window { padding: Padding::SameUpper, ..window(3, 1, 0, 0) };
    let thirds = conv(graph, sum, [1, CHANNELS], 4, same);
    vec![conv(graph, thirds, [1, 1], 3, window(2, 2, 0, 0)), pool_globally(graph, sum, Reduction::Max)]
}

#[test]
fn tiles_give_the_answer_of_the_whole_image_within_the_budget() {
    for layers in [classifier, residual_block_with_two_heads] {
        let roomy = Rig::cpu().start();
        let tight = Rig::cpu().builder().memory_budget(BUDGET).start().unwrap();
        let models = [&roomy, &tight].map(|engine| engine.load("network", network(layers)).wait().unwrap());
        for height in 400..406 {
            let image = noise(&[1, 1, height, WIDTH]);
            let [whole, tiled] = models.each_ref().map(|model| model.infer([("x", image.clone())]).wait().unwrap());
            for (name, expected) in whole {
                let actual = &tiled[name.as_str()];
                assert_eq!(actual.shape(), expected.shape());
                let error = common::relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
                assert!(error < 1e-6, "output {name} is off by {error} at a height of {height}");
            }
        }
        assert!(device(&roomy).peak_reserved_bytes > 2 * BUDGET);
        assert!(device(&tight).peak_reserved_bytes <= BUDGET);
    }
}

#[test]
fn an_image_is_refused_if_a_layer_needs_all_of_it() {
    let engine = Rig::cpu().builder().memory_budget(BUDGET).start().unwrap();
    let spec = network(|graph, x| vec![graph.apply("softmax", Op::Softmax { axis: 2, log: false }, &[x]).unwrap()]);
    let model = engine.load("network", spec).wait().unwrap();
    assert_fails(model.infer([("x", noise(&[1, 1, 400, WIDTH]))]).wait(), ErrorKind::OutOfMemory, "it needs");
    assert!(device(&engine).peak_reserved_bytes < 10_000);
}
