//! Constants, casts, ranges and shapes.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::program::Attribute;
use crate::graph::{Op, Reduction, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("arange/range", "Start End Step", One(arange)),
    ("assign|memcpy|share_data", "X", One(|n| n.input(0))),
    ("assign_out_/", "X Output", One(|n| n.input(1).and(n.input(0)))),
    ("assign_value", "Output", One(assign_value)),
    ("cast", "X", One(cast)),
    ("dropout", "X Seed dropout_prob|p", One(dropout)),
    (
        "empty",
        "ShapeTensor|ShapeTensorList|shape",
        One(|n| n.expand(n.cast(n.literal(0), dtype(n)?)?, n.int_vector(0)?)),
    ),
    ("eye", "num_rows num_columns", One(eye)),
    ("full|full_with_tensor/fill_constant", "ValueTensor ShapeTensor|ShapeTensorList|shape", One(full)),
    ("full_batch_size_like/fill_constant_batch_size_like", "Input", One(full_batch)),
    ("full_int_array/", "", One(|n| n.cast(n.literal(n.ints("value")?), dtype(n)?))),
    ("full_like/fill_any_like", "X ValueTensor", One(full_like)),
    ("increment", "X", One(increment)),
    ("linspace", "Start Stop Num", One(linspace)),
    ("numel/size", "Input", One(|n| n.as_scalar(n.count_elements(n.input(0)?, 0, END)?))),
    ("one_hot/one_hot_v2", "X depth_tensor|depth", One(one_hot)),
    ("sequence_mask", "X MaxLenTensor|maxlen > Y", One(sequence_mask)),
    ("shape", "Input", One(|n| n.cast(n.shape(n.input(0)?)?, DType::I32))),
    ("shape64/", "Input", One(|n| n.shape(n.input(0)?))),
];

fn dtype(n: &PaddleNode) -> Result<DType> {
    Ok(n.element_type("dtype|out_dtype")?.unwrap_or(DType::F32))
}

/// The numbers of an attribute as a vector of `dtype`. Integers do not pass through f32, which would round them.
pub fn numbers(n: &PaddleNode, names: &str, dtype: DType) -> Result<ValueId> {
    let parsed;
    let floats = match n.attribute(names) {
        Some(Attribute::Ints(values)) => return n.cast(n.literal(values.clone()), dtype),
        Some(Attribute::Floats(values)) => values,
        Some(Attribute::Text(text)) => {
            let Ok(value) = text.parse() else { bail!(InvalidModel, "the value \"{text}\" is not a number") };
            parsed = vec![value];
            &parsed
        }
        _ => bail!(InvalidModel, "it has no value"),
    };
    let tensor = match dtype {
        DType::F32 | DType::Bool => Tensor::vector(floats.iter().map(|&value| value as f32).collect()),
        DType::F64 => Tensor::vector(floats.clone()),
        _ => Tensor::vector(floats.iter().map(|&value| value as i64).collect()),
    };
    n.cast(n.constant(tensor), dtype)
}

/// The attributes in which old programs keep the numbers of each type.
pub const VALUES: &str = "values|fp32_values|fp64_values|int32_values|int64_values|bool_values";

fn assign_value(n: &PaddleNode) -> Result<ValueId> {
    // The `Output` operand is overwritten completely.
    n.computed(0);
    n.reshape_to(numbers(n, VALUES, dtype(n)?)?, &[n.literal(n.ints("shape")?)])
}

/// The fill value: operand `index` if it is a tensor, else the attribute `str_value`, which is more exact, else
/// `value`.
fn filler(n: &PaddleNode, index: usize, dtype: DType) -> Result<ValueId> {
    n.ignore_attributes("value");
    match (n.text("str_value")?, n.is_tensor_operand(index)) {
        (_, true) => n.number(index, dtype),
        ("", _) => n.as_scalar(numbers(n, "value", dtype)?),
        _ => n.as_scalar(numbers(n, "str_value", dtype)?),
    }
}

