//! The converter splits a grouped convolution into slices, a convolution of each, and their concatenation.

use crate::error::Result;
use crate::format::mnn::node::Node;
use crate::graph::{Op, ValueId};

/// The one grouped convolution that gives `parts` joined, if they are alike convolutions of an image's equal slices.
pub fn regrouped(n: &Node, parts: &[ValueId]) -> Result<Option<ValueId>> {
    let piece = |(index, &part): (i64, &ValueId)| {
        let last = n.producer(part)?;
        let (activation, conv) = match last.op {
            Op::Unary(function) => (Some(function), n.producer(last.input(0)?)?),
            _ => (None, last),
        };
        let Op::Conv { window, groups: 1, .. } = conv.op.clone() else { return None };
        let slice = n.producer(conv.input(0)?).filter(|node| matches!(node.op, Op::Slice) && node.inputs.len() == 4)?;
        let x = slice.input(0)?;
        let shape = n.known(conv.input(1)?)?.shape().to_vec();
        let width = shape[1] as i64;
        let channels = n.size(x, 1)? as i64;
        let [start, end, axis] = [1, 2, 3].map(|index| n.known_int(slice.input(index)?));
        let is_in_turn = (start?, end?.min(channels), axis?) == (index * width, (index + 1) * width, 1);
        (is_in_turn && channels == width * parts.len() as i64)
            .then_some(((x, window, shape, activation), (conv.input(1)?, conv.input(2)?)))
    };
    let Some(pieces) = (0..).zip(parts).map(piece).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let (forms, (weights, biases)): (Vec<_>, (Vec<_>, Vec<_>)) = pieces.into_iter().unzip();
    if forms.iter().any(|form| *form != forms[0]) {
        return Ok(None);
    }
    let (x, window, _, activation) = forms[0].clone();
    let op = Op::Conv { window, groups: parts.len(), activation: None };
    let result = n.apply(op, &[x, n.concat(0, &weights)?, n.concat(0, &biases)?])?;
    activation.map_or(Ok(result), |function| n.unary(function, result)).map(Some)
}
