//! Convolutions, plain and transposed.

use vkserve::testing::graph::Padding::{self, SameLower, SameUpper};
use vkserve::testing::graph::{Op, Unary};
use vkserve::{DType, Tensor};

use super::ACTIVATIONS;
use crate::builder::{Case, Distribution, Epilogue, ORDINARY, PLAIN, Source, Table, VIEWS, pads, window};

pub fn add(table: &mut Table) {
    dense(table);
    winograd(table);
    grouped(table);
    super::separable::add(table);
    other_ranks(table);
    epilogues(table);
    transposed(table);
}

/// One layer. It has as many groups as the shapes call for, and by default unit steps, no padding and constant weights.
#[derive(Clone)]
struct Layer {
    x: Vec<usize>,
    weight: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    padding: Padding,
    source: Source,
    /// The groups and the output padding of a transposed convolution.
    transposed: Option<(usize, Vec<usize>)>,
}

fn layer(x: &[usize], weight: &[usize]) -> Layer {
    let ones = vec![1; x.len() - 2];
    let padding = pads(&vec![(0, 0); x.len() - 2]);
    let x = x.to_vec();
    let weight = weight.to_vec();
    Layer { x, weight, strides: ones.clone(), dilations: ones, padding, source: Source::Constant, transposed: None }
}

impl Layer {
    fn strides(self, strides: &[usize]) -> Self {
        Self { strides: strides.to_vec(), ..self }
    }

    fn dilations(self, dilations: &[usize]) -> Self {
        Self { dilations: dilations.to_vec(), ..self }
    }

    fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    fn pad(self, all: isize) -> Self {
        Self { padding: pads(&vec![(all, all); self.strides.len()]), ..self }
    }

    fn with_weights_as_inputs(self) -> Self {
        Self { source: Source::Input, ..self }
    }

    fn transposed(self, groups: usize, output_padding: &[usize]) -> Self {
        Self { transposed: Some((groups, output_padding.to_vec())), ..self }
    }

    fn add<'a>(self, table: &'a mut Table, name: &str) -> &'a mut Case {
        let Self { x, weight, strides, dilations, padding, source, transposed } = self;
        let window = window(&strides, &dilations, padding);
        let (kind, filters, op) = match transposed {
            None => ("conv", weight[0], Op::Conv { window, groups: x[1] / weight[1], activation: None }),
            Some((groups, output_padding)) => {
                ("transposed", groups * weight[1], Op::ConvTranspose { window, groups, output_padding })
            }
        };
        table.add(format!("{kind} {name} {x:?} * {weight:?}, {source:?}"), move |g| {
            let terms = weight.iter().product::<usize>() / filters;
            let inputs = [g.input(&x), g.weights(source, &weight, terms), g.from(source, &[filters], ORDINARY)];
            g.op(op.clone(), &inputs)
        })
    }
}

