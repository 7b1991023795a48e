//! Transposed convolution (deconvolution), as a GEMM followed by col2im.

use super::layer::{pixels_by_group, weights_by_group};
use crate::cpu::memory::try_filled;
use crate::cpu::number::with_float;
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::gemm::{GemmShape, MAX_BAND_ROWS, Rhs};
use crate::cpu::ops::matrix::{GemmElement, MatrixBatch};
use crate::cpu::ops::sliding_window::{channels_last, window_axes};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::tensor::{DType, Layout};

/// Returns the weights as `[groups, channels, taps * filters]`, with channels and filters counted within a group.
pub fn transposed_weights(call: &OpCall, groups: usize) -> Result<Rhs> {
    call.weight_cache.weights(call.cx, 1, 0, &|| weights_by_group(call, groups))
}

pub fn conv_transpose(call: &OpCall, window: &Window, groups: usize, output_padding: &[usize]) -> Result<CpuValue> {
    let x = call.input(0)?;
    let weight = call.input(1)?;
    let window_axes = window_axes(x.rank() - 2, &|axis| {
        let extra = output_padding.get(axis).copied().unwrap_or(0);
        window.slide_transposed(axis, x.shape()[axis + 2], weight.shape()[axis + 2], extra)
    })?;
    if x.dtype == DType::F32 && groups == 1 && window_axes[0].output == 1 && window_axes.iter().all(tiles_the_output) {
        return gemm_then_shuffle(call, window_axes);
    }
    with_float!(x.dtype, T => gemm_then_col2im::<T>(call, window_axes, groups))
}

/// Returns true if exactly one tap of one input reaches each output.
fn tiles_the_output(along: &WindowAxis) -> bool {
    (along.stride, along.dilation, along.before, along.output) == (along.kernel, 1, 0, along.input * along.kernel)
}

/// Where windows do not overlap, a GEMM gives the output pixels themselves. Each job multiplies a few lines of the
/// input, and copies the results into place while they are in cache.
fn gemm_then_shuffle(call: &OpCall, [_, height, width]: [WindowAxis; 3]) -> Result<CpuValue> {
    let cx = call.cx;
    let x = pixels_by_group(call, &channels_last(cx, call.input(0)?)?, 1)?;
    let pixels = MatrixBatch::<f32>::new(&x)?.get(0);
    let weights = transposed_weights(call, 1)?;
    // An input pixel gives one piece of this many elements to each of `height.kernel` lines.
    let piece = width.kernel * call.shape[1];
    let columns = height.kernel * piece;
    let bias = call.optional(2).map_or(Ok(vec![0.0]), CpuValue::to_vec)?;
    let bias = bias.repeat(columns / bias.len());
    let lines_per_thread = (pixels.shape[0] / width.input).div_ceil(cx.threads());
    let job_pixels = MAX_BAND_ROWS.div_ceil(width.input).min(lines_per_thread) * width.input;
    let mut out = cx.allocate::<f32>(call.shape)?;
    cx.parallel_for(out.chunks_mut(job_pixels * columns).enumerate(), &|jobs| {
        for (job, out) in jobs {
            let band = pixels.slice(0, job * job_pixels..job * job_pixels + out.len() / columns);
            let gemm = GemmShape::single(band.shape[0], band.shape[1], columns);
            let results = gemm.run(cx.serial(), &band, &weights, &Epilogue::new(&bias, None, None))?;
            for (line, out) in out.chunks_exact_mut(width.input * piece).enumerate() {
                let pieces = &results[line / height.kernel * width.input * columns + line % height.kernel * piece..];
                for (out, source) in out.chunks_exact_mut(piece).zip(pieces.chunks(columns)) {
                    out.copy_from_slice(&source[..piece]);
                }
            }
        }
        Ok(())
    })?;
    Ok(CpuValue::new(out, Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()))))
}

/// One GEMM gives what each input pixel adds at each tap. Each output pixel then sums the contributions that reach it.
fn gemm_then_col2im<T: GemmElement>(call: &OpCall, window_axes: [WindowAxis; 3], groups: usize) -> Result<CpuValue> {
    let cx = call.cx;
    let weight = call.input(1)?;
    let x = pixels_by_group(call, &channels_last(cx, call.input(0)?)?, groups)?;
    let filters = weight.shape()[1];
    let columns = weight.shape()[1..].iter().product();
    let gemm = GemmShape { batches: 1, groups, m: x.shape()[1], k: x.shape()[2], n: columns };
    let zeros = try_filled(groups * columns, T::default())?;
    let weights = transposed_weights(call, groups)?;
    let contributions = gemm.run(cx, &MatrixBatch::new(&x)?, &weights, &Epilogue::new(&zeros, None, None))?;
    let bias = call.optional(2).map_or(Ok(zeros), CpuValue::to_vec)?;

    // This yields the input positions and taps that reach an output position.
    let sources = |along: WindowAxis, output: usize| {
        (0..along.kernel).filter_map(move |tap| {
            let reached = usize::try_from(output as isize + along.before - (tap * along.dilation) as isize).ok()?;
            (reached % along.stride == 0 && reached / along.stride < along.input).then(|| (reached / along.stride, tap))
        })
    };
    let [depth, height, width] = window_axes;
    let channels = groups * filters;
    let layout = Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()));
    cx.build(layout, channels, 4, &|first, out: &mut [T]| {
        let mut rows = Vec::new();
        let mut current = None;
        for (pixel, out) in (first..).zip(out.chunks_exact_mut(channels)) {
            let row = pixel / width.output;
            let x = pixel % width.output;
            if current.replace(row) != Some(row) {
                let plane = row / height.output;
                let y = row % height.output;
                rows.clear();
                for (z, i) in sources(depth, plane % depth.output) {
                    let plane = plane / depth.output * depth.input + z;
                    rows.extend(sources(height, y).map(|(y, j)| (plane * height.input + y, i * height.kernel + j)));
                }
            }
            out.copy_from_slice(&bias[..channels]);
            for (x, k) in sources(width, x) {
                for &(row, taps) in &rows {
                    let start = (row * width.input + x) * groups * columns + (taps * width.kernel + k) * filters;
                    for (out, contributions) in
                        out.chunks_exact_mut(filters).zip(contributions[start..].chunks(columns))
                    {
                        out.iter_mut()
                            .zip(contributions)
                            .for_each(|(out, &contribution)| *out = out.plus(contribution));
                    }
                }
            }
        }
        Ok(())
    })
}
