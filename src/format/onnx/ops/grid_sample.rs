//! `AffineGrid` and `GridSample`.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::Result;
use crate::format::lowerings::grid_sample::{self, GridFilter, GridPadding, GridSampler, affine_grid};
use crate::format::onnx::node::OnnxNode;
use crate::graph::ValueId;

pub const OPERATORS: OperatorTable = &[
    ("AffineGrid", One(|n| affine_grid(n, n.input(0)?, n.input(1)?, n.flag("align_corners", false)?))),
    ("GridSample", One(grid_sample)),
];

fn grid_sample(n: &OnnxNode) -> Result<ValueId> {
    use {GridFilter::*, GridPadding::*};
    let [x, grid] = n.inputs()?;
    let filters =
        [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let sampler = GridSampler {
        filter: n.choice("mode", &filters)?,
        padding: n.choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?,
        align_corners: n.flag("align_corners", false)?,
    };
    grid_sample::grid_sample(n, x, grid, sampler)
}
