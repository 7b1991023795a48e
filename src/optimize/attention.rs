//! Fuses the matmuls, scales, masks and softmax of scaled dot-product attention into one `Attention` node.

use super::editor::GraphEditor;
use super::movement::{reshape_to, reshaped, transposed};
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Binary, Dim, Node, Op, Unary, ValueId};
use crate::tensor::Tensor;

/// The most scales and masks between the first matmul and the softmax.
const MAX_STEPS: usize = 4;
/// A score that is added to this is lost to rounding, so adding it is the same as putting it in the score's place.
const ABSORBING: f32 = -1e20;

/// `scale * (queries @ keys) + Σ masks`, where the keys are transposed.
struct Scores {
    queries: ValueId,
    keys: ValueId,
    scale: f32,
    masks: Vec<Mask>,
    /// The precision of the matmul.
    precision: Precision,
}

enum Mask {
    /// `term * factor`.
    Added { term: ValueId, factor: f32 },
    /// `fill` where `condition` is `hides`, and 0 elsewhere.
    Selected { condition: ValueId, hides: bool, fill: f32 },
}

/// A mask for each of the windows of an image, which share the first axis of the scores with the images.
struct WindowMask {
    scores: ValueId,
    mask: ValueId,
    /// The numbers of images and of windows.
    axes: [Dim; 2],
    /// The second inputs of the two reshapes.
    shapes: [Option<ValueId>; 2],
}

pub fn fuse(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (weights, values) = plain_matmul(node)?;
    let guarded = without_nan(editor, weights);
    let softmax = editor.producer(guarded.unwrap_or(weights))?;
    let Op::Softmax { axis, log: false } = softmax.op else { return None };
    let is_last = axis == -1 || axis + 1 == editor.fact(weights).rank()? as isize;
    let windows = window_mask(editor, softmax.input(0)?);
    let unmasked = windows.as_ref().map_or(softmax.input(0), |windows| Some(windows.scores))?;
    let Scores { queries, keys, mut scale, mut masks, precision } = scores(editor, unmasked, MAX_STEPS)?;
    if let Some(windows) = &windows {
        let shape = editor.shape(unmasked)?;
        let has_windows =
            |&x: &ValueId| editor.shape(x).is_some_and(|own| own.len() == shape.len() && own[0] == shape[0]);
        let is_shared = |mask: &Mask| {
            editor.shape(mask.source()).is_some_and(|own| own.len() < shape.len() || own[0] == Dim::Fixed(1))
        };
        ([queries, keys, values].iter().all(has_windows) && masks.iter().all(is_shared)).then_some(())?;
        masks.push(Mask::Added { term: windows.mask, factor: 1.0 });
    }

    let mut leaves: Vec<_> = [queries, keys, values].into_iter().chain(masks.iter().map(Mask::source)).collect_small();
    leaves.extend(windows.iter().flat_map(|windows| windows.shapes).flatten());
    let are_matrices = leaves[..3].iter().all(|&leaf| editor.fact(leaf).rank() >= Some(2));
    if !is_last || !are_matrices || !editor.is_closed_pattern(node, &leaves) {
        return None;
    }

    let queries = unscaled(editor, queries, &mut scale);
    let keys = unscaled(editor, keys, &mut scale);
    let rank = editor.fact(keys).rank()?;
    let (keys, mut order) = match transposed(editor, keys) {
        Some((source, order)) if editor.readers(keys) == 1 => (unscaled(editor, source, &mut scale), order),
        _ => (keys, (0..rank).collect_small()),
    };
    order.swap(rank - 2, rank - 1);
    let mut inputs = vec![queries, editor.add(node, Op::Transpose { order }, &[keys])?, values];
    if let Some(windows) = &windows {
        for input in &mut inputs {
            let shape = [&windows.axes, &editor.shape(*input)?[1..]].concat();
            *input = reshape_to(editor, node, *input, &shape)?;
        }
    }
    let in_f32 = &Node { precision: Precision::F32, ..node.clone() };
    let terms: Vec<_> = masks.into_iter().map(|mask| mask.additive(editor, in_f32)).collect_small::<Option<_>>()?;
    if let Some((&first, rest)) = terms.split_first() {
        let mask =
            rest.iter().try_fold(first, |sum, &term| editor.add(in_f32, Op::Binary(Binary::Add), &[sum, term]))?;
        inputs[0] = repeated_for(editor, node, inputs[0], mask, 2)?;
        // A mask that repeated a lone key would not fit a lone value.
        if from_end(editor, inputs[1], 2) != from_end(editor, values, 2) {
            inputs[1] = repeated_for(editor, node, inputs[1], mask, 1)?;
        }
        inputs.push(mask);
    }
    let attention = Op::Attention { scale, zero_masked_rows: guarded.is_some() };
    let wider = if precision == Precision::F32 { in_f32 } else { node };
    let result = scale.is_normal().then(|| editor.add(wider, attention, &inputs))??;
    if windows.is_none() {
        return Some(result);
    }
    let shape = editor.shape(node.outputs[0])?.to_vec();
    reshape_to(editor, node, result, &shape)
}

