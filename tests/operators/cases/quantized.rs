//! Quantised weights and activations.
//!
//! Wherever a result is quantised, all scales are powers of two. Sums are then exact, and rounding cannot move a value
//! to the next step.

use vkserve::testing::graph::{
    Binary, Cell, Direction, Op, Padding, PoolKind, Quantization, Recurrence, Unary, ValueId,
};
use vkserve::testing::{CodeLayout, StoredCodes};
use vkserve::{DType, Tensor};

use crate::builder::{Builder, Distribution, Source, Table, pads, window};

const ACTIVATIONS: Quantization = Quantization { scale: 1.0 / 64.0, min: -100, max: 155 };
const RESULTS: Quantization = Quantization { scale: 1.0 / 16.0, min: -30, max: 225 };
const RECTIFIED: Quantization = Quantization { scale: 1.0 / 8.0, min: 0, max: 127 };
const SCALES: Distribution = Distribution::Among(&[1.0 / 1024.0, 1.0 / 2048.0, 1.0 / 4096.0]);
const WHOLE: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
struct Codes {
    bits: u32,
    block: usize,
    has_zeros: bool,
}

const INT8: Codes = Codes { bits: 8, block: WHOLE, has_zeros: false };
const UINT8: Codes = Codes { has_zeros: true, ..INT8 };
const INT4: Codes = Codes { bits: 4, block: 32, has_zeros: false };
const UINT4: Codes = Codes { bits: 4, block: 16, has_zeros: true };

pub fn add(table: &mut Table) {
    unpacked_weights(table);
    few_rows(table);
    integer_products(table);
    activations(table);
    dynamic(table);
    dynamic_layers(table);
    recurrent_layers(table);

    for (name, layout) in [
        ("bytes", CodeLayout { block: vec![2, 3], channel_axis: 0, has_nibbles: false }),
        ("nibbles", CodeLayout { block: vec![1, 5], channel_axis: 0, has_nibbles: true }),
    ] {
        let case = table.add(format!("dequantize {name}"), move |g| {
            let codes = g.random_input(&[3, 7], Distribution::Whole(DType::U8, 0, 255));
            let blocks = if layout.has_nibbles { 9 } else { 6 };
            let inputs = [codes, g.constant(&[blocks]), g.constant(&[blocks])];
            g.op(Op::Dequantize(layout.clone()), &inputs)
        });
        case.cpu_only();
    }
}

/// Matmuls and convolutions that every variant of their kernels must get right.
pub fn unpacked_weights(table: &mut Table) {
    for (codes, [m, k, n]) in
        [(INT8, [70, 147, 67]), (UINT4, [9, 530, 40]), (INT4, [1, 1100, 130]), (UINT8, [2, 45, 21])]
    {
        table.add(format!("matmul of {m} rows by {codes:?}"), move |g| {
            let inputs = [g.input(&[m, k]), weights(g, &[k, n], 1, codes), g.constant(&[n]), g.input(&[m, n])];
            g.op(Op::MatMul { activation: Some(Unary::Relu) }, &inputs)
        });
    }
    table.add("conv of floats by 12 quantised channels", |g| {
        let x = g.input(&[2, 12, 7, 6]);
        conv(g, x, [20, 12, 3], UINT8, None)
    });
    table.add("conv of floats by channels in blocks", |g| {
        let x = g.input(&[1, 32, 5, 6]);
        conv(g, x, [20, 32, 3], UINT4, None)
    });
}

/// A CPU with VNNI multiplies these in fixed point.
fn few_rows(table: &mut Table) {
    let in_blocks = Codes { block: 24, ..UINT8 };
    for (codes, [m, k, n]) in [(INT8, [6, 301, 150]), (UINT4, [3, 77, 19]), (in_blocks, [1, 100, 33])] {
        let case = table.add(format!("matmul of {m} rows by {codes:?}, with GELU"), move |g| {
            let x = g.input(&[k, m]);
            let inputs = [g.transpose(x, &[1, 0]), weights(g, &[k, n], 1, codes), g.constant(&[n]), g.input(&[m, n])];
            g.op(Op::MatMul { activation: Some(Unary::Gelu) }, &inputs)
        });
        case.cpu_only();
    }
    table.add("a NaN reaches only its own row of a product with quantised weights", |g| {
        let mut values = [0.25_f32; 80];
        values[3] = f32::NAN;
        let inputs = [g.listed(&[2, 40], &values), weights(g, &[40, 21], 1, INT8)];
        g.op(Op::MatMul { activation: None }, &inputs)
    });
}

