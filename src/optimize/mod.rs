//! Graph rewrites: a fixed number of sweeps over a [`Draft`], each offering every node to a few rules.
//!
//! A rule looks back from a node at what feeds it, and may return a value to stand in for the node's output. Whatever
//! that leaves unread is dropped at once. Every sweep also folds constants and inlines an `If` on a constant.

mod activation;
mod attention;
mod bare_norms;
mod draft;
mod epilogue;
mod fold;
mod identity;
mod matcher;
mod movement;
mod norm;
mod projections;
mod rows;
mod sharing;

use std::sync::Arc;

use bare_norms::BareNorms;
use draft::Draft;
use fold::Folder;
use projections::Projections;
pub use rows::{BatchableGraph, padded_axes, prove_batchable};
use sharing::Sharing;

use crate::error::Result;
use crate::graph::{Evaluator, Graph, Node, Op, ValueId};

type Rule = fn(&mut Draft, &Node) -> Option<ValueId>;

const SIMPLIFICATIONS: &[Rule] = &[
    identity::neutral_operand,
    identity::idle_operator,
    identity::uniform_slope,
    movement::merge_transposes,
    movement::transpose_of_flattened,
    movement::merge_reshapes,
    movement::expand_last,
];

/// These go before the epilogues, which would take their first or last step.
const FUNCTIONS: &[Rule] =
    &[activation::gated, activation::hard_sigmoid, norm::spelt_out, norm::scale_and_bias, attention::spelt_out];

const EPILOGUES: &[Rule] =
    &[epilogue::padding, epilogue::channel_scale, epilogue::bias, epilogue::residual, epilogue::activation];

/// Folds constants, fuses operators and drops what no output needs. The result has the same inputs and outputs.
pub fn optimize(graph: Graph, evaluate: Evaluator) -> Result<Graph> {
    optimize_with(graph, &Folder::new(evaluate))
}

fn optimize_with(graph: Graph, folder: &Folder) -> Result<Graph> {
    let mut draft = Draft::new(graph, folder);
    for fusions in [FUNCTIONS, EPILOGUES] {
        let mut sharing = Sharing::new(&draft);
        draft.sweep(|draft, node| sharing.rewrite(draft, node).or_else(|| first_of(SIMPLIFICATIONS, draft, node)))?;
        draft.sweep(|draft, node| first_of(fusions, draft, node))?;
    }
    let mut projections = Projections::new(&draft);
    draft.sweep(|draft, node| projections.rewrite(draft, node))?;
    let mut norms = BareNorms::new(&draft);
    draft.sweep(|draft, node| norms.rewrite(draft, node))?;
    draft.finish(|op| optimize_branches(op, folder))
}

fn first_of(rules: &[Rule], draft: &mut Draft, node: &Node) -> Option<ValueId> {
    rules.iter().find_map(|rule| rule(draft, node))
}

/// A branch that folding shows can never run is kept as it is: that is an error only if it is taken.
fn optimize_branches(op: Op, folder: &Folder) -> Op {
    let Op::If { then, otherwise } = op else { return op };
    let improve = |branch: Arc<Graph>| optimize_with(Graph::clone(&branch), folder).map_or(branch, Arc::new);
    Op::If { then: improve(then), otherwise: improve(otherwise) }
}