fn dense(table: &mut Table) {
    for (channels, filters) in [(1, 1), (3, 5), (4, 12), (8, 24), (16, 32), (20, 36), (32, 64), (63, 65)] {
        layer(&[2, channels, 7, 9], &[filters, channels, 1, 1]).add(table, "pointwise");
        layer(&[1, channels, 6, 7], &[filters, channels, 3, 3]).pad(1).add(table, "3x3");
    }
    layer(&[1, 1040, 2, 3], &[40, 1040, 1, 1]).add(table, "deep pointwise");
    layer(&[1, 128, 3, 3], &[48, 128, 3, 3]).pad(1).add(table, "deep 3x3");
    layer(&[3, 32, 1, 1], &[257, 32, 1, 1]).add(table, "one pixel");
    layer(&[1, 8, 3, 257], &[16, 8, 3, 3]).pad(1).add(table, "wide");
    layer(&[2, 16, 13, 14], &[16, 16, 3, 3]).add(table, "unpadded");
    layer(&[0, 8, 5, 5], &[8, 8, 3, 3]).add(table, "empty batch");
    layer(&[2, 32, 9, 8], &[40, 32, 1, 1]).strides(&[2, 2]).add(table, "strided pointwise");
    layer(&[1, 8, 4, 4], &[8, 8, 1, 1]).pad(2).add(table, "padded pointwise");
    layer(&[2, 16, 11, 10], &[32, 16, 3, 3]).strides(&[2, 2]).pad(1).add(table, "strided");
    layer(&[2, 3, 21, 18], &[32, 3, 7, 7]).strides(&[2, 2]).pad(3).add(table, "stem");
    layer(&[2, 3, 32, 50], &[48, 3, 16, 16]).strides(&[16, 16]).add(table, "patches");
    layer(&[1, 8, 12, 13], &[12, 8, 3, 3]).dilations(&[2, 3]).pad(2).add(table, "dilated");
    layer(&[1, 8, 3, 2], &[8, 8, 3, 3]).dilations(&[4, 4]).pad(4).add(table, "dilated past the image");
    layer(&[1, 6, 9, 9], &[10, 6, 2, 5]).strides(&[3, 1]).padding(pads(&[(0, 3), (2, 1)])).add(table, "asymmetric");
    layer(&[1, 16, 8, 9], &[16, 16, 7, 1]).padding(pads(&[(3, 3), (0, 0)])).add(table, "column");
    layer(&[1, 4, 8, 7], &[8, 4, 3, 4]).strides(&[2, 2]).padding(SameUpper).add(table, "same upper");
    layer(&[1, 4, 8, 7], &[8, 4, 3, 4]).strides(&[2, 2]).padding(SameLower).add(table, "same lower");
    layer(&[2, 16, 6, 7], &[24, 16, 1, 1]).with_weights_as_inputs().add(table, "pointwise");
    layer(&[2, 5, 9, 8], &[7, 5, 3, 3]).pad(1).with_weights_as_inputs().add(table, "3x3");
    table.add("conv with a dynamic batch and image", |g| {
        let x = g.varying([&[1, 16, 5, 6], &[3, 16, 12, 9]]);
        g.conv(x, [32, 16, 3], 2, PLAIN)
    });
    for view in VIEWS {
        table.add(format!("conv of views, {view:?}"), move |g| {
            let x = g.viewed(view, &[2, 8, 5, 6]);
            let residual = g.viewed(view, &[2, 16, 5, 6]);
            for weight in [[16, 8, 1], [8, 1, 3]] {
                let layer = g.conv(x, weight, 1, PLAIN);
                g.output(layer);
            }
            g.conv(x, [16, 8, 3], 1, PLAIN.with_residual(residual))
        });
    }
    let case = table.add("conv of i32", |g| {
        let distribution = Distribution::Whole(DType::I32, 100, 255);
        let inputs =
            [g.random_input(&[1, 240, 4, 5], distribution), g.from(Source::Constant, &[6, 120, 3, 3], distribution)];
        g.op(Op::Conv { window: window(&[1, 1], &[1, 1], SameUpper), groups: 2, activation: None }, &inputs)
    });
    case.anywhere();
}

/// Layers that the CPU computes by Winograd's algorithm: in tiles of 4×4 pixels, or of 2×2 if they are wide.
fn winograd(table: &mut Table) {
    for x in [[1, 32, 6, 8], [3, 37, 5, 7], [2, 33, 1, 1], [1, 32, 1, 6], [0, 32, 4, 4]] {
        layer(&x, &[35, x[1], 3, 3]).pad(1).add(table, "tiled");
    }
    layer(&[2, 32, 7, 6], &[32, 32, 3, 3]).add(table, "tiled, unpadded");
    layer(&[1, 32, 4, 5], &[48, 32, 3, 3]).padding(pads(&[(0, 5), (4, 1)])).add(table, "tiled, asymmetric");
    layer(&[3, 32, 21, 27], &[32, 32, 3, 3]).pad(1).add(table, "tiled in jobs that end inside an image");
    layer(&[1, 32, 3, 600], &[32, 32, 3, 3]).pad(1).add(table, "tiled with few long rows");
    layer(&[1, 16, 9, 10], &[17, 16, 3, 3]).pad(1).add(table, "tiled, narrow");
    layer(&[2, 200, 3, 5], &[170, 200, 3, 3]).pad(1).add(table, "in small tiles");
    for activation in [Unary::Relu, Unary::Silu] {
        table.add(format!("conv in tiles with a residual and {activation:?}"), move |g| {
            let shapes = |channels| [[1, channels, 3, 4], [2, channels, 25, 27]];
            let [x, residual] = [32, 36].map(shapes).map(|[small, large]| g.varying([&small, &large]));
            g.conv(x, [36, 32, 3], 1, Epilogue::activation(activation).with_residual(residual))
        });
    }
    for view in VIEWS {
        table.add(format!("conv in tiles of a view, {view:?}"), move |g| {
            let x = g.viewed(view, &[2, 32, 5, 6]);
            g.conv(x, [32, 32, 3], 1, PLAIN)
        });
    }
    let inf = f32::INFINITY;
    for (name, operand, value) in [("an infinite input", 0, inf), ("an infinite weight", 1, inf), ("NaN", 0, f32::NAN)]
    {
        table.add(format!("conv in tiles with {name}"), move |g| {
            let mut values = [vec![0.5; 32 * 5 * 6], vec![0.01; 32 * 32 * 9]];
            values[operand][14] = value;
            let weight = g.graph.add_constant(Tensor::new([32, 32, 3, 3], values[1].clone()).unwrap());
            let inputs = [g.listed(&[1, 32, 5, 6], &values[0]), weight];
            let window = window(&[1, 1], &[1, 1], pads(&[(0, 0); 2]));
            g.op(Op::Conv { window, groups: 1, activation: None }, &inputs)
        });
    }
}

