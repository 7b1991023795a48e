//! Each rule's shapes and refusals. Facts are written as `f32[N,3]`, or `i64[2]=N,-1` with their elements.

use super::infer;
use crate::error::ErrorKind;
use crate::graph::*;
use crate::tensor::{DType, Tensor};

const ADD: Op = Op::Binary(Binary::Add);
const MATMUL: Op = Op::MatMul { activation: None };
const RESHAPE: Op = Op::Reshape { allow_zero: false };
const ATTENTION: Op = Op::Attention { scale: 1.0, zero_masked_rows: false };
const RESIZE: Op =
    Op::Resize(Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::HalfPixel });
const RESIZE_PICTURE: Op = Op::ResizePicture(ResizeFilter::OpenCvBilinear);

/// Names for the first symbols. Any other prints as `?`, and `-` is an absent input.
const LETTERS: [&str; 3] = ["N", "L", "M"];

fn parse(text: &str) -> Option<Fact> {
    let dim = |word: &str| match LETTERS.iter().position(|&letter| letter == word) {
        Some(index) => Dim::Symbol(index as u32 + 1),
        None => Dim::Fixed(word.parse().unwrap()),
    };
    let dims = |list: &str| list.split_terminator(',').map(dim).collect::<Vec<_>>();
    let (name, rest) = text.split_once('[')?;
    let (shape, contents) = rest.split_once(']')?;
    let dtype =
        [DType::F32, DType::F16, DType::I64, DType::I32, DType::Bool].into_iter().find(|t| t.to_string() == name)?;
    let mut fact = Fact { dtype, shape: (shape != "...").then(|| dims(shape)), contents: Contents::Unknown };
    if let Some(list) = contents.strip_prefix('=') {
        let floats = || list.split(',').map(|word| word.parse::<f32>().unwrap()).collect();
        fact.contents = match dtype {
            DType::F32 => Contents::Constant(Tensor::new(fact.sizes()?, floats()).unwrap()),
            _ => Contents::Dims(dims(list)),
        };
    }
    Some(fact)
}

fn print(fact: &Fact) -> String {
    let word = |dim: &Dim| match *dim {
        Dim::Symbol(symbol) => LETTERS.get(symbol as usize - 1).unwrap_or(&"?").to_string(),
        Dim::Fixed(value) => value.to_string(),
    };
    let list = |dims: &[Dim]| dims.iter().map(word).collect::<Vec<_>>().join(",");
    let contents = if let Contents::Dims(dims) = &fact.contents { format!("={}", list(dims)) } else { String::new() };
    format!("{}[{}]{contents}", fact.dtype, fact.shape.as_deref().map_or("...".into(), list))
}

/// The outputs, or the message of the refusal.
fn outcome(op: &Op, inputs: &str) -> Result<String, String> {
    let facts: Vec<_> = inputs.split(' ').map(parse).collect();
    let mut symbols = Symbols::default();
    LETTERS.iter().for_each(|_| _ = symbols.fresh());
    match infer(op, &facts.iter().map(Option::as_ref).collect::<Vec<_>>(), &mut symbols) {
        Ok(outputs) => Ok(outputs.iter().map(print).collect::<Vec<_>>().join(" ")),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Err(error.to_string()),
        Err(error) => panic!("{error:?}"),
    }
}

fn gives(cases: &[(Op, &str, &str)]) {
    for (op, inputs, outputs) in cases {
        assert_eq!(outcome(op, inputs).as_deref(), Ok(*outputs), "{op:?} of {inputs}");
    }
}

fn window(stride: usize, pad: isize) -> Window {
    Window { strides: vec![stride], dilations: vec![1], padding: Padding::Explicit(vec![(pad, pad)]) }
}

fn conv(stride: usize, groups: usize) -> Op {
    Op::Conv { window: window(stride, 1), groups, activation: None }
}

fn lstm() -> Op {
    Op::Recurrent(Recurrence {
        cell: Cell::Lstm,
        direction: Direction::Both,
        activations: vec![Unary::Tanh; 6],
        clip: None,
    })
}

