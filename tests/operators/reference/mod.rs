//! Every operator, written the plainest way, in f64. It shares nothing with the library but the graph's data types:
//! it works out its own shapes, windows and resampling positions. It panics on input that is wrong.

mod array;
mod elementwise;
mod indexing;
mod layers;
mod picture;
mod quantization;
mod reduction;
mod shaping;
mod spatial;

use std::collections::HashMap;

pub use array::{Array, Number};
use vkserve::testing::graph::{Binary, Graph, Op, Unary, ValueId};
use vkserve::{DType, Tensor};

pub fn run(graph: &Graph, inputs: Vec<Array>) -> Vec<Array> {
    let mut values: HashMap<_, _> = graph.inputs().iter().map(|port| port.value).zip(inputs).collect();
    let get = |values: &HashMap<ValueId, Array>, id: ValueId| {
        values.get(&id).cloned().unwrap_or_else(|| Array::from_tensor(graph.constant(id).unwrap()))
    };
    for node in graph.nodes() {
        let inputs = Inputs(node.inputs.iter().map(|input| input.map(|id| get(&values, id))).collect());
        let mut outputs = evaluate(&node.op, &inputs);
        if inputs[0].dtype == DType::F64 && !matches!(node.op, Op::Cast(_)) {
            outputs.iter_mut().filter(|it| it.dtype == DType::F32).for_each(|it| it.dtype = DType::F64);
        }
        values.extend(node.outputs.iter().copied().zip(outputs));
    }
    graph.outputs().iter().map(|port| get(&values, port.value)).collect()
}

fn repeat(body: &Graph, states: usize, mut inputs: Vec<Array>) -> Vec<Array> {
    let mut steps = Vec::new();
    for step in 0..inputs[0].integers()[0] {
        if inputs[1].integers()[0] == 0 {
            break;
        }
        inputs[0] = Array::from_tensor(&Tensor::scalar(step));
        let outputs = run(body, inputs.clone());
        inputs[1..2 + states].clone_from_slice(&outputs[..1 + states]);
        steps.push(outputs);
    }
    let stacked = (1 + states..body.outputs().len()).map(|output| {
        let first = &steps[0][output];
        Array::from_fn(first.dtype, &[&[steps.len()], &first.shape[..]].concat(), |at| {
            steps[at[0]][output].at(&at[1..])
        })
    });
    inputs[2..2 + states].iter().cloned().chain(stacked).collect()
}

struct Inputs(Vec<Option<Array>>);

impl Inputs {
    fn get(&self, index: usize) -> Option<&Array> {
        self.0.get(index)?.as_ref()
    }

    fn integers(&self, index: usize) -> Option<Vec<i64>> {
        self.get(index).map(Array::integers)
    }
}

impl std::ops::Index<usize> for Inputs {
    type Output = Array;

    fn index(&self, index: usize) -> &Array {
        self.get(index).unwrap()
    }
}

