//! Fuses activations that exporters decompose into several nodes, in any order of their factors.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::editor::GraphEditor;
use super::matcher::Affine;
use crate::graph::{Binary, Node, Op, Unary, ValueId};

/// The coefficients of `1`, `x`, `x²` and `x³`.
type Cubic = [f32; 4];

const IDENTITY: Cubic = [0.0, 1.0, 0.0, 0.0];
const GELU_SLOPE: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
/// This depth is enough for any way of writing the argument of GELU's `tanh`.
const MAX_DEPTH: usize = 6;

/// Fuses `x * gate(x)`: SiLU, Mish, hard-swish and both forms of GELU.
pub fn gated(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let whole = editor.affine(node.outputs[0]);
    let (function, x) = editor.operands_of(Binary::Mul, whole.base).find_map(|(input, gate)| {
        let plain = Affine { base: input, scale: 1.0, offset: 0.0 };
        let input = if editor.readers(input) == 1 { editor.affine(input) } else { plain };
        let gate = editor.affine(gate);
        let factor = whole.scale * input.scale;
        let gate = Affine { scale: gate.scale * factor, offset: gate.offset * factor, ..gate };
        if whole.offset != 0.0 || input.offset != 0.0 {
            return None;
        }
        Some((gated_by(editor, gate, input.base)?, input.base))
    })?;
    editor.is_closed_pattern(node, &[x]).then(|| editor.add(node, Op::Unary(function), &[x]))?
}

/// Fuses `clip(x + 3, 0, 6) / 6`, with any numbers that give it the range 0 to 1.
pub fn hard_sigmoid(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (clipped, factor) = editor.scaled(node.outputs[0])?;
    let (Unary::Clip { min: 0.0, max }, argument) = editor.unary(clipped)? else { return None };
    let Affine { base, scale, offset } = editor.affine(argument);
    let function = Unary::HardSigmoid { alpha: scale / max, beta: offset / max };
    let matches = max > 0.0 && editor.approximates(factor * max, 1.0) && editor.is_closed_pattern(node, &[base]);
    matches.then(|| editor.add(node, Op::Unary(function), &[base]))?
}

/// Returns the activation that equals `x * gate`.
fn gated_by(editor: &GraphEditor, gate: Affine, x: ValueId) -> Option<Unary> {
    let (function, argument) = editor.unary(gate.base)?;
    let cubic = polynomial(editor, argument, x, MAX_DEPTH);
    let argument_is =
        |exact: Cubic| cubic.is_some_and(|cubic| (0..4).all(|at| editor.approximates(cubic[at], exact[at])));
    let gate_is = |scale, offset| editor.approximates(gate.scale, scale) && editor.approximates(gate.offset, offset);
    match (function, cubic) {
        (Unary::Sigmoid, _) if gate_is(1.0, 0.0) && argument_is(IDENTITY) => Some(Unary::Silu),
        (Unary::Erf, _) if gate_is(0.5, 0.5) && argument_is([0.0, FRAC_1_SQRT_2, 0.0, 0.0]) => Some(Unary::Gelu),
        (Unary::Tanh, _) if gate_is(0.5, 0.5) && argument_is([0.0, GELU_SLOPE, 0.0, 0.044715 * GELU_SLOPE]) => {
            Some(Unary::GeluTanh)
        }
        (Unary::Tanh, _) if gate_is(1.0, 0.0) && editor.operand_of(Unary::Softplus, argument) == Some(x) => {
            Some(Unary::Mish)
        }
        (Unary::HardSigmoid { alpha, beta }, _) if gate_is(1.0, 0.0) && argument_is(IDENTITY) => {
            Some(Unary::HardSwish { alpha, beta })
        }
        (Unary::Clip { min: 0.0, max }, Some([offset, scale, 0.0, 0.0]))
            if max.is_normal() && max > 0.0 && gate_is(max.recip(), 0.0) =>
        {
            Some(Unary::HardSwish { alpha: scale / max, beta: offset / max })
        }
        _ => None,
    }
}

/// Writes `value` as a polynomial in `x`, if it is one of degree three at most.
fn polynomial(editor: &GraphEditor, value: ValueId, x: ValueId, depth: usize) -> Option<Cubic> {
    if value == x {
        return Some(IDENTITY);
    } else if let Some(number) = editor.scalar(value, x) {
        return Some([number, 0.0, 0.0, 0.0]);
    }
    let node = editor.producer(value)?;
    let Op::Binary(function) = node.op else { return None };
    let operand = |index| polynomial(editor, node.input(index)?, x, depth.checked_sub(1)?);
    match (function, operand(0)?, operand(1)?) {
        (Binary::Add, a, b) => Some(std::array::from_fn(|power| a[power] + b[power])),
        (Binary::Mul, a, b) => multiply(a, b),
        (Binary::Div, a, [divisor, 0.0, 0.0, 0.0]) => Some(a.map(|coefficient| coefficient / divisor)),
        (Binary::Pow, a, [2.0, 0.0, 0.0, 0.0]) => multiply(a, a),
        (Binary::Pow, a, [3.0, 0.0, 0.0, 0.0]) => multiply(multiply(a, a)?, a),
        _ => None,
    }
}

fn multiply(a: Cubic, b: Cubic) -> Option<Cubic> {
    let mut product = [0.0; 4];
    for (i, &a) in a.iter().enumerate() {
        for (j, &b) in b.iter().enumerate() {
            if a != 0.0 && b != 0.0 {
                *product.get_mut(i + j)? += a * b;
            }
        }
    }
    Some(product)
}
