//! The operands and attributes of one Paddle operation, for its lowering.
//!
//! Reads are tracked. An operand or attribute that the lowering did not read fails the load, so none is ignored by
//! mistake.

use std::cell::Cell;
use std::ops::Deref;

use super::ignored_attributes::is_ignored;
use super::program::{Attribute, Block, Operation, Var};
use super::scope::{PaddleScope, TensorLists};
use super::signature::OperatorSignature;
use super::types::PaddleType;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// Attributes are looked up by linear search, so their number is limited.
const MAX_ATTRIBUTES: usize = 256;

/// Lowers a block with the given arguments, and returns its results.
pub type LowerBlock = fn(&PaddleScope, &Block, TensorLists) -> Result<TensorLists>;

struct TrackedOperand {
    tensors: Vec<ValueId>,
    was_read: Cell<bool>,
}

/// An operation that is being lowered. It dereferences to the graph builder, so `n.add(x, y)` adds a graph node.
pub struct PaddleNode<'a> {
    pub scope: &'a PaddleScope<'a>,
    /// Control-flow operators call this to recurse into their blocks.
    pub lower_block: LowerBlock,
    operation: &'a Operation,
    signature: OperatorSignature,
    inputs: Vec<TrackedOperand>,
    attributes_read: Vec<Cell<bool>>,
}

impl<'a> Deref for PaddleNode<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Self::Target {
        self.scope.builder
    }
}

impl<'a> PaddleNode<'a> {
    pub fn new(
        scope: &'a PaddleScope<'a>,
        operation: &'a Operation,
        signature: OperatorSignature,
        lower_block: LowerBlock,
    ) -> Result<Self> {
        let count = operation.attributes.len();
        ensure!(count <= MAX_ATTRIBUTES, Unsupported, "it has more attributes than the limit of {MAX_ATTRIBUTES}");
        scope.work.add_operands(operation.inputs.len())?;
        let mut inputs = Vec::new();
        for vars in &operation.inputs {
            let mut tensors = Vec::new();
            for &var in vars {
                let mut values = scope.values(var);
                scope.work.add_operands(1 + values.len())?;
                tensors.append(&mut values);
            }
            inputs.push(TrackedOperand { tensors, was_read: Cell::new(false) });
        }
        let attributes_read = vec![Cell::new(false); count];
        Ok(Self { scope, lower_block, operation, signature, inputs, attributes_read })
    }

    /// Fails if an attribute or an operand has not been read.
    pub fn check_all_read(&self) -> Result<()> {
        self.check_attributes_read()?;
        match self.inputs.iter().position(|operand| !operand.tensors.is_empty() && !operand.was_read.get()) {
            Some(index) => {
                let name = self.scope.program.name(self.operation.inputs[index][0]);
                bail!(Unsupported, "the input \"{name}\" is not supported")
            }
            None => Ok(()),
        }
    }

    /// The operator's name in the file.
    pub fn kind(&self) -> &str {
        &self.operation.kind
    }

    pub fn blocks(&self) -> &'a [Block] {
        &self.operation.blocks
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The tensors of an operand that have been computed, without an error for the others. This suits an operand that
    /// is only passed on, or that serves training.
    pub fn computed(&self, index: usize) -> Vec<ValueId> {
        let Some(operand) = self.inputs.get(index) else { return Vec::new() };
        operand.was_read.set(true);
        operand.tensors.clone()
    }

    /// The tensors of an operand, or none if it is absent. An operand that is given as an attribute becomes a vector.
    pub fn tensors(&self, index: usize) -> Result<Vec<ValueId>> {
        for &var in self.operation.inputs.get(index).into_iter().flatten() {
            ensure!(var != Var::NOTHING, InvalidModel, "it reads a variable that nothing has assigned");
            let name = self.scope.program.name(var);
            ensure!(!self.scope.values(var).is_empty(), Unsupported, "it reads \"{name}\", which is not computed here");
        }
        let names = self.operand_names(index);
        let values = self.computed(index);
        Ok(match self.attribute(names).filter(|_| values.is_empty()) {
            None => values,
            Some(Attribute::Ints(values)) => vec![self.literal(values.clone())],
            Some(_) => vec![self.constant(Tensor::vector(self.floats(names)?))],
        })
    }

