//! One operation as its lowering sees it. Every operand and attribute that is read is noted, and one that no lowering
//! read is refused, so that none can be ignored by oversight.

mod attributes;
mod layout;

use std::cell::Cell;
use std::ops::Deref;

use super::program::{Attribute, Block, Operation, Var};
use super::scope::Scope;
use super::signature::{self, Operator};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// Each is looked up among all the others.
const MAX_ATTRIBUTES: usize = 256;

/// Dereferences to the graph's builder.
pub struct Node<'a> {
    pub scope: &'a Scope<'a>,
    operation: &'a Operation,
    operator: &'static Operator,
    inputs: Vec<(Vec<ValueId>, Cell<bool>)>,
    /// Whether each attribute has been read.
    read: Vec<Cell<bool>>,
}

impl<'a> Deref for Node<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Self::Target {
        self.scope.builder
    }
}

impl<'a> Node<'a> {
    pub fn new(scope: &'a Scope<'a>, operation: &'a Operation, operator: &'static Operator) -> Result<Self> {
        let count = operation.attributes.len();
        ensure!(count <= MAX_ATTRIBUTES, Unsupported, "it has more attributes than the limit of {MAX_ATTRIBUTES}");
        let operand = |vars: &Vec<Var>| {
            let mut joined = Vec::new();
            for values in vars.iter().map(|&var| scope.values(var)) {
                scope.count(1 + values.len())?;
                joined.extend(values);
            }
            Ok((joined, Cell::new(false)))
        };
        scope.count(operation.inputs.len())?;
        let inputs = operation.inputs.iter().map(operand).collect::<Result<_>>()?;
        Ok(Self { scope, operation, operator, inputs, read: vec![Cell::new(false); operation.attributes.len()] })
    }

    /// Refuses whatever has not been read.
    pub fn check_all_read(&self) -> Result<()> {
        self.check_attributes_read()?;
        match self.inputs.iter().position(|(values, read)| !values.is_empty() && !read.get()) {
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

    /// Those tensors of an operand that have been computed: for one that is only passed on, or that serves training.
    pub fn computed(&self, index: usize) -> Vec<ValueId> {
        self.inputs.get(index).inspect(|(_, read)| read.set(true)).map(|(values, _)| values.clone()).unwrap_or_default()
    }

    /// The tensors of an operand, which are none if it is absent. One that is an attribute becomes a vector.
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
            Some(Attribute::Ints(values)) => vec![self.value(values.clone())],
            Some(_) => vec![self.constant(Tensor::vector(self.floats(names)?))],
        })
    }

    /// Whether an operand is given as tensors, and not as an attribute.
    pub fn is_wired(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(|(values, _)| !values.is_empty())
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
        (0..N).try_fold([ValueId(0); N], |mut values, index| {
            values[index] = self.input(index)?;
            Ok(values)
        })
    }

    /// An operand of one element, at rank 0 and as `dtype`.
    pub fn number(&self, index: usize, dtype: DType) -> Result<ValueId> {
        self.cast(self.scalar(self.input(index)?)?, dtype)
    }

    /// The integers of an operand as one `I64` vector, which is empty if it is absent.
    pub fn list(&self, index: usize) -> Result<ValueId> {
        let flat = |part| self.cast(self.vector(part)?, DType::I64);
        let parts = self.tensors(index)?.into_iter().map(flat).collect::<Result<Vec<_>>>()?;
        if parts.is_empty() { Ok(self.value([])) } else { self.concat(0, &parts) }
    }

    /// The same, for integers that decide a rank or a kernel.
    pub fn fixed_list(&self, index: usize) -> Result<Vec<i64>> {
        let unknown = || error!(Unsupported, "{} must be known when the model loads", self.operand_name(index));
        let list = self.known_ints(self.list(index)?).ok_or_else(unknown)?;
        self.scope.count(list.len()).map(|()| list)
    }

    /// One such integer.
    pub fn fixed_or(&self, index: usize, default: i64) -> Result<i64> {
        match self.fixed_list(index)?[..] {
            [] => Ok(default),
            [value] => Ok(value),
            _ => bail!(InvalidModel, "{} must be one number", self.operand_name(index)),
        }
    }

    fn required<T>(&self, index: usize, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| error!(InvalidModel, "{} is missing", self.operand_name(index)))
    }

    fn operand_names(&self, index: usize) -> &'static str {
        signature::operands(self.operator).nth(index).unwrap_or_default()
    }

    fn operand_name(&self, index: usize) -> String {
        format!("operand {index} ({})", self.operand_names(index).rsplit('|').next().unwrap_or_default())
    }
}