/// Every variant of the integer kernels must get these right.
pub fn integer_products(table: &mut Table) {
    for (codes, activation) in [(INT8, Unary::Gelu), (UINT8, Unary::Quantize(RESULTS))] {
        table.add(format!("integer matmul by {codes:?}"), move |g| {
            let x = quantized_input(g, &[3, 47, 131]);
            let inputs = [x, weights(g, &[131, 150], 1, codes), bias(g, 150), quantized_input(g, &[47, 150])];
            g.op(Op::MatMul { activation: Some(activation) }, &inputs)
        });
    }
    table.add("integer convs pad with the code of 0", |g| {
        let x = quantized_input(g, &[2, 8, 9, 11]);
        let y = conv(g, x, [24, 8, 3], INT8, Some(Unary::Quantize(RESULTS)));
        conv(g, y, [17, 24, 1], INT8, Some(Unary::Relu))
    });
    table.add("integer conv of three channels", |g| {
        let x = quantized_input(g, &[1, 3, 12, 12]);
        let y = conv(g, x, [16, 3, 7], UINT8, Some(Unary::Quantize(RESULTS)));
        conv(g, y, [9, 16, 3], UINT8, None)
    });
    table.add("integer matmul of a vector, and of a transposed matrix", |g| {
        let w = weights(g, &[40, 33], 1, INT8);
        let vector = quantized_input(g, &[40]);
        let first = g.op(Op::MatMul { activation: None }, &[vector, w]);
        g.output(first);
        let x = quantized_input(g, &[40, 5]);
        let x = g.transpose(x, &[1, 0]);
        g.op(Op::MatMul { activation: None }, &[x, w])
    });
    for (codes, channels) in [(INT8, 32), (UINT8, 21), (INT8, 200)] {
        let case = table.add(format!("integer residual block of {channels} channels by {codes:?}"), move |g| {
            let x = quantized_input(g, &[2, 16, 13, 11]);
            residual_block(g, x, channels, codes)
        });
        // Codes pass from layer to layer. The other steps copy the input, quantise it, and copy the output.
        case.in_steps(4 + 3);
    }
    table.add("integer matmuls with codes as the residual, and with a quantised activation", |g| {
        let x = quantized_input(g, &[300, 272]);
        let quantize = Some(Unary::Quantize(RESULTS));
        let first = weights(g, &[272, 256], 1, INT8);
        let hidden = g.op(Op::MatMul { activation: quantize }, &[x, first]);
        let inputs = [x, weights(g, &[272, 256], 1, UINT8), bias(g, 256), hidden];
        let y = g.op(Op::MatMul { activation: Some(Unary::LeakyRelu { alpha: 0.25 }) }, &inputs);
        // Both forms of this value are read.
        g.output(hidden);
        g.unary(Unary::Quantize(RESULTS), y)
    });
    table.add("integer conv along one axis, with a stride and a dilation", |g| {
        let inputs = [quantized_input(g, &[3, 20, 50]), weights(g, &[30, 20, 3], 0, UINT8), bias(g, 30)];
        g.op(Op::Conv { window: window(&[2], &[3], pads(&[(4, 1)])), groups: 1, activation: None }, &inputs)
    });
    table.add("integer matmul whose residual has more axes", |g| {
        let inputs = [quantized_input(g, &[5, 40]), weights(g, &[40, 33], 1, INT8), bias(g, 33), g.input(&[2, 5, 33])];
        g.op(Op::MatMul { activation: None }, &inputs)
    });
}

/// Four layers, as ONNX Runtime's quantiser writes them: each result is quantised, and so is the sum.
fn residual_block(g: &mut Builder, x: ValueId, channels: usize, codes: Codes) -> ValueId {
    let shortcut = conv(g, x, [channels, 16, 1], codes, Some(Unary::Quantize(RESULTS)));
    let y = conv(g, shortcut, [24, channels, 1], codes, Some(Unary::Quantize(RECTIFIED)));
    let y = conv(g, y, [channels, 24, 3], codes, Some(Unary::Quantize(RESULTS)));
    let sum = g.binary(Binary::Add, y, shortcut);
    let sum = g.unary(Unary::Quantize(RECTIFIED), sum);
    conv(g, sum, [8, channels, 1], codes, None)
}