fn evaluate(op: &Op, inputs: &Inputs) -> Vec<Array> {
    let x = &inputs[0];
    let axis = |axis: &isize| x.axis(*axis as i64);
    vec![match op {
        Op::Unary(function) => elementwise::unary(*function, x),
        Op::Binary(function) => elementwise::binary(*function, x, &inputs[1]),
        Op::Select => elementwise::select(x, &inputs[1], &inputs[2]),
        Op::Cast(dtype) => x.map(*dtype, |value| value.cast(*dtype)),
        Op::Dequantize(layout) => quantization::dequantize(x, &inputs[1], inputs.get(2), layout),
        Op::QuantizeDynamic { axis } => quantization::quantize_dynamic(x, inputs.integers(1), *axis),
        Op::Shape => Array::from_fn(DType::I64, &[x.rank()], |at| x.shape[at[0]].into()),
        Op::Reshape { allow_zero } => shaping::reshape(x, &inputs[1].integers(), *allow_zero),
        Op::Squeeze => shaping::squeeze(x, inputs.integers(1)),
        Op::Unsqueeze => shaping::unsqueeze(x, &inputs[1].integers()),
        Op::Transpose { order } => shaping::transpose(x, order),
        Op::Expand => shaping::expand(x, &inputs[1].integers()),
        Op::Slice => shaping::slice(inputs),
        Op::Concat { axis: along } => shaping::concat(inputs, axis(along)),
        Op::Pad(mode) => shaping::pad(inputs, *mode),
        Op::Range => shaping::range(inputs),
        Op::Random { .. } => panic!("noise has no one right answer"),
        Op::Gather { axis: along } => indexing::gather(x, &inputs[1], axis(along)),
        Op::GatherElements { axis: along } => indexing::read(x, &indexing::elements(x, &inputs[1], axis(along))),
        Op::GatherNd { batch_axes } => indexing::read(x, &indexing::rows(x, &inputs[1], *batch_axes)),
        Op::ScatterElements { axis: along, combine } => {
            indexing::write(x, &indexing::elements(x, &inputs[1], axis(along)), &inputs[2], *combine)
        }
        Op::ScatterNd { combine } => indexing::write(x, &indexing::rows(x, &inputs[1], 0), &inputs[2], *combine),
        Op::Reduce { kind, keep_axes } => reduction::reduce(x, inputs.integers(1), *kind, *keep_axes),
        Op::ArgExtreme { axis: along, largest, last } => reduction::ranks(x, axis(along), 1, *largest, *last),
        Op::CumSum { exclusive, reverse } => {
            reduction::cumulative_sum(x, x.axis(inputs[1].integers()[0]), *exclusive, *reverse)
        }
        Op::Softmax { axis: along, log } => layers::softmax(x, axis(along), *log),
        Op::Normalize { axes, epsilon, center } => layers::normalize(inputs, axes, *epsilon, *center),
        Op::MatMul { activation } => apply_epilogue(layers::matmul(x, &inputs[1]), inputs, 0, *activation),
        Op::Conv { window, groups, activation } => {
            apply_epilogue(spatial::conv(x, &inputs[1], window, *groups), inputs, x.rank() - 2, *activation)
        }
        Op::ConvTranspose { window, groups, output_padding } => apply_epilogue(
            spatial::conv_transpose(x, &inputs[1], window, *groups, output_padding),
            inputs,
            x.rank() - 2,
            None,
        ),
        Op::Pool { kind, kernel, window, ceil } => spatial::pool(x, *kind, kernel, window, *ceil),
        Op::Resize(resampling) => spatial::resize(inputs, *resampling),
        Op::ResizePicture(filter) => picture::resize(inputs, *filter),
        Op::VarlenAttention { scale } => layers::varlen_attention(inputs, *scale),
        Op::Attention { scale, zero_masked_rows } => layers::attention(inputs, *scale, *zero_masked_rows),
        Op::Recurrent(recurrence) => return layers::recurrent(inputs, recurrence),
        Op::TopK { axis: along, largest } => {
            let ranks = reduction::ranks(x, axis(along), inputs[1].integers()[0] as usize, *largest, false);
            return vec![indexing::read(x, &indexing::elements(x, &ranks, axis(along))), ranks];
        }
        Op::NonZero => indexing::non_zero(x),
        Op::NonMaxSuppression { centered_boxes } => reduction::non_max_suppression(inputs, *centered_boxes),
        Op::If { then, otherwise } => {
            let branch = if x.integers()[0] != 0 { then } else { otherwise };
            return run(branch, inputs.0[1..].iter().flatten().cloned().collect());
        }
        Op::Loop { body, states } => return repeat(body, *states, inputs.0.iter().flatten().cloned().collect()),
    }]
}

/// Adds the bias along the axis that has `trailing` others after it, then the residual, and applies the activation.
fn apply_epilogue(mut sums: Array, inputs: &Inputs, trailing: usize, activation: Option<Unary>) -> Array {
    let bias = inputs.get(2).map(|bias| bias.reshaped(&[&bias.shape[..], &vec![1; trailing]].concat()));
    for term in bias.iter().chain(inputs.get(3)) {
        sums = elementwise::binary(Binary::Add, &sums, term);
    }
    activation.map_or_else(|| sums.clone(), |function| elementwise::unary(function, &sums))
}
