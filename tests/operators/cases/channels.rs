//! Global pools, norms of channels and squeeze-and-excite blocks, on the channels-last results of convolutions.

use vkserve::testing::graph::{Binary, Op, Reduction, Unary, ValueId};
use vkserve::testing::plan::{ChannelKernel, Kernel};
use vkserve::{Tensor, f16};

use crate::barriers;
use crate::builder::{Builder, Distribution, Epilogue, PLAIN, Table, pads, window};

const RELU: Epilogue = Epilogue::activation(Unary::Relu);
const SIGMOID: Epilogue = Epilogue::activation(Unary::Sigmoid);

pub fn add(table: &mut Table) {
    pools(table);
    instance_norms(table);
    group_norms(table);
    gates(table);
    near_misses(table);
}

/// An image of several chunks of pixels, and then one of few pixels.
fn image(g: &mut Builder, channels: usize) -> ValueId {
    let x = g.varying([&[2, 4, 23, 25], &[3, 4, 1, 2]]);
    g.conv(x, [channels, 4, 1], 1, PLAIN)
}

/// An image with one channel for each of the `ranges`, from which its pixels are drawn.
fn image_of(g: &mut Builder, ranges: &[(f32, f32)]) -> ValueId {
    let x = g.input_per_round(|g, _| {
        let mut values = Vec::new();
        for &(low, high) in ranges {
            let channel = g.random(&[600], Distribution::Between(low, high));
            values.extend(channel.iter_f64().map(|value| f16::from_f64(value).to_f32()));
        }
        Tensor::new([1, ranges.len(), 20, 30], values).unwrap()
    });
    let ones = g.graph.add_constant(Tensor::new([ranges.len(), 1, 1, 1], vec![1.0_f32; ranges.len()]).unwrap());
    let window = window(&[1; 2], &[1; 2], pads(&[(0, 0); 2]));
    g.op(Op::Conv { window, groups: ranges.len(), activation: None }, &[x, ones])
}

fn mean(g: &mut Builder, x: ValueId, keep_axes: bool) -> ValueId {
    g.with_lists(Op::Reduce { kind: Reduction::Mean, keep_axes }, x, &[&[2, 3]])
}

fn instance_norm(epsilon: f32) -> Op {
    Op::Normalize { axes: vec![2, 3], epsilon, center: true }
}

fn pools(table: &mut Table) {
    for (kind, channels) in [(Reduction::Mean, 70), (Reduction::Sum, 32)] {
        table.add(format!("global {kind:?} of {channels} channels"), move |g| {
            let x = image(g, channels);
            g.with_lists(Op::Reduce { kind, keep_axes: true }, x, &[&[2, 3]])
        });
    }
}

fn instance_norms(table: &mut Table) {
    for (channels, inputs, activation) in [(70, 3, Some(Unary::Gelu)), (32, 1, Some(Unary::Relu)), (5, 2, None)] {
        table.add(format!("instance norm of {channels} channels, then {activation:?}"), move |g| {
            let all = [image(g, channels), g.constant(&[channels, 1, 1]), g.constant(&[channels, 1, 1])];
            let x = g.op(instance_norm(1e-2), &all[..inputs]);
            activation.map_or(x, |function| g.unary(function, x))
        });
    }
    table.add("instance norm of channels that are flat, huge, tiny, nearly constant or not finite", |g| {
        let ranges =
            [(37.0, 37.0), (0.0, 0.0), (-6e4, 6e4), (-1e-3, 1e-3), (1000.0, 1000.5), (6e4, 6.01e4), (f32::NAN, 0.0)];
        let x = image_of(g, &ranges);
        g.op(instance_norm(1e-12), &[x])
    });
}

/// Reshapes `x` to `grouped`, normalises that over all axes but the first two, and restores the shape.
fn group_norm(g: &mut Builder, x: ValueId, grouped: &[i64], parameters: &[ValueId]) -> ValueId {
    let shape = g.op(Op::Shape, &[x]);
    let x = g.reshape(x, grouped);
    let norm = Op::Normalize { axes: (2..grouped.len() as isize).collect(), epsilon: 1e-9, center: true };
    let x = g.op(norm, &[&[x], parameters].concat());
    g.op(Op::Reshape { allow_zero: false }, &[x, shape])
}

fn group_norms(table: &mut Table) {
    table.add("group norm with a scale and bias for each channel, then an activation", |g| {
        let x = image(g, 70);
        let parameters = [g.constant(&[7, 10, 1]), g.constant(&[7, 10, 1])];
        let x = group_norm(g, x, &[0, 7, 10, -1], &parameters);
        g.unary(Unary::Silu, x)
    });
    table.add("group norm with a scale and bias for each of two large groups", |g| {
        let x = image(g, 200);
        let parameters = [g.constant(&[2, 1]), g.constant(&[2, 1])];
        group_norm(g, x, &[0, 2, -1], &parameters)
    });
    table.add("group norm of groups that are flat, nearly constant, far apart or not finite", |g| {
        let pairs = [
            [(37.0, 37.0), (37.0, 37.0)],
            [(1000.0, 1000.5), (1000.0, 1001.0)],
            [(-6e4, -5e4), (0.0, 1.0)],
            [(0.0, 1.0), (f32::NAN, 0.0)],
        ];
        let x = image_of(g, pairs.as_flattened());
        group_norm(g, x, &[0, 4, -1], &[])
    });
}

