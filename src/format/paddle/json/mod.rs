//! Converts Paddle 3's `.json` program (PIR), whose values are numbered, to a [`PaddleProgram`].

mod syntax;

use std::collections::{BTreeSet, HashMap};

use syntax::{PirData, PirValue};

use super::ops;
use super::program::{Attribute, Block, NamedVar, Operation, PaddleProgram, ProgramFormat, Var, ports_by_column};
use super::types::{PaddleTensorType, PaddleType};
use crate::collections::{self, CollectSmall};
use crate::error::{Result, bail, error};
use crate::format::{file, limits};

pub fn matches_header(bytes: &[u8]) -> bool {
    file::leading_text(bytes).starts_with('{')
}

pub fn parse(bytes: &[u8]) -> Result<PaddleProgram> {
    let mut reader = PirReader::default();
    let mut blocks = blocks_of(syntax::parse(bytes)?);
    let Some(main) = blocks.pop().filter(|_| blocks.is_empty()) else {
        bail!(InvalidModel, "the program must have one main block");
    };
    let main = reader.block(main, 0)?;
    let PirReader { mut program, weights, weight_names, fetches, .. } = reader;
    program.outputs = ports_by_column(fetches);
    program.weights = weight_names.iter().map(|name| weights[name]).collect_small();
    program.operations = main.operations;
    Ok(program)
}

fn blocks_of(regions: Vec<syntax::PirRegion>) -> Vec<syntax::PirBlock> {
    let mut blocks = Vec::new();
    for mut region in regions {
        blocks.append(&mut region.blocks);
    }
    blocks
}

/// The current variable of a numbered value.
#[derive(Clone, Copy)]
struct Definition {
    var: Var,
    /// The nesting depth of the block that defined the value.
    depth: usize,
}

#[derive(Default)]
struct PirReader {
    program: PaddleProgram,
    current: HashMap<i64, Definition>,
    /// An undo log: each value that was overwritten in place, and the variable that it had before.
    overwritten: Vec<(i64, Var)>,
    weights: HashMap<String, Var>,
    /// The keys of `weights`, sorted as in the `.pdiparams`.
    weight_names: BTreeSet<String>,
    fetches: Vec<(i64, NamedVar)>,
    node_count: usize,
}

impl PirReader {
    fn define(&mut self, value: &PirValue, name: Option<&str>, depth: usize) -> Result<Var> {
        let name = name.map_or_else(|| format!("%{}", value.id).into(), Into::into);
        let var = self.program.add_variable(name, value.declared.as_ref().and_then(declared).as_ref())?;
        self.current.insert(value.id, Definition { var, depth });
        Ok(var)
    }

    fn look_up(&self, value: &PirValue) -> Result<Option<Var>> {
        match self.current.get(&value.id) {
            _ if value.id == 0 => Ok(None),
            Some(definition) => Ok(Some(definition.var)),
            None => bail!(InvalidModel, "%{} is not an input, a weight or the result of an earlier node", value.id),
        }
    }

    fn block(&mut self, listed: syntax::PirBlock, depth: usize) -> Result<Block> {
        limits::check_nesting(depth)?;
        let arguments =
            listed.args.iter().map(|value| self.define(value, None, depth)).collect_small::<Result<Vec<_>>>()?;
        let mut block = Block { arguments, ..Block::default() };
        for operation in listed.ops {
            self.node_count += 1;
            limits::check_nodes(self.node_count)?;
            match operation.kind.as_str() {
                "p" => self.weight(&operation)?,
                "1.data" | "1.feed" | "1.fetch" if depth == 0 => self.port(operation)?,
                "2.yield" => {
                    let result = |value| self.look_up(value).map(|var| var.unwrap_or(Var::NOTHING));
                    block.results = operation.inputs.iter().map(result).collect_small::<Result<_>>()?;
                }
                _ => block.operations.push(self.operation(operation, depth)?),
            }
        }
        Ok(block)
    }

    fn weight(&mut self, operation: &syntax::PirOperation) -> Result<()> {
        let ([_, _, _, PirData::Text(name), ..], [value]) = (&operation.attributes[..], &operation.outputs[..]) else {
            bail!(InvalidModel, "a weight must have a name and one value");
        };
        let var = match self.weights.get(name) {
            Some(&var) => var,
            None => self.define(value, Some(name), 0)?,
        };
        self.current.insert(value.id, Definition { var, depth: 0 });
        if !matches!(operation.traits[..], [PirData::Int(0), ..]) {
            self.weights.insert(name.clone(), var);
            self.weight_names.insert(name.clone());
        }
        Ok(())
    }

    fn port(&mut self, operation: syntax::PirOperation) -> Result<()> {
        let attributes = attributes(operation.attributes)?;
        let find = |wanted| attributes.iter().find(|(name, _)| name == wanted).map(|(_, value)| value);
        let Some(Attribute::Text(name)) = find("name") else { bail!(InvalidModel, "an input or output has no name") };
        match (&operation.inputs[..], &operation.outputs[..]) {
            ([], [value]) => {
                let var = self.define(value, Some(name), 0)?;
                self.program.inputs.push(NamedVar { name: name.clone(), var });
            }
            ([value], _) => {
                let column = if let Some(Attribute::Ints(column)) = find("col") { column.first() } else { None };
                let var = self.look_up(value)?.unwrap_or(Var::NOTHING);
                self.fetches.push((column.copied().unwrap_or(0), NamedVar { name: name.clone(), var }));
            }
            _ => bail!(InvalidModel, "\"{name}\" must have one value"),
        }
        Ok(())
    }

