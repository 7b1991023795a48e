//! Matrix multiplication and fully connected layers.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::lowerings::einsum::einsum;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Reduction, Unary, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("addmm|baddbmm/addmm", "Input X Y", One(addmm)),
    ("bmm|matmul|mv/bmm|matmul|matmul_v2|mv", "X Y|Vec", One(matmul)),
    ("dot", "X Y", One(|n| n.reduce(Reduction::Sum, n.mul(n.input(0)?, n.input(1)?)?, [-1], false))),
    ("einsum", "Operands", One(|n| einsum(n, n.text("equation")?, &n.some_tensors(0)?))),
    ("/fc", "Input W Bias", One(fully_connected)),
    ("linear_v2/", "Input Weight Bias", One(linear)),
    (
        "matmul_with_flatten/mul",
        "X Y",
        One(|n| flattening_matmul(n, n.int_or("x_num_col_dims", 1)?, n.int_or("y_num_col_dims", 1)?)),
    ),
];

/// Operand `index`, transposed if a flag says so.
fn factor(n: &PaddleNode, index: usize, flag: &str) -> Result<ValueId> {
    n.transpose_matrices(n.input(index)?, n.flag(flag, false)?)
}

fn matmul(n: &PaddleNode) -> Result<ValueId> {
    let a = factor(n, 0, "transpose_x|trans_x|transpose_X")?;
    let b = factor(n, 1, "transpose_y|trans_y|transpose_Y")?;
    ensure!(n.int_or("head_number", 1)? <= 1, Unsupported, "a matmul that splits heads is not supported");
    n.scaled(n.matmul(a, b)?, n.float_or("alpha", 1.0)?)
}

fn linear(n: &PaddleNode) -> Result<ValueId> {
    let y = n.matmul(n.input(0)?, factor(n, 1, "transpose_weight")?)?;
    n.add_optional(y, n.optional(2)?)
}

fn addmm(n: &PaddleNode) -> Result<ValueId> {
    let [term, a, b] = n.inputs()?;
    let y = n.scaled(n.matmul(a, b)?, n.float_or("alpha|Alpha", 1.0)?)?;
    n.add(y, n.scaled(term, n.float_or("beta|Beta", 1.0)?)?)
}

/// Sums over the axes of the first operand from `split` on, and those of the second before `other_split`.
fn flattening_matmul(n: &PaddleNode, split: i64, other_split: i64) -> Result<ValueId> {
    let [a, b] = n.inputs()?;
    let leading = n.shape_slice(a, 0, split)?;
    let rows = n.reshape_to(a, &[leading, n.count_elements(a, split, END)?])?;
    let y = n.matmul(rows, n.flatten(b, other_split)?)?;
    n.reshape_to(y, &[leading, n.shape_slice(b, other_split, END)?])
}

fn fully_connected(n: &PaddleNode) -> Result<ValueId> {
    let bias = n.optional(2)?.map(|bias| n.reshape(bias, [-1])).transpose()?;
    let y = n.add_optional(flattening_matmul(n, n.int_or("in_num_col_dims", 1)?, 1)?, bias)?;
    if n.choice("activation_type", &[("", false), ("relu", true)])? { n.unary(Unary::Relu, y) } else { Ok(y) }
}
