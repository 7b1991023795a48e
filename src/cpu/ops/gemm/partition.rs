//! Partitions a GEMM into parallel jobs: into bands of rows (M), and the bands into spans of columns (N).

use std::ops::Range;

use super::microkernel::TILE_ROWS;
use super::packing::panel_width;

/// The most rows in a band, unless the weights are large.
pub const MAX_BAND_ROWS: usize = 11 * TILE_ROWS;
/// More weights than this do not stay in the L2 cache from one band to the next.
const MAX_CACHED_WEIGHTS: usize = 128 << 10;
/// With several jobs each, the threads finish at about the same time. Bands are shortened to reach the minimum, and
/// columns are split to reach the target.
const MIN_JOBS_PER_THREAD: usize = 2;
const TARGET_JOBS_PER_THREAD: usize = 4;

/// Returns the most rows in a band, for weights of the shape `[k, n]`.
pub fn band_rows(k: usize, n: usize) -> usize {
    if k * n > MAX_CACHED_WEIGHTS { 2 * MAX_BAND_ROWS } else { MAX_BAND_ROWS }
}

#[derive(Clone, Copy, Debug)]
pub struct Partition {
    rows: usize,
    /// The number of bands in each batch.
    bands: usize,
    /// The most columns of a group in one job, unless a job takes a whole band.
    pub span: Option<usize>,
}

impl Partition {
    /// Partitions `batches * groups` GEMMs of `[rows, k] @ [k, n]`, whose output is not empty.
    pub fn of([batches, groups]: [usize; 2], [rows, k, n]: [usize; 3], threads: usize) -> Self {
        let tallest = Self { rows, bands: rows.div_ceil(band_rows(k, n)), span: None };
        if threads == 1 {
            return tallest;
        }
        let min_jobs = MIN_JOBS_PER_THREAD * threads;
        let target_jobs = TARGET_JOBS_PER_THREAD * threads;
        // A thread with whole bands reads all the weights, but mostly rows that its own core wrote.
        let has_small_weights = k * n <= rows.saturating_mul(k + n);
        let whole = if has_small_weights { tallest.with_bands(min_jobs.div_ceil(batches), threads) } else { tallest };
        if batches * whole.bands >= if has_small_weights { threads } else { target_jobs } {
            return whole;
        }
        let panel = panel_width(k, n);
        let widest = n.div_ceil(target_jobs.div_ceil(batches * whole.bands * groups)).next_multiple_of(panel).min(n);
        // Narrower spans or a few more bands may divide among the threads more evenly.
        let mut best = (usize::MAX, whole);
        for span in [widest, (widest / 2).next_multiple_of(panel).clamp(panel, widest)] {
            let spans = groups * n.div_ceil(span);
            let fewest = whole.with_bands(min_jobs.div_ceil(batches * spans), 1);
            for extra in 0..=2 {
                let split = Self { span: (spans > 1).then_some(span), ..fewest.with_bands(fewest.bands + extra, 1) };
                let rounds = (batches * split.bands * spans).div_ceil(threads);
                // Fetching a job's weights takes about as long as one more tile of rows.
                let time = rounds * span * (rows.div_ceil(split.bands) + TILE_ROWS);
                if time < best.0 {
                    best = (time, split);
                }
            }
        }
        best.1
    }

    /// Raises the number of bands to at least `count` and a multiple of `step`, as far as each band keeps two tiles of
    /// rows.
    fn with_bands(self, count: usize, step: usize) -> Self {
        let wanted = count.max(self.bands).next_multiple_of(step);
        Self { bands: wanted.min(self.rows.div_ceil(TILE_ROWS) / 2).max(self.bands), ..self }
    }

    /// Yields each band of each batch, as the index of the batch and the band's rows. The heights of the bands differ
    /// by a tile at most.
    pub fn bands_of_batches(self, batches: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let tiles = self.rows.div_ceil(TILE_ROWS) as u64;
        let start = move |band: usize| self.rows.min((band as u64 * tiles / self.bands as u64) as usize * TILE_ROWS);
        (0..batches * self.bands).map(move |index| {
            let band = index % self.bands;
            (index / self.bands, start(band)..start(band + 1))
        })
    }

    /// Returns the height of the tallest band.
    pub fn height(self) -> usize {
        self.rows.min(self.rows.div_ceil(TILE_ROWS).div_ceil(self.bands) * TILE_ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_cover_the_rows_and_none_is_empty_or_too_tall() {
        for (rows, threads) in (1..900).flat_map(|rows| [1, 2, 3, 4, 16, 64].map(|threads| (rows, threads))) {
            for (k, n) in [(16, 24), (960, 160)] {
                let partition = Partition::of([1, 1], [rows, k, n], threads);
                let mut end = 0;
                assert!(partition.height() <= band_rows(k, n), "{partition:?}");
                for (_, band) in partition.bands_of_batches(1) {
                    assert!(
                        band.start == end && (1..=partition.height()).contains(&band.len()),
                        "{band:?} of {partition:?}"
                    );
                    end = band.end;
                }
                assert_eq!(end, rows);
            }
        }
    }

    #[test]
    fn few_rows_and_small_weights_keep_every_thread_equally_busy() {
        for (threads, most) in [(2, 100), (4, 52), (8, 28), (16, 16)] {
            let partition = Partition::of([1, 1], [196, 64, 384], threads);
            let heights = Vec::from_iter(partition.bands_of_batches(1).map(|(_, band)| band.len()));
            assert_eq!((partition.span, heights.len() % threads), (None, 0));
            let shares = heights.chunks(heights.len() / threads).map(|share| share.iter().sum());
            assert_eq!(shares.max(), Some(most));
        }
    }

    #[test]
    fn large_weights_are_shared_by_columns_before_rows() {
        for ([rows, k, n], bands) in
            [([49, 512, 1024], 1), ([128, 384, 384], 2), ([49, 960, 160], 4), ([128, 576, 576], 3)]
        {
            let partition = Partition::of([1, 1], [rows, k, n], 4);
            assert_eq!((partition.bands, partition.span), (bands, Some(64)));
        }
    }
}
