//! Converts between ONNX's integer codes and the numbers that they stand for.
//!
//! ONNX passes codes from node to node, while the graph quantises floats and leaves it to the back end to hold them as
//! bytes. So each lowering that gives codes also notes the float value behind them. A later one takes that value if it
//! can, and the optimiser drops the codes that nothing reads.

use crate::error::{Result, bail};
use crate::format::builder::Dequantized;
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::types::OnnxType;
use crate::graph::{Binary, Node, Op, PoolKind, Quantization, Reduction, Unary, ValueId};
use crate::tensor::DType;

/// The most nodes that may move codes between their quantisation and their use.
const MAX_MOVES: usize = 8;

/// A quantised tensor. Its scale and zero point are one number each, or vectors along one axis.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub codes: ValueId,
    pub scale: ValueId,
    pub zero: Option<ValueId>,
}

impl Quantized {
    /// Takes the codes, the scale and the optional zero point from the inputs with these indices.
    pub fn of_inputs(n: &OnnxNode, [codes, scale, zero]: [usize; 3]) -> Result<Self> {
        Ok(Self { codes: n.input(codes)?, scale: n.input(scale)?, zero: n.optional(zero)? })
    }

    /// Returns the numbers. A vector of parameters runs along `axis`, which also tells weights where their channels are.
    pub fn dequantize(self, n: &OnnxNode, axis: i64) -> Result<ValueId> {
        if let Some(operand) = self.as_operand(n, axis)? {
            return Ok(operand);
        }
        let align = |parameter| align_parameter(n, parameter, self.codes, axis);
        subtract_and_scale(n, self.codes, align(self.scale)?, self.zero.map(align).transpose()?)
    }

    /// Returns the numbers in a form that back ends know to be quantised, if there is one.
    pub fn as_operand(self, n: &OnnxNode, axis: i64) -> Result<Option<ValueId>> {
        if !matches!(n.dtype(self.codes), DType::U8 | DType::I8) {
            return Ok(None);
        }
        if let Some(weights) = self.as_weights(n, axis)? {
            return Ok(Some(weights));
        }
        if let Some((value, scale)) = find_dequantized(n, self.codes, self.zero)?
            && is_same_number(n, Some(scale), Some(self.scale))
        {
            return Ok(Some(value));
        }
        let range = code_range(OnnxType::Native(n.dtype(self.codes)))?;
        let Some(quantization) = fixed_quantization(n, self.scale, self.zero, range) else { return Ok(None) };
        if let Some(lookup) = n.producer(self.codes).filter(|node| matches!(node.op, Op::Gather { .. }))
            && let Some(table) = lookup.input(0)
            && let Some(table) = (Self { codes: table, ..self }).as_weights(n, 0)?
        {
            return n.apply_optional(lookup.op.clone(), &[Some(table), lookup.input(1)]).map(Some);
        }
        let zero = self.zero.map(|zero| n.as_scalar(zero)).transpose()?;
        n.quantize(quantization, subtract_and_scale(n, self.codes, n.as_scalar(self.scale)?, zero)?).map(Some)
    }

    /// Returns true if these are bytes of a fixed shape, with at least two axes, that no request can change.
    pub fn is_weights(self, n: &OnnxNode) -> bool {
        let is_fixed = |value: ValueId| !n.depends_on_input(value) && n.known_sizes(value).is_some();
        matches!(n.dtype(self.codes), DType::U8 | DType::I8)
            && n.dtype(self.scale) == DType::F32
            && n.rank(self.codes).is_ok_and(|rank| rank >= 2)
            && [self.codes, self.scale].into_iter().chain(self.zero).all(is_fixed)
    }

    fn as_weights(self, n: &OnnxNode, axis: i64) -> Result<Option<ValueId>> {
        let is_vector = |parameter| n.rank(parameter).is_ok_and(|rank| rank <= 1);
        if !self.is_weights(n) || !is_vector(self.scale) || !self.zero.is_none_or(is_vector) {
            return Ok(None);
        }
        let axis = n.axis(self.codes, axis)?;
        let length = |parameter| n.known_size(parameter, 0).unwrap_or(1);
        let is_per_channel = length(self.scale) != 1 || self.zero.is_some_and(|zero| length(zero) != 1);
        let count = if is_per_channel { n.required_size(self.codes, axis as i64)? } else { 1 };
        let repeat = |parameter| n.expand(parameter, [count as i64]);
        n.dequantize_channels(self.codes, repeat(self.scale)?, self.zero.map(repeat).transpose()?, axis, count)
            .map(Some)
    }
}

