//! Functions that MNN lacks, and that its converter therefore spells out.

use super::node::Node;
use crate::error::Result;
use crate::graph::Binary::{self, *};
use crate::graph::{Op, Reduction, Unary, ValueId};

/// An operator and its inputs.
type Found = Option<(Op, Vec<ValueId>)>;

impl Node<'_> {
    /// `result` from one operator, if it is the last step of such a function.
    pub fn respelt(&self, result: ValueId) -> Result<ValueId> {
        let rules = [Self::hard_sigmoid, Self::softplus, Self::prelu, Self::log_softmax];
        rules.iter().find_map(|rule| rule(self, result)).map_or(Ok(result), |(op, inputs)| self.apply(op, &inputs))
    }

    pub fn operands(&self, function: Binary, x: ValueId) -> Option<[ValueId; 2]> {
        let node = self.producer(x).filter(|node| matches!(node.op, Op::Binary(found) if found == function))?;
        Some([node.input(0)?, node.input(1)?])
    }

    /// `clip(x * alpha + beta, 0, 1)`.
    fn hard_sigmoid(&self, result: ValueId) -> Found {
        let (scaled, beta) = self.with_number(Add, self.operand(Unary::Clip { min: 0.0, max: 1.0 }, result)?)?;
        let (x, alpha) = self.with_number(Mul, scaled)?;
        Some((Op::Unary(Unary::HardSigmoid { alpha, beta }), vec![x]))
    }

    /// `log(exp(x) + 1)`.
    fn softplus(&self, result: ValueId) -> Found {
        let (power, 1.0) = self.with_number(Add, self.operand(Unary::Log, result)?)? else { return None };
        Some((Op::Unary(Unary::Softplus), vec![self.operand(Unary::Exp, power)?]))
    }

    /// `x * (x < 0 ? slope : 1)`.
    fn prelu(&self, result: ValueId) -> Found {
        let [x, factor] = self.operands(Mul, result)?;
        let select = self.producer(factor).filter(|node| matches!(node.op, Op::Select))?;
        let fits =
            self.with_number(Less, select.input(0)?) == Some((x, 0.0)) && self.number(select.input(2)?, x)? == 1.0;
        fits.then_some((Op::Binary(PRelu), vec![x, select.input(1)?]))
    }

    /// `x - max(x) - log(sum(exp(x - max(x))))`.
    fn log_softmax(&self, result: ValueId) -> Found {
        let [shifted, log] = self.operands(Sub, result)?;
        let (powers, axis) = self.reduced(Reduction::Sum, self.operand(Unary::Log, log)?)?;
        let unshifted = |value| {
            let [x, largest] = self.operands(Sub, value)?;
            (self.reduced(Reduction::Max, largest)? == (x, axis)).then_some(x)
        };
        let x = unshifted(shifted).filter(|&x| self.operand(Unary::Exp, powers).and_then(unshifted) == Some(x))?;
        Some((Op::Softmax { axis: axis as isize, log: true }, vec![x]))
    }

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

    /// The other operand of `function`, and the number. Only a sum or a product may have the number first.
    fn with_number(&self, function: Binary, x: ValueId) -> Option<(ValueId, f32)> {
        let [a, b] = self.operands(function, x)?;
        let swapped = || Some((b, self.number(a, b).filter(|_| matches!(function, Add | Mul))?));
        self.number(b, a).map(|number| (a, number)).or_else(swapped)
    }

    /// The one float of `value`, if that adds no axes to `beside`.
    fn number(&self, value: ValueId, beside: ValueId) -> Option<f32> {
        self.known_float(value).filter(|_| self.rank(value).ok() <= self.rank(beside).ok())
    }
}
