//! Epilogue fusion through transposes and reshapes. In a ConvNeXt block, for example, a matmul's result is transposed
//! to NCHW before it is scaled and added to the residual.

use super::editor::GraphEditor;
use super::epilogue::{activation, bias, channel_scale, fusable_layer, residual};
use super::matcher::with_input;
use super::movement::{merge_transposes, reshape_to};
use super::rule::first_of;
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Node, Op, ValueId};
use crate::tensor::Layout;

const MAX_VIEWS: usize = 4;

/// Applies `node` before the views that lie between it and a layer, if the layer's epilogue then takes it.
pub fn fuse(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    matches!(node.op, Op::Unary(_) | Op::Binary(_)).then_some(())?;
    (0..node.inputs.len()).find_map(|at| fuse_operand(editor, node, at))
}

fn fuse_operand(editor: &mut GraphEditor, node: &Node, at: usize) -> Option<ValueId> {
    let mut value = node.input(at)?;
    (editor.shape(value)? == editor.shape(node.outputs[0])?).then_some(())?;
    let is_view =
        |node: &&Node| matches!(node.op, Op::Transpose { .. } | Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze);
    // The view that is nearest to `node` comes first.
    let mut views = Vec::new();
    while let Some(view) = editor.exclusive_producer(value).filter(is_view).filter(|_| views.len() < MAX_VIEWS) {
        value = view.input(0)?;
        views.push(view.clone());
    }
    let layer = fusable_layer(editor, node, value).filter(|_| !views.is_empty())?.clone();

    let mut moved = node.clone();
    if let Op::Binary(function) = node.op {
        let mut term = node.input(1 - at)?;
        let is_residual = function == Binary::Add && shares_memory_order(editor, &layer, &views, term);
        (is_residual || editor.constant(term).is_some()).then_some(())?;
        for view in &views {
            term = undo_view(editor, view, term)?;
        }
        moved.inputs[1 - at] = Some(term);
    }
    // The rules take only a layer with one reader, so the moved node reads a copy of the layer.
    moved.inputs[at] = Some(editor.add_node(layer)?);
    let moved = editor.add_node(moved)?;
    let moved = editor.producer(moved)?.clone();
    let mut fused = first_of(&[channel_scale, bias, residual, activation], editor, &moved)?;
    for view in views.iter().rev() {
        fused = editor.add_node(with_input(view, 0, Some(fused)))?;
    }
    Some(fused)
}

/// Guesses whether `term` lies in memory as the viewed result of `layer` does, with the channels innermost. A residual
/// that lies otherwise would need a copy.
fn shares_memory_order(editor: &GraphEditor, layer: &Node, views: &[Node], term: ValueId) -> bool {
    let mut orders =
        views.iter().filter_map(|view| if let Op::Transpose { order } = &view.op { Some(order) } else { None });
    let order = match (orders.next(), orders.next()) {
        (None, _) => return true,
        (Some(order), None) => order,
        _ => return false,
    };
    let channels_last = Layout::channels_last(order.len());
    match layer.op {
        Op::MatMul { .. } => {
            let is_image =
                editor.producer(term).is_some_and(|node| matches!(node.op, Op::Conv { .. } | Op::Transpose { .. }));
            is_image && inverse(order) == channels_last
        }
        _ => *order == channels_last,
    }
}

/// Given a `term` that broadcasts to the output of `view`, returns one that broadcasts alike to its input.
fn undo_view(editor: &mut GraphEditor, view: &Node, term: ValueId) -> Option<ValueId> {
    let before = editor.shape(view.input(0)?)?.to_vec();
    let after = editor.shape(view.outputs[0])?;
    let shape = editor.shape(term)?;
    let one = Dim::Fixed(1);
    if let Op::Transpose { order } = &view.op {
        let full_rank = [&vec![one; order.len().checked_sub(shape.len())?], shape].concat();
        let term = reshape_to(editor, view, term, &full_rank)?;
        let undone = editor.add(view, Op::Transpose { order: inverse(order) }, &[term])?;
        let transpose = editor.producer(undone).cloned();
        return transpose.and_then(|transpose| merge_transposes(editor, &transpose)).or(Some(undone));
    }
    if shape == after {
        return reshape_to(editor, view, term, &before);
    }
    let varying: Vec<_> = shape.iter().copied().skip_while(|&dim| dim == one).collect_small();
    let axes_are_kept = before.ends_with(&varying) && after.ends_with(&varying);
    axes_are_kept.then(|| reshape_to(editor, view, term, &varying))?
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (axis, &source) in order.iter().enumerate() {
        inverse[source] = axis;
    }
    inverse
}