/// Shapes a scale or a zero point to broadcast against `x`. A vector runs along `axis`.
pub fn align_parameter(n: &OnnxNode, parameter: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
    match (n.rank(parameter)?, n.known_size(parameter, 0)) {
        (1, Some(1)) => n.as_scalar(parameter),
        (1, _) => n.align_to_axis(parameter, x, axis),
        _ => Ok(parameter),
    }
}

pub fn subtract_and_scale(n: &OnnxNode, codes: ValueId, scale: ValueId, zero: Option<ValueId>) -> Result<ValueId> {
    let mut x = n.cast(codes, DType::F32)?;
    if let Some(zero) = zero {
        x = n.sub(x, n.cast(zero, DType::F32)?)?;
    }
    n.mul(x, scale)
}

/// Rounds `steps`, adds the zero point, and saturates to the type `to`.
pub fn saturate(n: &OnnxNode, steps: ValueId, zero: Option<ValueId>, to: OnnxType) -> Result<ValueId> {
    let [min, max] = code_range(to)?.map(|code| code as f32);
    let mut rounded = n.unary(Unary::Round, steps)?;
    if let Some(zero) = zero {
        rounded = n.add(rounded, n.cast(zero, DType::F32)?)?;
    }
    n.cast(n.unary(Unary::Clip { min, max }, rounded)?, to.compute_dtype())
}

/// Notes the value behind the codes of `quantized`, of the type `to`, which were made from the floats `x`.
pub fn note_quantized(n: &OnnxNode, x: ValueId, quantized: Quantized, to: OnnxType) -> Result<()> {
    let Quantized { codes, scale, zero } = quantized;
    if let Some(quantization) = fixed_quantization(n, scale, zero, code_range(to)?)
        && n.depends_on_input(x)
    {
        n.note_dequantized(codes, Dequantized { value: n.quantize(quantization, x)?, scales: vec![scale], zero });
    }
    Ok(())
}

/// Quantises `x` to `U8`. The quantised range covers the range of `x`, and 0.
pub fn quantize_dynamically(n: &OnnxNode, x: ValueId) -> Result<Quantized> {
    const U8: OnnxType = OnnxType::Native(DType::U8);
    let extreme = |kind| n.apply(Op::Reduce { kind, keep_axes: false }, &[x]);
    let low = n.min(extreme(Reduction::Min)?, 0.0)?;
    let high = n.max(extreme(Reduction::Max)?, 0.0)?;
    let step = n.div(n.sub(high, low)?, 255.0)?;
    let scale = n.select(n.equal(low, high)?, 1.0, step)?;
    let zero = Some(saturate(n, n.div(n.unary(Unary::Neg, low)?, scale)?, None, U8)?);
    let codes = saturate(n, n.div(x, scale)?, zero, U8)?;
    let value = n.apply(Op::QuantizeDynamic { axis: 0 }, &[x])?;
    n.note_dequantized(codes, Dequantized { value, scales: vec![scale], zero });
    Ok(Quantized { codes, scale, zero })
}

/// If `codes` come from a quantisation with this zero point, returns the numbers behind them and its scale.
pub fn find_dequantized(n: &OnnxNode, mut codes: ValueId, zero: Option<ValueId>) -> Result<Option<(ValueId, ValueId)>> {
    let mut moves = Vec::new();
    let found = loop {
        if let Some(found) = n.dequantized(codes) {
            break found;
        }
        let Some((source, node)) = moved_from(n, codes).filter(|_| moves.len() < MAX_MOVES) else { return Ok(None) };
        codes = source;
        moves.push(node);
    };
    let (&[scale], true) = (&found.scales[..], is_same_number(n, found.zero, zero)) else { return Ok(None) };
    let mut value = found.value;
    for mut node in moves.into_iter().rev() {
        node.inputs[0] = Some(value);
        value = n.apply_optional(node.op, &node.inputs)?;
    }
    Ok(Some((value, scale)))
}

