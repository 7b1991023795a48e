//! Launches `matmul_mma`, `matmul_coopmat` and `matmul_portable`.

use super::codes::Code;
use super::tiles::{self, Problem, Tile};
use super::{
    Arguments, KernelTarget, Launch, is_aligned, lane_tiles, lanes_shader, optional, required, shader, stride,
};
use crate::error::Result;
use crate::graph::WindowAxis;
use crate::plan::{Gemm, Norm, Step};
use crate::vulkan::api::PipelineDesc;

pub fn launch(target: &KernelTarget, step: &Step, product: Gemm) -> Result<Launch> {
    let Gemm { window, reversed, skipped_channels, depth_varies, in_blocks, norm, activation } = product;
    let result = &step.result;
    let a = required(step, 0)?;
    let b = required(step, 1)?;
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let chunk = target.chunk();
    let batches = result.shape()[0];
    let rows = result.shape()[1];
    let columns = result.shape()[2];
    let taps = b.shape()[2];
    let channels = b.shape()[3];
    let problem = Problem { batches, rows, columns, depth: taps * channels.next_multiple_of(chunk) };
    let tiles =
        if in_blocks { lane_tiles::priced(target, &problem, norm.is_some()) } else { tiles::priced(target, &problem) };
    let chosen = target.choose(&tiles, |&(_, price)| price)?;

    let (code, clips) = Code::of_activation(activation);
    let mut arguments =
        Arguments::new([bias.is_some(), residual.is_some(), clips, is_aligned(result, 2), stride(bias, 0) > 0]);
    arguments
        .addresses([Some(result), Some(a), Some(b), bias, residual])
        .words(code.parameters)
        .sizes([rows, columns, channels])
        .sizes([(a, 1), (a, 0), (b, 1), (b, 0)].map(|(view, axis)| stride(Some(view), axis) / chunk))
        .sizes([Some(result), residual].into_iter().flat_map(|view| [stride(view, 1), stride(view, 0)]));
    if let Some([down, across]) = window {
        let pair = |part: &dyn Fn(WindowAxis) -> isize| (part(across) as u32 & 0xffff) | (part(down) as u32) << 16;
        let direction = if reversed { -1 } else { 1 };
        arguments.more_flags((across.stride << 8 | down.stride << 20) as u32).sizes(extents([down, across])).words([
            pair(&|it| it.kernel as isize),
            pair(&|it| it.dilation as isize * direction),
            pair(&|it| it.before),
        ]);
    }
    if let Some(Norm { epsilon, center }) = norm {
        arguments.more_flags(u32::from(center) << 5).sizes([0; 4]).words([epsilon.to_bits()]);
    }

    let shader = match target.fragment {
        Some(_) if in_blocks => lanes_shader!("matmul_mma", target),
        Some(_) => shader!("matmul_coopmat", true),
        None => shader!("matmul_portable"),
    };
    // Only where weights fix the columns.
    let whole_quads = in_blocks && columns.is_multiple_of(4) && is_aligned(result, 2);
    let pipeline = |(tile, _): &(Tile, f32)| {
        let mut constants = vec![tile.threads, target.storage as u32, code.number];
        constants.extend([tile.rows, tile.columns, tile.depth, tile.splits]);
        constants.extend([depth_varies || !channels.is_multiple_of(chunk), window.is_some()].map(u32::from));
        constants.extend([tile.own_down, tile.own_across, tile.stages, tile.pass_down]);
        constants.extend([whole_quads, norm.is_some()].map(u32::from));
        let mut constants = target.tiled(constants);
        constants.extend(skipped_channels.map(|count| count as u32));
        constants.push(b.storage as u32);
        PipelineDesc { shader, constants }
    };
    Ok(Launch {
        variants: tiles.iter().map(pipeline).collect(),
        chosen,
        arguments,
        workgroups: tiles[chosen].0.count(&problem),
        flops: 2 * result.layout.len() as u64 * (taps * channels) as u64,
    })
}

/// The sizes of a window's input and output.
pub fn extents([down, across]: [WindowAxis; 2]) -> [usize; 4] {
    [down.input, across.input, down.output, across.output]
}
