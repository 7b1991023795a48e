//! Operator signatures, which let one lowering serve both of Paddle's formats.
//!
//! A `.json` program numbers an operator's operands, and a `.pdmodel` names them. Either may hold an operand as an
//! attribute.

use std::str::SplitWhitespace;

/// The operands of an operator in the order of a `.json`, and after a `>` its results. The default result is `Out`.
///
/// Each operand lists the inputs and attributes that may hold it, by precedence and separated by `|`. For example,
/// `X K|k > Out Indices` has two results, and its second operand is the input `K` or else the attribute `k`.
#[derive(Clone, Copy)]
pub struct OperatorSignature(pub &'static str);

impl OperatorSignature {
    /// The names of each operand, separated by `|`.
    pub fn operands(self) -> SplitWhitespace<'static> {
        self.0.split_once('>').map_or(self.0, |(operands, _)| operands).split_whitespace()
    }

    /// The names of each result, separated by `|`.
    pub fn results(self) -> SplitWhitespace<'static> {
        self.0.split_once('>').map_or("Out", |(_, results)| results).split_whitespace()
    }
}
