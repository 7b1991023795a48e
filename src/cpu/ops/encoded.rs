//! Moves the elements of encoded constants as they are, so that no whole table is decoded for a few of its rows.

use half::f16;

use super::call::OpCall;
use super::elementwise::each;
use super::indexing;
use crate::collections::CollectSmall;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::Op;
use crate::tensor::Encoding;

/// If `op` only moves the elements of constants that share an encoding, returns `inputs` with those constants replaced
/// by their bits, and the encoding.
pub fn as_bits(op: &Op, inputs: &[Option<CpuValue>]) -> Option<(Vec<Option<CpuValue>>, Encoding)> {
    let (_, encoding) = inputs.first()?.as_ref().filter(|_| op.is_data_movement())?.encoded_bits()?;
    let convert = |input: &Option<CpuValue>| match input {
        Some(value) if value.dtype.is_float() => {
            let (bits, _) = value.encoded_bits().filter(|&(_, own)| own == encoding)?;
            Some(Some(CpuValue::from(bits.clone()).view(value.layout.clone())))
        }
        other => Some(other.clone()),
    };
    Some((inputs.iter().map(convert).collect_small::<Option<_>>()?, encoding))
}

/// Runs a gather on the `bits` of its table, and decodes what it picks.
pub fn gather(call: &OpCall, axis: usize, bits: &[Option<CpuValue>], encoding: Encoding) -> Result<CpuValue> {
    let picked = indexing::gather(&OpCall { inputs: bits, ..*call }, axis)?;
    each(call.cx, &picked, |bits: f16| encoding.decode_one(bits))
}