fn full(n: &PaddleNode) -> Result<ValueId> {
    // The in-place form has the tensor that it overwrites as operand 0, and no fill operand.
    let index = if n.kind() == "full_" { n.input(0).map(|_| 2)? } else { 0 };
    let value = filler(n, index, dtype(n)?)?;
    let shape = n.int_vector(1)?;
    if n.known_size(shape, 0) == Some(0) { Ok(value) } else { n.expand(value, shape) }
}

fn full_like(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.expand(filler(n, 1, n.element_type("dtype")?.unwrap_or(n.dtype(x)))?, n.shape(x)?)
}

fn full_batch(n: &PaddleNode) -> Result<ValueId> {
    let shape = n.literal(n.ints("shape")?);
    let axis = n.int_or("output_dim_idx", 0)?;
    let batch = n.dim(n.input(0)?, n.int_or("input_dim_idx", 0)?)?;
    let parts = [n.slice(shape, 0, [0], [axis])?, batch, n.slice(shape, 0, [axis.saturating_add(1)], [END])?];
    n.expand(filler(n, 1, dtype(n)?)?, n.concat(0, &parts)?)
}

fn increment(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.add(x, n.scalar_like(x, n.float_or("value|step", 1.0)?)?)
}

fn arange(n: &PaddleNode) -> Result<ValueId> {
    let given = n.dtype(n.input(0)?);
    let bounds = [n.number(0, given)?, n.number(1, given)?, n.number(2, given)?];
    n.cast(n.apply(Op::Range, &bounds)?, n.element_type("dtype")?.unwrap_or(given))
}

fn linspace(n: &PaddleNode) -> Result<ValueId> {
    let float = if dtype(n)? == DType::F64 { DType::F64 } else { DType::F32 };
    let start = n.number(0, float)?;
    let stop = n.number(1, float)?;
    let count = n.number(2, DType::I64)?;
    let steps = n.cast(n.max(n.sub(count, 1)?, 1)?, float)?;
    let indices = n.cast(n.iota(count)?, float)?;
    let offsets = n.div(n.mul(indices, n.sub(stop, start)?)?, steps)?;
    n.cast(n.add(start, offsets)?, dtype(n)?)
}

fn eye(n: &PaddleNode) -> Result<ValueId> {
    let rows = n.number(0, DType::I64)?;
    let columns = n.number(1, DType::I64)?;
    let columns = n.select(n.less(columns, 0)?, rows, columns)?;
    let row_indices = n.unsqueeze(n.iota(rows)?, [1])?;
    n.cast(n.equal(row_indices, n.iota(columns)?)?, dtype(n)?)
}

fn cast(n: &PaddleNode) -> Result<ValueId> {
    // `in_dtype` repeats the operand's type.
    n.ignore_attributes("in_dtype");
    n.on_elements(&|x| n.cast(x, dtype(n)?))
}

/// Paddle Inference puts every dropout into its test mode.
fn dropout(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let _seed = n.optional(1)?;
    let rate = n.number(2, DType::F32)?;
    let modes = [("downgrade_in_infer", true), ("downscale_in_infer", true), ("upscale_in_train", false)];
    if n.choice("mode|dropout_implementation", &modes)? { n.mul(x, n.sub(1.0, rate)?) } else { Ok(x) }
}

fn one_hot(n: &PaddleNode) -> Result<ValueId> {
    // An index that is out of range gives zeros, either way.
    n.ignore_attributes("allow_out_of_range");
    let indices = n.unsqueeze(n.cast(n.input(0)?, DType::I64)?, [-1])?;
    let classes = n.iota(n.number(1, DType::I64)?)?;
    n.cast(n.equal(indices, classes)?, dtype(n)?)
}

fn sequence_mask(n: &PaddleNode) -> Result<ValueId> {
    let lengths = n.cast(n.input(0)?, DType::I64)?;
    let mut width = n.number(1, DType::I64)?;
    ensure!(n.known_int(width) != Some(0), InvalidModel, "its length is 0");
    if n.known_int(width).is_some_and(|width| width < 0) {
        width = n.apply(Op::Reduce { kind: Reduction::Max, keep_axes: false }, &[lengths])?;
    }
    let mask = n.less(n.iota(width)?, n.unsqueeze(lengths, [-1])?)?;
    n.cast(mask, dtype(n)?)
}
