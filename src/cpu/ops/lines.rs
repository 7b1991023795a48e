//! The few lines of an image that a window spans, computed as it slides, so that they never leave the core's cache.

use super::image::{Image, Tap, span};
use super::left::{Gatherer, Left};
use crate::cpu::context::Context;
use crate::cpu::memory::{Buffer, filled};
use crate::error::Result;

/// Lines are counted through the whole batch, and each has the slot of its number modulo the window's height.
pub struct Lines<'a> {
    gather: Gatherer<'a, f32>,
    width: usize,
    /// Elements in a line.
    len: usize,
    slots: Buffer<f32>,
    /// The line in each slot.
    held: Vec<Option<usize>>,
    taps: Vec<Tap>,
}

impl<'a> Lines<'a> {
    /// `source` has the pixels of `image`, which is 2-D and has no gaps.
    pub fn new(cx: Context<'a>, source: &'a dyn Left<f32>, image: &Image<f32>) -> Result<Self> {
        let [_, down, across] = image.slides;
        let height = span(&down).min(down.input);
        let width = across.input;
        let len = across.input * image.channels;
        let slots = cx.allocate(&[height, len])?;
        let held = filled(height, None)?;
        Ok(Self { gather: source.gatherer(cx)?, width, len, slots, held, taps: Vec::new() })
    }

    /// The lines that one window's `taps` lie on, and the same taps as they lie there.
    pub fn under(&mut self, taps: &[Tap]) -> Result<(&[f32], &[Tap])> {
        self.taps.clear();
        for tap in taps {
            let line = tap.start / self.len;
            let slot = line % self.held.len();
            if self.held[slot].replace(line) != Some(line) {
                let out = &mut self.slots[slot * self.len..][..self.len];
                (self.gather)(0, line * self.width..(line + 1) * self.width, out)?;
            }
            self.taps.push(Tap { start: tap.start - (line - slot) * self.len, ..*tap });
        }
        Ok((&self.slots, &self.taps))
    }
}
