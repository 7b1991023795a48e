//! Folds a LayerNorm's scale and bias into the weights of the matmuls that read it, so that a GPU can fuse the norm
//! into each of those matmuls.
//!
//! A scale of ones stays with the norm, to tell a back end that the length of the rows is fixed.

use std::collections::HashMap;

use super::editor::GraphEditor;
use super::matcher::with_input;
use crate::collections::CollectSmall;
use crate::graph::{Binary, Node, Op, ValueId};
use crate::tensor::Tensor;

/// Has a key for the output of each norm that only such matmuls read. The value is the output of the norm without its
/// scale and bias, once that has been made.
pub struct NormFolder(HashMap<ValueId, Option<ValueId>>);

impl NormFolder {
    pub fn new(editor: &GraphEditor) -> Self {
        let mut matmul_readers = HashMap::<ValueId, usize>::new();
        let mut foldable = HashMap::new();
        for norm in editor.nodes().filter_map(|node| norm_before(editor, node)) {
            let output = norm.outputs[0];
            let count = matmul_readers.entry(output).or_default();
            *count += 1;
            if *count == editor.readers(output) {
                foldable.insert(output, None);
            }
        }
        Self(foldable)
    }

    pub fn rewrite(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let norm = norm_before(editor, node)?.clone();
        let plain_norm = self.0.get_mut(&norm.outputs[0])?;
        let weight = node.input(1)?;
        let scale = editor.constant(norm.input(1)?)?.clone();
        let mut matmul = node.clone();
        if let Some(shift) = norm.input(2) {
            let shift = editor.add_constant(editor.constant(shift)?.reshape([scale.len()]).ok()?);
            let operands: Vec<_> = [shift, weight].into_iter().chain(node.input(2)).collect_small();
            let bias = editor.compute(node, Op::MatMul { activation: None }, &operands)?;
            // An infinite weight would make NaN of sums that are infinite as written.
            is_finite(editor.constant(bias)?).then_some(())?;
            matmul = with_input(&matmul, 2, Some(bias));
        }
        let factors = editor.add_constant(scale.reshape([scale.len(), 1]).ok()?);
        let scaled = editor.compute(node, Op::Binary(Binary::Mul), &[weight, factors])?;
        editor.fits_weights_of(node, scaled).then_some(())?;
        matmul.inputs[1] = Some(scaled);
        *plain_norm = plain_norm.and_then(|plain_norm| editor.surviving(plain_norm)).or_else(|| {
            let ones = editor.add_constant(Tensor::vector(vec![1.0_f32; scale.len()]));
            editor.add(&norm, norm.op.clone(), &[norm.input(0)?, ones])
        });
        editor.add_node(with_input(&matmul, 0, Some((*plain_norm)?)))
    }
}

/// Returns the norm over the last axis whose constant scale and bias `node` can fold into its own weights.
fn norm_before<'d>(editor: &'d GraphEditor, node: &Node) -> Option<&'d Node> {
    let norm = editor.producer(node.input(0)?)?;
    let weight = node.input(1)?;
    let (Op::MatMul { .. }, Op::Normalize { axes, .. }) = (&node.op, &norm.op) else { return None };
    let (&[k, _], &[axis]) = (editor.constant(weight)?.shape(), &axes[..]) else { return None };
    let is_last = axis == -1 || editor.fact(norm.outputs[0]).rank().is_some_and(|rank| rank as isize - 1 == axis);
    let is_vector = |tensor: &Tensor| tensor.len() == k && tensor.shape().last() == Some(&k) && is_finite(tensor);
    let scale = norm.input(1)?;
    let shift = norm.input(2);
    let fits = is_last
        && k > 0
        && editor.constant(weight)?.quantized().is_none()
        && editor.readers(weight) == 1
        && node.input(2).is_none_or(|bias| editor.constant(bias).is_some())
        && shift.into_iter().chain([scale]).all(|term| editor.constant(term).is_some_and(is_vector));
    (fits && (shift.is_some() || editor.uniform(scale) != Some(1.0))).then_some(norm)
}

fn is_finite(tensor: &Tensor) -> bool {
    tensor.all_floats(f32::is_finite)
}