/// If `Mul` scales the sums of an integer product, as it does in a dynamically quantised model, returns its result from
/// the product of the operands' numbers.
pub fn scaled_sums(n: &OnnxNode, operands: [ValueId; 2]) -> Result<Option<ValueId>> {
    let [a, b] = operands;
    let Some(((product, bias), factor)) = find_sums(n, a).zip(Some(b)).or_else(|| find_sums(n, b).zip(Some(a))) else {
        return Ok(None);
    };
    let mut factors = match n.producer(factor) {
        Some(Node { op: Op::Binary(Binary::Mul), inputs, .. }) => inputs.into_iter().flatten().collect(),
        _ => vec![factor],
    };
    // The product has the scales of its activations in it already.
    let mut value = product.value;
    for scale in product.scales {
        match factors.iter().position(|&factor| factor == scale) {
            Some(index) => drop(factors.remove(index)),
            None => value = n.div(value, n.as_scalar(scale)?)?,
        }
    }
    let value = factors.into_iter().try_fold(value, |value, factor| n.mul(value, factor))?;
    n.add_optional(value, bias.map(|bias| subtract_and_scale(n, bias, factor, None)).transpose()?).map(Some)
}

/// If `value` is the sums of an integer product, cast to floats, returns the product and any bias that was added in
/// integers.
fn find_sums(n: &OnnxNode, value: ValueId) -> Option<(Dequantized, Option<ValueId>)> {
    let cast = n.producer(value).filter(|node| matches!(node.op, Op::Cast(DType::F32)))?;
    let sums = cast.input(0).filter(|&sums| n.dtype(sums) == DType::I32)?;
    let Some(add) = n.producer(sums).filter(|node| matches!(node.op, Op::Binary(Binary::Add))) else {
        return Some((n.dequantized(sums)?, None));
    };
    Some((n.dequantized(add.input(0)?)?, add.input(1)))
}

/// If `codes` are only picked from other codes, returns those, and the node that does the same to their numbers.
fn moved_from(n: &OnnxNode, codes: ValueId) -> Option<(ValueId, Node)> {
    let node = n.producer(codes)?;
    if node.op.is_data_movement() && !matches!(node.op, Op::Concat { .. }) {
        return Some((node.input(0)?, node));
    }
    // Integers are pooled as floats.
    let Op::Cast(dtype) = node.op else { return None };
    let pool = n.producer(node.input(0)?).filter(|pool| matches!(pool.op, Op::Pool { kind: PoolKind::Max, .. }))?;
    let source = n.producer(pool.input(0)?).filter(|cast| matches!(cast.op, Op::Cast(DType::F32)))?.input(0)?;
    (n.dtype(source) == dtype).then_some((source, pool))
}

/// An absent number is 0.
fn is_same_number(n: &OnnxNode, a: Option<ValueId>, b: Option<ValueId>) -> bool {
    let number = |value: Option<ValueId>| match value {
        Some(value) => n.known(value).filter(|tensor| tensor.len() == 1)?.iter_f64().next(),
        None => Some(0.0),
    };
    a == b || number(a).is_some_and(|a| Some(a) == number(b))
}

fn fixed_quantization(n: &OnnxNode, scale: ValueId, zero: Option<ValueId>, range: [i64; 2]) -> Option<Quantization> {
    Quantization::new(n.known_float(scale)?, zero.map_or(Some(0), |zero| n.known_int(zero))?, range)
}

/// The lowest and the highest code of a type.
fn code_range(of: OnnxType) -> Result<[i64; 2]> {
    let (bits, is_signed) = match of {
        OnnxType::Native(DType::U8) => (8, false),
        OnnxType::Native(DType::I8) => (8, true),
        OnnxType::Code { bits, is_signed } => (bits, is_signed),
        _ => bail!(Unsupported, "quantising to {of} is not supported"),
    };
    let lowest = if is_signed { -(1 << (bits - 1)) } else { 0 };
    Ok([lowest, lowest + (1 << bits) - 1])
}