    /// Returns true if an operand is given as tensors, and not as an attribute.
    pub fn is_tensor_operand(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(|operand| !operand.tensors.is_empty())
    }

    /// The tensors of an operand, of which there is at least one.
    pub fn some_tensors(&self, index: usize) -> Result<Vec<ValueId>> {
        self.required(index, Some(self.tensors(index)?).filter(|values| !values.is_empty()))
    }

    pub fn optional(&self, index: usize) -> Result<Option<ValueId>> {
        let mut values = self.tensors(index)?;
        ensure!(values.len() < 2, InvalidModel, "{} is a list, not one tensor", self.operand_name(index));
        Ok(values.pop())
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.required(index, self.optional(index)?)
    }

    /// The first `N` operands.
    pub fn inputs<const N: usize>(&self) -> Result<[ValueId; N]> {
        let mut values = [ValueId(0); N];
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.input(index)?;
        }
        Ok(values)
    }

    /// An operand of one element, at rank 0 and as `dtype`.
    pub fn number(&self, index: usize, dtype: DType) -> Result<ValueId> {
        self.cast(self.as_scalar(self.input(index)?)?, dtype)
    }

    /// The integers of an operand as one `I64` vector, which is empty if it is absent.
    pub fn int_vector(&self, index: usize) -> Result<ValueId> {
        let flat = |part| self.cast(self.as_vector(part)?, DType::I64);
        let parts = self.tensors(index)?.into_iter().map(flat).collect_small::<Result<Vec<_>>>()?;
        if parts.is_empty() { Ok(self.literal([])) } else { self.concat(0, &parts) }
    }

    /// Like [`Self::int_vector`], for integers that must be known at load time because they decide a rank or a kernel
    /// size.
    pub fn required_ints(&self, index: usize) -> Result<Vec<i64>> {
        let unknown = || error!(Unsupported, "{} must be known when the model loads", self.operand_name(index));
        let list = self.known_ints(self.int_vector(index)?).ok_or_else(unknown)?;
        self.scope.work.add_operands(list.len())?;
        Ok(list)
    }

    /// Like [`Self::required_ints`] for a single integer, or `default` if the operand is absent.
    pub fn required_int(&self, index: usize, default: i64) -> Result<i64> {
        match self.required_ints(index)?[..] {
            [] => Ok(default),
            [value] => Ok(value),
            _ => bail!(InvalidModel, "{} must be one number", self.operand_name(index)),
        }
    }

    fn required<T>(&self, index: usize, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| error!(InvalidModel, "{} is missing", self.operand_name(index)))
    }

    fn operand_names(&self, index: usize) -> &'static str {
        self.signature.operands().nth(index).unwrap_or_default()
    }

    fn operand_name(&self, index: usize) -> String {
        format!("operand {index} ({})", self.operand_names(index).rsplit('|').next().unwrap_or_default())
    }
}

/// Attributes. Where Paddle has renamed an attribute, `names` lists all its names, separated by `|`.
impl<'a> PaddleNode<'a> {
    /// Paddle writes every attribute that its version knows, so an unread attribute passes if it is switched off.
    fn check_attributes_read(&self) -> Result<()> {
        for ((name, value), was_read) in self.operation.attributes.iter().zip(&self.attributes_read) {
            ensure!(
                was_read.get() || value.is_off() || is_ignored(name),
                Unsupported,
                "the attribute \"{name}\" is not supported"
            );
        }
        Ok(())
    }

