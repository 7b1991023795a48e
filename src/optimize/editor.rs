//! A graph that is being rewritten. Values count their readers, so a node or a constant is freed when its last reader
//! goes.

use std::collections::HashMap;
use std::mem;

use super::fold::ConstantFolder;
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::error::Result;
use crate::graph::{Contents, Dim, Fact, Graph, Node, Op, Port, Symbols, ValueId, infer};
use crate::tensor::Tensor;

pub struct GraphEditor<'a> {
    values: Vec<ValueState>,
    /// A node is `None` once it has been removed.
    nodes: Vec<Option<Node>>,
    /// Indices into `nodes`, in topological order. During a sweep, only the nodes that the sweep has passed are here.
    order: Vec<usize>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    symbols: Symbols,
    folder: &'a ConstantFolder<'a>,
    /// The precision of the node that a sweep is visiting.
    precision: Precision,
    stored_bytes: usize,
}

struct ValueState {
    fact: Fact,
    producer: Option<usize>,
    /// The position of the value's producer in `order`.
    position: usize,
    /// The number of places where a node or a port names this value, or a value that this one has replaced.
    readers: usize,
    replaced_by: Option<ValueId>,
    /// For a float constant whose elements are all equal, that element.
    uniform: Option<f32>,
}

impl<'a> GraphEditor<'a> {
    pub fn new(graph: Graph, folder: &'a ConstantFolder<'a>) -> Self {
        folder.set_limits(&graph);
        let mut editor = Self {
            values: Vec::new(),
            nodes: Vec::new(),
            order: Vec::new(),
            inputs: graph.inputs().to_vec(),
            outputs: graph.outputs().to_vec(),
            symbols: Symbols::default(),
            folder,
            precision: Precision::F32,
            stored_bytes: graph.stored_bytes.unwrap_or_else(|| graph.weight_bytes()),
        };
        // The first graph to be copied in keeps its ids.
        (editor.order, _) = editor.copy_in(&graph, &[]);
        for port in graph.inputs() {
            let dims = editor.values[port.value.0].fact.shape.iter_mut().flatten();
            for dim in dims.filter(|dim| dim.size().is_none()) {
                *dim = editor.symbols.fresh();
            }
        }
        for port in graph.inputs().iter().chain(graph.outputs()) {
            editor.values[port.value.0].readers += 1;
        }
        editor.drop_unused_from(0);
        editor
    }

    /// Visits each node in order, with its facts up to date. `rewrite` sees the nodes that have one output, and may
    /// return an equal value to replace that output.
    pub fn sweep(&mut self, rewrite: &mut dyn FnMut(&mut Self, &Node) -> Option<ValueId>) -> Result<()> {
        let mut pending = mem::take(&mut self.order);
        pending.reverse();
        while let Some(index) = pending.pop() {
            let Some(mut node) = self.nodes[index].take() else { continue };
            for input in node.inputs.iter_mut().flatten() {
                *input = self.resolve(*input);
            }
            self.nodes[index] = Some(node.clone());
            self.precision = node.precision;
            let first_new = self.values.len();
            let replacements = if let Some(branch) = self.branch_taken(&node) {
                let captures: Vec<_> = node.inputs[1..].iter().flatten().copied().collect_small();
                let (nodes, outputs) = self.copy_in(branch, &captures);
                pending.extend(nodes.into_iter().rev());
                Some(outputs)
            } else {
                let facts = self.infer(&node).map_err(|error| node.add_context(error).blame_model())?;
                for (output, fact) in node.outputs.iter().zip(facts) {
                    self.values[output.0].fact = fact;
                }
                self.append_to_order(index, &node);
                match self.fold(&node) {
                    None if node.outputs.len() == 1 => rewrite(self, &node).map(|value| vec![value]),
                    constants => constants,
                }
            };
            for (&old, new) in node.outputs.iter().zip(replacements.unwrap_or_default()) {
                self.values[new.0].readers += mem::take(&mut self.values[old.0].readers);
                self.values[old.0].replaced_by = Some(new);
            }
            for &output in &node.outputs {
                self.drop_if_unused(output);
            }
            self.drop_unused_from(first_new);
        }
        Ok(())
    }

