//! Matrix multiplication: `MatMul`, `Gemm` and `Einsum`.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::lowerings::einsum;
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::ValueId;
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[("Einsum", One(einsum)), ("Gemm", One(gemm)), ("MatMul", One(matmul))];

fn einsum(n: &OnnxNode) -> Result<ValueId> {
    einsum::einsum(n, &required("equation", n.string("equation")?)?, &n.all_inputs()?)
}

fn matmul(n: &OnnxNode) -> Result<ValueId> {
    let [a, b] = n.inputs()?;
    ensure!(n.dtype(a) != DType::I64, Unsupported, "a matmul of i64 matrices is not supported");
    n.matmul(a, b)
}

pub fn gemm(n: &OnnxNode) -> Result<ValueId> {
    // Before opset 7, `broadcast` had to be set for `C` to broadcast.
    n.ignore_attributes(&["broadcast"]);
    let y = transposing_matmul(n, n.input(0)?, n.input(1)?)?;
    let y = n.scaled(y, n.float_or("alpha", 1.0)?)?;
    let beta = n.float_or("beta", 1.0)?;
    match n.optional(2)? {
        Some(c) if beta != 0.0 => n.add(y, n.scaled(c, beta)?),
        _ => Ok(y),
    }
}

/// Multiplies two matrices, after transposing them as `transA` and `transB` say.
pub fn transposing_matmul(n: &OnnxNode, a: ValueId, b: ValueId) -> Result<ValueId> {
    let operand = |x, flag, any_rank| {
        let rank = n.rank(x).unwrap_or(2);
        ensure!(rank == 2 || any_rank, InvalidModel, "an operand has rank {rank}, not 2");
        if n.flag(flag, false)? && rank > 1 {
            n.transpose(x, (0..rank - 2).chain([rank - 1, rank - 2]).collect_small::<Vec<_>>())
        } else {
            Ok(x)
        }
    };
    n.matmul(operand(a, "transA", n.opset >= 29)?, operand(b, "transB", false)?)
}