#[test]
fn two_sizes_are_equal_only_if_they_must_be() {
    gives(&[
        (ADD, "f32[N,L,1,N] f32[N,M,L,4]", "f32[N,?,L,4]"),
        (Op::Concat { axis: -1 }, "f32[N,L] f32[2,0] f32[...]", "f32[2,?]"),
        (Op::Slice, "f32[N,L,M] i64[3]=0,0,0 i64[3]=N,9223372036854775807,N", "f32[N,L,?]"),
        (Op::Range, "i64[]=0 i64[]=L i64[]=1", "i64[L]"),
        (conv(1, 1), "f32[N,2,L] f32[5,2,3]", "f32[N,5,L]"),
        (conv(2, 1), "f32[N,2,L] f32[5,2,3]", "f32[N,5,?]"),
        (RESIZE, "f32[N,L,10] f32[3]=1,2,0.7", "f32[N,?,7]"),
        (RESIZE_PICTURE, "f32[N,L,M,3] i64[2] i64[2] i64[2]=4,5", "f32[N,4,5,3]"),
    ]);
}

#[test]
fn a_reshape_cancels_symbols_and_doubts_one_that_may_copy() {
    gives(&[
        (RESHAPE, "f32[N,L,12] i64[4]=N,L,-1,4", "f32[N,L,3,4]"),
        (RESHAPE, "f32[N,3,4] i64[2]=-1,12", "f32[N,12]"),
        (RESHAPE, "f32[N,L,12] i64[3]=0,0,-1", "f32[N,L,12]"),
        (RESHAPE, "f32[N,L,12] i64[2]=M,12", "f32[?,12]"),
        (RESHAPE, "f32[N,12] i64[3]=N,L,4", "f32[N,3,4]"),
        (Op::Reshape { allow_zero: true }, "f32[N,12] i64[2]=M,-1", "f32[M,?]"),
        (RESHAPE, "f32[0,3] i64[2]=-1,1", "f32[0,1]"),
    ]);
}

#[test]
fn a_rank_is_known_whenever_a_parameters_length_is() {
    let sum = Op::Reduce { kind: Reduction::Sum, keep_axes: false };
    gives(&[
        (RESHAPE, "f32[...] i64[2]", "f32[?,?]"),
        (RESHAPE, "f32[6] i64[N]", "f32[...]"),
        (Op::Expand, "f32[3,1] i64[3]", "f32[?,3,?]"),
        (Op::Squeeze, "f32[1,3,1] i64[1]", "f32[?,?]"),
        (Op::Squeeze, "f32[N,1]", "f32[...]"),
        (Op::Unsqueeze, "f32[3] i64[2]", "f32[?,?,?]"),
        (Op::Slice, "f32[4,5] i64[1] i64[1] i64[1]=1", "f32[4,?]"),
        (Op::Pad(PadMode::Edge), "f32[4,5] i64[2] - i64[1]=0", "f32[?,5]"),
        (sum.clone(), "f32[4,5] i64[1]", "f32[?]"),
        (sum, "f32[...]", "f32[]"),
        (Op::Transpose { order: vec![1, 0] }, "f32[...]", "f32[?,?]"),
        (conv(1, 1), "f32[...] f32[5,2,3]", "f32[?,5,?]"),
    ]);
}