    /// Builds a graph of the remaining nodes, with `revise` applied to each operator.
    pub fn finish(mut self, revise: &dyn Fn(Op) -> Op) -> Result<Graph> {
        let mut graph = Graph::default();
        graph.stored_bytes = Some(self.stored_bytes);
        let mut ids: Vec<_> = (0..self.values.len()).map(ValueId).collect_small();
        for port in &self.inputs {
            ids[port.value.0] = graph.add_input(port.info.clone());
        }
        // Quantised constants that folding has found equal become one value, so that a device holds them once.
        let mut quantized = HashMap::new();
        for (id, value) in ids.iter_mut().zip(&self.values) {
            let Some(tensor) = value.fact.constant() else { continue };
            let mut add = || graph.add_constant(tensor.clone());
            *id = match tensor.quantized() {
                Some(elements) => {
                    let key = (tensor.as_bytes().as_ptr_range(), tensor.shape(), elements.is_transposed);
                    *quantized.entry(key).or_insert_with(add)
                }
                None => add(),
            };
        }
        for index in mem::take(&mut self.order) {
            let Some(node) = self.nodes[index].take() else { continue };
            let mut inputs: Vec<_> = node.inputs.iter().map(|input| input.map(|value| ids[value.0])).collect_small();
            let mut op = revise(node.op);
            for weight in op.lift_weights() {
                inputs.push(Some(graph.add_constant(weight)));
            }
            let revised = Node { precision: node.precision, ..Node::new(&node.name, op, inputs) };
            for (old, new) in node.outputs.iter().zip(graph.add(revised)?) {
                ids[old.0] = new;
            }
        }
        for port in &self.outputs {
            graph.add_described_output(port.info.clone(), ids[self.resolve(port.value).0]);
        }
        Ok(graph)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.order.iter().filter_map(|&index| self.nodes[index].as_ref())
    }

    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().map(|port| port.value)
    }

    pub fn fact(&self, value: ValueId) -> &Fact {
        &self.values[value.0].fact
    }

    pub fn shape(&self, value: ValueId) -> Option<&[Dim]> {
        self.fact(value).shape.as_deref()
    }

    pub fn constant(&self, value: ValueId) -> Option<&Tensor> {
        self.fact(value).constant()
    }

    /// If `value` is a float constant whose elements are all equal, returns that element.
    pub fn uniform(&self, value: ValueId) -> Option<f32> {
        self.values[value.0].uniform
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self.nodes[self.values[value.0].producer?].as_ref()
    }

    /// Returns a number that is larger for a value that is computed later.
    pub fn position(&self, value: ValueId) -> usize {
        self.values[value.0].position
    }

    pub fn readers(&self, value: ValueId) -> usize {
        self.values[value.0].readers
    }

    /// Returns the value that now stands for `value`, unless that has been dropped.
    pub fn surviving(&self, value: ValueId) -> Option<ValueId> {
        Some(self.resolve(value)).filter(|&value| self.readers(value) > 0)
    }

    /// Returns true if `actual` equals `exact` within the precision of the node that is being visited.
    pub fn approximates(&self, actual: f32, exact: f32) -> bool {
        (actual - exact).abs() <= exact.abs() * if self.precision == Precision::F16 { 1e-3 } else { 1e-5 }
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        self.add_value(Fact::of_constant(tensor), None)
    }

    /// Adds a node with the name and precision of `like`. Returns `None` if the inputs do not fit the operator.
    pub fn add(&mut self, like: &Node, op: Op, inputs: &[ValueId]) -> Option<ValueId> {
        self.add_node(Node { op, inputs: inputs.iter().copied().map(Some).collect_small(), ..like.clone() })
    }

    /// Adds `node` with outputs of its own, and returns the first.
    pub fn add_node(&mut self, mut node: Node) -> Option<ValueId> {
        let index = self.nodes.len();
        let facts = self.infer(&node).ok()?;
        node.outputs = facts.into_iter().map(|fact| self.add_value(fact, Some(index))).collect_small();
        let output = self.fold(&node).as_ref().unwrap_or(&node.outputs).first().copied();
        self.append_to_order(index, &node);
        self.insert(node);
        output
    }

    /// Like [`Self::add`], but returns `None` unless the result folds to a constant.
    pub fn compute(&mut self, like: &Node, op: Op, inputs: &[ValueId]) -> Option<ValueId> {
        self.add(like, op, inputs).filter(|&value| self.constant(value).is_some())
    }

    fn infer(&mut self, node: &Node) -> Result<Vec<Fact>> {
        let inputs: Vec<_> =
            node.inputs.iter().map(|input| input.map(|value| &self.values[value.0].fact)).collect_small();
        infer(&node.op, &inputs, &mut self.symbols)
    }

    /// Computes the outputs of `node` as constants, if that is possible.
    fn fold(&mut self, node: &Node) -> Option<Vec<ValueId>> {
        let outputs: Vec<_> = node.outputs.iter().map(|&output| self.fact(output)).collect_small();
        if let Some(known) = outputs.iter().map(|fact| fact.known()).collect_small::<Option<Vec<_>>>() {
            return Some(known.into_iter().map(|tensor| self.add_constant(tensor)).collect_small());
        }
        let tensor =
            |input: &Option<ValueId>| input.map_or(Some(None), |value| self.constant(value).cloned().map(Some));
        let inputs: Vec<_> = node.inputs.iter().map(tensor).collect_small::<Option<_>>()?;
        let results = self.folder.fold(&node.op, &inputs, &outputs)?;
        Some(results.into_iter().map(|tensor| self.add_constant(tensor)).collect_small())
    }

    fn branch_taken<'n>(&self, node: &'n Node) -> Option<&'n Graph> {
        let Op::If { then, otherwise } = &node.op else { return None };
        let &[truth] = self.constant(node.input(0)?)?.as_slice::<bool>().ok()? else { return None };
        Some(if truth { then } else { otherwise })
    }

    /// Copies in `graph`, with `arguments` for its inputs. Returns its nodes, which no sweep has passed, and its
    /// outputs.
    fn copy_in(&mut self, graph: &Graph, arguments: &[ValueId]) -> (Vec<usize>, Vec<ValueId>) {
        let mut ids: Vec<_> = graph.facts().iter().map(|fact| self.add_value(fact.clone(), None)).collect_small();
        for (port, &argument) in graph.inputs().iter().zip(arguments) {
            ids[port.value.0] = argument;
        }
        let first = self.nodes.len();
        for mut node in graph.nodes().iter().cloned() {
            for value in node.inputs.iter_mut().flatten().chain(&mut node.outputs) {
                *value = ids[value.0];
            }
            for output in &node.outputs {
                self.values[output.0].producer = Some(self.nodes.len());
            }
            self.insert(node);
        }
        (
            (first..self.nodes.len()).collect_small(),
            graph.outputs().iter().map(|port| ids[port.value.0]).collect_small(),
        )
    }

    fn add_value(&mut self, fact: Fact, producer: Option<usize>) -> ValueId {
        let uniform = fact.constant().and_then(|tensor| {
            let first = tensor.iter_f64().next()? as f32;
            tensor.all_floats(|other| other == first).then_some(first)
        });
        fact.constant().inspect(|tensor| self.folder.hold(tensor));
        self.values.push(ValueState { fact, producer, position: 0, readers: 0, replaced_by: None, uniform });
        ValueId(self.values.len() - 1)
    }

    fn insert(&mut self, node: Node) {
        for input in node.inputs.iter().flatten() {
            self.values[input.0].readers += 1;
        }
        self.nodes.push(Some(node));
    }

    fn append_to_order(&mut self, index: usize, node: &Node) {
        for output in &node.outputs {
            self.values[output.0].position = self.order.len();
        }
        self.order.push(index);
    }

    fn resolve(&self, mut value: ValueId) -> ValueId {
        while let Some(next) = self.values[value.0].replaced_by {
            value = next;
        }
        value
    }

    fn drop_unused_from(&mut self, first: usize) {
        for index in first..self.values.len() {
            self.drop_if_unused(ValueId(index));
        }
    }

    /// Drops `value` if nothing reads it, and then whatever only it needed.
    fn drop_if_unused(&mut self, value: ValueId) {
        let mut candidates = vec![value];
        while let Some(candidate) = candidates.pop() {
            let value = &mut self.values[candidate.0];
            if value.readers > 0 {
                continue;
            }
            if let Contents::Constant(tensor) = mem::replace(&mut value.fact.contents, Contents::Unknown) {
                self.folder.release(&tensor);
            }
            let Some(index) = value.producer else { continue };
            let is_unread = |node: &mut Node| node.outputs.iter().all(|output| self.values[output.0].readers == 0);
            let Some(node) = self.nodes[index].take_if(is_unread) else { continue };
            for input in node.inputs.into_iter().flatten() {
                let input = self.resolve(input);
                self.values[input.0].readers -= 1;
                candidates.push(input);
            }
        }
    }
}