fn gates(table: &mut Table) {
    for (channels, hidden) in [(70, 6), (32, 8), (40, 300)] {
        table.add(format!("squeeze and excite {channels} channels by convolutions through {hidden}"), move |g| {
            let x = image(g, channels);
            let gates = mean(g, x, true);
            let gates = g.conv(gates, [hidden, channels, 1], 1, Epilogue::activation(Unary::Silu));
            let gates = g.conv(gates, [channels, hidden, 1], 1, SIGMOID);
            g.binary(Binary::Mul, x, gates)
        });
    }
    table.add("squeeze one image and excite another by matmuls, with no first bias", |g| {
        let pooled = image(g, 24);
        let scaled = g.conv(pooled, [36, 24, 1], 2, PLAIN);
        let inputs = [mean(g, pooled, false), g.constant(&[24, 5])];
        let gates = g.op(Op::MatMul { activation: Some(Unary::LeakyRelu { alpha: 0.1 }) }, &inputs);
        let gates = g.linear(gates, [5, 36], Epilogue::activation(Unary::HardSigmoid { alpha: 0.2, beta: 0.5 }));
        let gates = g.reshape(gates, &[0, 36, 1, 1]);
        g.binary(Binary::Mul, gates, scaled)
    });
    table.add("squeeze and excite an image with a channel that is not a number", |g| {
        let x = image_of(g, &[(0.0, 1.0), (f32::NAN, 0.0), (0.0, 1.0)]);
        let gates = mean(g, x, true);
        let gates = g.conv(gates, [2, 3, 1], 1, RELU);
        let gates = g.conv(gates, [3, 2, 1], 1, SIGMOID);
        g.binary(Binary::Mul, x, gates)
    });
}

/// These patterns are nearly those above, and must not be fused.
fn near_misses(table: &mut Table) {
    table.add("gates for the columns of an image that is as wide as it has channels", |g| {
        let x = g.input(&[1, 4, 3, 8]);
        let x = g.conv(x, [8, 4, 1], 1, PLAIN);
        let gates = mean(g, x, false);
        let gates = g.linear(gates, [8, 4], RELU);
        let gates = g.linear(gates, [4, 8], SIGMOID);
        g.binary(Binary::Mul, x, gates)
    });
    table.add("group norm with a scale for each pixel", |g| {
        let x = g.input(&[1, 4, 3, 2]);
        let x = g.conv(x, [8, 4, 1], 1, PLAIN);
        let scale = g.constant(&[6]);
        group_norm(g, x, &[0, 2, 4, -1], &[scale])
    });
    table.add("gates whose last layer has a residual", |g| {
        let x = image(g, 8);
        let means = mean(g, x, true);
        let gates = g.conv(means, [4, 8, 1], 1, RELU);
        let gates = g.conv(gates, [8, 4, 1], 1, SIGMOID.with_residual(means));
        g.binary(Binary::Mul, x, gates)
    });
}

/// The kernels of each plan of each case, from the first that reduces channels up to the copy of the output.
fn last_kernels(family: fn(&mut Table)) -> Vec<Vec<Kernel>> {
    let mut table = Table::default();
    family(&mut table);
    let plans = table.0.iter().flat_map(barriers::plans);
    let is_reduction = |kernel: &Kernel| matches!(kernel, Kernel::Channels(_) | Kernel::Reduce(..));
    let from_reduction = |kernels: Vec<Kernel>| kernels[kernels.iter().position(is_reduction).unwrap()..].to_vec();
    plans.map(|plan| from_reduction(plan.steps().map(|step| step.kernel.clone()).collect())).collect()
}

#[test]
fn a_squeeze_and_excite_block_takes_two_steps() {
    use ChannelKernel::{Excite, Squeeze};
    for kernels in last_kernels(gates) {
        assert!(matches!(kernels[..], [Kernel::Channels(Squeeze), Kernel::Channels(Excite { .. }), _]), "{kernels:?}");
    }
}

#[test]
fn an_instance_norm_and_its_activation_take_two_steps() {
    use ChannelKernel::{InstanceNorm, Moments};
    for kernels in last_kernels(instance_norms) {
        let is_fused = matches!(kernels[..], [Kernel::Channels(Moments), Kernel::Channels(InstanceNorm { .. }), _]);
        assert!(is_fused, "{kernels:?}");
    }
}

#[test]
fn a_group_norm_copies_no_image() {
    use ChannelKernel::{GroupMoments, InstanceNorm, Moments};
    for mut kernels in last_kernels(group_norms) {
        // Scales and biases for whole groups are repeated for each channel meanwhile.
        let last = kernels.split_off(kernels.len() - 2);
        kernels.retain(|kernel| !kernel.is_copy());
        assert!(
            matches!(kernels[..], [Kernel::Channels(Moments), Kernel::Channels(GroupMoments { .. })]),
            "{kernels:?}"
        );
        assert!(matches!(last[0], Kernel::Channels(InstanceNorm { .. })), "{last:?}");
    }
}
