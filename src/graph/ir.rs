//! The graph itself: values, nodes, inputs and outputs, and the methods that build them.

use std::fmt;

use super::fact::{Contents, Dim, Fact};
use super::infer::infer;
use super::op::Op;
use super::symbols::Symbols;
use crate::collections::{CollectSmall, SortedMap};
use crate::device::Precision;
use crate::error::{Error, Result};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::Tensor;

/// Computes one operator on the host. Folding and planning are handed one, so that they need no back end.
pub type Evaluator<'a> = &'a dyn Fn(&Op, &[Option<Tensor>]) -> Result<Vec<Tensor>>;

/// An index into a graph's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

#[derive(Clone, Debug)]
pub struct Node {
    /// The node's name in the model's file, for messages.
    pub name: String,
    pub op: Op,
    /// `None` stands for an absent input. Trailing ones may be left off.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<ValueId>,
    /// The narrowest type in which the node's `F32` results, and the operands of a GEMM, may be stored. Arithmetic is
    /// never narrower than f32.
    pub precision: Precision,
}

impl Node {
    /// Creates a node in f32 that has no outputs yet.
    pub fn new(name: &str, op: Op, inputs: Vec<Option<ValueId>>) -> Self {
        Self { name: name.into(), op, inputs, outputs: Vec::new(), precision: Precision::F32 }
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    /// Puts this node's name and operator in front of the message of `error`.
    pub fn add_context(&self, error: Error) -> Error {
        error.context(format_args!("node \"{}\" ({})", self.name, self.op.name()))
    }
}

/// An input or output of a graph.
#[derive(Clone, Debug)]
pub struct Port {
    pub info: TensorInfo,
    pub value: ValueId,
}

/// A list of nodes in topological order. A value is an input, a constant, or the output of one node.
#[derive(Clone, Default)]
pub struct Graph {
    pub(super) facts: Vec<Fact>,
    pub(super) nodes: Vec<Node>,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    symbols: Symbols,
    /// The dynamic axis of an input that each of these symbols stands for.
    input_axes: SortedMap<Dim, Axis>,
    /// The size of the weights in the model's files, where they may be narrower than here.
    pub stored_bytes: Option<usize>,
}

/// Shows only the nodes, which say what the graph computes.
impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("nodes", &self.nodes).finish_non_exhaustive()
    }
}

impl Graph {
    /// Adds an input. Every dynamic axis gets a symbol of its own: files often give one name to sizes that differ.
    pub fn add_input(&mut self, info: TensorInfo) -> ValueId {
        let mut dim = |axis: &Axis| {
            axis.size().map(Dim::from).unwrap_or_else(|| {
                let symbol = self.symbols.fresh();
                self.input_axes.insert(symbol, axis.clone());
                symbol
            })
        };
        let shape = info.shape().map(|axes| axes.iter().map(&mut dim).collect_small());
        let value = self.add_value(Fact { dtype: info.dtype(), shape, contents: Contents::Unknown });
        self.inputs.push(Port { info, value });
        value
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        self.add_value(Fact::of_constant(tensor))
    }

    /// Adds a node, checks its inputs against the operator's rules, and returns its outputs.
    pub fn add_node(&mut self, name: &str, op: Op, inputs: Vec<Option<ValueId>>) -> Result<Vec<ValueId>> {
        self.add(Node::new(name, op, inputs))
    }

    /// Adds `node` as [`Self::add_node`] does. The node gets new outputs.
    pub fn add(&mut self, mut node: Node) -> Result<Vec<ValueId>> {
        let operands: Vec<_> = node.inputs.iter().map(|input| input.map(|value| &self.facts[value.0])).collect_small();
        let facts =
            infer(&node.op, &operands, &mut self.symbols).map_err(|error| node.add_context(error).blame_model())?;
        node.outputs = facts.into_iter().map(|fact| self.add_value(fact)).collect_small();
        let outputs = node.outputs.clone();
        self.nodes.push(node);
        Ok(outputs)
    }

    /// Adds a node with no absent input, and returns its first output.
    pub fn apply(&mut self, name: &str, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.add_node(name, op, inputs.iter().copied().map(Some).collect_small())?[0])
    }

    /// Makes `value` an output. Its description comes from the shape rules, not from what a file declares.
    pub fn add_output(&mut self, name: &str, value: ValueId) {
        let fact = self.fact(value);
        let shape = fact.shape.as_ref().map(|dims| dims.iter().map(|&dim| self.describe(dim)).collect_small());
        self.add_described_output(TensorInfo::new(name, fact.dtype, shape), value);
    }

    /// Makes `value` an output that `info` is known to describe.
    pub fn add_described_output(&mut self, info: TensorInfo, value: ValueId) {
        self.outputs.push(Port { info, value });
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The fact of every value, by its index.
    pub fn facts(&self) -> &[Fact] {
        &self.facts
    }

    pub fn fact(&self, value: ValueId) -> &Fact {
        &self.facts[value.0]
    }

    pub fn constant(&self, value: ValueId) -> Option<&Tensor> {
        self.fact(value).constant()
    }

    /// Gives a constant other elements, of the same type and shape.
    pub fn replace_constant(&mut self, value: ValueId, tensor: Tensor) {
        self.facts[value.0].contents = Contents::Constant(tensor);
    }

    /// Gives the node with this index another operator and other inputs, which lead to outputs of the same facts.
    pub fn revise_node(&mut self, index: usize, op: Op, inputs: Vec<Option<ValueId>>) {
        self.nodes[index].op = op;
        self.nodes[index].inputs = inputs;
    }

    fn add_value(&mut self, fact: Fact) -> ValueId {
        self.facts.push(fact);
        ValueId(self.facts.len() - 1)
    }

    /// An axis that has the size of an input's axis takes its name.
    fn describe(&self, dim: Dim) -> Axis {
        dim.size().map(Axis::Fixed).or_else(|| self.input_axes.get(&dim).cloned()).unwrap_or(Axis::Dynamic(None))
    }
}