fn activations(table: &mut Table) {
    let case = table.add("quantize rounds ties to even and clamps", |g| {
        let x = g.listed(&[6], &[0.25_f32, 0.75, -0.25, 9.0, -9.0, f32::NAN]);
        g.unary(Unary::Quantize(Quantization { scale: 0.5, min: -3, max: 12 }), x)
    });
    case.giving(&[0.0, 1.0, 0.0, 6.0, -1.5, -1.5]);
    table.add("quantized values are added, pooled and reshaped", |g| {
        let terms = [quantized_input(g, &[2, 5, 30, 31]), quantized_input(g, &[5, 1, 31])];
        let sum = g.binary(Binary::Add, terms[0], terms[1]);
        let sum = g.unary(Unary::Quantize(RESULTS), sum);
        let pool = Op::Pool {
            kind: PoolKind::Max,
            kernel: vec![3, 3],
            window: window(&[2, 2], &[1, 1], pads(&[(1, 1); 2])),
            ceil: false,
        };
        let pooled = g.op(pool, &[sum]);
        g.reshape(pooled, &[2, -1])
    });
    table.add("quantized values of one shape are added and quantized", |g| {
        let terms = [quantized_input(g, &[70, 131]), quantized_input(g, &[70, 131])];
        // The second readers keep the terms out of the sum's chain.
        terms.into_iter().for_each(|term| g.output(term));
        let sum = g.binary(Binary::Add, terms[0], terms[1]);
        g.unary(Unary::Quantize(RESULTS), sum)
    });
    for codes in [UINT8, INT4] {
        table.add(format!("gather rows of {codes:?}"), move |g| {
            let inputs =
                [weights(g, &[50, 70], 0, codes), g.random_input(&[2, 9], Distribution::Whole(DType::I64, -50, 49))];
            g.op(Op::Gather { axis: 0 }, &inputs)
        });
    }
    for bad in [50, -51, 1 << 32] {
        let case = table.add(format!("gather row {bad} of a quantised table"), move |g| {
            let index = |_: &mut Builder, round| Tensor::vector(vec![3, if round == 1 { bad } else { 49_i64 }]);
            let inputs = [weights(g, &[50, 70], 0, UINT8), g.input_per_round(index)];
            g.op(Op::Gather { axis: 0 }, &inputs)
        });
        case.failing();
    }
    table.add("a quantised constant is decoded for any other reader", |g| {
        let terms = [g.input(&[40, 33]), weights(g, &[40, 33], 1, UINT4)];
        g.binary(Binary::Add, terms[0], terms[1])
    });
}

fn dynamic(table: &mut Table) {
    // One kernel finds the range of the shorter tensor as it quantises.
    for len in [9001, 30001] {
        table.add(format!("dynamic quantisation of a whole tensor of {len}"), move |g| {
            let x = ranged_input(g, &[1, len]);
            g.op(Op::QuantizeDynamic { axis: 0 }, &[x])
        });
    }
    table.add("dynamic quantisation of zeros", |g| {
        let x = g.listed(&[3], &[0.0_f32, -0.0, 0.0]);
        g.op(Op::QuantizeDynamic { axis: 0 }, &[x])
    });
}

pub fn dynamic_layers(table: &mut Table) {
    for (codes, size) in [(INT8, 3), (UINT8, 3), (UINT8, 1)] {
        table.add(format!("dynamic quantisation by request, before a {size}×{size} conv by {codes:?}"), move |g| {
            let x = ranged_input(g, &[4, 8, 5, 6]);
            let requests = g.listed(&[4], &[0, 1, 1, 0]);
            let x = g.op(Op::QuantizeDynamic { axis: 0 }, &[x, requests]);
            conv(g, x, [24, 8, size], codes, Some(Unary::Relu))
        });
    }
    table.add("two matmuls read one dynamically quantised tensor", |g| {
        let x = ranged_input(g, &[1, 150, 160]);
        let x = g.op(Op::QuantizeDynamic { axis: 0 }, &[x]);
        let inputs = [x, weights(g, &[160, 200], 1, INT8), bias(g, 200)];
        let first = g.op(Op::MatMul { activation: Some(Unary::Gelu) }, &inputs);
        let inputs = [x, weights(g, &[160, 200], 1, UINT8), bias(g, 200), first];
        g.op(Op::MatMul { activation: None }, &inputs)
    });
    for axis in [0, 1] {
        table.add(format!("dynamic quantisation by request along axis {axis}, before a matmul"), move |g| {
            let x = ranged_input(g, &[3, 7, 45]);
            let x = g.transpose(x, &[axis, 1 - axis, 2]);
            let requests = g.listed(&[3], &[0, 1, 2]);
            let inputs = [g.op(Op::QuantizeDynamic { axis }, &[x, requests]), weights(g, &[45, 21], 1, UINT8)];
            g.op(Op::MatMul { activation: None }, &inputs)
        });
    }
}

