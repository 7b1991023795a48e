//! A program as both of Paddle's formats are read: each variable is assigned once, before its uses, and operands are
//! in the order of their operator's signature.

use std::collections::HashSet;
use std::rc::Rc;

use super::signature::{Generation, Operator};
use super::types::Declared;
use crate::error::Result;
use crate::format::limits::{self, MAX_RANK};

/// Stands for a list of tensors, mostly of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Var(usize);

impl Var {
    /// Stands for no tensor.
    pub const NOTHING: Self = Self(usize::MAX);
}

#[derive(Default)]
pub struct Program {
    pub generation: Generation,
    variables: Vec<(Rc<str>, Option<Declared>)>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// In the order of the `.pdiparams`.
    pub weights: Vec<Var>,
    pub operations: Vec<Operation>,
}

pub struct Port {
    pub name: String,
    pub var: Var,
}

pub struct Operation {
    /// The operator's name in the file.
    pub kind: String,
    pub operator: Option<&'static Operator>,
    /// Each operand is the tensors of its variables, joined. One with no variable is absent.
    pub inputs: Vec<Vec<Var>>,
    /// Each result goes whole to one variable, or tensor by tensor to several.
    pub outputs: Vec<Vec<Var>>,
    pub attributes: Vec<(String, Attribute)>,
    pub blocks: Vec<Block>,
}

/// A branch, or the body of a loop. It may read the variables around it.
#[derive(Default)]
pub struct Block {
    pub arguments: Vec<Var>,
    pub operations: Vec<Operation>,
    pub results: Vec<Var>,
}

/// A lone number is a list of one, and a flag is 0 or 1.
#[derive(Debug, PartialEq)]
pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Text(String),
    /// Of a kind that no operator here takes.
    Other,
}

impl Attribute {
    /// Whether it is false, 0 or empty.
    pub fn is_off(&self) -> bool {
        match self {
            Self::Ints(values) => matches!(values[..], [] | [0]),
            Self::Floats(values) => matches!(values[..], [] | [0.0]),
            Self::Text(text) => text.is_empty(),
            Self::Other => false,
        }
    }
}

impl Program {
    pub fn add_variable(&mut self, name: Rc<str>, declared: Option<&Declared>) -> Result<Var> {
        declared.map_or(Ok(()), |declared| limits::check_rank(declared.sizes.len()))?;
        limits::check_structure(self.variables.len() * (size_of::<(Rc<str>, Declared)>() + 8 * MAX_RANK))?;
        self.variables.push((name, declared.cloned()));
        Ok(Var(self.variables.len() - 1))
    }

    pub fn name(&self, var: Var) -> &str {
        self.variables.get(var.0).map_or("", |(name, _)| name)
    }

    pub fn declared(&self, var: Var) -> Option<&Declared> {
        self.variables.get(var.0)?.1.as_ref()
    }
}

impl Operation {
    /// The slimming tools either insert operators, or mark the ones whose weights they have rounded.
    pub fn is_quantised(&self) -> bool {
        let is_mark = |(name, value): &(String, Attribute)| match (name.as_str(), value) {
            ("enable_int8" | "use_quantizer", value) => !value.is_off(),
            ("mkldnn_data_type" | "onednn_data_type", Attribute::Text(text)) => text == "int8",
            (name, _) => name.ends_with("_quant_scale"),
        };
        ["quant", "int8", "weight_only"].iter().any(|word| self.kind.contains(word))
            || self.attributes.iter().any(is_mark)
    }
}

impl Block {
    /// Every variable that is read here or in the blocks inside.
    pub fn reads(&self) -> Vec<Var> {
        let reads = |operation: &Operation| {
            operation.inputs.concat().into_iter().chain(Vec::from_iter(operation.blocks.iter().flat_map(Self::reads)))
        };
        self.operations.iter().flat_map(reads).chain(self.results.iter().copied()).collect()
    }
}

/// Drops the operations that no `needed` variable depends on, and adds to `needed` what the others read.
pub fn prune(operations: &mut Vec<Operation>, needed: &mut HashSet<Var>) {
    let mut kept = Vec::new();
    while let Some(mut operation) = operations.pop() {
        if operation.outputs.iter().flatten().any(|var| needed.contains(var)) {
            for block in &mut operation.blocks {
                needed.extend(&block.results);
                prune(&mut block.operations, needed);
            }
            needed.extend(operation.inputs.iter().flatten());
            kept.push(operation);
        }
    }
    kept.reverse();
    *operations = kept;
}