#[test]
fn sizes_are_followed_through_shape_arithmetic() {
    let binary = Op::Binary;
    gives(&[
        (Op::Shape, "f32[N,3]", "i64[2]=N,3"),
        (Op::Gather { axis: 0 }, "i64[3]=N,3,L i64[]=-1", "i64[]=L"),
        (Op::Slice, "i64[3]=N,3,L i64[1]=-2 i64[1]=-9 - i64[1]=-1", "i64[2]=3,N"),
        (Op::Concat { axis: 0 }, "i64[1]=N i64[1] i64[1]=4", "i64[3]=N,?,4"),
        (Op::Unsqueeze, "i64[]=N i64[1]=0", "i64[1]=N"),
        (Op::Expand, "i64[]=1 i64[1]=3", "i64[3]=1,1,1"),
        (Op::Cast(DType::I32), "i64[2]=N,4294967297", "i32[2]=N,?"),
        (binary(Binary::Div), "i64[4]=N,-7,1,L i64[4]=1,2,0,L", "i64[4]=N,-3,?,1"),
        (binary(Binary::Mod), "i64[2]=-7,7 i64[2]=2,-2", "i64[2]=1,-1"),
        (binary(Binary::Equal), "i64[3]=N,-1,L i64[3]=-1,-1,1", "bool[3]=0,1,?"),
        (Op::Select, "bool[2]=0,1 i64[]=1 i64[2]=N,-1", "i64[2]=N,1"),
        (Op::Reduce { kind: Reduction::Product, keep_axes: true }, "i64[2]=3,4", "i64[1]=12"),
    ]);
}

#[test]
fn layers_have_their_shapes() {
    let transposed = Op::ConvTranspose { window: window(2, 1), groups: 2, output_padding: vec![1] };
    gives(&[
        (MATMUL, "f32[N,1,3,4] f32[2,4,5] f32[5] f32[7,1,1,1,1]", "f32[7,N,2,3,5]"),
        (MATMUL, "f32[4] f32[2,4,5]", "f32[2,5]"),
        (MATMUL, "f32[4] f32[4]", "f32[]"),
        (ATTENTION, "f32[1,2,L,4] f32[2,M,4] f32[1,M,5] f32[N,1,1,M]", "f32[N,2,L,5]"),
        (transposed, "f32[N,4,5] f32[4,3,3] f32[6]", "f32[N,6,10]"),
        (lstm(), "f32[L,N,3] f32[2,20,3] f32[2,20,5] f32[2,40]", "f32[L,2,N,5] f32[2,N,5] f32[2,N,5]"),
        (Op::GatherNd { batch_axes: 1 }, "f32[2,3,4] i64[2,5,1]", "f32[2,5,4]"),
        (Op::TopK { axis: 0, largest: true }, "f32[5,N] i64[1]=2", "f32[2,N] i64[2,N]"),
    ]);
}

