//! Reads a `.pdmodel`. Its operators assign to named variables, and may do so again, so each assignment gets a new one.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;
use std::rc::Rc;

use super::program::{Attribute, Block, Operation, Port, Program, Var};
use super::signature::{self, Generation};
use super::types::{Declared, Element};
use super::{ops, proto};
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;

/// The first block comes first, and begins with its number and that of its parent.
pub fn claims(bytes: &[u8]) -> bool {
    let [0x0a, rest @ ..] = bytes else { return false };
    let mut block = rest;
    prost::decode_length_delimiter(&mut block).is_ok() && block.starts_with(&[0x08, 0x00, 0x10])
}

pub fn parse(bytes: &[u8]) -> Result<Program> {
    let mut blocks = proto::decode(bytes)?.blocks;
    ensure!(!blocks.is_empty(), InvalidModel, "the file is not a Paddle program");
    let mut reader = Reader::default();
    let mut weights = BTreeSet::new();
    for (index, block) in blocks.iter_mut().enumerate() {
        for variable in take(&mut block.variables) {
            let Some(tensor) = variable.kind.and_then(|kind| kind.dense?.tensor) else { continue };
            weights.extend((variable.persistable && index == 0).then(|| variable.name.clone()));
            let declared = Declared { element: Element(tensor.element), sizes: tensor.sizes };
            reader.declared.entry(variable.name).or_insert(declared);
        }
    }
    reader.program.generation = Generation::Pdmodel;
    reader.program.weights = weights.iter().map(|name| reader.assign(name)).collect::<Result<_>>()?;
    reader.blocks = blocks.into_iter().map(|block| Some(block.operations)).collect();
    reader.program.operations = reader.block(0, 0)?;

    let in_order = |mut ports: Vec<(i64, Port)>| {
        ports.sort_by_key(|&(column, _)| column);
        ports.into_iter().map(|(_, port)| port).collect()
    };
    reader.program.inputs = in_order(reader.feeds);
    reader.program.outputs = in_order(reader.fetches);
    Ok(reader.program)
}

#[derive(Default)]
struct Reader {
    program: Program,
    /// Each is taken as it is read, so none is read twice.
    blocks: Vec<Option<Vec<proto::Operation>>>,
    declared: HashMap<String, Declared>,
    current: HashMap<Rc<str>, Var>,
    /// Each assignment, and what the name meant before it.
    history: Vec<(Rc<str>, Var)>,
    feeds: Vec<(i64, Port)>,
    fetches: Vec<(i64, Port)>,
}

impl Reader {
    fn assign(&mut self, name: &str) -> Result<Var> {
        let name = Rc::<str>::from(name);
        let var = self.program.add_variable(name.clone(), self.declared.get(&*name))?;
        let before = self.current.insert(name.clone(), var);
        self.history.push((name, before.unwrap_or(Var::NOTHING)));
        Ok(var)
    }

    fn assign_all(&mut self, names: &[String]) -> Result<Vec<Var>> {
        names.iter().map(|name| self.assign(name)).collect()
    }

    fn look_up(&self, names: &[String]) -> Vec<Var> {
        names.iter().map(|name| self.current.get(name.as_str()).copied().unwrap_or(Var::NOTHING)).collect()
    }

    fn block(&mut self, index: i64, depth: usize) -> Result<Vec<Operation>> {
        limits::check_nesting(depth)?;
        let listed = usize::try_from(index).ok().and_then(|index| self.blocks.get_mut(index)?.take());
        let mut operations = Vec::new();
        for operation in listed.ok_or_else(|| error!(InvalidModel, "block {index} is missing, or is used twice"))? {
            match operation.kind.as_str() {
                "feed" | "fetch" if depth == 0 => self.port(operation)?,
                "conditional_block" | "while" => operations.push(self.control(operation, depth)?),
                _ => operations.push(self.operation(operation)?),
            }
        }
        Ok(operations)
    }

    fn port(&mut self, mut operation: proto::Operation) -> Result<()> {
        let is_feed = operation.kind == "feed";
        let names = if is_feed { slot(&mut operation.outputs, "Out") } else { slot(&mut operation.inputs, "X") };
        let [name] = &names[..] else { bail!(InvalidModel, "a {} must have one variable", operation.kind) };
        let column = operation.attributes.iter().find(|it| it.name == "col").and_then(|it| it.int.first().copied());
        let var = if is_feed { self.assign(name)? } else { self.look_up(&names)[0] };
        let ports = if is_feed { &mut self.feeds } else { &mut self.fetches };
        ports.push((column.unwrap_or(0), Port { name: name.clone(), var }));
        Ok(())
    }

