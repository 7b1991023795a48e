//! im2col: presents the windows of a convolution as the rows of a matrix, which is gathered a band at a time.

use std::ops::Range;

use crate::cpu::context::OpContext;
use crate::cpu::ops::gemm::{Lhs, RowReader, infallible_reader};
use crate::cpu::ops::matrix::{GemmElement, Matrix};
use crate::cpu::ops::sliding_window::WindowedImage;
use crate::error::Result;

/// For each group, a matrix with one row for each output pixel: its window, tap by tap.
pub struct Im2col<'a, T> {
    pub image: WindowedImage<'a, T>,
    pub groups: usize,
    pub rows: usize,
    /// The rows are cut into equal parts, which no band crosses, and each part is padded with one of these.
    pub paddings: &'a [T],
}

/// Taps that are neighbours both in the image and in the window.
#[derive(Clone, Copy)]
struct TapRun {
    from: usize,
    to: usize,
    len: usize,
}

impl<T: GemmElement> Lhs<T> for Im2col<'_, T> {
    fn view(&self, _: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        self.image.contiguous_windows(rows).filter(|_| self.groups == 1)
    }

    fn row_reader<'a>(&'a self, _: OpContext<'a>) -> Result<RowReader<'a, T>> {
        let image = &self.image;
        let channels = self.image.channels / self.groups;
        let k = image.kernel_len() * channels;
        let mut tap_runs = Vec::<TapRun>::new();
        infallible_reader(move |group, rows, band: &mut [T]| {
            let padding = self.paddings[rows.start / (self.rows / self.paddings.len())];
            image.for_each_run(rows, &mut |run| {
                tap_runs.clear();
                for tap in run.taps {
                    let from = tap.start + group * channels;
                    let to = tap.index * channels;
                    match tap_runs.last_mut() {
                        Some(last) if (last.from + last.len, last.to + last.len) == (from, to) => last.len += channels,
                        _ => tap_runs.push(TapRun { from, to, len: channels }),
                    }
                }
                let out = &mut band[run.pixels.start * k..run.pixels.end * k];
                if run.taps.len() < image.kernel_len() {
                    out.fill(padding);
                }
                for &TapRun { from, to, len } in &tap_runs {
                    let pixels = out.chunks_exact_mut(k).enumerate();
                    copy(len, pixels.map(|(pixel, out)| (&image.data[from + pixel * run.step..], &mut out[to..])));
                }
            });
        })
    }
}

/// Copies the first `len` elements of each source. In a network's first layer they are too few to repay a call to
/// `memcpy`.
#[inline(always)]
fn copy<'a, T: GemmElement>(len: usize, pairs: impl Iterator<Item = (&'a [T], &'a mut [T])>) {
    /// Copies two pieces of a fixed size, which may overlap.
    #[inline(always)]
    fn ends<T: Copy, const PIECE: usize>(source: &[T], out: &mut [T], len: usize) {
        let source = &source[..len];
        let out = &mut out[..len];
        out[..PIECE].copy_from_slice(&source[..PIECE]);
        out[len - PIECE..].copy_from_slice(&source[len - PIECE..]);
    }

    match len {
        3..=6 => pairs.for_each(|(source, out)| ends::<T, 3>(source, out, len)),
        8..=12 => pairs.for_each(|(source, out)| ends::<T, 8>(source, out, len)),
        13..=24 => pairs.for_each(|(source, out)| ends::<T, 12>(source, out, len)),
        _ => pairs.for_each(|(source, out)| out[..len].copy_from_slice(&source[..len])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_is_whole_and_goes_no_further() {
        let source = Vec::from_iter(1..=32);
        for len in 0..=32 {
            let mut out = [0; 32];
            copy(len, [(&source[..], &mut out[..])].into_iter());
            assert_eq!(out.split_at(len), (&source[..len], &[0; 32][len..]));
        }
    }
}
