//! The tile shapes of `matmul_coopmat.comp` and `matmul_portable.comp`, with their split-K factors and cost model.

use super::target::KernelTarget;

/// Shared memory is counted in vectors of this many bytes.
pub const VECTOR_BYTES: u32 = 16;

/// The number of tile shapes in each tier. Each costs a compile at load, so there are few.
pub const SHAPES: usize = 7;
/// One more variant is `matmul_vector.comp`. Only `matmul_mma.comp` has more variants than this.
#[cfg(feature = "testing")]
pub const VARIANTS: usize = SHAPES + 1;

#[derive(Clone, Copy)]
pub struct Mnk {
    pub m: u32,
    pub n: u32,
    pub k: u32,
}

pub const fn mnk(m: u32, n: u32, k: u32) -> Mnk {
    Mnk { m, n, k }
}

/// The division of a tile among a workgroup's workers. A worker is a subgroup in the matrix tier, and a thread in the
/// portable tier.
struct TileShape {
    /// The grid of workers. Its extent along K is the split-K factor.
    workers: Mnk,
    /// Each worker's part, in fragments. In the portable tier a fragment is one row, four columns and one vector of K.
    per_worker: Mnk,
}

/// The shapes that `benches/kernels.rs` showed to matter, largest first.
const COOPMAT_SHAPES: [TileShape; SHAPES] = [
    TileShape { workers: mnk(2, 4, 1), per_worker: mnk(4, 2, 4) },
    TileShape { workers: mnk(4, 2, 1), per_worker: mnk(2, 2, 4) },
    TileShape { workers: mnk(2, 2, 2), per_worker: mnk(2, 2, 4) },
    TileShape { workers: mnk(2, 1, 2), per_worker: mnk(2, 2, 2) },
    TileShape { workers: mnk(1, 2, 4), per_worker: mnk(2, 2, 2) },
    TileShape { workers: mnk(1, 1, 8), per_worker: mnk(2, 2, 2) },
    TileShape { workers: mnk(1, 1, 16), per_worker: mnk(1, 1, 2) },
];

/// Twenty shapes were timed on five networks on an H100. With these seven, the cost model's pick is on average within
/// 6% of the best shape for each layer.
const PORTABLE_SHAPES: [TileShape; SHAPES] = [
    TileShape { workers: mnk(16, 8, 1), per_worker: mnk(8, 2, 4) },
    TileShape { workers: mnk(16, 8, 1), per_worker: mnk(4, 1, 4) },
    TileShape { workers: mnk(8, 8, 2), per_worker: mnk(8, 1, 4) },
    TileShape { workers: mnk(64, 2, 1), per_worker: mnk(2, 1, 4) },
    TileShape { workers: mnk(8, 8, 2), per_worker: mnk(4, 1, 4) },
    TileShape { workers: mnk(4, 8, 4), per_worker: mnk(8, 1, 4) },
    TileShape { workers: mnk(4, 4, 16), per_worker: mnk(4, 1, 2) },
];

/// The coefficients of the cost model, in microseconds of one SM.
struct TileCosts {
    /// The latency of one iteration along K, which the tiles on an SM overlap.
    iteration_latency: f32,
    per_load: f32,
    per_multiply: f32,
    per_tile: f32,
    per_output: f32,
    /// The cost of adding one split-K partial sum to one output.
    per_partial_sum: f32,
}

/// Fitted by least squares to the layers of ResNet-50, ViT, BERT and MiniLM on an H200.
const COOPMAT_COSTS: TileCosts = TileCosts {
    iteration_latency: 0.17,
    per_load: 2.3e-5,
    per_multiply: 4.4e-7,
    per_tile: 0.24,
    per_output: 2.4e-4,
    per_partial_sum: 6e-5,
};

/// Fitted by least squares to the layers of ResNet-50, BERT, MobileNetV2, YOLO11n and waifu2x on an H100.
const PORTABLE_COSTS: TileCosts = TileCosts {
    iteration_latency: 0.225,
    per_load: 4.5e-5,
    per_multiply: 5.9e-6,
    per_tile: 0.0,
    per_output: 2.4e-4,
    per_partial_sum: 1.4e-4,
};

/// The sizes of a batch of matmuls.
pub struct GemmSize {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    /// The taps times their channels, which are padded to whole vectors.
    pub k: usize,
    pub taps: usize,
    pub channels: usize,
    /// The elements of an operand that a kernel loads at once.
    pub vector_width: usize,
}

impl GemmSize {
    pub fn flops(&self) -> u64 {
        2 * (self.batches * self.m * self.n) as u64 * (self.taps * self.channels) as u64
    }
}