    fn operation(&mut self, operation: proto::Operation) -> Result<Operation> {
        let proto::Operation { kind, mut inputs, mut outputs, attributes: listed } = operation;
        let mut attributes = Vec::new();
        for mut attribute in listed {
            let name = take(&mut attribute.name);
            let variables = [&attribute.variable[..], &attribute.variables].concat();
            match variables[..] {
                [] => attributes.push((name, convert(attribute))),
                _ => inputs.push(proto::Slot { name, variables }),
            }
        }
        let operator = ops::find(Generation::Pdmodel, &kind);
        let operands = operator.into_iter().flat_map(signature::operands);
        let mut operands: Vec<_> = operands.map(|names| self.look_up(&slot(&mut inputs, names))).collect();
        // These follow the known ones, where they are refused as unread.
        operands.extend(inputs.iter().filter(|it| !it.variables.is_empty()).map(|it| self.look_up(&it.variables)));
        let results: Vec<_> = match operator {
            Some(operator) => signature::results(operator).map(|names| slot(&mut outputs, names)).collect(),
            None => outputs.into_iter().map(|slot| slot.variables).collect(),
        };
        let outputs = results.iter().map(|names| self.assign_all(names)).collect::<Result<_>>()?;
        Ok(Operation { kind, operator, inputs: operands, outputs, attributes, blocks: Vec::new() })
    }

    /// A block assigns to the variables around it. Here it gives them as results, as the blocks of a `.json` do: the
    /// branch that is not taken passes on what they were, and a loop takes them as its arguments.
    fn control(&mut self, mut operation: proto::Operation, depth: usize) -> Result<Operation> {
        let is_loop = operation.kind == "while";
        let condition = slot(&mut operation.inputs, "Cond|Condition");
        let index = operation.attributes.iter().find_map(|attribute| attribute.block);
        let is_scalar = |it: &proto::Attribute| it.name == "is_scalar_condition" && it.flag == [1];
        ensure!(condition.len() == 1, InvalidModel, "a {} must have one condition", operation.kind);
        let is_plain = is_loop || operation.attributes.iter().any(is_scalar);
        let mut written = slot(&mut operation.outputs, "Out");
        written
            .extend(condition.iter().filter(|&name| is_loop && !written.contains(name)).cloned().collect::<Vec<_>>());

        let mut inputs = vec![self.look_up(&condition)];
        let before = self.look_up(&written);
        let start = self.history.len();
        let arguments = if is_loop { self.assign_all(&written)? } else { Vec::new() };
        let operations = self.block(index.unwrap_or(-1), depth + 1)?;
        let results = self.look_up(&[if is_loop { &condition[..] } else { &[] }, &written].concat());
        self.current.extend(self.history.drain(start..).rev());

        let mut blocks = vec![Block { arguments, operations, results }];
        match is_loop {
            true => inputs.extend(before.into_iter().map(|var| vec![var])),
            false => blocks.push(Block { results: before, ..Block::default() }),
        }
        let outputs = self.assign_all(&written)?.into_iter().map(|var| vec![var]).collect();
        let operator = ops::find(Generation::Pdmodel, &operation.kind).filter(|_| is_plain);
        Ok(Operation { kind: operation.kind, operator, inputs, outputs, attributes: Vec::new(), blocks })
    }
}

/// Empties the slots that have one of `names`, and gives the variables of the first name that had any.
fn slot(slots: &mut [proto::Slot], names: &str) -> Vec<String> {
    let mut taken = |name| slots.iter_mut().find(|slot| slot.name == name).map(|slot| take(&mut slot.variables));
    let found: Vec<_> = names.split('|').filter_map(&mut taken).collect();
    found.into_iter().find(|variables| !variables.is_empty()).unwrap_or_default()
}

fn convert(from: proto::Attribute) -> Attribute {
    if let Some(text) = from.text {
        return Attribute::Text(String::from_utf8_lossy(&text).into_owned());
    }
    let mut ints = [from.int, from.ints, from.flag, from.flags, from.long, from.longs].concat();
    let mut floats = [from.double, from.doubles].concat();
    floats.extend(from.float.into_iter().chain(from.floats).map(f64::from));
    for scalar in from.scalar.into_iter().chain(from.scalars) {
        match (scalar.int.or(scalar.flag.map(i64::from)), scalar.float) {
            (Some(int), _) => ints.push(int),
            (_, Some(float)) => floats.push(float),
            _ => return Attribute::Other,
        }
    }
    match (&ints[..], &floats[..]) {
        (_, []) => Attribute::Ints(ints),
        ([], _) => Attribute::Floats(floats),
        _ => Attribute::Other,
    }
}
