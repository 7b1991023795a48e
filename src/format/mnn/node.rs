//! The inputs and parameters of one MNN operator, for its lowering.

use std::cell::Cell;
use std::ops::Deref;

use super::flatbuffer::FlatTable;
use super::layout::{LayoutValue, MnnLayout};
use super::net::{MnnGraph, MnnOperator};
use super::scope::MnnScope;
use super::weights::{StoredArray, StoredType};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::DType;

/// Lowers an operator as a function of one value.
pub type ValueFunction = fn(&MnnNode, ValueId) -> Result<ValueId>;

/// Lowers a subgraph with the given arguments, and returns its outputs.
pub type LowerGraph = fn(MnnScope, &MnnGraph, &[LayoutValue]) -> Result<Vec<LayoutValue>>;

/// An operator that is being lowered. It dereferences to the graph builder, so `n.add(x, y)` adds a graph node.
pub struct MnnNode<'a> {
    pub scope: MnnScope<'a>,
    pub operator: &'a MnnOperator<'a>,
    pub params: FlatTable<'a>,
    /// Control-flow operators call this to recurse into their subgraphs.
    pub lower_graph: LowerGraph,
    /// The name of the first output.
    pub output_name: &'a str,
    inputs: Vec<Option<LayoutValue>>,
    /// The number of inputs that the lowering has read.
    inputs_read: Cell<usize>,
    layout: Cell<MnnLayout>,
}

impl<'a> Deref for MnnNode<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        self.scope.builder
    }
}

impl<'a> MnnNode<'a> {
    pub fn new(
        scope: MnnScope<'a>,
        operator: &'a MnnOperator,
        inputs: Vec<Option<LayoutValue>>,
        output_name: &'a str,
        lower_graph: LowerGraph,
    ) -> Self {
        let first_input = inputs.first().copied().flatten();
        let layout = Cell::new(first_input.map_or(operator.layout, |first| first.layout));
        Self {
            scope,
            operator,
            params: operator.params,
            lower_graph,
            output_name,
            inputs,
            inputs_read: Cell::new(0),
            layout,
        }
    }

    /// Fails if the lowering left an input unread.
    pub fn check_all_read(&self) -> Result<()> {
        let inputs = self.inputs.len();
        ensure!(self.inputs_read.get() >= inputs, Unsupported, "its form with {inputs} inputs is not supported");
        Ok(())
    }

    /// The layout of the results. It is that of the first input, unless the lowering sets another.
    pub fn layout(&self) -> MnnLayout {
        self.layout.get()
    }

    pub fn set_layout(&self, layout: MnnLayout) {
        self.layout.set(layout);
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn input_with_layout(&self, index: usize) -> Result<LayoutValue> {
        self.inputs_read.set(self.inputs_read.get().max(index + 1));
        self.inputs.get(index).copied().flatten().ok_or_else(|| error!(InvalidModel, "it lacks input {index}"))
    }

    pub fn all_inputs_with_layouts(&self) -> Result<Vec<LayoutValue>> {
        (0..self.inputs.len().max(1)).map(|index| self.input_with_layout(index)).collect_small()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        Ok(self.input_with_layout(index)?.id)
    }

    pub fn optional(&self, index: usize) -> Option<ValueId> {
        self.input(index).ok()
    }

    /// Every input, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<ValueId>> {
        Ok(self.all_inputs_with_layouts()?.iter().map(|value| value.id).collect_small())
    }

    /// An integer input as an `I64` vector, the type that the builder uses for sizes.
    pub fn sizes(&self, index: usize) -> Result<ValueId> {
        self.cast(self.as_vector(self.input(index)?)?, DType::I64)
    }

    /// The axes in the parameter `slot`, or else those in the second input. `None` if neither has any.
    pub fn axes(&self, slot: u16) -> Result<Option<ValueId>> {
        let listed = self.params.ints(slot)?;
        let given = self.optional(1).filter(|&axes| self.known_size(axes, 0) != Some(0));
        if listed.is_empty() {
            given.map(|axes| self.as_vector(axes)).transpose()
        } else {
            Ok(Some(self.literal(listed)))
        }
    }

    /// An integer input that must be known at load time.
    pub fn required_ints(&self, index: usize) -> Result<Vec<i64>> {
        let unknown = || error!(Unsupported, "input {index} must be known when the model loads");
        self.known_ints(self.input(index)?).ok_or_else(unknown)
    }

    /// Like [`Self::required_ints`] for a single number, or `default` if the input is absent.
    pub fn required_int(&self, index: usize, default: i64) -> Result<i64> {
        if self.optional(index).is_none() {
            return Ok(default);
        }
        let [number] = self.required_ints(index)?[..] else { bail!(Unsupported, "input {index} must be one number") };
        Ok(number)
    }

    pub fn weight(&self, array: StoredArray, shape: &[usize]) -> Result<ValueId> {
        Ok(self.constant(self.scope.weights.tensor(array, shape)?))
    }

    /// A vector of floats among the parameters, unless it is empty. See [`StoredArray::or_external`].
    pub fn floats(&self, slot: u16, external: &[u64], part: usize) -> Result<Option<ValueId>> {
        let array = StoredArray::inline(&self.params, slot, StoredType::F32)?.or_external(external, part);
        (array.count() > 0).then(|| self.weight(array, &[array.count()])).transpose()
    }

    /// Applies `layer` to the first input in `NCHW`, and converts the result back to the input's layout.
    pub fn in_nchw(&self, layer: ValueFunction) -> Result<ValueId> {
        let input = self.input_with_layout(0)?;
        let id = layer(self, input.to_layout(MnnLayout::Nchw, self)?)?;
        LayoutValue { id, layout: MnnLayout::Nchw }.to_layout(input.layout, self)
    }

    /// Applies `layer` to `x` at rank 4, by appending axes of size 1 and removing them from the result.
    pub fn at_rank_4(&self, x: ValueId, layer: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let added = Vec::from_iter(self.rank(x).unwrap_or(4) as i64..4);
        if added.is_empty() {
            return layer(x);
        }
        let y = layer(self.unsqueeze(x, added.clone())?)?;
        self.squeeze(y, added)
    }
}

/// Checks that the parameter `what` is positive.
pub fn positive(number: i64, what: &str) -> Result<usize> {
    ensure!(number > 0, InvalidModel, "{what} is {number}");
    Ok(number as usize)
}
