//! Transposed convolutions, as plain convolutions that each compute some phases of the stride (sub-pixel convolution).
//!
//! Along one axis, output `o` is phase `(o + before) % stride` of cell `(o + before) / stride`. Tap `t` of the kernel
//! belongs to phase `t * dilation % stride`, and reads input `cell - t * dilation / stride`. Phases that read the same
//! inputs share one convolution. No phase is padded with taps of 0, because those would spread a NaN beyond its window.

use super::convolution::ImplicitGemm;
use super::image::{TO_CHANNELS_LAST, check_filter_padding, check_window, window_axes};
use super::matmul::GemmEpilogue;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Piece, View};
use crate::tensor::Layout;

/// The most convolutions that one layer becomes.
const MAX_CONVOLUTIONS: usize = 64;
/// A few bytes of a model file can ask for any stride.
const MAX_STRIDE: usize = 1 << 12;

/// Neighbouring phases of one axis whose taps read the same inputs.
#[derive(Clone, Copy)]
struct PhaseGroup {
    first: usize,
    count: usize,
    /// The first tap of the first phase. Each later phase starts one tap further on.
    first_tap: usize,
    /// The distance between two taps of one phase.
    tap_step: usize,
    /// The window with which the cells slide over the input. Its kernel size is 0 for phases that no tap reaches.
    cells: WindowAxis,
}

impl PhaseGroup {
    fn all(axis: WindowAxis) -> Vec<Self> {
        let WindowAxis { stride, dilation, .. } = axis;
        let first_cell = axis.before.div_euclid(stride as isize);
        let last_cell = (axis.before + axis.output as isize - 1).div_euclid(stride as isize);
        let tap_step = (1..=stride).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(stride);
        let mut first_taps = vec![axis.kernel; stride];
        for tap in 0..tap_step.min(axis.kernel) {
            first_taps[tap * dilation % stride] = tap;
        }

        let mut all: Vec<Self> = Vec::new();
        for (phase, first_tap) in first_taps.into_iter().enumerate() {
            let cells = WindowAxis {
                input: axis.input,
                output: (last_cell - first_cell + 1) as usize,
                kernel: (axis.kernel - first_tap).div_ceil(tap_step),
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

impl NodeBuilder<'_> {
    pub(super) fn transposed_convolution(
        &mut self,
        x: &View,
        weight: &View,
        window: &Window,
        groups: usize,
        output_padding: &[usize],
        epilogue: &GemmEpilogue,
    ) -> Result<View> {
        let [vertical, horizontal] = window_axes(x, &|axis, size| {
            window.slide_transposed(axis, size, weight.shape()[2 + axis], output_padding[axis])
        })?;
        check_window(vertical.stride.max(horizontal.stride) <= MAX_STRIDE)?;
        let rows = PhaseGroup::all(vertical);
        let columns = PhaseGroup::all(horizontal);
        check_window(rows.len() * columns.len() <= MAX_CONVOLUTIONS)?;

        let x = self.with_two_spatial_axes(x)?;
        let weight = self.with_two_spatial_axes(weight)?;
        let images = x.shape()[0];
        let channels = x.shape()[1] / groups;
        let filters = weight.shape()[1];
        let weight = self.reshape(&weight, &[groups, channels, filters, vertical.kernel, horizontal.kernel])?;
        let bias = epilogue.bias.map(|bias| self.reshape(bias, &[groups, 1, 1, filters])).transpose()?;
        let image = self.grouped_rows(&x, groups)?;

        let height = rows[0].cells.output;
        let width = columns[0].cells.output;
        let whole = [images, groups * filters, height * vertical.stride, width * horizontal.stride];
        let result = self.activation(self.config.storage, &whole, &TO_CHANNELS_LAST, true)?;
        let by_phase =
            self.reshape(&result, &[images, groups, filters, height, vertical.stride, width, horizontal.stride])?;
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
        let skipped = |axis: WindowAxis| axis.before.rem_euclid(axis.stride as isize) as usize;
        let cropped =
            result.slice(2, skipped(vertical), vertical.output).slice(3, skipped(horizontal), horizontal.output);
        self.reshape(&cropped, epilogue.shape)
    }

    /// Convolves one group of phases of each axis. The result has `shape`:
    /// `[images, cells y, cells x, groups, phases y, phases x, filters]`. `weight` is
    /// `[groups, channels, filters, taps y, taps x]`.
    fn convolve_phases(
        &mut self,
        image: &View,
        weight: &View,
        bias: Option<&View>,
        [row, column]: [PhaseGroup; 2],
        shape: &[usize],
    ) -> Result<View> {
        let (cells, phases) = shape.split_at(3);
        let groups = phases[0];
        let per_group: usize = phases[1..].iter().product();
        let channels = weight.shape()[1];
        let [group, channel, filter, tap_y, tap_x] = [0, 1, 2, 3, 4].map(|axis| weight.layout.strides[axis]);
        let taps = Layout {
            shape: [phases, &[row.cells.kernel, column.cells.kernel, channels]].concat(),
            strides: vec![group, tap_y, tap_x, filter, row.tap_step * tap_y, column.tap_step * tap_x, channel],
            offset: weight.layout.offset + row.first_tap * tap_y + column.first_tap * tap_x,
        };
        let rows = self.checked_padded_rows(&taps.shape)?;
        check_filter_padding(weight, &rows, 1)?;
        let packed = self.zero_padded(weight, rows.clone(), vec![Piece { from: taps, to: rows }])?;
        let filters = self.reshape(&packed, &[groups, per_group, row.cells.kernel * column.cells.kernel, channels])?;
        let window = [row.cells, column.cells];
        let operands = ImplicitGemm {
            image: image.clone(),
            filters,
            quantized: None,
            window,
            reversed: true,
            skipped_channels: [0; 2],
        };

        let bias = bias.map(|bias| {
            let repeated = self.broadcast(bias, phases)?;
            self.reshape(&repeated, &[groups * per_group])
        });
        let bias = bias.transpose()?;
        let planes = [cells[0], groups * per_group, cells[1], cells[2]];
        let sums =
            self.implicit_gemm(operands, &GemmEpilogue { bias: bias.as_ref(), ..GemmEpilogue::none(&planes) })?;
        self.reshape(&sums.permute(&TO_CHANNELS_LAST), shape)
    }
}
