//! Adds values and nodes to a graph, checks them against the limits, and answers what is known of them at load time.
//!
//! Arithmetic on small constants is folded eagerly, because the ranks and attributes of later nodes depend on it. All
//! other constant folding is left to the optimiser.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use crate::collections::CollectSmall;
use crate::error::{Error, Result, ensure, error};
use crate::format::limits::{self, MAX_GENERATED_BYTES};
#[cfg(any(feature = "mnn", feature = "paddle"))]
use crate::graph::Contents;
use crate::graph::{Dim, Evaluator, Fact, Graph, Op, Symbols, ValueId, infer, resolve_axis};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// The most elements that an operand or a result of eager folding may have.
const MAX_FOLDED_ELEMENTS: usize = 64;

/// The floats behind some integers: `(integers - zero)` times each of `scales`, which are one number each.
#[derive(Clone)]
pub struct Dequantized {
    pub value: ValueId,
    pub scales: Vec<ValueId>,
    pub zero: Option<ValueId>,
}

pub struct Builder<'a> {
    graph: RefCell<Graph>,
    input_dependent: RefCell<HashSet<ValueId>>,
    dequantized: RefCell<HashMap<ValueId, Dequantized>>,
    /// The name that new nodes get.
    node_name: RefCell<String>,
    /// The index of the first node that has `node_name`.
    first_named_node: Cell<usize>,
    /// The number of values in this graph and its subgraphs. Eager folding adds values without adding nodes.
    value_count: Rc<Cell<usize>>,
    evaluate: Evaluator<'a>,
}

impl<'a> Builder<'a> {
    pub fn new(evaluate: Evaluator<'a>) -> Self {
        Self {
            graph: RefCell::default(),
            input_dependent: RefCell::default(),
            dequantized: RefCell::default(),
            node_name: RefCell::default(),
            first_named_node: Cell::default(),
            value_count: Rc::default(),
            evaluate,
        }
    }

    /// An empty builder for a subgraph. Both builders count against the same limit on values.
    pub fn for_subgraph(&self) -> Self {
        Self { value_count: self.value_count.clone(), ..Self::new(self.evaluate) }
    }

    pub fn finish(self) -> Graph {
        self.graph.into_inner()
    }

    /// Sets the name of the nodes that are added next. Each node holds a copy, so a long name is truncated.
    pub fn name_nodes(&self, name: &str) {
        name[..name.floor_char_boundary(256)].clone_into(&mut self.node_name.borrow_mut());
        self.first_named_node.set(self.graph.borrow().nodes().len());
    }

    /// Marks the nodes added since [`Self::name_nodes`] as declared f16 by the file.
    pub fn declare_f16(&self) {
        self.graph.borrow_mut().declare_f16(self.first_named_node.get()..);
    }

    pub fn add_input(&self, info: TensorInfo) -> Result<ValueId> {
        let axes = info.shape().unwrap_or_default();
        let smallest_shape: Vec<_> = axes.iter().map(|axis| axis.size().unwrap_or(1)).collect_small();
        limits::check_tensor(info.dtype(), &smallest_shape)?;
        self.value_count.update(|count| count + 1);
        let value = self.graph.borrow_mut().add_input(info);
        self.input_dependent.borrow_mut().insert(value);
        Ok(value)
    }

    pub fn add_output(&self, name: &str, value: ValueId) {
        self.graph.borrow_mut().add_output(name, value);
    }

    pub fn constant(&self, tensor: Tensor) -> ValueId {
        self.value_count.update(|count| count + 1);
        self.graph.borrow_mut().add_constant(tensor)
    }

    /// Adds a node and returns its outputs.
    pub fn add_node(&self, op: Op, inputs: &[Option<ValueId>]) -> Result<Vec<ValueId>> {
        limits::check_values(self.value_count.get())?;
        let inputs = &self.promote_to_f64(&op, inputs)?[..];
        if let Some(results) = self.fold_eagerly(&op, inputs) {
            return Ok(results.into_iter().map(|tensor| self.constant(tensor)).collect_small());
        }
        let is_nondeterministic = op.is_nondeterministic();
        let outputs = self.graph.borrow_mut().add_node(&self.node_name.borrow(), op, inputs.to_vec())?;
        self.value_count.update(|count| count + outputs.len());
        let depends_on_input =
            is_nondeterministic || inputs.iter().flatten().any(|&input| self.depends_on_input(input));
        for &output in &outputs {
            let bytes = self.checked_bytes(output)?;
            if depends_on_input {
                self.input_dependent.borrow_mut().insert(output);
            } else if bytes > MAX_GENERATED_BYTES {
                self.check_growth(inputs, bytes)?;
            }
        }
        Ok(outputs)
    }

