//! Parses the structure of an MNN model: its main graph and subgraphs. Parameters and weights are read on demand.

use std::collections::{HashMap, HashSet};

use super::flatbuffer::{FlatBuffer, FlatTable};
use super::layout::MnnLayout;
use super::op_types;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, ensure, error};
use crate::format::limits;

pub struct MnnNet<'a> {
    pub main: MnnGraph<'a>,
    subgraphs: Vec<MnnGraph<'a>>,
    subgraph_by_name: HashMap<String, usize>,
    pub is_from_onnx: bool,
}

/// The main graph or a subgraph. A tensor is identified by its index in `tensors`.
pub struct MnnGraph<'a> {
    /// The operators, in topological order.
    pub operators: Vec<MnnOperator<'a>>,
    /// The name of each tensor.
    pub tensors: Vec<String>,
    /// The arguments of a subgraph. The main graph has `Input` operators instead.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

pub struct MnnOperator<'a> {
    pub name: String,
    pub code: i64,
    /// The name of the operator's type, or the empty string if `code` is unknown.
    pub kind: &'static str,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub params: FlatTable<'a>,
    /// The FlatBuffers union tag of `params`. A few operators accept several kinds of parameter table.
    pub params_code: u8,
    /// The layout of a result that has no operand to take it from.
    pub layout: MnnLayout,
    /// Set if the operator names a file of its own for its weights.
    pub has_own_file: bool,
}

impl<'a> MnnNet<'a> {
    pub fn parse(buffer: &'a FlatBuffer) -> Result<Self> {
        let root = buffer.root()?;
        // The string `bizCode` comes last in a file, so reading it detects truncation.
        root.string(0)?;
        let mut main = MnnGraph::parse(&root, 3, root.strings(7)?)?;
        ensure!(!main.operators.is_empty(), InvalidModel, "the model has no operators");
        let declared = root.strings(4)?;
        main.outputs = if declared.is_empty() { main.unconsumed() } else { main.find(&declared)? };

        let mut subgraphs = Vec::new();
        let mut subgraph_by_name = HashMap::new();
        for table in root.tables(10, Ok)? {
            let mut body = MnnGraph::parse(&table, 4, table.strings(3)?)?;
            body.inputs = tensor_list(&table, 1, body.tensors.len())?;
            body.outputs = tensor_list(&table, 2, body.tensors.len())?;
            buffer.spend(size_of::<MnnGraph>() as u64)?;
            subgraph_by_name.insert(table.string(0)?, subgraphs.len());
            subgraphs.push(body);
        }
        let is_from_onnx = root.byte(6, 0)? == 3;
        Ok(Self { main, subgraphs, subgraph_by_name, is_from_onnx })
    }

    pub fn subgraph(&self, name: &str) -> Result<&MnnGraph<'a>> {
        let index =
            self.subgraph_by_name.get(name).ok_or_else(|| error!(InvalidModel, "there is no subgraph \"{name}\""))?;
        Ok(&self.subgraphs[*index])
    }
}

impl<'a> MnnGraph<'a> {
    fn parse(table: &FlatTable<'a>, slot: u16, tensors: Vec<String>) -> Result<Self> {
        limits::check_nodes((table.span(slot, 4)?.bytes / 4) as usize)?;
        let mut operators = table.tables(slot, |operator| MnnOperator::parse(&operator, tensors.len()))?;
        // Inputs and constants may be listed after the operators that read them, so they are moved to the front.
        let mut readers: Vec<_> = operators.extract_if(.., |operator| !operator.inputs.is_empty()).collect_small();
        operators.append(&mut readers);
        Ok(Self { operators, tensors, inputs: Vec::new(), outputs: Vec::new() })
    }

    /// The tensors that operators produce, the last first. Each is listed once, because its name may be long.
    pub fn results(&self) -> Vec<usize> {
        let mut seen = HashSet::new();
        let mut results = Vec::new();
        for operator in self.operators.iter().rev() {
            for &tensor in &operator.outputs {
                if seen.insert(tensor) {
                    results.push(tensor);
                }
            }
        }
        results
    }

    pub fn find(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut index = HashMap::new();
        for tensor in self.results() {
            index.entry(self.tensors[tensor].as_str()).or_insert(tensor);
        }
        let mut seen = HashSet::new();
        let find = |name| index.get(name).copied().ok_or_else(|| error!(InvalidModel, "nothing gives \"{name}\""));
        names.iter().map(String::as_str).filter(|&name| seen.insert(name)).map(find).collect_small()
    }

    /// The operators that the outputs depend on, in order. An operator may overwrite a tensor.
    pub fn needed(&self) -> Vec<&MnnOperator<'a>> {
        let mut wanted: HashSet<_> = self.outputs.iter().copied().collect_small();
        let mut needed = Vec::new();
        for operator in self.operators.iter().rev() {
            if operator.outputs.iter().filter(|&tensor| wanted.remove(tensor)).count() > 0 {
                wanted.extend(operator.inputs.iter().flatten());
                needed.push(operator);
            }
        }
        needed.reverse();
        needed
    }

    /// The tensors that no operator reads. These are the outputs of a file from an early converter, which names none.
    fn unconsumed(&self) -> Vec<usize> {
        let mut seen = HashSet::new();
        let mut unread = Vec::new();
        for operator in self.operators.iter().rev().filter(|operator| !operator.inputs.is_empty()) {
            unread.extend(operator.outputs.iter().rev().filter(|&&tensor| seen.insert(tensor)));
            seen.extend(operator.inputs.iter().flatten());
        }
        unread.reverse();
        unread
    }
}

impl<'a> MnnOperator<'a> {
    fn parse(table: &FlatTable<'a>, tensors: usize) -> Result<Self> {
        let code = table.int(5, 0)?;
        let input = |index| (index >= 0).then(|| tensor(index, tensors)).transpose();
        Ok(Self {
            name: table.string(3)?,
            code,
            kind: op_types::name(code).unwrap_or_default(),
            inputs: table.ints(0)?.into_iter().map(input).collect_small::<Result<_>>()?,
            outputs: tensor_list(table, 4, tensors)?,
            params: table.table(2)?,
            params_code: table.byte(1, 0)?,
            layout: MnnLayout::read(table, 6, MnnLayout::Nhwc)?,
            has_own_file: table.span(7, 1)?.bytes > 0,
        })
    }

    /// Prefixes `error` with this operator's name and type.
    pub fn add_context(&self, error: Error) -> Error {
        let place = format!("operator \"{}\" ({})", self.name, self.kind);
        error.context(place)
    }
}

fn tensor_list(table: &FlatTable, slot: u16, tensors: usize) -> Result<Vec<usize>> {
    table.ints(slot)?.into_iter().map(|index| tensor(index, tensors)).collect_small()
}

fn tensor(index: i64, count: usize) -> Result<usize> {
    let found = usize::try_from(index).ok().filter(|&index| index < count);
    found.ok_or_else(|| error!(InvalidModel, "tensor {index} is used, but the graph has {count}"))
}
