//! Moves a norm's scale and bias into the products that read it, so that a GPU can do each with its norm in one kernel.
//!
//! A scale of ones stays with the norm. It tells a back end that the length of the rows is fixed.

use std::collections::HashMap;

use super::draft::Draft;
use super::matcher::with_input;
use crate::collections::CollectSmall;
use crate::graph::{Binary, Node, Op, ValueId};
use crate::tensor::Tensor;

/// For the output of each norm that only such products read, that of the bare norm once it has been made.
pub struct BareNorms(HashMap<ValueId, Option<ValueId>>);

impl BareNorms {
    pub fn new(draft: &Draft) -> Self {
        let mut products = HashMap::<_, usize>::new();
        draft.nodes().filter_map(|node| norm_before(draft, node)).for_each(|norm| {
            *products.entry(norm.outputs[0]).or_default() += 1;
        });
        Self(
            products
                .into_iter()
                .filter(|&(norm, count)| draft.readers(norm) == count)
                .map(|it| (it.0, None))
                .collect_small(),
        )
    }

    pub fn rewrite(&mut self, draft: &mut Draft, node: &Node) -> Option<ValueId> {
        let norm = norm_before(draft, node)?.clone();
        let bare = self.0.get_mut(&norm.outputs[0])?;
        let weight = node.input(1)?;
        let scale = draft.constant(norm.input(1)?)?.clone();
        let mut product = node.clone();
        if let Some(shift) = norm.input(2) {
            let shift = draft.add_constant(draft.constant(shift)?.reshape([scale.len()]).ok()?);
            let operands: Vec<_> = [shift, weight].into_iter().chain(node.input(2)).collect_small();
            let bias = draft.compute(node, Op::MatMul { activation: None }, &operands)?;
            // An infinite weight would make NaN of sums that are infinite as written.
            is_finite(draft.constant(bias)?).then_some(())?;
            product = with_input(&product, 2, Some(bias));
        }
        let factors = draft.add_constant(scale.reshape([scale.len(), 1]).ok()?);
        let scaled = draft.compute(node, Op::Binary(Binary::Mul), &[weight, factors])?;
        draft.fits_weights_of(node, scaled).then_some(())?;
        product.inputs[1] = Some(scaled);
        *bare = bare.and_then(|bare| draft.surviving(bare)).or_else(|| {
            let ones = draft.add_constant(Tensor::vector(vec![1.0_f32; scale.len()]));
            draft.add(&norm, norm.op.clone(), &[norm.input(0)?, ones])
        });
        draft.add_node(with_input(&product, 0, Some((*bare)?)))
    }
}

/// The norm over the last axis whose constant scale and bias `node` can take into weights of its own.
fn norm_before<'d>(draft: &'d Draft, node: &Node) -> Option<&'d Node> {
    let norm = draft.producer(node.input(0)?)?;
    let weight = node.input(1)?;
    let (Op::MatMul { .. }, Op::Normalize { axes, .. }) = (&node.op, &norm.op) else { return None };
    let (&[depth, _], &[axis]) = (draft.constant(weight)?.shape(), &axes[..]) else { return None };
    let is_last = axis == -1 || draft.fact(norm.outputs[0]).rank().is_some_and(|rank| rank as isize - 1 == axis);
    let is_vector = |it: &Tensor| it.len() == depth && it.shape().last() == Some(&depth) && is_finite(it);
    let scale = norm.input(1)?;
    let shift = norm.input(2);
    let fits = is_last
        && depth > 0
        && draft.readers(weight) == 1
        && node.input(2).is_none_or(|bias| draft.constant(bias).is_some())
        && shift.into_iter().chain([scale]).all(|term| draft.constant(term).is_some_and(is_vector));
    (fits && (shift.is_some() || draft.uniform(scale) != Some(1.0))).then_some(norm)
}

fn is_finite(tensor: &Tensor) -> bool {
    tensor.all_floats(f32::is_finite)
}
