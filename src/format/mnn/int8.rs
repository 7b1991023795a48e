//! Decides which operators of a model from MNN's quantiser compute in 8 bits.
//!
//! The quantiser gives tensors a scale, and leaves the operators as they are. MNN then runs an operator on codes if it
//! has a kernel for that, and all its tensors have a scale.

use std::collections::HashMap;

use super::flatbuffer::FlatTable;
use super::net::MnnOperator;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::Quantization;

const AVERAGE_POOL: u8 = 1;
/// Rounding to nearest rounds down once this part of a step is subtracted. A half would move whole numbers too.
pub const ROUND_DOWN_OFFSET: f32 = 0.499;

/// The quantisation of each tensor of the main graph that has one.
pub struct TensorQuantizations(HashMap<usize, Quantization>);

/// The quantisations of an operator's inputs, and of its one output.
pub struct OperatorQuantization {
    pub inputs: Vec<Quantization>,
    pub output: Quantization,
    /// MNN's average of codes drops the fraction.
    pub rounds_down: bool,
}

impl TensorQuantizations {
    pub fn read(root: &FlatTable) -> Result<Self> {
        let read = |description: FlatTable| {
            let info = description.table(4)?;
            let range = [info.float(2, -128.0)? as i64, info.float(3, 127.0)? as i64];
            let quantization = Quantization::new(info.float(0, 0.0)?, info.float(1, 0.0)? as i64, range);
            Ok(usize::try_from(description.int(1, 0)?).ok().zip(quantization))
        };
        Ok(Self(root.tables(1, read)?.into_iter().flatten().collect_small()))
    }

    /// Returns `None` if `operator` computes in floats.
    pub fn of_operator(&self, operator: &MnnOperator) -> Result<Option<OperatorQuantization>> {
        let inputs =
            operator.inputs.iter().map(|&tensor| self.0.get(&tensor?).copied()).collect_small::<Option<Vec<_>>>();
        let (Some(inputs), &[output]) = (inputs, &operator.outputs[..]) else { return Ok(None) };
        let Some(&output) = self.0.get(&output) else { return Ok(None) };
        let params = &operator.params;
        let pool_kind = match operator.kind {
            "Pooling" => Some(params.byte(7, 0)?),
            "Pooling3D" if params.flag(5)? => Some(params.byte(3, 0)?),
            _ => None,
        };
        let has_kernel = match operator.kind {
            _ if pool_kind.is_some() => inputs == [output],
            "Convolution" | "ConvolutionDepthwise" => inputs.len() == 1 && params.table(3)?.is_present(),
            "UnaryOp" => params.span(2, 1)?.bytes > 0,
            "BinaryOp" | "Interp" | "LayerNorm" | "PReLU" | "Scale" | "Softmax" => true,
            _ => false,
        };
        Ok(has_kernel.then_some(OperatorQuantization { inputs, output, rounds_down: pool_kind == Some(AVERAGE_POOL) }))
    }
}
