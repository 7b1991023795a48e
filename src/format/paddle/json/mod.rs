//! Reads the `.json` program of Paddle 3, whose values are numbered.

mod syntax;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use syntax::{Data, Value};

use super::ops;
use super::program::{Attribute, Block, Operation, Port, Program, Var};
use super::signature::Generation;
use super::types::{Declared, Element};
use crate::error::{Result, bail, error};
use crate::format::{file, limits};

pub fn claims(bytes: &[u8]) -> bool {
    file::leading_text(bytes).starts_with('{')
}

pub fn parse(bytes: &[u8]) -> Result<Program> {
    let mut reader = Reader::default();
    let blocks = syntax::parse(bytes)?.into_iter().flat_map(|region| region.blocks);
    let Ok([main]) = <[_; 1]>::try_from(Vec::from_iter(blocks)) else {
        bail!(InvalidModel, "the program must have one main block");
    };
    let main = reader.block(main, 0)?;
    let Reader { mut program, weights, mut fetches, .. } = reader;
    fetches.sort_by_key(|&(column, _)| column);
    program.outputs = fetches.into_iter().map(|(_, port)| port).collect();
    program.weights = weights.into_values().collect();
    program.operations = main.operations;
    Ok(program)
}

#[derive(Default)]
struct Reader {
    program: Program,
    /// The variable of each number, and the depth of the block that made it.
    current: HashMap<i64, (Var, usize)>,
    /// Each number that was overwritten in place, and its variable until then.
    overwritten: Vec<(i64, Var)>,
    weights: BTreeMap<String, Var>,
    fetches: Vec<(i64, Port)>,
    count: usize,
}

impl Reader {
    fn define(&mut self, value: &Value, name: Option<&str>, depth: usize) -> Result<Var> {
        let name = name.map_or_else(|| format!("%{}", value.id).into(), Into::into);
        let var = self.program.add_variable(name, value.declared.as_ref().and_then(declared).as_ref())?;
        self.current.insert(value.id, (var, depth));
        Ok(var)
    }

    fn look_up(&self, value: &Value) -> Result<Option<Var>> {
        match self.current.get(&value.id) {
            _ if value.id == 0 => Ok(None),
            Some(&(var, _)) => Ok(Some(var)),
            None => bail!(InvalidModel, "%{} is not an input, a weight or the result of an earlier node", value.id),
        }
    }

    fn block(&mut self, listed: syntax::Block, depth: usize) -> Result<Block> {
        limits::check_nesting(depth)?;
        let arguments = listed.args.iter().map(|value| self.define(value, None, depth)).collect::<Result<_>>()?;
        let mut block = Block { arguments, ..Block::default() };
        for operation in listed.ops {
            self.count += 1;
            limits::check_nodes(self.count)?;
            match operation.kind.as_str() {
                "p" => self.weight(&operation)?,
                "1.data" | "1.feed" | "1.fetch" if depth == 0 => self.port(operation)?,
                "2.yield" => {
                    let results = operation.inputs.iter().map(|value| Ok(self.look_up(value)?.unwrap_or(Var::NOTHING)));
                    block.results = results.collect::<Result<_>>()?;
                }
                _ => block.operations.push(self.operation(operation, depth)?),
            }
        }
        Ok(block)
    }

    fn weight(&mut self, operation: &syntax::Operation) -> Result<()> {
        let ([_, _, _, Data::Text(name), ..], [value]) = (&operation.attributes[..], &operation.outputs[..]) else {
            bail!(InvalidModel, "a weight must have a name and one value");
        };
        let var = match self.weights.get(name) {
            Some(&var) => var,
            None => self.define(value, Some(name), 0)?,
        };
        self.current.insert(value.id, (var, 0));
        if !matches!(operation.traits[..], [Data::Int(0), ..]) {
            self.weights.insert(name.clone(), var);
        }
        Ok(())
    }

    fn port(&mut self, operation: syntax::Operation) -> Result<()> {
        let attributes = attributes(operation.attributes)?;
        let find = |wanted| attributes.iter().find(|(name, _)| name == wanted).map(|(_, value)| value);
        let Some(Attribute::Text(name)) = find("name") else { bail!(InvalidModel, "an input or output has no name") };
        match (&operation.inputs[..], &operation.outputs[..]) {
            ([], [value]) => {
                let var = self.define(value, Some(name), 0)?;
                self.program.inputs.push(Port { name: name.clone(), var });
            }
            ([value], _) => {
                let column = if let Some(Attribute::Ints(column)) = find("col") { column.first() } else { None };
                let var = self.look_up(value)?.unwrap_or(Var::NOTHING);
                self.fetches.push((column.copied().unwrap_or(0), Port { name: name.clone(), var }));
            }
            _ => bail!(InvalidModel, "\"{name}\" must have one value"),
        }
        Ok(())
    }

