//! Matrix multiplication (`InnerProduct`, `Gemm`, `MatMul`, `Einsum`) and embedding lookup.

use super::elementwise::place_vector;
use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use crate::error::{Result, bail, ensure, error};
use crate::format::lowerings::einsum;
use crate::format::ncnn::layer::NcnnLayer;
use crate::format::ncnn::params::LayerParams;
use crate::graph::{Unary, ValueId};
use crate::tensor::DType;

pub const LAYERS: LayerTable = &[
    ("Einsum", One(einsum)),
    ("Embed", One(embed)),
    ("Gemm", One(gemm)),
    ("InnerProduct", One(inner_product)),
    ("MatMul", One(matmul)),
];

/// `activation(x @ weightᵀ + bias)`. The weights come next in the file, followed by the bias if `has_bias` is set.
pub fn dense(l: &NcnnLayer, x: ValueId, shape: [usize; 2], has_bias: bool) -> Result<ValueId> {
    let (weight, bias, quantization) = l.layer_weights(&shape, has_bias, shape[0])?;
    let y = l.matmul(quantization.of_input(l, x)?, l.transpose(weight, [1, 0])?)?;
    quantization.of_output(l, l.activate(l.add_optional(y, bias)?)?)
}

/// A matrix that is as wide as the weights is multiplied row by row. Any other blob is flattened to one vector first.
fn inner_product(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let outputs = l.params.positive(0)?;
    let inputs = l.weights_per(2, &[outputs])?;
    let by_rows = l.blob_dims(x)? <= 2 && l.known_size(x, -1).is_none_or(|width| width == inputs);
    let x = if by_rows { x } else { l.reshape(x, [0, inputs as i64])? };
    dense(l, x, [outputs, inputs], l.params.flag(1)?)
}

/// ncnn clamps an index that is too large. Here it fails the request.
fn embed(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let width = l.params.positive(0)?;
    let words = l.params.positive(1)?;
    ensure!(l.weights_per(3, &[width])? == words, InvalidModel, "its weights are not those of {words} words");
    ensure!(
        l.dtype(x) == DType::I32,
        Unsupported,
        "its indices must come from an input or a constant, with no arithmetic"
    );
    let indices = l.reshape_to(x, &[l.dim(x, 0)?, l.dim(x, -1)?])?;
    let indices = l.max(indices, l.scalar_like(x, 0.0)?)?;
    let is_quantized = l.params.flag(18)?;
    let stored = l.weights_or_codes(&[words, width], is_quantized)?;
    let bias = l.bias(2, width)?;
    let table = if is_quantized { l.with_next_scales(stored, 0, 1)? } else { stored };
    l.add_optional(l.gather(table, 0, indices)?, bias)
}

/// Multiplies as NumPy's `matmul` does, except that two vectors give a vector of one element.
fn matmul(l: &NcnnLayer) -> Result<ValueId> {
    let a = l.input(0)?;
    let b = l.input(1)?;
    let transposed = l.params.flag(0)?;
    let a_dims = l.blob_dims(a)?;
    let b_dims = l.blob_dims(b)?;
    let b = match b_dims {
        1 => l.unsqueeze(b, [2])?,
        _ if transposed => l.move_axis(b, -1, -2)?,
        _ => b,
    };
    let rank = a_dims.max(b_dims).max(2) + 1;
    let lift = |x| match l.rank(x)? {
        // Without its batch axis a constant is an ordinary weight, which matmul broadcasts.
        3 if x == b && !l.depends_on_input(b) && l.known_size(b, 0) == Some(1) => l.squeeze(x, [0]),
        own if own == rank => Ok(x),
        own => l.unsqueeze(x, Vec::from_iter(1..=(rank - own) as i64)),
    };
    let y = l.matmul(if a == b { a } else { lift(a)? }, lift(b)?)?;
    match (a_dims, b_dims) {
        (1, _) => l.squeeze(y, [-2]),
        (_, 1) => l.squeeze(y, [-1]),
        _ => Ok(y),
    }
}

