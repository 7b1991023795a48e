//! Matrix products.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::layers::einsum::einsum;
use crate::format::paddle::node::Node;
use crate::graph::{Reduction, Unary, ValueId};

pub const OPERATORS: Table = &[
    ("addmm|baddbmm/addmm", "Input X Y", One(add_product)),
    ("bmm|matmul|mv/bmm|matmul|matmul_v2|mv", "X Y|Vec", One(matmul)),
    ("dot", "X Y", One(|n| n.reduce(Reduction::Sum, n.mul(n.input(0)?, n.input(1)?)?, [-1], false))),
    ("einsum", "Operands", One(|n| einsum(n, n.text("equation")?, &n.some_tensors(0)?))),
    ("/fc", "Input W Bias", One(fully_connected)),
    ("linear_v2/", "Input Weight Bias", One(linear)),
    (
        "matmul_with_flatten/mul",
        "X Y",
        One(|n| flat_product(n, n.int_or("x_num_col_dims", 1)?, n.int_or("y_num_col_dims", 1)?)),
    ),
];

/// Operand `index`, transposed if a flag says so.
fn factor(n: &Node, index: usize, flag: &str) -> Result<ValueId> {
    n.transpose_matrices(n.input(index)?, n.flag(flag, false)?)
}

fn matmul(n: &Node) -> Result<ValueId> {
    let a = factor(n, 0, "transpose_x|trans_x|transpose_X")?;
    let b = factor(n, 1, "transpose_y|trans_y|transpose_Y")?;
    ensure!(n.int_or("head_number", 1)? <= 1, Unsupported, "a product that splits heads is not supported");
    n.scaled(n.matmul(a, b)?, n.float_or("alpha", 1.0)?)
}

fn linear(n: &Node) -> Result<ValueId> {
    n.plus(n.matmul(n.input(0)?, factor(n, 1, "transpose_weight")?)?, n.optional(2)?)
}

fn add_product(n: &Node) -> Result<ValueId> {
    let [term, a, b] = n.inputs()?;
    n.add(n.scaled(n.matmul(a, b)?, n.float_or("alpha|Alpha", 1.0)?)?, n.scaled(term, n.float_or("beta|Beta", 1.0)?)?)
}

/// Sums over the axes of the first operand from `split` on, and those of the second before `other_split`.
fn flat_product(n: &Node, split: i64, other_split: i64) -> Result<ValueId> {
    let [a, b] = n.inputs()?;
    let leading = n.shape_part(a, 0, split)?;
    let product = n.matmul(n.reshape_to(a, &[leading, n.count(a, split, END)?])?, n.flatten(b, other_split)?)?;
    n.reshape_to(product, &[leading, n.shape_part(b, other_split, END)?])
}

fn fully_connected(n: &Node) -> Result<ValueId> {
    let bias = n.optional(2)?.map(|bias| n.reshape(bias, [-1])).transpose()?;
    let y = n.plus(flat_product(n, n.int_or("in_num_col_dims", 1)?, 1)?, bias)?;
    if n.choice("activation_type", &[("", false), ("relu", true)])? { n.unary(Unary::Relu, y) } else { Ok(y) }
}
