//! A line buffer: the few lines of an image that a window spans, computed as it slides so that they stay in cache.

use crate::cpu::context::OpContext;
use crate::cpu::memory::{PooledBuffer, try_filled};
use crate::cpu::ops::gemm::{Lhs, RowReader};
use crate::cpu::ops::sliding_window::{Tap, WindowedImage, dilated_size};
use crate::error::Result;

/// Lines are numbered through the whole batch. A line's slot is its number modulo the window's height.
pub struct LineBuffer<'a> {
    read: RowReader<'a, f32>,
    width: usize,
    /// The elements in a line.
    len: usize,
    slots: PooledBuffer<f32>,
    /// The line in each slot.
    held: Vec<Option<usize>>,
    taps: Vec<Tap>,
}

impl<'a> LineBuffer<'a> {
    /// `source` has the pixels of `image`, which is 2-D and has no gaps.
    pub fn new(cx: OpContext<'a>, source: &'a dyn Lhs<f32>, image: &WindowedImage<f32>) -> Result<Self> {
        let [_, vertical, horizontal] = image.window_axes;
        let height = dilated_size(&vertical).min(vertical.input);
        let width = horizontal.input;
        let len = horizontal.input * image.channels;
        let slots = cx.allocate(&[height, len])?;
        let held = try_filled(height, None)?;
        Ok(Self { read: source.row_reader(cx)?, width, len, slots, held, taps: Vec::new() })
    }

    /// Computes the lines that one window's `taps` lie on. Returns the buffer, and the taps relative to that buffer.
    pub fn load_window(&mut self, taps: &[Tap]) -> Result<(&[f32], &[Tap])> {
        self.taps.clear();
        for tap in taps {
            let line = tap.start / self.len;
            let slot = line % self.held.len();
            if self.held[slot].replace(line) != Some(line) {
                let out = &mut self.slots[slot * self.len..][..self.len];
                (self.read)(0, line * self.width..(line + 1) * self.width, out)?;
            }
            self.taps.push(Tap { start: tap.start - (line - slot) * self.len, ..*tap });
        }
        Ok((&self.slots, &self.taps))
    }
}