/// `alpha * (A @ B + beta * C)`, where each of the three is a weight or else the next input.
fn gemm(l: &NcnnLayer) -> Result<ValueId> {
    l.params.ignore(&[7, 8, 9, 10, 12, 13, 20, 21, 22]);
    let m = || l.params.positive(7);
    let n = || l.params.positive(8);
    let k = || l.params.positive(9);
    let blocks = l.block_format()?;
    let is_int8 = blocks.is_none() && l.params.flag(18)?;
    let [a_is_weight, b_is_weight, a_is_transposed, b_is_transposed] =
        [l.params.flag(4)?, l.params.flag(5)?, l.params.flag(2)?, l.params.flag(3)?];
    let fits_blocks = !a_is_weight && !a_is_transposed && b_is_weight && b_is_transposed;
    ensure!(blocks.is_none() || fits_blocks, InvalidModel, "only a transposed weight B can be quantised in blocks");

    let mut inputs = 0..l.input_count();
    let mut next_input = || matrix(l, l.input(inputs.next().unwrap_or(l.input_count()))?);
    let stored = |[rows, columns]: [usize; 2], is_transposed| {
        let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
        blocks.map_or_else(|| l.weights_or_codes(&shape, is_int8), |format| l.block_codes(format, shape))
    };
    let mut a = if a_is_weight { stored([m()?, k()?], a_is_transposed)? } else { next_input()? };
    let mut b = if b_is_weight { stored([k()?, n()?], b_is_transposed)? } else { next_input()? };
    let stored_term = match (l.params.flag(6)?, l.params.int(10, 0)?) {
        (false, _) | (true, -1) => None,
        (true, 0) => Some(l.tagged_weights(&[1])?),
        (true, 1 | 2) => Some(l.tagged_weights(&[m()?, 1])?),
        (true, 3) => Some(l.tagged_weights(&[m()?, n()?])?),
        (true, 4) => Some(l.tagged_weights(&[n()?])?),
        (true, kind) => bail!(Unsupported, "10={kind} is not supported"),
    };
    if let Some(format) = blocks {
        b = l.with_next_block_scales(format, b)?;
        let input_scales = format.scales_input.then(|| l.raw_weights(&[k()?])).transpose()?;
        a = l.block_input(format, a, input_scales, k()?)?;
    } else if is_int8 {
        // A has a scale for each row of the result, and B has one in all.
        a = match a_is_weight {
            true => l.with_next_scales(a, a_is_transposed.into(), m()?)?,
            false => l.quantize_over(a, vec![if a_is_transposed { -2 } else { -1 }])?,
        };
        b = if b_is_weight {
            l.with_next_scales(b, (!b_is_transposed).into(), 1)?
        } else {
            l.quantize_over(b, vec![-2, -1])?
        };
    }
    let y = l.matmul(l.transpose_matrices(a, a_is_transposed)?, l.transpose_matrices(b, b_is_transposed)?)?;
    let given = inputs.next().filter(|_| l.params.flag(6) == Ok(false));
    let term = given.map(|index| gemm_term(l, l.input(index)?, y)).transpose()?.or(stored_term);
    let alpha = l.params.float(0, 1.0)?;
    let beta = l.params.float(1, 1.0)?;
    let term = term.map(|term| l.scaled(term, beta)).transpose()?;
    let y = l.scaled(l.add_optional(y, term)?, alpha)?;
    let y = if l.rank(y)? == 2 { l.unsqueeze(y, [0])? } else { y };
    let y = if l.params.flag(14)? { l.move_axis(y, 1, 2)? } else { y };
    if l.params.flag(11)? { l.unsqueeze(y, [2]) } else { Ok(y) }
}

/// Views a blob as a matrix. A vector is one row, and an image has one row in each channel.
fn matrix(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    match l.blob_dims(x)? {
        3 => l.squeeze(x, [2]),
        4 => bail!(InvalidModel, "an input has 4 dimensions"),
        _ => l.with_dims(x, 2),
    }
}

/// Shapes `c` to be added to `y`. A vector is a row if it is as long as a row of `y`, and else a column.
fn gemm_term(l: &NcnnLayer, c: ValueId, y: ValueId) -> Result<ValueId> {
    if l.blob_dims(c)? > 1 {
        return matrix(l, c);
    }
    let is_row = l.equal(l.dim(c, 1)?, l.dim(y, -1)?)?;
    place_vector(l, c, 2, l.unary(Unary::Not, is_row)?)
}

/// The equation of an `Einsum`, which is stored as the codes of its characters.
pub fn equation(params: &LayerParams) -> Result<String> {
    let character =
        |code: i64| u8::try_from(code).ok().map(char::from).filter(|c| matches!(c, 'i'..='x' | ',' | '-' | '>'));
    let characters = params.ints(0)?.into_iter().map(character).collect::<Option<_>>();
    characters.ok_or_else(|| error!(InvalidModel, "its equation has other letters than i to x"))
}

/// The output's axes are always i, j, k and l, in that order. `ii` alone is the trace.
fn einsum(l: &NcnnLayer) -> Result<ValueId> {
    let equation = equation(l.params)?;
    let (terms, result) = equation.split_once("->").unwrap_or((&equation, ""));
    let is_valid = equation == "ii" || equation.contains("->") && "ijkl".starts_with(result);
    ensure!(is_valid, InvalidModel, "\"{equation}\" does not end in ->i, ->ij, ->ijk or ->ijkl");
    let batched = format!("b{}->b{result}", terms.replace(',', ",b"));
    let y = einsum::einsum(l, &batched, &l.same_batch(l.all_inputs()?)?)?;
    if result.is_empty() { l.unsqueeze(y, [1]) } else { Ok(y) }
}
