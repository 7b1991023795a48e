//! Parses a `.pdmodel` into SSA form. Its operators may assign to a named variable many times, so each assignment gets
//! a new [`Var`].

use std::collections::{BTreeSet, HashMap};
use std::mem::take;
use std::rc::Rc;

use super::program::{Attribute, Block, NamedVar, Operation, PaddleProgram, ProgramFormat, Var, ports_by_column};
use super::types::{PaddleTensorType, PaddleType};
use super::{ops, proto};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;

/// Recognises a `.pdmodel` by its first block, which starts with the block's index and that of its parent.
pub fn matches_header(bytes: &[u8]) -> bool {
    let [0x0a, rest @ ..] = bytes else { return false };
    let mut block = rest;
    prost::decode_length_delimiter(&mut block).is_ok() && block.starts_with(&[0x08, 0x00, 0x10])
}

pub fn parse(bytes: &[u8]) -> Result<PaddleProgram> {
    let mut blocks = proto::decode(bytes)?.blocks;
    ensure!(!blocks.is_empty(), InvalidModel, "the file is not a Paddle program");
    let mut reader = PdmodelReader::default();
    let mut weights = BTreeSet::new();
    for (index, block) in blocks.iter_mut().enumerate() {
        for variable in take(&mut block.variables) {
            let Some(tensor) = variable.kind.and_then(|kind| kind.dense?.tensor) else { continue };
            if variable.persistable && index == 0 {
                weights.insert(variable.name.clone());
            }
            let declared = PaddleTensorType { element: PaddleType(tensor.element), sizes: tensor.sizes };
            reader.declared.entry(variable.name).or_insert(declared);
        }
    }
    reader.program.format = ProgramFormat::Pdmodel;
    reader.program.weights = weights.iter().map(|name| reader.assign(name)).collect_small::<Result<_>>()?;
    reader.blocks = blocks.into_iter().map(|block| Some(block.operations)).collect_small();
    reader.program.operations = reader.block(0, 0)?;

    reader.program.inputs = ports_by_column(reader.feeds);
    reader.program.outputs = ports_by_column(reader.fetches);
    Ok(reader.program)
}

#[derive(Default)]
struct PdmodelReader {
    program: PaddleProgram,
    /// The operations of each block. A block is taken out when it is read, so none can be read twice.
    blocks: Vec<Option<Vec<proto::OpDesc>>>,
    declared: HashMap<String, PaddleTensorType>,
    current: HashMap<Rc<str>, Var>,
    /// An undo log: each assigned name, and the variable that it had before.
    history: Vec<(Rc<str>, Var)>,
    feeds: Vec<(i64, NamedVar)>,
    fetches: Vec<(i64, NamedVar)>,
}

impl PdmodelReader {
    fn assign(&mut self, name: &str) -> Result<Var> {
        let name = Rc::<str>::from(name);
        let var = self.program.add_variable(name.clone(), self.declared.get(&*name))?;
        let before = self.current.insert(name.clone(), var);
        self.history.push((name, before.unwrap_or(Var::NOTHING)));
        Ok(var)
    }

    fn assign_all(&mut self, names: &[String]) -> Result<Vec<Var>> {
        names.iter().map(|name| self.assign(name)).collect_small()
    }

