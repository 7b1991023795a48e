//! The tile shapes of `matmul_coopmat` and `matmul_portable`, and which of them suits a product.

use super::KernelTarget;

/// Shared memory is counted in chunks of this many bytes.
pub const CHUNK_BYTES: u32 = 16;

/// How a workgroup shares out its tile. A worker is a subgroup on the matrix tier, and a thread on the portable one.
#[derive(Clone, Copy)]
struct Split {
    workers: Extent,
    /// What each worker owns: fragments, or else rows, runs of four columns and runs of four depths.
    own: Extent,
}

#[derive(Clone, Copy)]
struct Extent {
    down: u32,
    across: u32,
    deep: u32,
}

const fn split(workers: [u32; 3], own: [u32; 3]) -> Split {
    Split {
        workers: Extent { down: workers[0], across: workers[1], deep: workers[2] },
        own: Extent { down: own[0], across: own[1], deep: own[2] },
    }
}

/// Each costs a compile at load, so there are few.
pub const VARIANTS: usize = 7;

/// Those that `benches/kernels.rs` showed to matter, largest first.
const MATRIX: [Split; VARIANTS] = [
    split([2, 4, 1], [4, 2, 4]),
    split([4, 2, 1], [2, 2, 4]),
    split([2, 2, 2], [2, 2, 4]),
    split([2, 1, 2], [2, 2, 2]),
    split([1, 2, 4], [2, 2, 2]),
    split([1, 1, 8], [2, 2, 2]),
    split([1, 1, 16], [1, 1, 2]),
];

/// Of twenty shapes timed on five networks on an H100, these, chosen by their prices, come within 6% of the best for
/// each layer on average.
const PORTABLE: [Split; VARIANTS] = [
    split([16, 8, 1], [8, 2, 4]),
    split([16, 8, 1], [4, 1, 4]),
    split([8, 8, 2], [8, 1, 4]),
    split([64, 2, 1], [2, 1, 4]),
    split([8, 8, 2], [4, 1, 4]),
    split([4, 8, 4], [8, 1, 4]),
    split([4, 4, 16], [4, 1, 2]),
];

/// The sizes of a batch of products.
pub struct Problem {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// A shape in one device's terms: the constants of the same names in the shaders.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub threads: u32,
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
    pub splits: u32,
    pub own_down: u32,
    pub own_across: u32,
    pub stages: u32,
    pub pass_down: u32,
}

/// Those that fit the device, each with an estimate of its time for `problem`, in microseconds.
pub fn priced(target: &KernelTarget, problem: &Problem) -> Vec<(Tile, f32)> {
    let splits = if target.fragment.is_some() { MATRIX } else { PORTABLE };
    splits.iter().filter_map(|&split| Tile::new(target, split)).map(|it| (it, it.cost(target, problem))).collect()
}

impl Tile {
    fn new(target: &KernelTarget, Split { workers, own }: Split) -> Option<Self> {
        /// The most results that a thread finishes in one pass, each of which holds registers.
        const MOST_FINISHES: u32 = 8;
        let (unit, lanes) = match target.fragment {
            Some(it) => (Extent { down: it.rows, across: it.columns, deep: it.depth }, target.caps.subgroup_size),
            None => (Extent { down: 1, across: 4, deep: 4 }, 1),
        };
        let threads = workers.down * workers.across * workers.deep * lanes;
        let rows = workers.down * own.down * unit.down;
        let columns = workers.across * own.across * unit.across;
        let depth = workers.deep * own.deep * unit.deep;
        let chunks = depth / target.chunk() as u32;
        let quads = columns / 4;
        let room = target.caps.shared_bytes / CHUNK_BYTES;
        let stage = (rows + columns) * (chunks + 1);

        let pass_down = if target.fragment.is_some() {
            let fits = |pass_down: &u32| {
                let pass_rows = workers.down * pass_down * unit.down;
                workers.deep * pass_rows * (quads + 1) <= room
                    && (*pass_down == 1 || pass_rows * quads <= MOST_FINISHES * threads)
            };
            (1..=own.down).rev().filter(|&count| own.down.is_multiple_of(count)).find(fits)?
        } else {
            ((workers.deep - 1) * rows * quads <= room).then_some(1)?
        };
        let stages = if target.fragment.is_some() && 2 * stage <= room { 2 } else { 1 };
        let divides = threads.is_multiple_of(chunks) && threads.is_multiple_of(quads);
        let tile = Self {
            threads,
            rows,
            columns,
            depth,
            splits: workers.deep,
            own_down: own.down,
            own_across: own.across,
            stages,
            pass_down,
        };
        (divides && stage <= room && threads <= target.caps.workgroup_threads).then_some(tile)
    }

    /// Workgroups that cover `problem`.
    pub fn count(&self, problem: &Problem) -> usize {
        problem.batches * problem.rows.div_ceil(self.rows as usize) * problem.columns.div_ceil(self.columns as usize)
    }

    fn cost(&self, target: &KernelTarget, problem: &Problem) -> f32 {
        let prices = if target.fragment.is_some() { &MATRIX_PRICES } else { &PORTABLE_PRICES };
        let results = (self.rows * self.columns) as f32;
        let depth = self.depth as f32;
        // A core works through its share of the tiles side by side, so they wait together but compute in turn.
        let tiles = self.count(problem).div_ceil(target.caps.cores as usize) as f32;
        let steps = problem.depth.div_ceil(self.depth as usize) as f32;
        let step = depth * ((self.rows + self.columns) as f32 * prices.fetch + results * prices.multiply);
        let finish = prices.tile + results * (prices.result + (self.splits - 1) as f32 * prices.split);
        steps * prices.wait + tiles * (steps * step + finish)
    }
}

/// Microseconds of one core.
struct Prices {
    /// For each step along the depth.
    wait: f32,
    /// For each element fetched, and each multiplication.
    fetch: f32,
    multiply: f32,
    /// For each tile, each of its results, and each partial sum added to one.
    tile: f32,
    result: f32,
    split: f32,
}

/// Fitted by least squares to the layers of ResNet-50, ViT, BERT and MiniLM on an H200.
const MATRIX_PRICES: Prices =
    Prices { wait: 0.17, fetch: 2.3e-5, multiply: 4.4e-7, tile: 0.24, result: 2.4e-4, split: 6e-5 };
/// Fitted likewise to ResNet-50, BERT, MobileNetV2, YOLO11n and waifu2x on an H100.
const PORTABLE_PRICES: Prices =
    Prices { wait: 0.225, fetch: 4.5e-5, multiply: 5.9e-6, tile: 0.0, result: 2.4e-4, split: 1.4e-4 };
