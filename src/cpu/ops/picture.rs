//! The `ResizePicture` operator: resizes and crops images. Pillow's filters work on the bytes, in fixed point.

use super::call::OpCall;
use super::movement::AxisSplit;
use super::resize::resample;
use crate::cpu::context::OpContext;
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{PicturePass, PictureResize, ResizeFilter, WEIGHT_BITS};
use crate::tensor::DType;

const CHANNELS_LAST: [usize; 4] = [0, 1, 2, 3];
/// How many bytes of a row a vertical pass sums at once.
const STRIP: usize = 64;

pub fn resize(call: &OpCall, filter: ResizeFilter) -> Result<CpuValue> {
    let x = call.input(0)?;
    let sizes = call.parameter(1)?;
    let starts = call.parameter(2)?;
    let PictureResize { rows, passes } =
        PictureResize::new(filter, x.shape(), call.shape, sizes.as_ref(), starts.as_ref())?;
    passes.iter().try_fold(x.slice(1, rows.start, rows.len()), |x, pass| match x.dtype {
        _ if pass.is_crop => Ok(x.slice(pass.axis, pass.firsts[0], pass.firsts.len())),
        DType::U8 => resample_bytes(call.cx, &x, pass),
        _ => resample(call.cx, &x, &CHANNELS_LAST, pass.axis, &pass.taps()),
    })
}

fn resample_bytes(cx: OpContext, x: &CpuValue, pass: &PicturePass) -> Result<CpuValue> {
    let weights = pass.fixed_point_weights();
    let split = AxisSplit::new(cx, x, &CHANNELS_LAST, pass.axis, pass.firsts.len())?;
    split.build(cx, pass.axis, |position, out: &mut [u8], block| {
        let weights = &weights[position * pass.width..][..pass.width];
        let window = &block[pass.firsts[position] * out.len()..];
        vectorized(
            #[inline(always)]
            || match out.len() {
                1 => weighted_sum::<1>(out, window, 1, weights),
                3 => weighted_sum::<3>(out, window, 3, weights),
                4 => weighted_sum::<4>(out, window, 4, weights),
                stride => weighted_rows(out, window, stride, weights),
            },
        );
    })
}

#[inline(always)]
fn weighted_rows(out: &mut [u8], window: &[u8], stride: usize, weights: &[i32]) {
    let whole = stride - stride % STRIP;
    for start in (0..whole).step_by(STRIP) {
        weighted_sum::<STRIP>(&mut out[start..], &window[start..], stride, weights);
    }
    for start in whole..stride {
        weighted_sum::<1>(&mut out[start..], &window[start..], stride, weights);
    }
}

/// Fills the first `N` bytes of `out` from runs of `N` bytes that lie `stride` apart in `window`, one for each weight.
#[inline(always)]
fn weighted_sum<const N: usize>(out: &mut [u8], window: &[u8], stride: usize, weights: &[i32]) {
    let mut sums = [1_i32 << (WEIGHT_BITS - 1); N];
    for (tap, &weight) in weights.iter().enumerate() {
        let bytes = &window[tap * stride..][..N];
        for lane in 0..N {
            sums[lane] += weight * i32::from(bytes[lane]);
        }
    }
    out[..N].copy_from_slice(&sums.map(|sum| (sum >> WEIGHT_BITS).clamp(0, 255) as u8));
}
