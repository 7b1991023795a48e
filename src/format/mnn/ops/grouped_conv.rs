//! Restores grouped convolutions. MNN's converter splits one into slices, a convolution of each, and a concatenation.

use crate::error::Result;
use crate::format::mnn::node::MnnNode;
use crate::graph::{Op, Unary, ValueId, Window};

/// The properties that the convolutions of all groups must share.
#[derive(PartialEq)]
struct GroupSignature {
    input: ValueId,
    window: Window,
    weight_shape: Vec<usize>,
    activation: Option<Unary>,
}

struct GroupConv {
    signature: GroupSignature,
    weight: ValueId,
    bias: ValueId,
}

/// Returns one grouped convolution that equals the concatenation of `parts`, if the parts match the pattern.
pub fn regrouped(n: &MnnNode, parts: &[ValueId]) -> Result<Option<ValueId>> {
    let Some(first) = match_group(n, parts, 0) else { return Ok(None) };
    let mut weights = vec![first.weight];
    let mut biases = vec![first.bias];
    for index in 1..parts.len() {
        let Some(group) = match_group(n, parts, index).filter(|group| group.signature == first.signature) else {
            return Ok(None);
        };
        weights.push(group.weight);
        biases.push(group.bias);
    }
    let GroupSignature { input, window, activation, .. } = first.signature;
    let result = n.conv(input, n.concat(0, &weights)?, Some(n.concat(0, &biases)?), window, parts.len())?;
    activation.map_or(Ok(result), |function| n.unary(function, result)).map(Some)
}

/// Matches `parts[index]` against a convolution, with an optional activation, of slice `index` of an image's channels.
fn match_group(n: &MnnNode, parts: &[ValueId], index: usize) -> Option<GroupConv> {
    let mut conv = n.producer(*parts.get(index)?)?;
    let mut activation = None;
    if let Op::Unary(function) = conv.op {
        activation = Some(function);
        conv = n.producer(conv.input(0)?)?;
    }
    let Op::Conv { window, groups: 1, .. } = conv.op.clone() else { return None };
    let slice = n.producer(conv.input(0)?).filter(|node| matches!(node.op, Op::Slice) && node.inputs.len() == 4)?;
    let input = slice.input(0)?;
    let weight = conv.input(1)?;
    let weight_shape = n.known_sizes(weight).filter(|_| !n.depends_on_input(weight))?;

    let width = weight_shape[1] as i64;
    let channels = n.known_size(input, 1)? as i64;
    let start = n.known_int(slice.input(1)?)?;
    let end = n.known_int(slice.input(2)?)?.min(channels);
    let axis = n.known_int(slice.input(3)?)?;
    let is_own_slice = axis == 1 && start == index as i64 * width && end == start + width;
    let signature = GroupSignature { input, window, weight_shape, activation };
    (is_own_slice && channels == width * parts.len() as i64).then_some(GroupConv {
        signature,
        weight,
        bias: conv.input(2)?,
    })
}