    fn operation(&mut self, listed: syntax::Operation, depth: usize) -> Result<Operation> {
        let mut kind = match listed.kind.split_once('.') {
            Some(("0", name)) => format!("builtin.{name}"),
            Some(("1", name)) => name.to_owned(),
            Some(("2", name)) => format!("cf.{name}"),
            Some(("3", name)) => format!("custom_op.{name}"),
            _ => listed.kind,
        };
        let mut operator = ops::find(Generation::Json, kind.strip_suffix('_').unwrap_or(&kind));
        operator = ops::find(Generation::Json, &kind).or(operator);
        let inputs = listed.inputs.iter().map(|value| Ok(Vec::from_iter(self.look_up(value)?)));
        let inputs = inputs.collect::<Result<_>>()?;

        let start = self.overwritten.len();
        let mut blocks = Vec::new();
        let mut changes = Vec::new();
        for block in listed.regions.into_iter().flat_map(|region| region.blocks) {
            blocks.push(self.block(block, depth + 1)?);
            changes.push(self.undo_overwrites(start, depth));
        }
        let outputs = listed.outputs.iter().map(|value| Ok(vec![self.define(value, None, depth)?]));
        let mut outputs: Vec<_> = outputs.collect::<Result<_>>()?;

        // What a branch overwrites around it becomes one more of its results.
        let changed = BTreeSet::from_iter(changes.iter().flat_map(BTreeMap::keys));
        self.count = self.count.saturating_add(changed.len().saturating_mul(blocks.len()));
        limits::check_nodes(self.count)?;
        if !changed.is_empty() && kind != "if" {
            kind = format!("{kind} (overwriting a value from outside it)");
            operator = None;
        }
        for id in changed {
            for (block, changes) in blocks.iter_mut().zip(&changes) {
                block.results.push(*changes.get(id).unwrap_or(&self.current[id].0));
            }
            let merged = self.program.add_variable(format!("%{id}").into(), None)?;
            outputs.push(vec![merged]);
            self.overwrite(*id, merged);
        }
        // A name that ends in `_` works in place.
        let target = listed.inputs.get(usize::from(kind == "assign_out_")).filter(|_| kind.ends_with('_'));
        if let (Some(target), Some(result)) = (target, outputs.first()) {
            self.overwrite(target.id, result[0]);
        }
        Ok(Operation { kind, operator, inputs, outputs, attributes: attributes(listed.attributes)?, blocks })
    }

    /// From now on, value `id` is `var`.
    fn overwrite(&mut self, id: i64, var: Var) {
        if let Some((current, _)) = self.current.get_mut(&id) {
            self.overwritten.push((id, std::mem::replace(current, var)));
        }
    }

    /// Takes back the overwrites from `start` on, and gives the last variable of each value from `depth` or above.
    fn undo_overwrites(&mut self, start: usize, depth: usize) -> BTreeMap<i64, Var> {
        let mut last = BTreeMap::new();
        for (id, before) in self.overwritten.drain(start..).rev() {
            if let Some((current, _)) = self.current.get_mut(&id).filter(|(_, made_at)| *made_at <= depth) {
                last.entry(id).or_insert(std::mem::replace(current, before));
            }
        }
        last
    }
}

/// The type of a dense tensor lists that of its elements, and then its sizes.
fn declared(data: &Data) -> Option<Declared> {
    let Data::List(parts) = data else { return None };
    let [Data::Text(element), Data::List(sizes), ..] = &parts[..] else { return None };
    Some(Declared {
        element: Element::named(element.strip_prefix("0.t_")?),
        sizes: sizes.iter().map(int).collect::<Option<_>>()?,
    })
}

fn attributes(listed: Vec<Data>) -> Result<Vec<(String, Attribute)>> {
    let malformed = || error!(InvalidModel, "an attribute must have a name and a value");
    let attribute = |data| {
        let Data::List(pair) = data else { return Err(malformed()) };
        let Ok([Data::Text(name), value]) = <[_; 2]>::try_from(pair) else { return Err(malformed()) };
        let items = match value {
            Data::Text(text) => return Ok((name, Attribute::Text(text))),
            Data::List(items) => items,
            number => vec![number],
        };
        let float = |item: &Data| if let Data::Float(value) = *item { Some(value) } else { Some(int(item)? as f64) };
        let ints = items.iter().map(int).collect::<Option<_>>().map(Attribute::Ints);
        let numbers = ints.or_else(|| items.iter().map(float).collect::<Option<_>>().map(Attribute::Floats));
        Ok((name, numbers.unwrap_or(Attribute::Other)))
    };
    listed.into_iter().map(attribute).collect()
}

fn int(data: &Data) -> Option<i64> {
    if let Data::Int(value) = *data { Some(value) } else { None }
}
