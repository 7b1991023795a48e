//! Recognises hard sigmoid, softplus, PReLU and log-softmax. MNN has no operator for these, so its converter decomposes
//! them.

use super::node::MnnNode;
use crate::error::Result;
use crate::graph::Binary::{self, *};
use crate::graph::{Op, Reduction, Unary, ValueId};

/// The single operator that replaces a matched pattern.
struct Replacement {
    op: Op,
    inputs: Vec<ValueId>,
}

impl MnnNode<'_> {
    /// If `result` is the last step of a decomposed function, returns the same value computed by one operator.
    pub fn recompose(&self, result: ValueId) -> Result<ValueId> {
        let patterns = [Self::match_hard_sigmoid, Self::match_softplus, Self::match_prelu, Self::match_log_softmax];
        match patterns.iter().find_map(|pattern| pattern(self, result)) {
            Some(Replacement { op, inputs }) => self.apply(op, &inputs),
            None => Ok(result),
        }
    }

    /// The operands of `x`, if `x` is the result of the binary `function`.
    pub fn operands(&self, function: Binary, x: ValueId) -> Option<[ValueId; 2]> {
        let node = self.producer(x).filter(|node| matches!(node.op, Op::Binary(found) if found == function))?;
        Some([node.input(0)?, node.input(1)?])
    }

    /// `clip(x * alpha + beta, 0, 1)`.
    fn match_hard_sigmoid(&self, result: ValueId) -> Option<Replacement> {
        let (scaled, beta) = self.with_number(Add, self.operand(Unary::Clip { min: 0.0, max: 1.0 }, result)?)?;
        let (x, alpha) = self.with_number(Mul, scaled)?;
        Some(Replacement { op: Op::Unary(Unary::HardSigmoid { alpha, beta }), inputs: vec![x] })
    }

    /// `log(exp(x) + 1)`.
    fn match_softplus(&self, result: ValueId) -> Option<Replacement> {
        let (power, 1.0) = self.with_number(Add, self.operand(Unary::Log, result)?)? else { return None };
        Some(Replacement { op: Op::Unary(Unary::Softplus), inputs: vec![self.operand(Unary::Exp, power)?] })
    }

    /// `x * (x < 0 ? slope : 1)`.
    fn match_prelu(&self, result: ValueId) -> Option<Replacement> {
        let [x, factor] = self.operands(Mul, result)?;
        let select = self.producer(factor).filter(|node| matches!(node.op, Op::Select))?;
        let tests_sign = self.with_number(Less, select.input(0)?) == Some((x, 0.0));
        let is_match = tests_sign && self.number(select.input(2)?, x)? == 1.0;
        is_match.then_some(Replacement { op: Op::Binary(PRelu), inputs: vec![x, select.input(1)?] })
    }

    /// `x - max(x) - log(sum(exp(x - max(x))))`.
    fn match_log_softmax(&self, result: ValueId) -> Option<Replacement> {
        let [shifted, log] = self.operands(Sub, result)?;
        let (powers, axis) = self.reduced(Reduction::Sum, self.operand(Unary::Log, log)?)?;
        let unshifted = |value| {
            let [x, largest] = self.operands(Sub, value)?;
            (self.reduced(Reduction::Max, largest)? == (x, axis)).then_some(x)
        };
        let x = unshifted(shifted).filter(|&x| self.operand(Unary::Exp, powers).and_then(unshifted) == Some(x))?;
        Some(Replacement { op: Op::Softmax { axis: axis as isize, log: true }, inputs: vec![x] })
    }

    /// The operand of `x`, if `x` is the result of the unary `function`.
    fn operand(&self, function: Unary, x: ValueId) -> Option<ValueId> {
        self.producer(x).filter(|node| matches!(node.op, Op::Unary(found) if found == function))?.input(0)
    }

    /// The operand of a reduction that keeps its one axis, and that axis.
    fn reduced(&self, kind: Reduction, x: ValueId) -> Option<(ValueId, i64)> {
        let node = self
            .producer(x)
            .filter(|node| matches!(node.op, Op::Reduce { kind: found, keep_axes: true } if found == kind))?;
        Some((node.input(0)?, self.known_int(node.input(1)?)?))
    }

    /// Matches `x` against `function(operand, scalar)`. Only `Add` and `Mul` may also have the scalar first.
    fn with_number(&self, function: Binary, x: ValueId) -> Option<(ValueId, f32)> {
        let [a, b] = self.operands(function, x)?;
        let swapped = || Some((b, self.number(a, b).filter(|_| matches!(function, Add | Mul))?));
        self.number(b, a).map(|number| (a, number)).or_else(swapped)
    }

    /// The value of a scalar constant, if broadcasting it against `beside` adds no axes.
    fn number(&self, value: ValueId, beside: ValueId) -> Option<f32> {
        self.known_float(value).filter(|_| self.rank(value).ok() <= self.rank(beside).ok())
    }
}