    fn operation(&mut self, listed: syntax::PirOperation, depth: usize) -> Result<Operation> {
        let mut kind = match listed.kind.split_once('.') {
            Some(("0", name)) => format!("builtin.{name}"),
            Some(("1", name)) => name.to_owned(),
            Some(("2", name)) => format!("cf.{name}"),
            Some(("3", name)) => format!("custom_op.{name}"),
            _ => listed.kind,
        };
        let without_suffix = kind.strip_suffix('_').unwrap_or(&kind);
        let mut operator =
            ops::find(ProgramFormat::Json, &kind).or_else(|| ops::find(ProgramFormat::Json, without_suffix));
        let mut inputs = Vec::new();
        for value in &listed.inputs {
            inputs.push(self.look_up(value)?.as_slice().to_vec());
        }

        let start = self.overwritten.len();
        let mut blocks = Vec::new();
        let mut changes = Vec::new();
        for block in blocks_of(listed.regions) {
            blocks.push(self.block(block, depth + 1)?);
            changes.push(self.undo_overwrites(start, depth));
        }
        let mut outputs = Vec::new();
        for value in &listed.outputs {
            outputs.push(vec![self.define(value, None, depth)?]);
        }

        // Each outer value that a branch overwrites becomes an extra result of all the branches.
        let mut changed = Vec::new();
        for changes in &changes {
            changed.extend(changes.keys().copied());
        }
        collections::sort(&mut changed);
        changed.dedup();
        self.node_count = self.node_count.saturating_add(changed.len().saturating_mul(blocks.len()));
        limits::check_nodes(self.node_count)?;
        if !changed.is_empty() && kind != "if" {
            kind = format!("{kind} (overwriting a value from outside it)");
            operator = None;
        }
        for id in changed {
            for (block, changes) in blocks.iter_mut().zip(&changes) {
                block.results.push(*changes.get(&id).unwrap_or(&self.current[&id].var));
            }
            let merged = self.program.add_variable(format!("%{id}").into(), None)?;
            outputs.push(vec![merged]);
            self.overwrite(id, merged);
        }
        // An operator whose name ends in `_` works in place.
        let target = listed.inputs.get(usize::from(kind == "assign_out_")).filter(|_| kind.ends_with('_'));
        if let (Some(target), Some(result)) = (target, outputs.first()) {
            self.overwrite(target.id, result[0]);
        }
        Ok(Operation { kind, operator, inputs, outputs, attributes: attributes(listed.attributes)?, blocks })
    }

    /// Makes `var` the current variable of value `id`.
    fn overwrite(&mut self, id: i64, var: Var) {
        if let Some(definition) = self.current.get_mut(&id) {
            self.overwritten.push((id, std::mem::replace(&mut definition.var, var)));
        }
    }

    /// Undoes the overwrites from `start` on. Returns the last variable of each overwritten value that was defined at
    /// `depth` or further out.
    fn undo_overwrites(&mut self, start: usize, depth: usize) -> HashMap<i64, Var> {
        let mut last = HashMap::new();
        for (id, before) in self.overwritten.drain(start..).rev() {
            if let Some(definition) = self.current.get_mut(&id).filter(|definition| definition.depth <= depth) {
                last.entry(id).or_insert(std::mem::replace(&mut definition.var, before));
            }
        }
        last
    }
}

/// Parses a dense tensor's type, which lists the element type and then the sizes.
fn declared(data: &PirData) -> Option<PaddleTensorType> {
    let PirData::List(parts) = data else { return None };
    let [PirData::Text(element), PirData::List(sizes), ..] = &parts[..] else { return None };
    Some(PaddleTensorType {
        element: PaddleType::named(element.strip_prefix("0.t_")?),
        sizes: sizes.iter().map(int).collect_small::<Option<_>>()?,
    })
}

fn attributes(listed: Vec<PirData>) -> Result<Vec<(String, Attribute)>> {
    let malformed = || error!(InvalidModel, "an attribute must have a name and a value");
    let attribute = |data| {
        let PirData::List(pair) = data else { return Err(malformed()) };
        let Ok([PirData::Text(name), value]) = <[_; 2]>::try_from(pair) else { return Err(malformed()) };
        let items = match value {
            PirData::Text(text) => return Ok((name, Attribute::Text(text))),
            PirData::List(items) => items,
            number => vec![number],
        };
        let float =
            |item: &PirData| if let PirData::Float(value) = *item { Some(value) } else { Some(int(item)? as f64) };
        let ints = items.iter().map(int).collect_small::<Option<_>>().map(Attribute::Ints);
        let numbers = ints.or_else(|| items.iter().map(float).collect_small::<Option<_>>().map(Attribute::Floats));
        Ok((name, numbers.unwrap_or(Attribute::Other)))
    };
    listed.into_iter().map(attribute).collect_small()
}

fn int(data: &PirData) -> Option<i64> {
    if let PirData::Int(value) = *data { Some(value) } else { None }
}