fn grouped(table: &mut Table) {
    layer(&[2, 32, 6, 6], &[32, 16, 3, 3]).pad(1).add(table, "grouped");
    layer(&[1, 32, 7, 5], &[32, 4, 3, 3]).strides(&[2, 2]).pad(1).add(table, "grouped");
    layer(&[2, 9, 5, 6], &[15, 3, 1, 1]).add(table, "grouped");
    layer(&[1, 4, 5, 6], &[140, 2, 3, 3]).add(table, "grouped");
    layer(&[1, 6, 5, 6], &[4, 3, 2, 2]).with_weights_as_inputs().add(table, "grouped");
    for channels in [3, 8, 20, 32, 65] {
        layer(&[2, channels, 7, 9], &[channels, 1, 3, 3]).pad(1).add(table, "depthwise");
    }
    layer(&[1, 48, 15, 14], &[48, 1, 3, 3]).strides(&[2, 2]).pad(1).add(table, "depthwise strided");
    layer(&[1, 24, 9, 11], &[24, 1, 5, 5]).strides(&[2, 1]).padding(SameUpper).add(table, "depthwise");
    layer(&[2, 35, 6, 33], &[35, 1, 3, 5]).strides(&[1, 2]).pad(2).add(table, "depthwise strided");
    layer(&[1, 40, 5, 16], &[40, 1, 5, 5]).dilations(&[2, 1]).pad(2).add(table, "depthwise with dilated rows");
    layer(&[1, 32, 3, 9], &[32, 1, 3, 3]).padding(pads(&[(4, 0), (9, 4)])).add(table, "depthwise, mostly padding");
    layer(&[1, 16, 4, 5], &[16, 1, 7, 7]).pad(3).add(table, "depthwise");
    layer(&[2, 36, 19, 31], &[36, 1, 7, 7]).pad(3).add(table, "depthwise in several tiles");
    layer(&[1, 8, 37, 35], &[8, 1, 5, 5]).strides(&[2, 2]).pad(2).add(table, "depthwise strided in several tiles");
    layer(&[1, 8, 9, 23], &[8, 1, 9, 9]).strides(&[3, 3]).pad(4).add(table, "depthwise strided");
    layer(&[1, 8, 12, 14], &[8, 1, 13, 13]).pad(6).add(table, "depthwise");
    layer(&[1, 4, 3, 9], &[4, 1, 31, 31]).pad(15).add(table, "depthwise beyond shared memory");
    layer(&[1, 12, 9, 9], &[12, 1, 3, 3]).dilations(&[2, 2]).pad(2).add(table, "depthwise dilated");
    layer(&[2, 5, 6, 6], &[15, 1, 3, 3]).add(table, "depthwise with a multiplier");
    layer(&[1, 16, 6, 6], &[16, 1, 3, 3]).pad(1).with_weights_as_inputs().add(table, "depthwise");
}

fn other_ranks(table: &mut Table) {
    layer(&[2, 16, 65], &[24, 16, 5]).dilations(&[3]).pad(6).add(table, "1-D");
    layer(&[2, 8, 420], &[12, 8, 3]).strides(&[2]).pad(1).add(table, "1-D with whole bands inside the sequence");
    layer(&[1, 1, 257], &[10, 1, 32]).strides(&[16]).add(table, "1-D");
    layer(&[2, 12, 30], &[12, 1, 3]).padding(pads(&[(2, 0)])).add(table, "1-D depthwise");
    layer(&[1, 40, 250], &[40, 1, 31]).pad(15).add(table, "1-D depthwise");
    layer(&[2, 3, 4, 5, 6], &[5, 3, 3, 2, 3]).strides(&[2, 1, 2]).pad(1).add(table, "3-D").anywhere();
    layer(&[1, 9, 4, 4, 5], &[9, 1, 3, 3, 3]).padding(SameUpper).add(table, "3-D depthwise").anywhere();
}

