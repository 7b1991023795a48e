//! Grids of places, and sampling an image at them.

use super::Lowering::One;
use super::Table;
use crate::error::Result;
use crate::format::layers::sampling::{Outside, Sampler, affine_grid, sample};
use crate::format::onnx::node::Node;
use crate::graph::ValueId;

pub const OPERATORS: Table = &[
    ("AffineGrid", One(|n| affine_grid(n, n.input(0)?, n.input(1)?, n.flag("align_corners", false)?))),
    ("GridSample", One(grid_sample)),
];

fn grid_sample(n: &Node) -> Result<ValueId> {
    use Outside::*;
    let [x, grid] = n.inputs()?;
    let width = n.choice("mode", &[("linear", 2), ("bilinear", 2), ("nearest", 1), ("cubic", 4), ("bicubic", 4)])?;
    let outside = n.choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    sample(n, x, grid, Sampler { width, outside, corners: n.flag("align_corners", false)? })
}
