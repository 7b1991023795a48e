//! Quantised constants: `F32` tensors whose elements lie in a [`QuantizedMatrix`].
//!
//! A matmul, a convolution, a recurrent layer and a table lookup read the matrix. Any other code decodes the tensor.

use super::quantized::{PANEL_ROWS, QuantizedFormat, QuantizedMatrix};

/// The elements of a tensor, as a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedElements {
    pub matrix: QuantizedMatrix,
    /// The tensor is `[depth, rows]`. Otherwise it is `[rows, channels, taps...]`, or has several axes for the rows.
    pub is_transposed: bool,
}

/// The ways in which kernels read a quantised constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightRole {
    /// A matmul's `[k, n]`, with a row of the matrix for each column.
    Columns,
    /// A convolution's `[filters, channels, taps...]`, or a table's `[entries, width]`.
    Rows,
    /// A recurrent layer's `[directions, gates * hidden, k]`. Each direction fills whole panels, and has no blocks.
    Gates,
}

impl QuantizedElements {
    /// Returns true if a kernel can read these elements in `role` when they have `shape`.
    pub fn suits(&self, role: WeightRole, shape: &[usize]) -> bool {
        let QuantizedFormat { rows, depth, taps, block, .. } = self.matrix.format;
        match (role, shape) {
            (WeightRole::Columns, _) => self.is_transposed && shape == [depth, rows],
            (WeightRole::Rows, [first, channels, kernel @ ..]) => {
                !self.is_transposed && [*first, *channels, kernel.iter().product()] == [rows, depth / taps, taps]
            }
            (WeightRole::Gates, &[directions, gate_rows, k]) => {
                let is_plain = !self.is_transposed && taps == 1 && block.is_none();
                is_plain && [directions * gate_rows, k] == [rows, depth] && gate_rows.is_multiple_of(PANEL_ROWS)
            }
            (WeightRole::Rows | WeightRole::Gates, _) => false,
        }
    }

    /// The element with this row-major index.
    pub fn get(&self, index: usize) -> f32 {
        let format = &self.matrix.format;
        if self.is_transposed {
            return self.matrix.element(index % format.rows, index / format.rows);
        }
        let in_row = index % format.depth;
        self.matrix.element(index / format.depth, in_row % format.taps * format.channels() + in_row / format.taps)
    }

    /// Writes all elements in row-major order.
    pub fn decode(&self, values: &mut [f32]) {
        let format = &self.matrix.format;
        let mut scratch = format.empty_row();
        let mut decoded = vec![0.0; format.depth];
        for row in 0..format.rows {
            self.matrix.decode_row(row, &mut scratch, &mut decoded);
            for (position, &value) in row_positions(format, self.is_transposed, row).zip(&decoded) {
                values[position] = value;
            }
        }
    }
}

/// Yields the row-major index in the tensor of each element of a `row` of its matrix.
pub fn row_positions(format: &QuantizedFormat, is_transposed: bool, row: usize) -> impl Iterator<Item = usize> + use<> {
    let (first, step) = row_stride(format, is_transposed, row);
    let channels = format.channels();
    (0..format.taps).flat_map(move |tap| (0..channels).map(move |channel| first + tap + channel * step))
}

/// Returns the position of a row's first element in its tensor, and the distance from one channel to the next.
pub fn row_stride(format: &QuantizedFormat, is_transposed: bool, row: usize) -> (usize, usize) {
    if is_transposed { (row, format.rows) } else { (row * format.depth, format.taps) }
}
