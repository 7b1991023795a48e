//! Matrix products.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::layers::einsum;
use crate::format::onnx::node::{Node, required};
use crate::graph::ValueId;
use crate::tensor::DType;

pub const OPERATORS: Table = &[("Einsum", One(einsum)), ("Gemm", One(gemm)), ("MatMul", One(matmul))];

fn einsum(n: &Node) -> Result<ValueId> {
    einsum::einsum(n, &required("equation", n.string("equation")?)?, &n.all_inputs()?)
}

fn matmul(n: &Node) -> Result<ValueId> {
    let [a, b] = n.inputs()?;
    ensure!(n.dtype(a) != DType::I64, Unsupported, "a product of i64 matrices is not supported");
    n.matmul(a, b)
}

pub fn gemm(n: &Node) -> Result<ValueId> {
    // Until opset 7 it had to be set for `C` to broadcast.
    n.accept(&["broadcast"]);
    let product = n.scaled(gemm_product(n, n.input(0)?, n.input(1)?)?, n.float_or("alpha", 1.0)?)?;
    let beta = n.float_or("beta", 1.0)?;
    n.plus(product, n.optional(2)?.filter(|_| beta != 0.0).map(|c| n.scaled(c, beta)).transpose()?)
}

/// The product of two matrices, each transposed if the node says so.
pub fn gemm_product(n: &Node, a: ValueId, b: ValueId) -> Result<ValueId> {
    let operand = |x, flag, any_rank| {
        let rank = n.rank(x).unwrap_or(2);
        ensure!(rank == 2 || any_rank, InvalidModel, "an operand has rank {rank}, not 2");
        if n.flag(flag, false)? && rank > 1 {
            n.transpose(x, Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])))
        } else {
            Ok(x)
        }
    };
    n.matmul(operand(a, "transA", n.opset >= 29)?, operand(b, "transB", false)?)
}
