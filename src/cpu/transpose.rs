//! Transposes a matrix on one thread, with vector shuffles where the elements have four bytes.

use super::simd::{vector_starts, vectorized};

/// This many columns are interleaved at once. The compiler vectorises no wider interleaving.
const BLOCK_COLUMNS: usize = 8;
const BLOCK_ROWS: usize = 64;
/// With fewer rows the interleaving would not fill a vector.
const MIN_ROWS: usize = 8;

/// Copies a column-major matrix row-major. `stride` is the distance between the columns of `source`, and `width` the
/// distance between the rows of `out`.
pub fn transpose<T: Copy>(source: &[T], stride: usize, [rows, columns]: [usize; 2], out: &mut [T], width: usize) {
    if const { size_of::<T>() == 4 } && rows >= MIN_ROWS {
        if columns >= BLOCK_COLUMNS {
            return transpose_blocks(source, stride, [rows, columns], out, width);
        }
        if [columns, width] == [3, 3] {
            let pixels = &mut out.as_chunks_mut::<3>().0[..rows];
            return vectorized(
                #[inline(always)]
                || interleave(source, stride, pixels),
            );
        }
    }
    for column in 0..columns {
        for row in 0..rows {
            out[row * width + column] = source[column * stride + row];
        }
    }
}

fn transpose_blocks<T: Copy>(source: &[T], stride: usize, [rows, columns]: [usize; 2], out: &mut [T], width: usize) {
    vectorized(
        #[inline(always)]
        || {
            let mut block = [[source[0]; BLOCK_COLUMNS]; BLOCK_ROWS];
            for row in (0..rows).step_by(BLOCK_ROWS) {
                let block = &mut block[..BLOCK_ROWS.min(rows - row)];
                for column in vector_starts(columns, BLOCK_COLUMNS) {
                    interleave(&source[column * stride + row..], stride, block);
                    for (offset, piece) in block.iter().enumerate() {
                        out[(row + offset) * width + column..][..BLOCK_COLUMNS].copy_from_slice(piece);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn interleave<T: Copy, const COLUMNS: usize>(source: &[T], stride: usize, out: &mut [[T; COLUMNS]]) {
    let rows = out.len();
    let mut columns = [&source[..rows]; COLUMNS];
    for index in 0..COLUMNS {
        columns[index] = &source[index * stride..][..rows];
    }
    for row in 0..rows {
        for index in 0..COLUMNS {
            out[row][index] = columns[index][row];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transpose_of_any_shape_is_whole_and_leaves_the_gaps_alone() {
        for rows in [1, 7, 8, 33, 64, 70] {
            for (columns, width) in [(1, 1), (3, 3), (3, 4), (8, 8), (13, 16), (24, 25)] {
                let stride = rows + 2;
                let source = Vec::from_iter(1..=(columns * stride) as u32);
                let mut out = vec![0; rows * width];
                transpose(&source, stride, [rows, columns], &mut out, width);
                for (at, &actual) in out.iter().enumerate() {
                    let expected = if at % width < columns { source[at % width * stride + at / width] } else { 0 };
                    assert_eq!(actual, expected, "element {at} of {rows}x{columns}");
                }
            }
        }
    }
}