fn recurrent_layers(table: &mut Table) {
    let nibbles = Codes { block: WHOLE, ..UINT4 };
    let gru = Cell::Gru { linear_before_reset: false };
    for (cell, gates, hidden, codes) in [(Cell::Lstm, 4, 132, UINT8), (gru, 3, 16, INT8), (Cell::Rnn, 1, 32, nibbles)] {
        table.add(format!("{cell:?} with weights of {codes:?}"), move |g| {
            let x = g.input(&[3, 2, 21]);
            let [w, r] = [21, hidden].map(|depth| {
                let rows = weights(g, &[2 * gates * hidden, depth], 0, codes);
                let stacked = g.graph.constant(rows).unwrap().reshape([2, gates * hidden, depth]).unwrap();
                g.graph.add_constant(stacked)
            });
            g.op(Op::Recurrent(Recurrence::usual(cell, Direction::Both)), &[x, w, r])
        });
    }
}

/// A quantised constant whose channels lie along `channel_axis`.
fn weights(g: &mut Builder, shape: &[usize], channel_axis: usize, Codes { bits, block, has_zeros }: Codes) -> ValueId {
    let half = 1 << (bits - 1);
    let range = if has_zeros {
        Distribution::Whole(DType::U8, 0, 2 * half - 1)
    } else {
        Distribution::Whole(DType::I8, -half, half - 1)
    };
    let block = (0..shape.len()).map(|axis| if axis == channel_axis { 1 } else { block }).collect();
    let layout = CodeLayout { block, channel_axis, has_nibbles: false };
    let counts = layout.block_counts(shape);
    let codes = g.random(shape, range);
    let scales = g.random(&counts, if bits == 4 { Distribution::Among(&[1.0 / 64.0, 1.0 / 128.0]) } else { SCALES });
    let zeros =
        g.random(&counts, Distribution::Among(if bits == 4 { &[7.0, 8.0, 10.0] } else { &[120.0, 128.0, 131.0] }));
    let stored = StoredCodes::new(&layout, &codes, &scales, has_zeros.then_some(&zeros)).unwrap();
    g.graph.add_constant(stored.to_constant().unwrap())
}

fn bias(g: &mut Builder, len: usize) -> ValueId {
    g.from(Source::Constant, &[len], Distribution::Among(&[-0.5, 0.125, 1.0]))
}

fn quantized_input(g: &mut Builder, shape: &[usize]) -> ValueId {
    let x = g.input(shape);
    g.unary(Unary::Quantize(ACTIVATIONS), x)
}

/// An input whose rows have different ranges, each of 255 steps of a power of two, and each within that of the one before.
fn ranged_input(g: &mut Builder, shape: &[usize]) -> ValueId {
    g.input_per_round(|g, _| {
        let mut values = g.random(shape, Distribution::Between(-1.0, 1.0)).into_vec::<f32>().unwrap();
        let row_len = values.len() / shape[0];
        for (index, row) in values.chunks_mut(row_len).enumerate() {
            row[1] = -(100.0 + 7.0 * index as f32) / 64.0;
            row[row_len - 1] = row[1] + 255.0 / 64.0;
            row.iter_mut().for_each(|value| *value /= f32::from(1_u8 << index));
        }
        Tensor::new(shape, values).unwrap()
    })
}

fn conv(
    g: &mut Builder,
    x: ValueId,
    [filters, channels, size]: [usize; 3],
    codes: Codes,
    activation: Option<Unary>,
) -> ValueId {
    let inputs = [x, weights(g, &[filters, channels, size, size], 0, codes), bias(g, filters)];
    g.op(Op::Conv { window: window(&[1, 1], &[1, 1], Padding::SameUpper), groups: 1, activation }, &inputs)
}
