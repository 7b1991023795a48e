//! The graph optimiser: constant folding, common subexpression elimination (CSE) and operator fusion.
//!
//! The optimiser makes a fixed number of sweeps over a [`GraphEditor`], and each sweep offers every node to a few
//! rules.
//!
//! A rule looks back from a node at what feeds it, and may return a value to replace the node's output. Whatever that
//! leaves unread is dropped at once. Every sweep also folds constants, and inlines an `If` on a constant.

mod activation;
mod attention;
mod batching;
mod behind_views;
mod cse;
mod editor;
mod epilogue;
mod fold;
mod fold_quantized;
mod identity;
mod matcher;
mod movement;
mod norm;
mod norm_folding;
mod projections;
mod quantized;
mod rotary;
mod round_weights;
mod row_order;
mod rule;

use std::sync::Arc;

pub use batching::{BatchableGraph, padded_axes, prove_batchable};
use cse::SubexpressionEliminator;
use editor::GraphEditor;
use fold::ConstantFolder;
use norm_folding::NormFolder;
use projections::ProjectionFuser;
use rotary::RotaryFuser;
pub use round_weights::round_weights;
use row_order::RowReorderer;
use rule::{Rule, first_of};

use crate::error::Result;
use crate::graph::{Evaluator, Graph, Op};

const SIMPLIFICATIONS: &[Rule] = &[
    identity::neutral_operand,
    identity::no_op,
    identity::uniform_slope,
    movement::merge_transposes,
    movement::transpose_of_flattened,
    movement::merge_reshapes,
    movement::expand_last,
    quantized::repeated_quantization,
    quantized::narrow_range,
    quantized::fit_weights,
];

/// These fusions go before the epilogues, which would otherwise take the first or last node of their patterns.
const FUNCTIONS: &[Rule] =
    &[activation::gated, activation::hard_sigmoid, norm::fuse, norm::scale_and_bias, attention::fuse];

const EPILOGUES: &[Rule] = &[
    epilogue::padding,
    epilogue::channel_scale,
    epilogue::bias,
    epilogue::residual,
    epilogue::activation,
    quantized::requantize,
    behind_views::fuse,
];

/// Folds constants, fuses operators and drops what no output needs. The result has the same inputs and outputs.
pub fn optimize(graph: Graph, evaluate: Evaluator) -> Result<Graph> {
    optimize_with(graph, &ConstantFolder::new(evaluate))
}

fn optimize_with(graph: Graph, folder: &ConstantFolder) -> Result<Graph> {
    let mut editor = GraphEditor::new(graph, folder);
    for fusions in [FUNCTIONS, EPILOGUES] {
        let mut cse = SubexpressionEliminator::new(&editor);
        editor
            .sweep(&mut |editor, node| cse.rewrite(editor, node).or_else(|| first_of(SIMPLIFICATIONS, editor, node)))?;
        editor.sweep(&mut |editor, node| first_of(fusions, editor, node))?;
    }
    let mut projections = ProjectionFuser::new(&editor);
    editor.sweep(&mut |editor, node| projections.rewrite(editor, node))?;
    let mut rotations = RotaryFuser::new(&editor);
    let mut row_orders = RowReorderer::default();
    editor.sweep(&mut |editor, node| rotations.rewrite(editor, node).or_else(|| row_orders.rewrite(editor, node)))?;
    let mut norms = NormFolder::new(&editor);
    editor.sweep(&mut |editor, node| norms.rewrite(editor, node))?;
    editor.finish(&|op| optimize_subgraphs(op, folder))
}

/// A subgraph that can never run is kept as it is: that is an error only if it is reached.
fn optimize_subgraphs(mut op: Op, folder: &ConstantFolder) -> Op {
    for subgraph in op.subgraphs_mut() {
        if let Ok(optimized) = optimize_with(Graph::clone(subgraph), folder) {
            *subgraph = Arc::new(optimized);
        }
    }
    op
}
