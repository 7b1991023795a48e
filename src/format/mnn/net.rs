//! The structure of a model: its main graph and its subgraphs. Parameters and weights stay in the file until asked for.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::flat::{Buffer, Table};
use super::kinds;
use super::layout::Layout;
use crate::error::{Error, Result, ensure, error};
use crate::format::limits;

pub struct Net<'a> {
    pub main: Body<'a>,
    pub subgraphs: BTreeMap<String, Body<'a>>,
    /// It gives its tensors the scales with which to compute in 8 bits.
    pub has_scales: bool,
    pub is_from_onnx: bool,
}

/// A graph. Tensors go by their index in `tensors`.
pub struct Body<'a> {
    /// In an order in which they can run.
    pub operators: Vec<Operator<'a>>,
    pub tensors: Vec<String>,
    /// What a subgraph is handed.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

pub struct Operator<'a> {
    pub name: String,
    pub code: i64,
    /// Empty if `code` is unknown.
    pub kind: &'static str,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub params: Table<'a>,
    /// Which table `params` is, for the few operators that take one of several.
    pub params_code: u8,
    /// The layout of a result that has no operand to take it from.
    pub layout: Layout,
    /// It names a file of its own for its weights.
    pub has_own_file: bool,
}

impl<'a> Net<'a> {
    pub fn parse(buffer: &'a Buffer) -> Result<Self> {
        let root = buffer.root()?;
        // The owner's label is the last thing in a file, so a truncated one lacks it.
        root.string(0)?;
        let mut main = Body::parse(&root, 3, root.strings(7)?)?;
        ensure!(!main.operators.is_empty(), InvalidModel, "the model has no operators");
        let declared = root.strings(4)?;
        main.outputs = if declared.is_empty() { main.unconsumed() } else { main.find(&declared)? };

        let subgraphs = root.tables(10, |table| {
            let body = Body::parse(&table, 4, table.strings(3)?)?;
            let [inputs, outputs] = [1, 2].map(|slot| tensor_list(&table, slot, body.tensors.len()));
            Ok((table.string(0)?, Body { inputs: inputs?, outputs: outputs?, ..body }))
        })?;
        let has_scales = root.tables(1, |description| Ok(description.table(4)?.is_present()))?.contains(&true);
        Ok(Self { main, subgraphs: subgraphs.into_iter().collect(), has_scales, is_from_onnx: root.byte(6, 0)? == 3 })
    }

    pub fn subgraph(&self, name: &str) -> Result<&Body<'a>> {
        self.subgraphs.get(name).ok_or_else(|| error!(InvalidModel, "there is no subgraph \"{name}\""))
    }
}

impl<'a> Body<'a> {
    fn parse(table: &Table<'a>, slot: u16, tensors: Vec<String>) -> Result<Self> {
        limits::check_nodes((table.span(slot, 4)?.bytes / 4) as usize)?;
        let mut operators = table.tables(slot, |operator| Operator::parse(&operator, tensors.len()))?;
        // Inputs and constants may be listed after their readers.
        operators.sort_by_key(|operator| !operator.inputs.is_empty());
        Ok(Self { operators, tensors, inputs: Vec::new(), outputs: Vec::new() })
    }

    /// The tensors that some operator gives, last first. Each comes once, as its name may be long.
    pub fn results(&self) -> Vec<usize> {
        let mut seen = HashSet::new();
        let results = self.operators.iter().rev().flat_map(|operator| operator.outputs.iter().copied());
        results.filter(|&tensor| seen.insert(tensor)).collect()
    }

    pub fn find(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut index = HashMap::new();
        self.results().into_iter().for_each(|tensor| _ = index.entry(&self.tensors[tensor]).or_insert(tensor));
        let mut seen = HashSet::new();
        let find = |name| index.get(name).copied().ok_or_else(|| error!(InvalidModel, "nothing gives \"{name}\""));
        names.iter().filter(|&name| seen.insert(name)).map(find).collect()
    }

    /// The operators that the outputs depend on, in order. An operator may overwrite a tensor.
    pub fn needed(&self) -> Vec<&Operator<'a>> {
        let mut wanted: HashSet<_> = self.outputs.iter().copied().collect();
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

    /// Early converters name no outputs.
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

impl<'a> Operator<'a> {
    fn parse(table: &Table<'a>, tensors: usize) -> Result<Self> {
        let code = table.int(5, 0)?;
        let input = |index| (index >= 0).then(|| tensor(index, tensors)).transpose();
        Ok(Self {
            name: table.string(3)?,
            code,
            kind: kinds::name(code).unwrap_or_default(),
            inputs: table.ints(0)?.into_iter().map(input).collect::<Result<_>>()?,
            outputs: tensor_list(table, 4, tensors)?,
            params: table.table(2)?,
            params_code: table.byte(1, 0)?,
            layout: Layout::read(table, 6, Layout::Nhwc)?,
            has_own_file: table.span(7, 1)?.bytes > 0,
        })
    }

    /// Says that `error` arose in this operator.
    pub fn blame(&self, error: Error) -> Error {
        let place = format!("operator \"{}\" ({})", self.name, self.kind);
        error.context(place)
    }
}

fn tensor_list(table: &Table, slot: u16, tensors: usize) -> Result<Vec<usize>> {
    table.ints(slot)?.into_iter().map(|index| tensor(index, tensors)).collect()
}

fn tensor(index: i64, count: usize) -> Result<usize> {
    let found = usize::try_from(index).ok().filter(|&index| index < count);
    found.ok_or_else(|| error!(InvalidModel, "tensor {index} is used, but the graph has {count}"))
}