    fn look_up(&self, names: &[String]) -> Vec<Var> {
        names.iter().map(|name| self.current.get(name.as_str()).copied().unwrap_or(Var::NOTHING)).collect_small()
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

    fn port(&mut self, mut operation: proto::OpDesc) -> Result<()> {
        let is_feed = operation.kind == "feed";
        let names = if is_feed {
            take_variables(&mut operation.outputs, "Out")
        } else {
            take_variables(&mut operation.inputs, "X")
        };
        let [name] = &names[..] else { bail!(InvalidModel, "a {} must have one variable", operation.kind) };
        let column = operation.attributes.iter().find(|attribute| attribute.name == "col");
        let column = column.and_then(|attribute| attribute.int.first().copied());
        let var = if is_feed { self.assign(name)? } else { self.look_up(&names)[0] };
        let ports = if is_feed { &mut self.feeds } else { &mut self.fetches };
        ports.push((column.unwrap_or(0), NamedVar { name: name.clone(), var }));
        Ok(())
    }

    fn operation(&mut self, operation: proto::OpDesc) -> Result<Operation> {
        let proto::OpDesc { kind, mut inputs, mut outputs, attributes: listed } = operation;
        let mut attributes = Vec::new();
        for mut attribute in listed {
            let name = take(&mut attribute.name);
            let variables = [&attribute.variable[..], &attribute.variables].concat();
            match variables[..] {
                [] => attributes.push((name, convert(attribute))),
                _ => inputs.push(proto::NamedOperand { name, variables }),
            }
        }
        let operator = ops::find(ProgramFormat::Pdmodel, &kind);
        let signature = operator.map(|operator| ops::get(operator).signature);
        let mut operands = Vec::new();
        if let Some(signature) = signature {
            for names in signature.operands() {
                operands.push(self.look_up(&take_variables(&mut inputs, names)));
            }
        }
        // Unknown operands follow the known ones, and are refused later because no lowering reads them.
        for unknown in inputs.iter().filter(|slot| !slot.variables.is_empty()) {
            operands.push(self.look_up(&unknown.variables));
        }
        let results: Vec<_> = match signature {
            Some(signature) => signature.results().map(|names| take_variables(&mut outputs, names)).collect_small(),
            None => outputs.into_iter().map(|slot| slot.variables).collect_small(),
        };
        let outputs = results.iter().map(|names| self.assign_all(names)).collect_small::<Result<Vec<_>>>()?;
        Ok(Operation { kind, operator, inputs: operands, outputs, attributes, blocks: Vec::new() })
    }

    /// Parses a `conditional_block` or a `while`. In the file, a block assigns to outer variables. Here the block
    /// returns them as results, as in a `.json`: an added else-branch returns their old values, and a loop takes them
    /// as arguments.
    fn control(&mut self, mut operation: proto::OpDesc, depth: usize) -> Result<Operation> {
        let is_loop = operation.kind == "while";
        let condition = take_variables(&mut operation.inputs, "Cond|Condition");
        let index = operation.attributes.iter().find_map(|attribute| attribute.block);
        let is_scalar = |attribute: &proto::OpAttr| attribute.name == "is_scalar_condition" && attribute.flag == [1];
        ensure!(condition.len() == 1, InvalidModel, "a {} must have one condition", operation.kind);
        let is_plain = is_loop || operation.attributes.iter().any(is_scalar);
        let mut written = take_variables(&mut operation.outputs, "Out");
        if is_loop && !written.contains(&condition[0]) {
            written.push(condition[0].clone());
        }

        let mut inputs = vec![self.look_up(&condition)];
        let before = self.look_up(&written);
        let start = self.history.len();
        let arguments = if is_loop { self.assign_all(&written)? } else { Vec::new() };
        let operations = self.block(index.unwrap_or(-1), depth + 1)?;
        let results = self.look_up(&[if is_loop { &condition[..] } else { &[] }, &written].concat());
        for (name, var) in self.history.drain(start..).rev() {
            self.current.insert(name, var);
        }

        let mut blocks = vec![Block { arguments, operations, results }];
        match is_loop {
            true => inputs.extend(before.into_iter().map(|var| vec![var])),
            false => blocks.push(Block { results: before, ..Block::default() }),
        }
        let outputs: Vec<_> = self.assign_all(&written)?.into_iter().map(|var| vec![var]).collect_small();
        let operator = ops::find(ProgramFormat::Pdmodel, &operation.kind).filter(|_| is_plain);
        Ok(Operation { kind: operation.kind, operator, inputs, outputs, attributes: Vec::new(), blocks })
    }
}

/// Empties the slots that have one of `names`, and returns the variables of the first that had any.
fn take_variables(slots: &mut [proto::NamedOperand], names: &str) -> Vec<String> {
    let mut first = Vec::new();
    for name in names.split('|') {
        if let Some(slot) = slots.iter_mut().find(|slot| slot.name == name) {
            let variables = take(&mut slot.variables);
            if first.is_empty() {
                first = variables;
            }
        }
    }
    first
}

fn convert(from: proto::OpAttr) -> Attribute {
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
