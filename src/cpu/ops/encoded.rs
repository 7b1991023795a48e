//! Moves the elements of encoded constants as they are, so that no whole table is decoded for a few of its rows.

use half::f16;

use super::elementwise::each;
use super::{Call, compute};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::Op;
use crate::tensor::Encoding;

/// If `op` only moves the elements of constants that share an encoding: `inputs` with their bits in their place, and
/// that encoding.
pub fn as_bits(op: &Op, inputs: &[Option<Value>]) -> Option<(Vec<Option<Value>>, Encoding)> {
    let (_, encoding) = inputs.first()?.as_ref().filter(|_| op.is_data_movement())?.bits()?;
    let convert = |input: &Option<Value>| match input {
        Some(value) if value.dtype.is_float() => value.bits().filter(|it| it.1 == encoding).map(|it| Some(it.0)),
        other => Some(other.clone()),
    };
    Some((inputs.iter().map(convert).collect::<Option<_>>()?, encoding))
}

/// Runs a gather on the `bits` of its table, and decodes what it picks.
pub fn gather(op: &Op, call: &Call, bits: &[Option<Value>], encoding: Encoding) -> Result<Vec<Value>> {
    let picked = compute(op, &Call { inputs: bits, ..*call })?;
    picked.iter().map(|picked| each(call.cx, picked, |bits: f16| encoding.decode_one(bits))).collect()
}
