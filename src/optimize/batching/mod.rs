//! Decides whether a model allows dynamic batching, by proving that the rows of a batch stay independent. A model that
//! was exported for a batch of one is first rewritten for any batch size. What cannot be proved is refused, because a
//! wrong merge shows one caller another's data.
//!
//! Below, N is the batch size. `proof` gives each value one of the `roles`, by the rules in `axes`, `reshape`,
//! `batch_size`, `row_indices` and `scales`. `rebatch` only makes changes that do nothing to a single row, and leaves
//! it to that proof to accept them.

mod axes;
mod batch_size;
mod padding;
mod proof;
mod rebatch;
mod requests;
mod reshape;
mod roles;
mod row_indices;
mod scales;
mod sizes;

pub use padding::padded_axes;
use proof::BatchProof;

use crate::collections::CollectSmall;
use crate::graph::{Evaluator, Graph, Port};
use crate::signature::Axis;

/// A graph whose inputs and outputs have one row per sample on axis 0.
#[derive(Clone, Debug)]
pub struct BatchableGraph {
    /// The graph has the original's inputs and outputs, and shares its constants. Axis 0 of each stacked input, and of
    /// every output, takes any size. If a request's own rows depend on each other, as they do under dynamic quantisation,
    /// the graph has one more input: an `I32` vector with the number of each row's request.
    pub graph: Graph,
    /// For each of the original's inputs, whether requests are stacked along its axis 0. This is false for an input with no batch axis,
    /// such as a scalar sample rate. Merged requests must agree on such an input.
    pub stacked: Vec<bool>,
}

/// Proves of an optimised graph that, when all stacked inputs have the same number of rows, each row of each output is
/// what that row alone gives. The error is a sentence that names the node, input or output in the way.
///
/// With `trusted` the user vouches for that, and only the inputs and outputs must fit. An export for one row still
/// needs the proof, which finds where the batch belongs in each shape. So does dynamic quantisation, whose range must be
/// taken along the right axis.
pub fn prove_batchable(graph: &Graph, trusted: bool, evaluate: Evaluator) -> Result<BatchableGraph, String> {
    let inputs_where = |test: fn(&[Axis]) -> bool| -> Vec<bool> {
        graph.inputs().iter().map(|port| port.info.shape().is_some_and(test)).collect_small()
    };
    let stacked = inputs_where(|axes| matches!(axes, [Axis::Dynamic(_), ..]));
    if stacked.contains(&true) {
        let graph = match prove(graph, &stacked, evaluate) {
            Err(_) if trusted && !graph.quantizes_dynamically() => {
                graph.outputs().iter().try_for_each(check_port).map(|()| graph.clone())
            }
            proven => proven,
        };
        return Ok(BatchableGraph { graph: graph?, stacked });
    }

    let single = inputs_where(|axes| matches!(axes, [Axis::Fixed(1), ..]));
    if !single.contains(&true) {
        return Err(graph.inputs().first().map_or("the model has no input".into(), |Port { info, .. }| {
            format!("input \"{}\" has no batch axis: axis 0 of {info} is neither dynamic nor 1", info.name())
        }));
    }
    let rebatched =
        |stacked: Vec<bool>| Ok(BatchableGraph { graph: rebatch::rebatch(graph, &stacked, evaluate)?, stacked });
    // An input of shape [1] may be a number for each row, or a setting.
    let wide = inputs_where(|axes| matches!(axes, [Axis::Fixed(1), _, ..]));
    let has_second_reading = wide != single && wide.contains(&true);
    rebatched(single).or_else(|reason| if has_second_reading { rebatched(wide) } else { Err(reason) })
}

fn prove(graph: &Graph, stacked: &[bool], evaluate: Evaluator) -> Result<Graph, String> {
    let mut proof = BatchProof::new(graph, stacked, evaluate);
    graph.nodes().iter().try_for_each(|node| proof.follow(node))?;
    graph.outputs().iter().try_for_each(|port| proof.check_output(port.info.name(), port.value))?;
    let mut graph = graph.clone();
    requests::separate_requests(&mut graph, &proof);
    Ok(graph)
}

fn check_port(Port { info, .. }: &Port) -> Result<(), String> {
    match info.shape() {
        None | Some([Axis::Dynamic(_), ..]) => Ok(()),
        Some(_) => Err(format!("output \"{}\" has no batch axis: axis 0 of {info} is not dynamic", info.name())),
    }
}
