//! How a product is cut into jobs: into bands of rows, and those into spans of columns.

use std::ops::Range;

use super::kernel::ROWS;
use super::strips::panel_width;

/// The most rows in a band.
pub const BAND: usize = 11 * ROWS;
/// Jobs for each thread, so that they finish at about the same time. Bands are shortened to make a few, and columns are
/// cut to make many.
const FEW: usize = 2;
const MANY: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    rows: usize,
    /// In each batch.
    bands: usize,
    /// The most columns of a group in one job, unless a job takes a whole band.
    pub span: Option<usize>,
}

impl Tiling {
    /// For `batches * groups` products of `[rows, depth] @ [depth, columns]`, whose output is not empty.
    pub fn of([batches, groups]: [usize; 2], [rows, depth, columns]: [usize; 3], threads: usize) -> Self {
        let tallest = Self { rows, bands: rows.div_ceil(BAND), span: None };
        if threads == 1 {
            return tallest;
        }
        let few = FEW * threads;
        let many = MANY * threads;
        // A thread with whole bands reads all the weights, but mostly rows that its own core wrote.
        let has_small_weights = depth * columns <= rows.saturating_mul(depth + columns);
        let whole = if has_small_weights { tallest.with_bands(few.div_ceil(batches), threads) } else { tallest };
        if batches * whole.bands >= if has_small_weights { threads } else { many } {
            return whole;
        }
        let span = columns.div_ceil(many.div_ceil(batches * whole.bands * groups));
        let span = span.next_multiple_of(panel_width(depth, columns)).min(columns);
        let spans = groups * columns.div_ceil(span);
        Self { span: (spans > 1).then_some(span), ..whole.with_bands(few.div_ceil(batches * spans), 1) }
    }

    /// With at least `count` bands, and a multiple of `step`, as far as each keeps two tiles of rows.
    fn with_bands(self, count: usize, step: usize) -> Self {
        let wanted = count.max(self.bands).next_multiple_of(step);
        Self { bands: wanted.min(self.rows.div_ceil(ROWS) / 2).max(self.bands), ..self }
    }

    /// The rows of each band of a batch. Their heights differ by a tile at most.
    pub fn bands(self) -> impl Iterator<Item = Range<usize>> {
        let tiles = self.rows.div_ceil(ROWS) as u64;
        let bands = self.bands as u64;
        let start = move |band: usize| self.rows.min((band as u64 * tiles / bands) as usize * ROWS);
        (0..self.bands).map(move |band| start(band)..start(band + 1))
    }

    /// The most rows in any of them.
    pub fn height(self) -> usize {
        self.rows.min(self.rows.div_ceil(ROWS).div_ceil(self.bands) * ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_cover_the_rows_and_none_is_empty_or_too_tall() {
        for (rows, threads) in (1..900).flat_map(|rows| [1, 2, 3, 4, 16, 64].map(|threads| (rows, threads))) {
            for (depth, columns) in [(16, 24), (960, 160)] {
                let tiling = Tiling::of([1, 1], [rows, depth, columns], threads);
                let mut end = 0;
                assert!(tiling.height() <= BAND, "{tiling:?}");
                for band in tiling.bands() {
                    assert!(band.start == end && (1..=tiling.height()).contains(&band.len()), "{band:?} of {tiling:?}");
                    end = band.end;
                }
                assert_eq!(end, rows);
            }
        }
    }

    #[test]
    fn few_rows_and_small_weights_keep_every_thread_equally_busy() {
        for (threads, most) in [(2, 100), (4, 52), (8, 28), (16, 16)] {
            let tiling = Tiling::of([1, 1], [196, 64, 384], threads);
            let heights = Vec::from_iter(tiling.bands().map(|band| band.len()));
            assert_eq!((tiling.span, heights.len() % threads), (None, 0));
            let shares = heights.chunks(heights.len() / threads).map(|share| share.iter().sum());
            assert_eq!(shares.max(), Some(most));
        }
    }

    #[test]
    fn large_weights_are_shared_by_columns_before_rows() {
        for ([rows, depth, columns], bands) in [([49, 512, 1024], 1), ([128, 384, 384], 2), ([49, 960, 160], 3)] {
            let tiling = Tiling::of([1, 1], [rows, depth, columns], 4);
            assert_eq!((tiling.bands, tiling.span), (bands, Some(64)));
        }
    }
}
