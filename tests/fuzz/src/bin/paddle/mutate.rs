//! Changes one operator of a program, and leaves the file well-formed.

use fastrand::Rng;
use prost::Message;
use serde_json::Value;
use vkserve::testing::format::paddle::{operator_names, proto};
use vkserve_fuzz::{integer, pick, two_files};

pub fn file(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let program = two_files(input).0;
    let rng = &mut Rng::with_seed(seed.into());
    let changed = if program.starts_with(b"{") { json(program, rng) } else { pdmodel(program, rng) };
    Some([&changed?, &input[program.len()..]].concat())
}

/// `format` is 0 for a `.json`, and 1 for a `.pdmodel`.
fn operator(rng: &mut Rng, format: usize) -> Option<&'static str> {
    rng.choice(Vec::from_iter(operator_names().flat_map(|names| names[format].clone())))
}

fn json(program: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut file: Value = serde_json::from_slice(program).ok()?;
    let operation = pick(rng, file.pointer_mut("/program/regions/0/blocks/0/ops")?.as_array_mut()?)?;
    match rng.usize(..8) {
        0 => *operation.get_mut("#")? = format!("1.{}", operator(rng, 0)?).into(),
        1 | 2 => *pick(rng, operation.get_mut("I")?.as_array_mut()?)?.get_mut("%")? = rng.i64(0..40).into(),
        3 => change_within(operation, rng)?,
        _ => change_within(pick(rng, operation.get_mut("A")?.as_array_mut()?)?, rng)?,
    }
    serde_json::to_vec(&file).ok()
}

/// Walks down to one number, flag or list, and changes it.
fn change_within(value: &mut Value, rng: &mut Rng) -> Option<()> {
    match value {
        Value::Object(members) => {
            let inner = members.values_mut().filter(|member| !member.is_string());
            return change_within(pick(rng, &mut Vec::from_iter(inner))?, rng);
        }
        Value::Array(items) => match rng.usize(..6) {
            0 => drop(items.pop()),
            1 => items.push(items.last().cloned().unwrap_or(integer(rng).into())),
            _ => return change_within(pick(rng, items)?, rng),
        },
        Value::Bool(flag) => *flag ^= true,
        _ => *value = integer(rng).into(),
    }
    Some(())
}

fn pdmodel(program: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut file = proto::ProgramDesc::decode(program).ok()?;
    let block = pick(rng, &mut file.blocks)?;
    let operation = pick(rng, &mut block.operations)?;
    let variable = pick(rng, &mut block.variables)?;
    match rng.usize(..8) {
        0 => operation.kind = operator(rng, 1)?.into(),
        1 => pick(rng, &mut operation.inputs)?.variables = vec![variable.name.clone(); rng.usize(..3)],
        2 => change_list(&mut variable.kind.as_mut()?.dense.as_mut()?.tensor.as_mut()?.sizes, rng),
        _ => {
            let proto::OpAttr { int, ints, flag, long, longs, float, .. } = pick(rng, &mut operation.attributes)?;
            float.fill(integer(rng) as f32);
            change_list(
                [int, ints, flag, long, longs].into_iter().find(|list| !list.is_empty()).unwrap_or(&mut vec![]),
                rng,
            );
        }
    }
    Some(file.encode_to_vec())
}

fn change_list(list: &mut Vec<i64>, rng: &mut Rng) {
    match (rng.usize(..6), pick(rng, list)) {
        (0, _) => drop(list.pop()),
        (1, _) | (_, None) => list.push(integer(rng)),
        (_, Some(item)) => *item = integer(rng),
    }
}
