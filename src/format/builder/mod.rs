//! Builds a graph for an importer, within the stated limits.
//!
//! Methods take `&self`, so that expressions nest: `b.add(b.mul(x, 2.0)?, bias)?`. Arithmetic on a few known numbers is
//! done on the spot, because the ranks and attributes of later nodes hang on it. All other folding is the optimiser's.

mod shorthand;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;

pub use shorthand::END;

use super::limits::{self, MAX_GENERATED_BYTES};
use crate::error::{Result, ensure, error};
#[cfg(any(feature = "mnn", feature = "paddle"))]
use crate::graph::Contents;
use crate::graph::{Dim, Evaluator, Fact, Graph, Op, Symbols, ValueId, infer, resolve_axis};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// The most elements in an operand or a result that is computed while importing.
const SMALL: usize = 64;

pub struct Builder<'a> {
    graph: RefCell<Graph>,
    /// The values that depend on an input.
    varying: RefCell<HashSet<ValueId>>,
    name: RefCell<String>,
    /// The first node that has that name.
    first_named: Cell<usize>,
    /// How many values this builder and its siblings have made. Arithmetic on the spot makes them without any node.
    made: Rc<Cell<usize>>,
    evaluate: Evaluator<'a>,
}

impl<'a> Builder<'a> {
    pub fn new(evaluate: Evaluator<'a>) -> Self {
        Self {
            graph: RefCell::default(),
            varying: RefCell::default(),
            name: RefCell::default(),
            first_named: Cell::default(),
            made: Rc::default(),
            evaluate,
        }
    }

    /// An empty builder, for a subgraph.
    pub fn sibling(&self) -> Self {
        Self { made: self.made.clone(), ..Self::new(self.evaluate) }
    }

    pub fn finish(self) -> Graph {
        self.graph.into_inner()
    }

    /// Names the nodes that follow. Each holds a copy, so a long name is cut.
    pub fn name_nodes(&self, name: &str) {
        name[..name.floor_char_boundary(256)].clone_into(&mut self.name.borrow_mut());
        self.first_named.set(self.graph.borrow().nodes().len());
    }

    /// Says that the operator whose nodes were named last gives f16, as its file declares.
    pub fn declare_f16(&self) {
        self.graph.borrow_mut().declare_f16(self.first_named.get()..);
    }

    pub fn add_input(&self, info: TensorInfo) -> Result<ValueId> {
        let least: Vec<_> = info.shape().unwrap_or_default().iter().map(|axis| axis.size().unwrap_or(1)).collect();
        limits::check_tensor(info.dtype(), &least)?;
        self.made.update(|made| made + 1);
        let value = self.graph.borrow_mut().add_input(info);
        self.varying.borrow_mut().insert(value);
        Ok(value)
    }

    pub fn add_output(&self, name: &str, value: ValueId) {
        self.graph.borrow_mut().add_output(name, value);
    }

    pub fn constant(&self, tensor: Tensor) -> ValueId {
        self.made.update(|made| made + 1);
        self.graph.borrow_mut().add_constant(tensor)
    }

    /// Adds a node and returns its outputs.
    pub fn node(&self, op: Op, inputs: &[Option<ValueId>]) -> Result<Vec<ValueId>> {
        limits::check_values(self.made.get())?;
        let inputs = &self.promoted(&op, inputs)?[..];
        if let Some(results) = self.compute(&op, inputs) {
            return Ok(results.into_iter().map(|tensor| self.constant(tensor)).collect());
        }
        let is_nondeterministic = op.is_nondeterministic();
        let outputs = self.graph.borrow_mut().add_node(&self.name.borrow(), op, inputs.to_vec())?;
        self.made.update(|made| made + outputs.len());
        let varies = is_nondeterministic || inputs.iter().flatten().any(|&input| self.varies(input));
        for &output in &outputs {
            let bytes = self.checked_bytes(output)?;
            if varies {
                self.varying.borrow_mut().insert(output);
            } else if bytes > MAX_GENERATED_BYTES {
                self.check_growth(inputs, bytes)?;
            }
        }
        Ok(outputs)
    }