    /// Adds a node and returns its first output.
    pub fn apply(&self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        self.apply_optional(op, &inputs.iter().copied().map(Some).collect_small::<Vec<_>>())
    }

    /// Like [`Self::apply`], for an operator with optional inputs.
    pub fn apply_optional(&self, op: Op, inputs: &[Option<ValueId>]) -> Result<ValueId> {
        let outputs = self.add_node(op, inputs)?;
        Ok(outputs[0])
    }

    pub fn dtype(&self, x: ValueId) -> DType {
        self.graph.borrow().fact(x).dtype
    }

    /// Returns true if `x` depends on an input of the graph, or on random numbers.
    pub fn depends_on_input(&self, x: ValueId) -> bool {
        self.input_dependent.borrow().contains(&x)
    }

    /// The symbolic shape of `x`, or `None` if even its rank is unknown.
    pub fn dims(&self, x: ValueId) -> Option<Vec<Dim>> {
        self.graph.borrow().fact(x).shape.clone()
    }

    pub fn rank(&self, x: ValueId) -> Result<usize> {
        let rank = self.graph.borrow().fact(x).rank();
        rank.ok_or_else(|| error!(Unsupported, "the rank of an operand must be known when the model loads"))
    }

    /// Resolves an `axis` of `x` that may be negative.
    pub fn axis(&self, x: ValueId, axis: i64) -> Result<usize> {
        resolve_axis(axis, self.rank(x)?)
    }

    /// The size of an axis, if it is known.
    pub fn known_size(&self, x: ValueId, axis: i64) -> Option<usize> {
        self.dims(x)?[self.axis(x, axis).ok()?].size()
    }

    /// The size of an axis. It is an error if the size is not known at load time.
    pub fn required_size(&self, x: ValueId, axis: i64) -> Result<usize> {
        self.axis(x, axis)?;
        let unknown = || error!(Unsupported, "the size of an operand's axis {axis} must be known when the model loads");
        self.known_size(x, axis).ok_or_else(unknown)
    }

    /// Describes `x` as the input of a subgraph.
    pub fn tensor_info(&self, name: &str, x: ValueId) -> TensorInfo {
        let axis = |dim: Dim| dim.size().map_or(Axis::Dynamic(None), Axis::Fixed);
        TensorInfo::new(name, self.dtype(x), self.dims(x).map(|dims| dims.into_iter().map(axis).collect_small()))
    }

    /// The elements of `x`, if they are known.
    pub fn known(&self, x: ValueId) -> Option<Tensor> {
        self.graph.borrow().fact(x).known()
    }

    /// Returns true if no element of `x` can be negative, as when `x` is computed from shapes.
    #[cfg(feature = "paddle")]
    pub fn is_non_negative(&self, x: ValueId) -> bool {
        match &self.graph.borrow().fact(x).contents {
            Contents::Dims(dims) => dims.iter().all(|dim| dim.is_size()),
            Contents::Constant(tensor) if tensor.len() <= MAX_FOLDED_ELEMENTS => {
                tensor.to_i64s().is_ok_and(|elements| elements.iter().all(|&element| element >= 0))
            }
            _ => false,
        }
    }

    pub fn known_ints(&self, x: ValueId) -> Option<Vec<i64>> {
        self.known(x)?.to_i64s().ok()
    }

    /// The one element of `x`, if it is a known integer or boolean.
    pub fn known_int(&self, x: ValueId) -> Option<i64> {
        self.known(x).filter(|tensor| tensor.len() == 1)?.to_i64s().ok()?.pop()
    }

    /// The one element of `x`, if it is a known f32.
    pub fn known_float(&self, x: ValueId) -> Option<f32> {
        if let [value] = self.known(x)?.as_slice().ok()? { Some(*value) } else { None }
    }

    /// The one element of `x`, if that is a known integer or a symbolic size.
    #[cfg(feature = "mnn")]
    pub fn symbolic_scalar(&self, x: ValueId) -> Option<Dim> {
        match &self.graph.borrow().fact(x).contents {
            Contents::Dims(dims) if dims.len() == 1 => Some(dims[0]),
            _ => self.known_int(x).map(Dim::Fixed),
        }
    }