    /// The first of `names` that is not an empty list.
    pub fn attribute(&self, names: &str) -> Option<&'a Attribute> {
        let mut found: Option<&Attribute> = None;
        for wanted in names.split('|') {
            for ((name, value), was_read) in self.operation.attributes.iter().zip(&self.attributes_read) {
                if name == wanted {
                    was_read.set(true);
                    found = found.filter(|&found| *found != Attribute::Ints(Vec::new())).or(Some(value));
                }
            }
        }
        found
    }

    /// Marks attributes as read that cannot change the result. Each caller's comment says why.
    pub fn ignore_attributes(&self, names: &str) {
        self.attribute(names);
    }

    /// A list of integers, which is empty if the attribute is absent.
    pub fn ints(&self, names: &str) -> Result<Vec<i64>> {
        match self.attribute(names) {
            None => Ok(Vec::new()),
            Some(Attribute::Ints(values)) => Ok(values.clone()),
            Some(_) => Err(wrong(names, "integers")),
        }
    }

    pub fn floats(&self, names: &str) -> Result<Vec<f32>> {
        match self.attribute(names) {
            None => Ok(Vec::new()),
            Some(Attribute::Ints(values)) => Ok(values.iter().map(|&value| value as f32).collect_small()),
            Some(Attribute::Floats(values)) => Ok(values.iter().map(|&value| value as f32).collect_small()),
            Some(_) => Err(wrong(names, "numbers")),
        }
    }

    pub fn int_or(&self, names: &str, default: i64) -> Result<i64> {
        one(names, &self.ints(names)?, default)
    }

    pub fn float_or(&self, names: &str, default: f32) -> Result<f32> {
        one(names, &self.floats(names)?, default)
    }

    pub fn flag(&self, names: &str, default: bool) -> Result<bool> {
        Ok(self.int_or(names, default.into())? != 0)
    }

    /// An integer from 1 to `i32::MAX`, so that multiplying two cannot overflow.
    pub fn positive(&self, names: &str, default: i64) -> Result<i64> {
        let value = Some(self.int_or(names, default)?).filter(|value| (1..=i32::MAX.into()).contains(value));
        value.ok_or_else(|| wrong(names, "a positive count"))
    }

    /// A string, which is empty if the attribute is absent.
    pub fn text(&self, names: &str) -> Result<&'a str> {
        match self.attribute(names) {
            None => Ok(""),
            Some(Attribute::Text(text)) => Ok(text),
            Some(_) => Err(wrong(names, "text")),
        }
    }

    /// Maps a string attribute to one of `choices`. The first choice is the default.
    pub fn choice<T: Clone>(&self, names: &str, choices: &[(&str, T)]) -> Result<T> {
        let index = self.choice_index(names, &|index| Some(choices.get(index)?.0))?;
        Ok(choices[index].1.clone())
    }

    /// The part of [`Self::choice`] that need not be compiled for each type.
    fn choice_index<'c>(&self, names: &str, choice: &dyn Fn(usize) -> Option<&'c str>) -> Result<usize> {
        let given = self.text(names)?;
        let index = (0..).map_while(choice).position(|choice| given.is_empty() || given.eq_ignore_ascii_case(choice));
        let name = names.split('|').next().unwrap_or_default();
        index.ok_or_else(|| error!(Unsupported, "{name} \"{given}\" is not supported"))
    }

    /// The graph type for the element type that the attribute names, if it names one.
    pub fn element_type(&self, names: &str) -> Result<Option<DType>> {
        let element = match self.attribute(names) {
            Some(Attribute::Text(name)) => (!name.starts_with("Undefined")).then(|| PaddleType::named(name)),
            _ => Some(PaddleType(self.int_or(names, -1)?)).filter(|element| element.0 >= 0),
        };
        element.map(PaddleType::compute_dtype).transpose()
    }

    /// Returns true if the node's layout attribute puts the channels last.
    pub fn is_channels_last(&self) -> Result<bool> {
        let layout = self.text("data_format|data_layout")?;
        let is_last = ["NHWC", "NDHWC", "NLC", "NWC"].contains(&layout);
        let is_first = ["", "NC", "NCL", "NCW", "NCHW", "NCDHW", "AnyLayout"].contains(&layout);
        ensure!(is_first || is_last, Unsupported, "the layout \"{layout}\" is not supported");
        Ok(is_last)
    }
}

fn one<T: Copy>(names: &str, values: &[T], default: T) -> Result<T> {
    match *values {
        [] => Ok(default),
        [value] => Ok(value),
        _ => Err(wrong(names, "one number")),
    }
}

fn wrong(names: &str, wanted: &str) -> Error {
    error!(InvalidModel, "the attribute \"{}\" must be {wanted}", names.split('|').next().unwrap_or_default())
}