/// A tile shape for one device, as the specialisation constants of the matmul shaders.
#[derive(Clone, Copy, Debug)]
pub struct GemmTile {
    pub threads: u32,
    /// `TILE_M`, `TILE_N` and `TILE_K`.
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub split_k: u32,
    /// One worker's part of the tile, in the units that its shader gives for constants 9 and 10.
    pub fragments_m: u32,
    pub fragments_n: u32,
    /// `STAGES` in `matmul_coopmat.comp`, and `STAGED` in `matmul_mma.comp`.
    pub stages: u32,
    /// The fragments along M that each worker finishes in one pass of the epilogue.
    pub pass_fragments: u32,
}

pub struct TileCandidate {
    pub tile: GemmTile,
    /// The cost model's estimate of the kernel's time.
    pub microseconds: f32,
}

/// The tiles that fit the device, with their estimated times for a matmul of `size`.
pub fn candidates(target: &KernelTarget, size: &GemmSize) -> Vec<TileCandidate> {
    let shapes = if target.coopmat.is_some() { &COOPMAT_SHAPES } else { &PORTABLE_SHAPES };
    let mut candidates = Vec::new();
    for shape in shapes {
        if let Some(tile) = GemmTile::new(target, shape, size.vector_width as u32) {
            candidates.push(TileCandidate { tile, microseconds: tile.estimate(target, size) });
        }
    }
    candidates
}

impl GemmTile {
    /// Returns `None` if `shape` does not fit the device.
    fn new(target: &KernelTarget, &TileShape { workers, per_worker }: &TileShape, vector_width: u32) -> Option<Self> {
        /// The most quads that a thread finishes in one pass of the epilogue. Each of them holds registers.
        const MAX_EPILOGUE_QUADS: u32 = 8;
        let uses_tensor_cores = target.coopmat.is_some();
        let fragment = target.coopmat.map_or(mnk(1, 4, vector_width), |shape| mnk(shape.m, shape.n, shape.k));
        let worker_threads = if uses_tensor_cores { target.caps.subgroup_size } else { 1 };
        // Without split-K, every tile adds its products in the same order.
        let split_k = if target.is_batch_invariant { 1 } else { workers.k };
        let threads = workers.m * workers.n * split_k * worker_threads;
        let m = workers.m * per_worker.m * fragment.m;
        let n = workers.n * per_worker.n * fragment.n;
        let k = split_k * per_worker.k * fragment.k;
        let k_vectors = k / vector_width;
        let quads = n / 4;
        let shared_vectors = target.caps.shared_bytes / VECTOR_BYTES;
        let stage_vectors = (m + n) * (k_vectors + 1);

        let pass_fragments = if uses_tensor_cores {
            let fits = |&count: &u32| {
                let pass_rows = workers.m * count * fragment.m;
                per_worker.m.is_multiple_of(count)
                    && split_k * pass_rows * (quads + 1) <= shared_vectors
                    && (count == 1 || pass_rows * quads <= MAX_EPILOGUE_QUADS * threads)
            };
            (1..=per_worker.m).rev().find(fits)?
        } else {
            let partial_sums_fit = (split_k - 1) * m * quads <= shared_vectors;
            partial_sums_fit.then_some(1)?
        };
        let fits = threads.is_multiple_of(k_vectors)
            && threads.is_multiple_of(quads)
            && threads <= target.caps.workgroup_threads
            && stage_vectors <= shared_vectors;
        fits.then_some(Self {
            threads,
            m,
            n,
            k,
            split_k,
            fragments_m: per_worker.m,
            fragments_n: per_worker.n,
            stages: if uses_tensor_cores && 2 * stage_vectors <= shared_vectors { 2 } else { 1 },
            pass_fragments,
        })
    }

    /// The number of tiles, and so of workgroups, that cover a matmul of `size`.
    pub fn count(&self, size: &GemmSize) -> usize {
        size.batches * size.m.div_ceil(self.m as usize) * size.n.div_ceil(self.n as usize)
    }

    /// The time of a matmul of `size`, in microseconds.
    fn estimate(&self, target: &KernelTarget, size: &GemmSize) -> f32 {
        let costs = if target.coopmat.is_some() { &COOPMAT_COSTS } else { &PORTABLE_COSTS };
        let outputs = (self.m * self.n) as f32;
        let tiles_per_sm = self.count(size).div_ceil(target.caps.sm_count as usize) as f32;
        let iterations = size.k.div_ceil(self.k as usize) as f32;
        // A vector of codes costs about what a vector of floats does.
        let depth = (self.k as usize / size.vector_width * target.vector_width()) as f32;
        let iteration = depth * ((self.m + self.n) as f32 * costs.per_load + outputs * costs.per_multiply);
        let epilogue =
            costs.per_tile + outputs * (costs.per_output + (self.split_k - 1) as f32 * costs.per_partial_sum);
        // The tiles on an SM wait for memory together, but compute in turn.
        iterations * costs.iteration_latency + tiles_per_sm * (iterations * iteration + epilogue)
    }
}
