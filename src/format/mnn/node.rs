//! One operator as its lowering sees it: its inputs and parameters, and every method of the builder.

use std::cell::Cell;
use std::ops::Deref;

use super::flat::Table;
use super::layout::{Layout, Value};
use super::net::Operator;
use super::ops::{self, Lowering};
use super::scope::Scope;
use super::weights::{Array, Encoding};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::DType;

pub struct Node<'a> {
    pub scope: Scope<'a>,
    pub operator: &'a Operator<'a>,
    pub params: Table<'a>,
    /// The name of its first output.
    pub output_name: &'a str,
    inputs: Vec<Option<Value>>,
    /// How many inputs the lowering has asked about.
    asked: Cell<usize>,
    layout: Cell<Layout>,
}

impl<'a> Deref for Node<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        self.scope.builder
    }
}

impl<'a> Node<'a> {
    pub fn new(scope: Scope<'a>, operator: &'a Operator, inputs: Vec<Option<Value>>, output_name: &'a str) -> Self {
        let layout = inputs.first().copied().flatten().map_or(operator.layout, |first| first.layout).into();
        Self { scope, operator, params: operator.params, output_name, inputs, asked: Cell::new(0), layout }
    }

    /// Gives a value for each output. An input that the lowering does not read fails the load.
    pub fn lower(&self) -> Result<Vec<Value>> {
        let Some(lowering) = ops::find(self.operator.kind) else { bail!(Unsupported, "it is not supported") };
        let placed = |ids: Vec<ValueId>| ids.into_iter().map(|id| Value { id, layout: self.layout() }).collect();
        let results: Vec<_> = match lowering {
            Lowering::Map(map) => placed(vec![self.beneath_views(self.input(0)?, &|x| self.respelt(map(self, x)?))?]),
            Lowering::Image(map) => placed(vec![self.on_image(|x| map(self, x))?]),
            Lowering::One(lower) => placed(vec![lower(self)?]),
            Lowering::Many(lower) => placed(lower(self)?),
            Lowering::Placed(lower) => lower(self)?,
        };
        let inputs = self.inputs.len();
        let outputs = self.operator.outputs.len();
        ensure!(self.asked.get() >= inputs, Unsupported, "its form with {inputs} inputs is not supported");
        ensure!(results.len() >= outputs, Unsupported, "its form with {outputs} outputs is not supported");
        Ok(results)
    }

    /// That of the results: the first input's, unless the lowering sets another.
    pub fn layout(&self) -> Layout {
        self.layout.get()
    }

    pub fn set_layout(&self, layout: Layout) {
        self.layout.set(layout);
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn placed(&self, index: usize) -> Result<Value> {
        self.asked.set(self.asked.get().max(index + 1));
        self.inputs.get(index).copied().flatten().ok_or_else(|| error!(InvalidModel, "it lacks input {index}"))
    }

    pub fn all_placed(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.placed(index)).collect()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        Ok(self.placed(index)?.id)
    }

    pub fn optional(&self, index: usize) -> Option<ValueId> {
        self.input(index).ok()
    }

    /// At least one.
    pub fn all_inputs(&self) -> Result<Vec<ValueId>> {
        Ok(self.all_placed()?.iter().map(|value| value.id).collect())
    }

    /// An input of integers as an `I64` vector, which is what the builder's sizes are.
    pub fn sizes(&self, index: usize) -> Result<ValueId> {
        self.cast(self.vector(self.input(index)?)?, DType::I64)
    }

    /// The axes in `slot`, or else those of the second input, unless there are none.
    pub fn axes(&self, slot: u16) -> Result<Option<ValueId>> {
        let listed = self.params.ints(slot)?;
        let given = self.optional(1).filter(|&axes| self.size(axes, 0) != Some(0));
        if listed.is_empty() { given.map(|axes| self.vector(axes)).transpose() } else { Ok(Some(self.value(listed))) }
    }

    /// An input of integers that the lowering cannot do without.
    pub fn fixed_ints(&self, index: usize) -> Result<Vec<i64>> {
        let unknown = || error!(Unsupported, "input {index} must be known when the model loads");
        self.known_ints(self.input(index)?).ok_or_else(unknown)
    }

    /// The same for a single number, or `default` if there is no such input.
    pub fn fixed_int(&self, index: usize, default: i64) -> Result<i64> {
        if self.optional(index).is_none() {
            return Ok(default);
        }
        let [number] = self.fixed_ints(index)?[..] else { bail!(Unsupported, "input {index} must be one number") };
        Ok(number)
    }

    pub fn weight(&self, array: Array, shape: &[usize]) -> Result<ValueId> {
        Ok(self.constant(self.scope.weights.tensor(array, shape)?))
    }

    /// A vector of floats among the parameters, unless it is empty. See [`Array::or_external`].
    pub fn floats(&self, slot: u16, external: &[u64], part: usize) -> Result<Option<ValueId>> {
        let array = Array::inline(&self.params, slot, Encoding::F32)?.or_external(external, part);
        (array.count() > 0).then(|| self.weight(array, &[array.count()])).transpose()
    }

    /// Applies `map` to the first input with its channels on axis 1.
    fn on_image(&self, map: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let input = self.placed(0)?;
        Value { id: map(input.to(Layout::Nchw, self)?)?, layout: Layout::Nchw }.to(input.layout, self)
    }

    /// Applies `map` to `x` with axes of size 1 added at the end, up to four.
    pub fn in_two_dimensions(&self, x: ValueId, map: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let added: Vec<_> = (self.rank(x).unwrap_or(4) as i64..4).collect();
        if added.is_empty() { map(x) } else { self.squeeze(map(self.unsqueeze(x, added.clone())?)?, added) }
    }
}

/// A parameter that counts something.
pub fn positive(number: i64, what: &str) -> Result<usize> {
    ensure!(number > 0, InvalidModel, "{what} is {number}");
    Ok(number as usize)
}
