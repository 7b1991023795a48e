//! The planner's knowledge of each value of the graph, or of the subgraph, that it is walking.

use super::chain::Chain;
use super::config::PlanConfig;
use super::quantized_values::QuantizedValues;
use super::value_uses::{ValueUse, find_uses};
use super::view::View;
use crate::collections::CollectSmall;
use crate::graph::{Dim, Fact, Graph, Op, ValueId};

pub struct GraphScope<'a> {
    pub graph: &'a Graph,
    /// Indexed by [`ValueId`], as the next three are.
    pub values: Vec<PlannedValue>,
    pub uses: Vec<ValueUse>,
    /// Set for the values whose contents decide some node's output shape, directly or not.
    pub decides_shapes: Vec<bool>,
    /// Set for the short lists of integers that a `GatherNd` gives or needs, directly or not.
    pub serves_lookup: Vec<bool>,
    pub quantized: QuantizedValues,
    /// Set inside an `If` or a `Loop`. The CPU runs all of such a node or none of it, so no single node here can fall back.
    pub is_subgraph: bool,
}

#[derive(Clone)]
pub struct PlannedValue {
    /// The value's type and shape, and its contents if they are known while planning.
    pub fact: Fact,
    /// The value's place on the device, once it has one.
    pub view: Option<View>,
    /// The same value as `U8` codes, if an integer layer stores it so.
    pub codes: Option<View>,
    /// Set if the elementwise kernel that reads the value can compute it instead.
    pub chain: Option<Box<Chain>>,
    pub on_host: Option<OnHost>,
    /// The index of the node that computes the value, once that node has been visited.
    pub producer: Option<usize>,
    /// The value's id in the outermost graph, if it is one of that graph's constants.
    pub weight: Option<ValueId>,
}

/// The way in which a value that differs from run to run reaches the host.
#[derive(Clone, Copy)]
pub enum OnHost {
    Input,
    Downloaded { segment: usize },
    Computed { segment: usize },
}

impl<'a> GraphScope<'a> {
    pub fn new(graph: &'a Graph, config: PlanConfig, is_subgraph: bool) -> Self {
        let value = |(index, fact): (usize, &Fact)| {
            let weight = (!is_subgraph && fact.constant().is_some()).then_some(ValueId(index));
            PlannedValue { weight, ..PlannedValue::new(fact.clone(), None) }
        };
        let values = graph.facts().iter().enumerate().map(value).collect_small();
        // A subgraph's constants are not weights.
        let has_integer_layers = config.code_order.is_some() && !is_subgraph && graph.quantizes_activations();
        Self {
            graph,
            values,
            uses: find_uses(graph, config),
            decides_shapes: find_shape_deciders(graph),
            serves_lookup: find_lookup_values(graph),
            quantized: if has_integer_layers { QuantizedValues::find(graph) } else { QuantizedValues::default() },
            is_subgraph,
        }
    }
}

impl PlannedValue {
    pub fn new(fact: Fact, view: Option<View>) -> Self {
        Self { fact, view, codes: None, chain: None, on_host: None, producer: None, weight: None }
    }
}

fn find_shape_deciders(graph: &Graph) -> Vec<bool> {
    let mut decides = vec![false; graph.facts().len()];
    for node in graph.nodes().iter().rev() {
        let passes_on = !matches!(node.op, Op::Shape) && node.outputs.iter().any(|output| decides[output.0]);
        for (at, input) in node.inputs.iter().enumerate() {
            if let Some(input) = input {
                decides[input.0] |= passes_on || node.op.is_parameter(at);
            }
        }
    }
    decides
}

/// Exporters build attention masks from lookups by coordinates, which would take dozens of tiny kernels. The planner
/// computes those that follow from shapes alone. A value that may grow with the square of a length is left out.
fn find_lookup_values(graph: &Graph) -> Vec<bool> {
    const MAX_COORDINATES: usize = 4;
    let is_short_list = |value: ValueId| {
        let fact = graph.fact(value);
        let mut axes = fact.shape.as_deref().unwrap_or_default().iter().skip(1).rev().peekable();
        axes.next_if(|last| last.size().is_some_and(|size| size <= MAX_COORDINATES));
        !fact.dtype.is_float() && fact.shape.is_some() && axes.filter(|&&dim| dim != Dim::Fixed(1)).count() <= 1
    };
    let mut serves = vec![false; graph.facts().len()];
    for node in graph.nodes().iter().rev() {
        let is_lookup = matches!(node.op, Op::GatherNd { .. });
        if is_lookup {
            serves[node.outputs[0].0] = is_short_list(node.outputs[0]);
        }
        if is_lookup || (!matches!(node.op, Op::Shape) && node.outputs.iter().any(|output| serves[output.0])) {
            for &input in node.inputs.iter().flatten() {
                serves[input.0] = is_short_list(input);
            }
        }
    }
    serves
}
