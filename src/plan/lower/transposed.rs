//! Transposed convolutions, as plain convolutions whose filters give the phases of the stride.
//!
//! Along an axis, output `o` is phase `(o + before) % stride` of cell `(o + before) / stride`. Tap `t` of the kernel
//! belongs to phase `t * dilation % stride`, and reads input `cell - t * dilation / stride`. Phases that read the same
//! inputs share a convolution. No phase is filled up with taps of 0, through which a NaN would leave its window.

use super::convolution::{Patches, TO_CHANNELS_LAST, slides};
use super::product::Epilogue;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::plan::View;
use crate::plan::builder::{Builder, check_window};
use crate::tensor::Layout;

/// The most convolutions that one layer becomes.
const MOST_PARTS: usize = 64;
/// A few bytes of a model can ask for any stride.
const LARGEST_STRIDE: usize = 1 << 12;

/// Neighbouring phases of one axis whose taps read the same inputs.
#[derive(Clone, Copy)]
struct Phases {
    first: usize,
    count: usize,
    /// The first phase's first tap. That of each later phase is the next one of the kernel.
    first_tap: usize,
    /// From one of a phase's taps to the next.
    tap_step: usize,
    /// How the cells slide over the input. Its kernel is 0 for phases that no tap reaches.
    cells: WindowAxis,
}

impl Phases {
    fn all(slide: WindowAxis) -> Vec<Self> {
        let WindowAxis { stride, dilation, .. } = slide;
        let first_cell = slide.before.div_euclid(stride as isize);
        let last_cell = (slide.before + slide.output as isize - 1).div_euclid(stride as isize);
        let tap_step = (1..=stride).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(stride);
        let mut first_taps = vec![slide.kernel; stride];
        (0..tap_step.min(slide.kernel)).for_each(|tap| first_taps[tap * dilation % stride] = tap);

        let mut all: Vec<Self> = Vec::new();
        for (phase, first_tap) in first_taps.into_iter().enumerate() {
            let cells = WindowAxis {
                input: slide.input,
                output: (last_cell - first_cell + 1) as usize,
                kernel: (slide.kernel - first_tap).div_ceil(tap_step),
                dilation: tap_step * dilation / stride,
                before: (first_tap * dilation / stride) as isize - first_cell,
                ..WindowAxis::UNIT
            };
            let continues =
                |last: &Self| last.cells == cells && (cells.kernel == 0 || last.first_tap + last.count == first_tap);
            match all.last_mut().filter(|last| continues(last)) {
                Some(last) => last.count += 1,
                None => all.push(Self { first: phase, count: 1, first_tap, tap_step, cells }),
            }
        }
        all
    }
}

impl Builder {
    pub(super) fn transposed_convolution(
        &mut self,
        x: &View,
        weight: &View,
        window: &Window,
        groups: usize,
        output_padding: &[usize],
        epilogue: &Epilogue,
    ) -> Result<View> {
        let [down, across] = slides(x, |axis, size| {
            window.slide_transposed(axis, size, weight.shape()[2 + axis], output_padding[axis])
        })?;
        check_window(down.stride.max(across.stride) <= LARGEST_STRIDE)?;
        let [rows, columns] = [down, across].map(Phases::all);
        check_window(rows.len() * columns.len() <= MOST_PARTS)?;

        let x = self.planar(x)?;
        let weight = self.planar(weight)?;
        let [images, channels, filters] = [x.shape()[0], x.shape()[1] / groups, weight.shape()[1]];
        let weight = self.reshape(&weight, &[groups, channels, filters, down.kernel, across.kernel])?;
        let bias = epilogue.bias.map(|bias| self.reshape(bias, &[groups, 1, 1, filters])).transpose()?;
        let image = self.grouped_rows(&x, groups)?;

        let [height, width] = [rows[0].cells.output, columns[0].cells.output];
        let whole = [images, groups * filters, height * down.stride, width * across.stride];
        let result = self.activation(self.capabilities.storage, &whole, &TO_CHANNELS_LAST, true)?;
        let by_phase = self.reshape(&result, &[images, groups, filters, height, down.stride, width, across.stride])?;
        let by_phase = by_phase.permute(&[0, 3, 5, 1, 4, 6, 2]);
        for (row, column) in rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column))) {
            let part = by_phase.slice(4, row.first, row.count).slice(5, column.first, column.count);
            let sums = match (row.cells.kernel * column.cells.kernel, &bias) {
                (0, Some(bias)) => bias.clone(),
                (0, None) => self.zeros(&[])?,
                _ => self.convolve_phases(&image, &weight, bias.as_ref(), [row, column], part.shape())?,
            };
            self.copy(&sums, &part)?;
        }
        let skipped = |slide: WindowAxis| slide.before.rem_euclid(slide.stride as isize) as usize;
        let cropped = result.slice(2, skipped(down), down.output).slice(3, skipped(across), across.output);
        self.reshape(&cropped, epilogue.shape)
    }

    /// The sums of some phases, of `shape`: `[images, cells down, cells across, groups, phases down, phases across,
    /// filters]`. `weight` is `[groups, channels, filters, taps down, taps across]`.
    fn convolve_phases(
        &mut self,
        image: &View,
        weight: &View,
        bias: Option<&View>,
        [row, column]: [Phases; 2],
        shape: &[usize],
    ) -> Result<View> {
        let (cells, phases) = shape.split_at(3);
        let groups = phases[0];
        let per_group: usize = phases[1..].iter().product();
        let channels = weight.shape()[1];
        let [group, channel, filter, down, across] = [0, 1, 2, 3, 4].map(|axis| weight.layout.strides[axis]);
        let taps = Layout {
            shape: [phases, &[row.cells.kernel, column.cells.kernel, channels]].concat(),
            strides: vec![group, down, across, filter, row.tap_step * down, column.tap_step * across, channel],
            offset: weight.layout.offset + row.first_tap * down + column.first_tap * across,
        };
        let rows = self.checked_rows(&taps.shape)?;
        let packed = self.overlay(weight, rows.clone(), [(taps, rows)].into_iter())?;
        let filters = self.reshape(&packed, &[groups, per_group, row.cells.kernel * column.cells.kernel, channels])?;
        let window = [row.cells, column.cells];
        let patches = Patches { image: image.clone(), filters, window, reversed: true, skipped_channels: [0; 2] };

        let bias = bias.map(|bias| {
            let repeated = self.spread(bias, phases)?;
            self.reshape(&repeated, &[groups * per_group])
        });
        let bias = bias.transpose()?;
        let planes = [cells[0], groups * per_group, cells[1], cells[2]];
        let sums = self.multiply(patches, &Epilogue { bias: bias.as_ref(), ..Epilogue::none(&planes) })?;
        self.reshape(&sums.permute(&TO_CHANNELS_LAST), shape)
    }
}