    /// Adds a node with no absent input, and returns its first output.
    pub fn apply(&self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.node(op, &inputs.iter().copied().map(Some).collect::<Vec<_>>())?[0])
    }

    pub fn dtype(&self, x: ValueId) -> DType {
        self.graph.borrow().fact(x).dtype
    }

    /// Whether `x` depends on an input of the graph.
    pub fn varies(&self, x: ValueId) -> bool {
        self.varying.borrow().contains(&x)
    }

    /// The sizes of `x`, unless even their number depends on data.
    pub fn dims(&self, x: ValueId) -> Option<Vec<Dim>> {
        self.graph.borrow().fact(x).shape.clone()
    }

    pub fn rank(&self, x: ValueId) -> Result<usize> {
        let rank = self.graph.borrow().fact(x).rank();
        rank.ok_or_else(|| error!(Unsupported, "the rank of an operand must be known when the model loads"))
    }

    /// `axis` of `x`, counted from the start.
    pub fn axis(&self, x: ValueId, axis: i64) -> Result<usize> {
        resolve_axis(axis, self.rank(x)?)
    }

    /// The size of an axis, if it is known.
    pub fn size(&self, x: ValueId, axis: i64) -> Option<usize> {
        self.dims(x)?[self.axis(x, axis).ok()?].size()
    }

    /// The size of an axis that a lowering cannot do without.
    pub fn fixed_size(&self, x: ValueId, axis: i64) -> Result<usize> {
        self.axis(x, axis)?;
        let unknown = || error!(Unsupported, "the size of an operand's axis {axis} must be known when the model loads");
        self.size(x, axis).ok_or_else(unknown)
    }

    /// Describes `x` as the input of a subgraph.
    pub fn describe(&self, name: &str, x: ValueId) -> TensorInfo {
        let axis = |dim: Dim| dim.size().map_or(Axis::Dynamic(None), Axis::Fixed);
        TensorInfo::new(name, self.dtype(x), self.dims(x).map(|dims| dims.into_iter().map(axis).collect()))
    }

    /// The elements of `x`, if they are known.
    pub fn known(&self, x: ValueId) -> Option<Tensor> {
        self.graph.borrow().fact(x).known()
    }

    /// Whether the elements of `x` are known never to be negative, as those that come from shapes are.
    #[cfg(feature = "paddle")]
    pub fn holds_sizes(&self, x: ValueId) -> bool {
        match &self.graph.borrow().fact(x).contents {
            Contents::Dims(dims) => dims.iter().all(|dim| dim.is_size()),
            Contents::Constant(few) if few.len() <= SMALL => {
                few.to_i64s().is_ok_and(|all| all.iter().all(|&it| it >= 0))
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

    /// The one element of `x`, if it is a known integer or stands for a size.
    #[cfg(feature = "mnn")]
    pub fn tracked_scalar(&self, x: ValueId) -> Option<Dim> {
        match &self.graph.borrow().fact(x).contents {
            Contents::Dims(dims) if dims.len() == 1 => Some(dims[0]),
            _ => self.known_int(x).map(Dim::Fixed),
        }
    }

    /// The node whose first output is `x`, unless it has so many inputs or outputs that a copy would be slow.
    #[cfg(feature = "mnn")]
    pub fn producer(&self, x: ValueId) -> Option<crate::graph::Node> {
        let graph = self.graph.borrow();
        let index = graph.nodes().binary_search_by_key(&Some(x), |node| node.outputs.first().copied()).ok()?;
        Some(&graph.nodes()[index]).filter(|node| node.inputs.len().max(node.outputs.len()) <= SMALL).cloned()
    }

    /// Where f32 meets f64, as the literals of a lowering do, the f32 is widened.
    fn promoted(&self, op: &Op, inputs: &[Option<ValueId>]) -> Result<Vec<Option<ValueId>>> {
        let has_f64 = inputs.iter().flatten().any(|&input| self.dtype(input) == DType::F64);
        let promote = |(index, &input): (usize, &Option<ValueId>)| match (input, op) {
            (_, Op::If { .. }) => Ok(input),
            (Some(_), Op::Resize(_)) if index > 0 => Ok(input),
            (Some(x), _) if has_f64 && self.dtype(x) == DType::F32 => self.cast(x, DType::F64).map(Some),
            _ => Ok(input),
        };
        inputs.iter().enumerate().map(promote).collect()
    }

    /// The results of a node that is small and cheap. A failure is left for the node itself to report.
    fn compute(&self, op: &Op, inputs: &[Option<ValueId>]) -> Option<Vec<Tensor>> {
        let slides = matches!(op, Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Resize(_));
        if slides || matches!(op, Op::If { .. } | Op::Random { .. }) {
            return None;
        }
        let operand = |input: &Option<ValueId>| match input {
            Some(value) => self.known(*value).filter(|tensor| tensor.len() <= SMALL).map(Some),
            None => Some(None),
        };
        let tensors: Vec<_> = inputs.iter().map(operand).collect::<Option<_>>()?;
        let facts: Vec<_> = tensors.iter().map(|tensor| tensor.clone().map(Fact::of_constant)).collect();
        let outputs = infer(op, &facts.iter().map(Option::as_ref).collect::<Vec<_>>(), &mut Symbols::default()).ok()?;
        let is_small = |fact: &Fact| {
            let bytes = fact.sizes().and_then(|sizes| limits::check_tensor(DType::U8, &sizes).ok());
            bytes.is_some_and(|count| count <= SMALL as u64)
        };
        outputs.iter().all(is_small).then(|| (self.evaluate)(op, &tensors).ok())?
    }

    /// Checks `x` against the limits, and returns the least that it takes.
    fn checked_bytes(&self, x: ValueId) -> Result<u64> {
        let least: Vec<_> = self.dims(x).unwrap_or_default().iter().map(|dim| dim.size().unwrap_or(1)).collect();
        limits::check_tensor(self.dtype(x), &least)
    }

    /// A large constant may be converted or rearranged, but not made from next to nothing.
    fn check_growth(&self, inputs: &[Option<ValueId>], bytes: u64) -> Result<()> {
        let given = inputs.iter().flatten().map(|&input| self.checked_bytes(input)).sum::<Result<u64>>()?;
        ensure!(
            bytes / 8 <= given,
            Unsupported,
            "constants of {given} bytes would grow to {bytes}; the limit is {MAX_GENERATED_BYTES}"
        );
        Ok(())
    }
}
