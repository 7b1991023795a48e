//! Operators that move squares of pixels into channels or into the batch, and back.

use super::Lowering::Image;
use super::{Rows, source};
use crate::error::{Result, ensure};
use crate::format::mnn::node::{Node, positive};
use crate::graph::ValueId;
use crate::tensor::DType;

pub const OPERATORS: Rows = &[
    ("BatchToSpaceND", Image(|n, x| n.in_two_dimensions(x, |x| batch_to_space(n, x)))),
    ("DepthToSpace", Image(|n, x| n.depth_to_space(x, side(n)?, n.params.flag(1)?))),
    ("SpaceToBatchND", Image(|n, x| n.in_two_dimensions(x, |x| space_to_batch(n, x)))),
    ("SpaceToDepth", Image(|n, x| n.space_to_depth(x, side(n)?, n.params.flag(1)?))),
];

fn side(n: &Node) -> Result<i64> {
    Ok(positive(n.params.int(0, 0)?, "the block's side")? as i64)
}

/// The block's height and width, and the margins before and after each of those axes.
fn geometry(n: &Node) -> Result<([i64; 2], ValueId)> {
    let (block, margins) = if n.input_count() > 1 {
        (n.fixed_ints(1)?, n.sizes(2)?)
    } else {
        let [block, margins] = [0, 1].map(|slot| source::blob(n, &n.params.table(slot)?));
        (block?.to_i64s()?, n.cast(n.vector(n.constant(margins?))?, DType::I64)?)
    };
    ensure!(matches!(block[..], [(1..)] | [(1..), (1..)]), Unsupported, "a block must have one or two positive sides");
    Ok(([block[0], block.get(1).copied().unwrap_or(1)], n.concat(0, &[margins, n.value([0, 0])])?))
}

fn with_margins(n: &Node, x: ValueId, margins: ValueId) -> Result<ValueId> {
    let side = |x, axis| {
        let amounts = [n.gather(margins, 0, [2 * axis - 4])?, n.gather(margins, 0, [2 * axis - 3])?];
        n.pad_axis(x, axis, amounts, 0.0)
    };
    side(side(x, 2)?, 3)
}

fn space_to_batch(n: &Node, x: ValueId) -> Result<ValueId> {
    let ([high, wide], margins) = geometry(n)?;
    let x = with_margins(n, x, margins)?;
    let rows = n.div(n.dim(x, 2)?, high)?;
    let columns = n.div(n.dim(x, 3)?, wide)?;
    let split = n.reshape_to(x, &[n.shape_part(x, 0, 2)?, rows, n.value([high]), columns, n.value([wide])])?;
    n.reshape_to(
        n.transpose(split, [3, 5, 0, 1, 2, 4])?,
        &[n.mul(n.dim(x, 0)?, high * wide)?, n.dim(x, 1)?, rows, columns],
    )
}

fn batch_to_space(n: &Node, x: ValueId) -> Result<ValueId> {
    let ([high, wide], margins) = geometry(n)?;
    let batch = n.div(n.dim(x, 0)?, high * wide)?;
    let split = n.reshape_to(x, &[n.value([high, wide]), batch, n.shape_part(x, 1, 4)?])?;
    let shape = [batch, n.dim(x, 1)?, n.mul(n.dim(x, 2)?, high)?, n.mul(n.dim(x, 3)?, wide)?];
    with_margins(n, n.reshape_to(n.transpose(split, [2, 3, 4, 0, 5, 1])?, &shape)?, n.sub(0, margins)?)
}