fn epilogues(table: &mut Table) {
    // The activations take turns among a pointwise, a 3x3 and a depthwise layer.
    let weights = [[16, 16, 1], [16, 16, 3], [16, 1, 3]].into_iter().cycle();
    for (activation, weight) in ACTIVATIONS.into_iter().chain([Unary::Relu, Unary::Silu]).zip(weights) {
        table.add(format!("conv {weight:?} then {}", Op::Unary(activation).name()), move |g| {
            let x = g.input(&[2, 16, 5, 5]);
            let inner = g.conv(x, weight, 1, Epilogue::activation(activation));
            g.conv(inner, weight, 1, Epilogue::activation(activation).with_residual(x))
        });
    }
    table.add("conv in groups with large weights and a whole epilogue", |g| {
        let x = g.input(&[1, 112, 3, 4]);
        let residual = g.input(&[1, 136, 3, 4]);
        g.conv(x, [136, 56, 3], 1, Epilogue::activation(Unary::Silu).with_residual(residual))
    });
    let residuals: [(&[usize], &[usize]); 6] = [
        (&[2, 8, 4, 5], &[]),
        (&[2, 8, 4, 5], &[2, 12, 1, 1]),
        (&[2, 8, 4, 5], &[4, 5]),
        (&[2, 8, 1, 1], &[2, 12, 4, 5]),
        (&[1, 8, 4, 5], &[3, 12, 4, 5]),
        (&[1, 8, 4, 5], &[2, 1, 1, 1, 5]),
    ];
    for (shape, residual) in residuals {
        table.add(format!("conv of {shape:?} with the residual {residual:?}"), move |g| {
            let x = g.input(shape);
            let residual = g.input(residual);
            g.conv(x, [12, 8, 3], 1, Epilogue::activation(Unary::Relu).with_residual(residual))
        });
    }
}

fn transposed(table: &mut Table) {
    let doubling = |x: &[usize], weight: &[usize]| layer(x, weight).strides(&[2, 2]).transposed(1, &[0, 0]);
    doubling(&[2, 16, 5, 6], &[16, 16, 2, 2]).add(table, "tiles");
    layer(&[2, 8, 7, 20], &[8, 5, 3, 2]).strides(&[3, 2]).transposed(1, &[0, 0]).add(table, "tiles in several jobs");
    doubling(&[1, 32, 9, 8], &[32, 3, 4, 4]).pad(3).add(table, "overlapping");
    doubling(&[1, 5, 4, 3], &[5, 7, 3, 3]).pad(1).transposed(1, &[1, 1]).add(table, "output padding");
    doubling(&[1, 4, 4, 3], &[4, 6, 3, 3]).padding(SameUpper).add(table, "same upper");
    doubling(&[1, 4, 4, 3], &[4, 6, 3, 3]).padding(SameLower).with_weights_as_inputs().add(table, "same lower");
    doubling(&[1, 4, 3, 3], &[4, 4, 1, 2]).padding(pads(&[(-1, -2), (0, -1)])).add(table, "negative pads");
    doubling(&[2, 6, 3, 4], &[6, 5, 3, 2]).dilations(&[2, 3]).transposed(2, &[0, 1]).add(table, "grouped, dilated");
    doubling(&[1, 8, 4, 4], &[8, 1, 4, 4]).pad(1).transposed(8, &[0, 0]).add(table, "depthwise");
    layer(&[1, 8, 5, 5], &[8, 8, 3, 3]).pad(1).transposed(1, &[0, 0]).add(table, "unit stride");
    layer(&[2, 16, 9], &[16, 8, 16]).strides(&[8]).pad(4).transposed(1, &[0]).add(table, "1-D");
    layer(&[2, 3, 2, 3, 3], &[3, 2, 3, 2, 2])
        .strides(&[2, 1, 2])
        .transposed(1, &[1, 0, 0])
        .add(table, "3-D")
        .anywhere();
}