#[test]
fn inputs_that_no_kernel_could_take_are_refused_with_the_reason() {
    let scatter = Op::ScatterElements { axis: 0, combine: None };
    for (op, inputs, reason) in [
        (ADD, "f32[2]", "input 1 is missing"),
        (ADD, "f32[2] f32[2] f32[2]", "takes at most 2"),
        (ADD, "f32[2] i64[2]", "input 1 has type i64, not f32"),
        (ADD, "f16[2] f16[2]", "only Cast takes"),
        (ADD, "f32[N,2] f32[3]", "shapes [?,2] and [3] do not broadcast"),
        (Op::Expand, "f32[1] i64[3]=0,4294967296,4294967296", "too large"),
        (Op::Expand, "f32[1] i64[1]=-1", "the size -1 is negative"),
        (RESHAPE, "f32[6] i64[2]=4,-1", "cannot reshape [6] to [4,-1]"),
        (RESHAPE, "f32[N] i64[2]=-1,-1", "cannot reshape"),
        (RESHAPE, "f32[0,3] i64[2]=0,-1", "cannot reshape"),
        (RESHAPE, "f32[6] i64[2]=6,0", "cannot reshape"),
        (RESHAPE, "f32[6] i64[1000000000]", "a short list"),
        (Op::Squeeze, "f32[2,1] i64[1]=0", "cannot squeeze axis 0"),
        (Op::Unsqueeze, "f32[2] i64[2]=0,-3", "named twice"),
        (Op::Transpose { order: vec![1, 1] }, "f32[2,2]", "not an order"),
        (Op::Concat { axis: 0 }, "f32[1,2] f32[1,3]", "cannot join [1,2] and [1,3]"),
        (Op::Slice, "f32[N] i64[1]=0 i64[1]=1 - i64[1]=0", "step is 0"),
        (Op::Slice, "f32[2,2] i64[2]=0,0 i64[1]=1", "2 starts, 1 ends"),
        (Op::Pad(PadMode::Constant), "f32[2] i64[2]=-3,5", "crop more"),
        (Op::Pad(PadMode::Constant), "f32[2] i64[2]=9223372036854775807,1", "too large"),
        (Op::Pad(PadMode::Edge), "f32[0] i64[2]=1,0", "an empty axis"),
        (Op::Range, "f32[]=0 f32[]=1 f32[]=0", "has no end"),
        (Op::Range, "i64[]=-9223372036854775808 i64[]=9223372036854775807 i64[]=1", "too large"),
        (Op::Gather { axis: 0 }, "f32[0] i64[1]", "out of range"),
        (Op::GatherElements { axis: 0 }, "f32[2,2] i64[9,3]", "reach outside"),
        (Op::GatherNd { batch_axes: 0 }, "f32[2] i64[2]", "do not fit"),
        (scatter, "f32[2] i64[3] f32[2]", "input 2 has shape [2], not [3]"),
        (Op::ArgExtreme { axis: 0, largest: true, last: false }, "f32[0]", "is empty"),
        (Op::TopK { axis: 0, largest: true }, "f32[2] i64[]=3", "fewer than 3"),
        (Op::Softmax { axis: 2, log: false }, "f32[2,2]", "axis 2 is out of range"),
        (Op::Normalize { axes: vec![-1], epsilon: 0.0, center: true }, "f32[1,4] f32[2,4]", "does not broadcast"),
        (MATMUL, "f32[2,3] f32[4,2]", "cannot multiply [2,3] by [4,2]"),
        (MATMUL, "f32[2,3] f32[3,4] f32[1]", "input 2 has shape [1], not [4]"),
        (ATTENTION, "f32[1,4] f32[3,4] f32[3,4] f32[2,3]", "the mask"),
        (conv(1, 2), "f32[1,4,5] f32[3,2,3]", "does not fit"),
        (conv(1, 0), "f32[1,4,5] f32[4,4,3]", "0 groups"),
        (conv(0, 1), "f32[1,4,L] f32[4,4,3]", "stride 0"),
        (RESIZE, "f32[2] f32[1]=2 i64[1]=4", "exactly one"),
        (RESIZE, "f32[0] - i64[1]=4", "cannot resize"),
        (RESIZE_PICTURE, "f32[1,0,2,3] i64[2]=4,5 i64[2]=0,0 i64[2]=4,5", "cannot resize"),
        (RESIZE_PICTURE, "f32[1,2,2,3] i64[2]=4,5 i64[2]=0,1 i64[2]=4,5", "does not fit a side of 5"),
        (RESIZE_PICTURE, "f32[1,2,2,3] i64[2]=4,5 i64[2]=0,-1 i64[2]=4,5", "is negative"),
        (lstm(), "f32[L,N,3] f32[2,15,3] f32[2,20,5]", "input 1 has shape [2,15,3], not [2,20,3]"),
    ] {
        let outcome = outcome(&op, inputs);
        assert!(outcome.as_ref().is_err_and(|message| message.contains(reason)), "{op:?} of {inputs}: {outcome:?}");
    }
}

#[test]
fn products_and_broadcasts_keep_their_identity() {
    let mut symbols = Symbols::default();
    let n = symbols.fresh();
    let m = symbols.fresh();
    let twelve = Dim::Fixed(12);
    let flat = symbols.ratio(&[n, twelve, m], &[]).unwrap();
    assert_eq!(symbols.ratio(&[flat], &[m, twelve]), Some(n));
    assert_eq!(symbols.ratio(&[flat], &[Dim::Fixed(5)]), None);
    let either = symbols.broadcast(n, m).unwrap();
    assert!(![n, m, flat].contains(&either));
    assert_eq!(symbols.broadcast(m, either), Some(either));
}
