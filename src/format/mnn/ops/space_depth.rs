//! Space to depth, space to batch, and their inverses.

use super::input;
use super::lowering::Lowering::Image;
use super::lowering::OperatorTable;
use crate::error::{Result, ensure};
use crate::format::mnn::node::{MnnNode, positive};
use crate::graph::ValueId;
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("BatchToSpaceND", Image(|n, x| n.at_rank_4(x, &|x| batch_to_space(n, x)))),
    ("DepthToSpace", Image(|n, x| n.depth_to_space(x, block_size(n)?, n.params.flag(1)?))),
    ("SpaceToBatchND", Image(|n, x| n.at_rank_4(x, &|x| space_to_batch(n, x)))),
    ("SpaceToDepth", Image(|n, x| n.space_to_depth(x, block_size(n)?, n.params.flag(1)?))),
];

fn block_size(n: &MnnNode) -> Result<i64> {
    Ok(positive(n.params.int(0, 0)?, "the block's side")? as i64)
}

struct BlockShape {
    height: i64,
    width: i64,
    /// The pads or crops: top, bottom, left and right.
    margins: ValueId,
}

fn blocks(n: &MnnNode) -> Result<BlockShape> {
    let block;
    let margins;
    if n.input_count() > 1 {
        block = n.required_ints(1)?;
        margins = n.sizes(2)?;
    } else {
        block = input::blob(n, &n.params.table(0)?)?.to_i64s()?;
        let stored = n.constant(input::blob(n, &n.params.table(1)?)?);
        margins = n.cast(n.as_vector(stored)?, DType::I64)?;
    }
    ensure!(matches!(block[..], [(1..)] | [(1..), (1..)]), Unsupported, "a block must have one or two positive sides");
    let margins = n.concat(0, &[margins, n.literal([0, 0])])?;
    Ok(BlockShape { height: block[0], width: block.get(1).copied().unwrap_or(1), margins })
}

fn with_margins(n: &MnnNode, x: ValueId, margins: ValueId) -> Result<ValueId> {
    let pad = |x, axis| {
        let amounts = [n.gather(margins, 0, [2 * axis - 4])?, n.gather(margins, 0, [2 * axis - 3])?];
        n.pad_axis(x, axis, amounts, 0.0)
    };
    pad(pad(x, 2)?, 3)
}

fn space_to_batch(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let BlockShape { height, width, margins } = blocks(n)?;
    let x = with_margins(n, x, margins)?;
    let rows = n.div(n.dim(x, 2)?, height)?;
    let columns = n.div(n.dim(x, 3)?, width)?;
    let split = n.reshape_to(x, &[n.shape_slice(x, 0, 2)?, rows, n.literal([height]), columns, n.literal([width])])?;
    let moved = n.transpose(split, [3, 5, 0, 1, 2, 4])?;
    let batch = n.mul(n.dim(x, 0)?, height * width)?;
    n.reshape_to(moved, &[batch, n.dim(x, 1)?, rows, columns])
}

fn batch_to_space(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let BlockShape { height, width, margins } = blocks(n)?;
    let batch = n.div(n.dim(x, 0)?, height * width)?;
    let split = n.reshape_to(x, &[n.literal([height, width]), batch, n.shape_slice(x, 1, 4)?])?;
    let shape = [batch, n.dim(x, 1)?, n.mul(n.dim(x, 2)?, height)?, n.mul(n.dim(x, 3)?, width)?];
    let merged = n.reshape_to(n.transpose(split, [2, 3, 4, 0, 5, 1])?, &shape)?;
    with_margins(n, merged, n.sub(0, margins)?)
}
