//! The form into which both of Paddle's formats are parsed. It is SSA: each variable is assigned once, before its uses.
//! Operands are in the order of their operator's signature.

use std::collections::HashSet;
use std::rc::Rc;

use super::types::PaddleTensorType;
use crate::collections::{self, CollectSmall};
use crate::error::Result;
use crate::format::limits::{self, MAX_RANK};

/// An SSA variable. Its value is a list of tensors, usually of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Var(usize);

impl Var {
    /// The variable of a name that nothing has assigned.
    pub const NOTHING: Self = Self(usize::MAX);
}

/// The file format that a program came from.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ProgramFormat {
    #[default]
    Json,
    Pdmodel,
}

/// The index of a supported operator, for `ops::get`.
#[derive(Clone, Copy)]
pub struct OperatorId(pub usize);

struct VarInfo {
    name: Rc<str>,
    declared: Option<PaddleTensorType>,
}

#[derive(Default)]
pub struct PaddleProgram {
    pub format: ProgramFormat,
    variables: Vec<VarInfo>,
    pub inputs: Vec<NamedVar>,
    pub outputs: Vec<NamedVar>,
    /// The weights, in the order of the `.pdiparams`.
    pub weights: Vec<Var>,
    pub operations: Vec<Operation>,
}

/// An input or an output of the program.
pub struct NamedVar {
    pub name: String,
    pub var: Var,
}

/// Sorts feeds or fetches by their `col` attribute.
pub fn ports_by_column(mut ports: Vec<(i64, NamedVar)>) -> Vec<NamedVar> {
    collections::sort_by_key(&mut ports, |&(column, _)| column);
    ports.into_iter().map(|(_, port)| port).collect_small()
}

pub struct Operation {
    /// The operator's name in the file.
    pub kind: String,
    /// `None` if the operator is not supported.
    pub operator: Option<OperatorId>,
    /// Each operand is the concatenated tensor lists of its variables. An operand without variables is absent.
    pub inputs: Vec<Vec<Var>>,
    /// Each result goes whole to one variable, or tensor by tensor to several.
    pub outputs: Vec<Vec<Var>>,
    pub attributes: Vec<(String, Attribute)>,
    pub blocks: Vec<Block>,
}

/// A branch, or the body of a loop. A block may read the variables of the enclosing blocks.
#[derive(Default)]
pub struct Block {
    pub arguments: Vec<Var>,
    pub operations: Vec<Operation>,
    pub results: Vec<Var>,
}

/// An attribute's value. A single number is a list of one, and a boolean is 0 or 1.
#[derive(Debug, PartialEq)]
pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Text(String),
    /// A kind of value that no supported operator takes.
    Other,
}

impl Attribute {
    /// Returns true if the value is false, 0 or empty.
    pub fn is_off(&self) -> bool {
        match self {
            Self::Ints(values) => matches!(values[..], [] | [0]),
            Self::Floats(values) => matches!(values[..], [] | [0.0]),
            Self::Text(text) => text.is_empty(),
            Self::Other => false,
        }
    }
}

impl PaddleProgram {
    pub fn add_variable(&mut self, name: Rc<str>, declared: Option<&PaddleTensorType>) -> Result<Var> {
        declared.map_or(Ok(()), |declared| limits::check_rank(declared.sizes.len()))?;
        limits::check_structure(self.variables.len() * (size_of::<VarInfo>() + 8 * MAX_RANK))?;
        self.variables.push(VarInfo { name, declared: declared.cloned() });
        Ok(Var(self.variables.len() - 1))
    }

    pub fn name(&self, var: Var) -> &str {
        self.variables.get(var.0).map_or("", |info| &info.name)
    }

    pub fn declared(&self, var: Var) -> Option<&PaddleTensorType> {
        self.variables.get(var.0)?.declared.as_ref()
    }
}

impl Operation {
    /// PaddleSlim either inserts quantisation operators, or marks the operators whose weights it has quantised.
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
        let mut reads = Vec::new();
        for operation in &self.operations {
            reads.append(&mut operation.inputs.concat());
            for block in &operation.blocks {
                reads.append(&mut block.reads());
            }
        }
        reads.extend_from_slice(&self.results);
        reads
    }
}

/// Drops the operations that no `needed` variable depends on, and adds to `needed` what the others read.
pub fn prune(operations: &mut Vec<Operation>, needed: &mut HashSet<Var>) {
    let mut kept = Vec::new();
    while let Some(mut operation) = operations.pop() {
        if operation.outputs.iter().flatten().any(|var| needed.contains(var)) {
            for block in &mut operation.blocks {
                for &var in &block.results {
                    needed.insert(var);
                }
                prune(&mut block.operations, needed);
            }
            for &var in operation.inputs.iter().flatten() {
                needed.insert(var);
            }
            kept.push(operation);
        }
    }
    kept.reverse();
    *operations = kept;
}
