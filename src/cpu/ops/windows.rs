//! The windows of a convolution as the rows of a matrix.

use super::image::Image;
use super::left::{Gatherer, Left, copier};
use super::matrix::Factor;
use crate::cpu::context::Context;
use crate::error::Result;

/// For each group, a matrix with one row for each output pixel: its window, tap by tap.
pub struct Windows<'a, T> {
    pub image: Image<'a, T>,
    pub groups: usize,
}

/// Taps that are neighbours both in the image and in the window.
#[derive(Clone, Copy)]
struct Run {
    from: usize,
    to: usize,
    len: usize,
}

impl<T: Factor> Left<T> for Windows<'_, T> {
    fn gatherer<'a>(&'a self, _: Context<'a>) -> Result<Gatherer<'a, T>> {
        let image = &self.image;
        let channels = self.image.channels / self.groups;
        let depth = image.kernel_len() * channels;
        let mut runs = Vec::<Run>::new();
        copier(move |group, rows, band: &mut [T]| {
            image.stretches(rows, &mut |stretch| {
                runs.clear();
                for tap in stretch.taps {
                    let from = tap.start + group * channels;
                    let to = tap.index * channels;
                    match runs.last_mut() {
                        Some(run) if (run.from + run.len, run.to + run.len) == (from, to) => run.len += channels,
                        _ => runs.push(Run { from, to, len: channels }),
                    }
                }
                let out = &mut band[stretch.pixels.start * depth..stretch.pixels.end * depth];
                if stretch.taps.len() < image.kernel_len() {
                    out.fill(T::default());
                }
                for &Run { from, to, len } in &runs {
                    let pixels = out.chunks_exact_mut(depth).enumerate();
                    copy(len, pixels.map(|(pixel, out)| (&image.data[from + pixel * stretch.step..], &mut out[to..])));
                }
            });
        })
    }
}

/// Copies the first `len` elements of each source. In a network's first layer they are too few to repay a call.
#[inline(always)]
fn copy<'a, T: Factor>(len: usize, pairs: impl Iterator<Item = (&'a [T], &'a mut [T])>) {
    /// As two pieces of a fixed size, which may overlap.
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