/// Matches scores whose first axis is split in two, only so that a mask can be added.
fn window_mask(editor: &GraphEditor, value: ValueId) -> Option<WindowMask> {
    let sum = reshaped(editor, value)?;
    editor.operands_of(Binary::Add, sum).find_map(|(split, mask)| {
        let scores = reshaped(editor, split)?;
        let shape = editor.shape(scores).filter(|shape| shape.len() > 2)?;
        let split_shape = editor.shape(split)?;
        let axes = split_shape.strip_suffix(&shape[1..])?.try_into().ok()?;
        let shapes = [editor.producer(value)?.input(1), editor.producer(split)?.input(1)];
        let is_restored = editor.shape(sum)? == split_shape && editor.shape(value)? == shape;
        is_restored.then_some(WindowMask { scores, mask, axes, shapes })
    })
}

/// Broadcasts the rows of `x` against the axis of `mask` that is `back` from the end. Adding a mask to scores may
/// repeat a lone query or key, which `Attention` does not. The next sweep drops this wherever the sizes show that
/// nothing is repeated.
fn repeated_for(editor: &mut GraphEditor, like: &Node, x: ValueId, mask: ValueId, back: usize) -> Option<ValueId> {
    if editor.fact(mask).rank()? < back {
        return Some(x);
    }
    let axis = editor.add_constant(Tensor::vector(vec![-(back as i64)]));
    let one = editor.add_constant(Tensor::vector(vec![1_i64]));
    let sizes = editor.add(like, Op::Shape, &[mask])?;
    let rows = editor.add(like, Op::Gather { axis: 0 }, &[sizes, axis])?;
    let shape = editor.add(like, Op::Concat { axis: 0 }, &[rows, one])?;
    editor.add(like, Op::Expand, &[x, shape])
}

fn from_end(editor: &GraphEditor, value: ValueId, back: usize) -> Option<Dim> {
    editor.shape(value)?.iter().nth_back(back - 1).copied()
}

impl Mask {
    fn source(&self) -> ValueId {
        let (Self::Added { term: source, .. } | Self::Selected { condition: source, .. }) = *self;
        source
    }

    fn additive(self, editor: &mut GraphEditor, like: &Node) -> Option<ValueId> {
        let mut number = |number: f32| editor.add_constant(Tensor::scalar(number));
        let (op, inputs) = match self {
            Self::Added { term, factor: 1.0 } => return Some(term),
            Self::Added { term, factor } => (Op::Binary(Binary::Mul), vec![term, number(factor)]),
            Self::Selected { condition, hides: true, fill } => (Op::Select, vec![condition, number(fill), number(0.0)]),
            Self::Selected { condition, fill, .. } => (Op::Select, vec![condition, number(0.0), number(fill)]),
        };
        editor.add(like, op, &inputs)
    }
}

fn scores(editor: &GraphEditor, value: ValueId, steps: usize) -> Option<Scores> {
    let node = editor.exclusive_producer(value)?;
    if let Some((queries, keys)) = plain_matmul(node) {
        return Some(Scores { queries, keys, scale: 1.0, masks: Vec::new(), precision: node.precision });
    }
    let before = |value| scores(editor, value, steps.checked_sub(1)?);
    if let Some((inner, by)) = editor.scaled(value) {
        let mut scores = before(inner)?;
        scores.scale *= by;
        for mask in &mut scores.masks {
            let Mask::Added { factor, .. } = mask else { return None };
            *factor *= by;
        }
        return Some(scores);
    }
    let (mut scores, mask) = if let Op::Select = node.op {
        let condition = node.input(0)?;
        let a = node.input(1)?;
        let b = node.input(2)?;
        [(a, b, false), (b, a, true)].into_iter().find_map(|(inner, fill, hides)| {
            let fill = editor.scalar(fill, inner)?;
            let scores = before(inner)?;
            // An earlier mask may be as large as the fill, and would not be lost in it.
            let absorbs = fill == f32::NEG_INFINITY || (fill <= ABSORBING && scores.masks.is_empty());
            absorbs.then_some((scores, Mask::Selected { condition, hides, fill }))
        })?
    } else {
        let mut sums = editor.operands_of(Binary::Add, value);
        sums.find_map(|(inner, term)| Some((before(inner)?, Mask::Added { term, factor: 1.0 })))?
    };
    scores.masks.push(mask);
    Some(scores)
}

/// Returns the operands of a matmul that has no epilogue.
fn plain_matmul(node: &Node) -> Option<(ValueId, ValueId)> {
    let is_plain = matches!(node.op, Op::MatMul { activation: None }) && node.input(2).or(node.input(3)).is_none();
    node.input(0).zip(node.input(1)).filter(|_| is_plain)
}

/// Returns the `x` for which `value` is `isnan(x) ? 0 : x`.
fn without_nan(editor: &GraphEditor, value: ValueId) -> Option<ValueId> {
    let select = editor.producer(value).filter(|node| matches!(node.op, Op::Select))?;
    let x = editor.operand_of(Unary::IsNan, select.input(0)?)?;
    (select.input(2)? == x && editor.scalar(select.input(1)?, x)? == 0.0).then_some(x)
}

/// Strips a scalar factor from `value`, if nothing else reads `value`, and multiplies `scale` by it.
fn unscaled(editor: &GraphEditor, value: ValueId, scale: &mut f32) -> ValueId {
    let (base, factor) = editor.exclusive_producer(value).and(editor.scaled(value)).unwrap_or((value, 1.0));
    *scale *= factor;
    base
}