    /// A copy of the node whose first output is `x`. Nodes with very many inputs or outputs are skipped, for speed.
    pub fn producer(&self, x: ValueId) -> Option<crate::graph::Node> {
        let graph = self.graph.borrow();
        let index = graph.nodes().binary_search_by_key(&Some(x), |node| node.outputs.first().copied()).ok()?;
        Some(&graph.nodes()[index])
            .filter(|node| node.inputs.len().max(node.outputs.len()) <= MAX_FOLDED_ELEMENTS)
            .cloned()
    }

    pub fn note_dequantized(&self, integers: ValueId, floats: Dequantized) {
        self.dequantized.borrow_mut().insert(integers, floats);
    }

    /// The floats that have been noted for `integers`.
    pub fn dequantized(&self, integers: ValueId) -> Option<Dequantized> {
        self.dequantized.borrow().get(&integers).cloned()
    }

    /// Casts f32 inputs to f64 if another input is f64, so that lowerings can write their literals in f32.
    fn promote_to_f64(&self, op: &Op, inputs: &[Option<ValueId>]) -> Result<Vec<Option<ValueId>>> {
        let mut inputs = inputs.to_vec();
        if !inputs.iter().flatten().any(|&input| self.dtype(input) == DType::F64) {
            return Ok(inputs);
        }
        let data_inputs = match op {
            Op::If { .. } | Op::Loop { .. } => 0,
            Op::Resize(_) => 1,
            _ => inputs.len(),
        };
        for input in inputs.iter_mut().take(data_inputs).flatten() {
            if self.dtype(*input) == DType::F32 {
                *input = self.apply(Op::Cast(DType::F64), &[*input])?;
            }
        }
        Ok(inputs)
    }

    /// Evaluates a cheap node whose operands are small constants. If that fails, the node is added and reports the
    /// error.
    fn fold_eagerly(&self, op: &Op, inputs: &[Option<ValueId>]) -> Option<Vec<Tensor>> {
        let is_costly = matches!(op, Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Resize(_));
        if is_costly || op.has_subgraphs() || matches!(op, Op::Random { .. }) {
            return None;
        }
        let mut tensors = Vec::new();
        for input in inputs {
            tensors.push(match input {
                Some(value) => Some(self.known(*value).filter(|tensor| tensor.len() <= MAX_FOLDED_ELEMENTS)?),
                None => None,
            });
        }
        let facts: Vec<_> = tensors.iter().map(|tensor| tensor.clone().map(Fact::of_constant)).collect_small();
        let facts: Vec<_> = facts.iter().map(Option::as_ref).collect_small();
        let outputs = infer(op, &facts, &mut Symbols::default()).ok()?;
        let is_small = |fact: &Fact| {
            let bytes = fact.sizes().and_then(|sizes| limits::check_tensor(DType::U8, &sizes).ok());
            bytes.is_some_and(|count| count <= MAX_FOLDED_ELEMENTS as u64)
        };
        outputs.iter().all(is_small).then(|| (self.evaluate)(op, &tensors).ok())?
    }

    /// Checks `x` against the limits, and returns its size in bytes with each dynamic axis taken as 1.
    fn checked_bytes(&self, x: ValueId) -> Result<u64> {
        let smallest_shape: Vec<_> =
            self.dims(x).unwrap_or_default().iter().map(|dim| dim.size().unwrap_or(1)).collect_small();
        limits::check_tensor(self.dtype(x), &smallest_shape)
    }

    /// Allows a large constant to be cast or rearranged, but not to be generated from much smaller ones.
    fn check_growth(&self, inputs: &[Option<ValueId>], bytes: u64) -> Result<()> {
        let mut given = 0;
        for &input in inputs.iter().flatten() {
            given += self.checked_bytes(input)?;
        }
        ensure!(
            bytes / 8 <= given,
            Unsupported,
            "constants of {given} bytes would grow to {bytes}; the limit is {MAX_GENERATED_BYTES}"
        );
        Ok(())
    }
}

/// Prefixes `error` with the node in which it arose, unless shape inference has done so already.
pub fn add_node_context(error: Error, name: &str, operator: &str) -> Error {
    let prefix = format!("node \"{name}\" (");
    if error.to_string().starts_with(&prefix) { error } else { error.context(format_args!("{prefix}{operator})")) }
}
