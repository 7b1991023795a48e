//! Pattern matching: the helpers with which rules recognise what feeds a node. Each takes a bounded number of steps.

use half::f16;

use super::editor::GraphEditor;
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Binary, Dim, Node, Op, Unary, ValueId};

/// The most nodes in a pattern.
const MAX_NODES: usize = 32;
/// The most steps of scalar arithmetic that are seen through at once.
const MAX_STEPS: usize = 4;

/// `scale * base + offset`.
#[derive(Clone, Copy)]
pub struct Affine {
    pub base: ValueId,
    pub scale: f32,
    pub offset: f32,
}

/// Yields the operands of a binary node, and then for a commutative function the same two swapped.
pub struct OperandPairs {
    next: Option<(ValueId, ValueId)>,
    has_swapped: bool,
}

impl Iterator for OperandPairs {
    type Item = (ValueId, ValueId);

    fn next(&mut self) -> Option<Self::Item> {
        let (a, b) = self.next.take()?;
        if std::mem::take(&mut self.has_swapped) {
            self.next = Some((b, a));
        }
        Some((a, b))
    }
}

impl GraphEditor<'_> {
    /// Returns the producer of a value whose only reader is the node being matched.
    pub fn exclusive_producer(&self, value: ValueId) -> Option<&Node> {
        self.producer(value).filter(|_| self.readers(value) == 1)
    }

    /// If a unary function gives `value`, returns the function and its operand.
    pub fn unary(&self, value: ValueId) -> Option<(Unary, ValueId)> {
        let node = self.producer(value)?;
        if let Op::Unary(function) = node.op { Some((function, node.input(0)?)) } else { None }
    }

    /// Returns the `x` for which `value` is `function(x)`.
    pub fn operand_of(&self, function: Unary, value: ValueId) -> Option<ValueId> {
        self.unary(value).filter(|&(found, _)| found == function).map(|(_, operand)| operand)
    }

    /// Yields the pairs for which `value` is `function(a, b)`: none, one, or for `Add` and `Mul` both orders.
    pub fn operands_of(&self, function: Binary, value: ValueId) -> OperandPairs {
        let node = self.producer(value).filter(|node| matches!(node.op, Op::Binary(found) if found == function));
        let next = node.and_then(|node| node.input(0).zip(node.input(1)));
        OperandPairs { next, has_swapped: matches!(function, Binary::Add | Binary::Mul) }
    }

    /// Returns the number in a float constant of one element, if broadcasting with it leaves the shape of `partner` as
    /// it is.
    pub fn scalar(&self, value: ValueId, partner: ValueId) -> Option<f32> {
        let tensor = self.constant(value)?;
        let fits = tensor.len() == 1 && tensor.shape().len() <= self.fact(partner).rank().unwrap_or(0);
        self.uniform(value).filter(|_| fits)
    }

    /// Returns the `x` and the number for which `value` is `function(x, number)`.
    pub fn with_scalar(&self, function: Binary, value: ValueId) -> Option<(ValueId, f32)> {
        self.operands_of(function, value).find_map(|(x, number)| Some((x, self.scalar(number, x)?)))
    }

    /// Returns the `x` and the finite factor for which `value` is `x * factor`.
    pub fn scaled(&self, value: ValueId) -> Option<(ValueId, f32)> {
        let divided = || self.with_scalar(Binary::Div, value).map(|(x, divisor)| (x, divisor.recip()));
        self.with_scalar(Binary::Mul, value).or_else(divided).filter(|(_, factor)| factor.is_finite())
    }

    /// Looks through the scalar arithmetic that gives `value`: `(x + 3) / 6` is `x` with a scale of 1/6 and an offset
    /// of 1/2. Stops at any value that has other readers.
    pub fn affine(&self, value: ValueId) -> Affine {
        let mut form = Affine { base: value, scale: 1.0, offset: 0.0 };
        for _ in 0..MAX_STEPS {
            if form.base != value && self.readers(form.base) != 1 {
                break;
            } else if let Some((base, factor)) = self.scaled(form.base) {
                form = Affine { base, scale: form.scale * factor, ..form };
            } else if let Some((base, term)) = self.with_scalar(Binary::Add, form.base) {
                form = Affine { base, offset: form.offset + form.scale * term, ..form };
            }
        }
        form
    }

    /// Returns true if the constant `weights`, which a rewrite has made, are within the range of the precision of
    /// `layer`.
    pub fn fits_weights_of(&self, layer: &Node, weights: ValueId) -> bool {
        let is_in_range = |weight: f32| weight.abs() <= f16::MAX.to_f32();
        layer.precision == Precision::F32 || self.constant(weights).is_some_and(|tensor| tensor.all_floats(is_in_range))
    }

    /// The numbers in an integer constant.
    pub fn integers(&self, value: ValueId) -> Option<Vec<i64>> {
        self.constant(value)?.to_i64s().ok()
    }

    /// Returns true if `root` is computed from `leaves` and constants alone, by a few nodes whose results nothing else
    /// reads. Only then may those nodes be fused.
    pub fn is_closed_pattern(&self, root: &Node, leaves: &[ValueId]) -> bool {
        let mut reads: Vec<ValueId> = Vec::new();
        let mut nodes = vec![root];
        for _ in 0..=MAX_NODES {
            let Some(node) = nodes.pop() else {
                let reads_inside = |value| reads.iter().filter(|&&read| read == value).count();
                return reads.iter().all(|&value| reads_inside(value) == self.readers(value));
            };
            for &input in node.inputs.iter().flatten() {
                if leaves.contains(&input) || self.constant(input).is_some() {
                    continue;
                }
                if !reads.contains(&input) {
                    let Some(producer) = self.producer(input) else { return false };
                    nodes.push(producer);
                }
                reads.push(input);
            }
        }
        false
    }
}

/// Returns the axes of `shape` along which a constant of shape `term` varies, if it is sure to broadcast to `shape`.
pub fn varying_axes(term: &[usize], shape: &[Dim]) -> Option<Vec<usize>> {
    let first = shape.len().checked_sub(term.len())?;
    let varying = term.iter().zip(first..).filter(|&(&size, _)| size != 1);
    varying.map(|(&size, axis)| (shape[axis] == size.into()).then_some(axis)).collect_small()
}

/// Returns a copy of `node` with `value` as input `index`.
pub fn with_input(node: &Node, index: usize, value: Option<ValueId>) -> Node {
    let mut node = node.clone();
    if value.is_some() || index < node.inputs.len() {
        node.inputs.resize(node.inputs.len().max(index + 1), None);
        node.inputs[index] = value;
    }
    node
}
