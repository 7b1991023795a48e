//! Flash attention with `wgmma`. Each warpgroup takes 64 queries of one head through all the keys, a block at a time.
//!
//! The keys and values pass through a ring of stages. A workgroup's warpgroups are independent, so that one's softmax
//! overlaps with another's products. The scores stay in registers, where their layout is also that of the A operand of
//! the second product. A head is kept as one tile for every 64 of its elements.

use std::f32::consts::LOG2_E;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::attention_mask::{MaskRows, MaskStorage};
use super::attention_ranges::{KeyRanges, key_offset};
use super::counters::Counters;
use super::divisor::Divisor;
use super::memory::{
    Parameters, ROW_BYTES, ROW_VECTORS, ThreadGroup, VECTOR_BYTES, VECTOR_WIDTH, pack_f16, saturate, store_vector,
};
use super::module::{PtxDesc, WorkgroupResources, emit};
use super::softmax::OnlineSoftmax;
use super::tile::{MatrixRows, RowOrder, StageCursor, TileCopier, await_copies, commit_copies, shared_start, swizzled};
use super::values::{Address, Float, Int, List, Register, for_each, when};
use super::wgmma::{
    Accumulator, MatrixDescriptor, WARPGROUP_THREADS, WGMMA_K, WGMMA_M, await_products, start_products, warpgroup,
};

/// The elements of a head in one tile.
const TILE_WIDTH: u32 = ROW_VECTORS * VECTOR_WIDTH;

// The bits of `Arguments::flags`.
const MASK_ALIGNED: u32 = 2;
const ZERO_MASKED_ROWS: u32 = 4;

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct AttentionDesc {
    /// The keys in a block.
    pub keys: u32,
    /// The blocks that shared memory holds at once.
    pub stages: u32,
    pub warpgroups: u32,
    /// Heads are padded with zeros to this size, a multiple of 32.
    pub head_dim: u32,
    pub mask: MaskStorage,
    /// 1 if each query sees a range of keys, and otherwise 0. The mask is then a bias by distance.
    pub has_ranges: u32,
    /// 1 if the results saturate, and otherwise 0.
    pub saturates: u32,
}

impl PtxDesc for AttentionDesc {
    const NAME: &str = "flash_attention_wgmma";

    fn resources(&self) -> WorkgroupResources {
        WorkgroupResources {
            threads: self.warpgroups * WARPGROUP_THREADS,
            shared_bytes: self.warpgroups * self.warpgroup_bytes(),
        }
    }

    fn emit(&self) {
        let mut parameters = Parameters::default();
        let counters = Counters::read(&mut parameters);
        let block = QueryBlock::locate(self, Arguments::read(&mut parameters, self));
        let workgroup = ThreadGroup { barrier: Int::Literal(0), threads: self.resources().threads };
        // The last workgroup may have more warpgroups than there is work for.
        when(counters.await_inputs(&workgroup) & block.batch.lt(block.arguments.batches), || {
            let results = block.attend();
            block.store(&results, counters.header);
        });
        counters.signal_done(&workgroup);
    }
}

impl AttentionDesc {
    fn warpgroup_bytes(&self) -> u32 {
        self.bytes_of(WGMMA_M + 2 * self.stages * self.keys)
    }

    fn bytes_of(&self, rows: u32) -> u32 {
        rows * ROW_BYTES * self.head_dim.div_ceil(TILE_WIDTH)
    }
}

/// The queries, keys or values of all heads.
struct HeadMatrices {
    start: Address,
    /// The strides of batch, head and row, in vectors.
    strides: [Int; 3],
    rows: Int,
    row_vectors: Int,
}

struct Arguments {
    first_workgroup: Int,
    flags: Int,
    /// Dense `[batch, query, head, value_dim]`.
    result: Address,
    mask: Address,
    queries: HeadMatrices,
    keys: HeadMatrices,
    values: HeadMatrices,
    masking: Masking,
    batches: Int,
    query_blocks: Divisor,
    heads: Divisor,
    /// The number of query heads that share one head of keys and values.
    group_size: Divisor,
    /// The mask repeats after this many batches.
    windows: Divisor,
    scale: Float,
}

enum Masking {
    /// The mask's strides of batch, head, query and key, in elements.
    Strides([Int; 4]),
    /// The ranges, and the number of distances in a head's bias.
    Ranges(Address, Int),
}

impl Masking {
    fn read(parameters: &mut Parameters, desc: &AttentionDesc) -> Self {
        if desc.has_ranges == 0 {
            return Self::Strides(parameters.ints());
        }
        let ranges = parameters.address();
        let [distances, _padding] = parameters.ints();
        Self::Ranges(ranges, distances)
    }
}

impl HeadMatrices {
    fn read(parameters: &mut Parameters) -> Self {
        let start = parameters.address();
        let [batch, head, row, rows, row_vectors, _padding] = parameters.ints();
        Self { start, strides: [batch, head, row], rows, row_vectors }
    }
}

impl Arguments {
    fn read(parameters: &mut Parameters, desc: &AttentionDesc) -> Self {
        Self {
            first_workgroup: parameters.int(),
            flags: parameters.int(),
            result: parameters.address(),
            mask: parameters.address(),
            queries: HeadMatrices::read(parameters),
            keys: HeadMatrices::read(parameters),
            values: HeadMatrices::read(parameters),
            masking: Masking::read(parameters, desc),
            batches: parameters.int(),
            query_blocks: Divisor::read(parameters),
            heads: Divisor::read(parameters),
            group_size: Divisor::read(parameters),
            windows: Divisor::read(parameters),
            scale: parameters.float(),
        }
    }
}

/// The 64 queries of one warpgroup.
struct QueryBlock<'a> {
    desc: &'a AttentionDesc,
    arguments: Arguments,
    threads: ThreadGroup,
    /// The number of this thread within the warpgroup.
    thread: Int,
    /// The distance of the warpgroup's part of shared memory from the start.
    offset: Int,
    copier: TileCopier,
    batch: Int,
    head: Int,
    first_query: Int,
    /// The position of this thread's upper query among the warpgroup's.
    upper_row: Int,
}

impl<'a> QueryBlock<'a> {
    fn locate(desc: &'a AttentionDesc, arguments: Arguments) -> Self {
        let warpgroup = warpgroup();
        let thread = Int::thread() % WARPGROUP_THREADS;
        let number = (arguments.first_workgroup + Int::workgroup()) * desc.warpgroups + warpgroup;
        let (batch_head, block) = arguments.query_blocks.quotient_and_rest(number);
        let (batch, head) = arguments.heads.quotient_and_rest(batch_head);
        Self {
            desc,
            arguments,
            threads: ThreadGroup { barrier: warpgroup + 1, threads: WARPGROUP_THREADS },
            thread,
            offset: warpgroup * desc.warpgroup_bytes(),
            copier: TileCopier::new(thread, WARPGROUP_THREADS),
            batch,
            head,
            first_query: block * WGMMA_M,
            upper_row: Accumulator::upper_row(),
        }
    }

    fn attend(&self) -> Accumulator {
        let Self { desc, arguments, .. } = self;
        let blocks_ahead = desc.stages - 1;
        let queries = self.rows_of(&arguments.queries, self.head, self.first_query, RowOrder::Plain);
        self.copy_rows(self.offset, WGMMA_M, &arguments.queries, queries);
        let (shared_head, _) = arguments.group_size.quotient_and_rest(self.head);
        let ranges = self.key_ranges();
        let (first, key_count) =
            ranges.as_ref().map_or((Int::Literal(0), arguments.keys.rows), |it| (it.first, it.count));
        let sources = [&arguments.keys, &arguments.values]
            .map(|matrices| (matrices, self.rows_of(matrices, shared_head, first, RowOrder::ByLane)));
        // The queries come first in shared memory. Each stage then holds a block's keys and its values.
        let tile_starts = [WGMMA_M, WGMMA_M + desc.keys].map(|rows| self.offset + desc.bytes_of(rows));
        let [reading, writing] = [(); 2].map(|()| StageCursor::new(desc.stages, desc.bytes_of(2 * desc.keys), 0));
        let copy_block = |first_key: Int| {
            when(first_key.lt(key_count), || {
                for (start, (matrices, rows)) in tile_starts.into_iter().zip(sources) {
                    self.copy_rows(writing.offset + start, desc.keys, matrices, rows.lower(first_key));
                }
            });
            commit_copies();
            writing.advance();
        };
        for_each(blocks_ahead * desc.keys, desc.keys, copy_block);
        let query_tile = MatrixDescriptor::new(shared_start() + self.offset);
        let key_tile = MatrixDescriptor::new(shared_start() + tile_starts[0]);
        let value_tile = MatrixDescriptor::transposed(shared_start() + tile_starts[1], desc.keys * ROW_BYTES);
        let has_mask = desc.mask != MaskStorage::Absent;
        let mask = self.mask_rows();
        // A mask may be so large that it would overflow in base 2. Without one, the scale converts the scores.
        let scale = if has_mask { arguments.scale } else { arguments.scale * LOG2_E };
        let softmaxes = [(); 2].map(|()| OnlineSoftmax::new(if has_mask { LOG2_E } else { 1.0 }));
        let results = Accumulator::zeros(desc.head_dim);
        let scores = Accumulator::zeros(desc.keys);

        for_each(key_count, desc.keys, |first_key| {
            let terms = match (&arguments.masking, &ranges) {
                (&Masking::Ranges(_, distances), Some(ranges)) if has_mask => {
                    Some(ranges.load_bias(arguments.mask.at(self.head * distances, 4), distances, first_key, desc.keys))
                }
                _ => mask.as_ref().map(|mask| mask.load(first_key, desc.keys)),
            };
            await_copies(&self.threads, blocks_ahead - 1);
            start_products(|| self.multiply_keys(&scores, query_tile, key_tile.plus(reading.offset)));
            copy_block(first_key + blocks_ahead * desc.keys);
            await_products(0);
            for row in [0, 1] {
                for (index, score) in scores.row(row).into_iter().enumerate() {
                    score.set(match &terms {
                        Some(terms) => score.mul_add(scale, terms[row as usize][index]),
                        None => score * scale,
                    });
                }
            }
            match &ranges {
                Some(ranges) => ranges.hide_keys(&scores, first_key, desc.keys),
                None => self.hide_keys_past_the_end(&scores, first_key),
            }
            for (row, softmax) in (0..).zip(&softmaxes) {
                softmax.advance(&scores.row(row), &results.row(row));
            }
            let weights: Vec<_> = scores.all().chunks(2).map(|pair| pack_f16(pair[0], pair[1])).collect();
            start_products(|| {
                for (index, fragment) in (0..).zip(weights.chunks(4)) {
                    results.multiply_fragment(fragment, value_tile.plus(reading.offset + index * WGMMA_K * ROW_BYTES));
                }
            });
            reading.advance();
            await_products(0);
        });
        for (row, softmax) in (0..).zip(&softmaxes) {
            softmax.normalize(&results.row(row), arguments.flags.has_bits(ZERO_MASKED_ROWS));
        }
        results
    }

    /// This thread's share of the rows of `head`, from row `first` on.
    fn rows_of(&self, matrices: &HeadMatrices, head: Int, first: Int, order: RowOrder) -> MatrixRows {
        let [batch_stride, head_stride, stride] = matrices.strides;
        let start = self.batch * batch_stride + head * head_stride + first * stride;
        self.copier.rows_of(matrices.start, start, stride, matrices.rows - first, order)
    }

    /// Starts copying `count` of the `rows` of `matrices` into the tiles that begin at `tiles`.
    fn copy_rows(&self, tiles: Int, count: u32, matrices: &HeadMatrices, rows: MatrixRows) {
        for tile in 0..self.desc.head_dim.div_ceil(TILE_WIDTH) {
            let exists = (self.copier.vector + tile * ROW_VECTORS).lt(matrices.row_vectors);
            let source = rows.further(Int::Literal(tile * ROW_VECTORS), exists);
            self.copier.copy_matrix(tiles + tile * count * ROW_BYTES, count, source, None);
        }
    }

    fn key_ranges(&self) -> Option<KeyRanges> {
        let Arguments { masking: Masking::Ranges(ranges, _), queries, keys, .. } = &self.arguments else { return None };
        Some(KeyRanges::load(*ranges, self.first_query, queries.rows, keys.rows))
    }

    /// Queries past the end get the last one's mask.
    fn mask_rows(&self) -> Option<MaskRows> {
        let Self { desc, arguments, .. } = self;
        let Masking::Strides([batch_stride, head_stride, query_stride, key_stride]) = arguments.masking else {
            return None;
        };
        if desc.mask == MaskStorage::Absent {
            return None;
        }
        let (_, window) = arguments.windows.quotient_and_rest(self.batch);
        let start = |distance: u32| {
            let query = (self.first_query + self.upper_row + distance).min(arguments.queries.rows - 1);
            let index = window * batch_stride + self.head * head_stride + query * query_stride;
            arguments.mask.at(index, desc.mask.bytes())
        };
        let is_aligned = arguments.flags.has_bits(MASK_ALIGNED);
        Some(MaskRows {
            storage: desc.mask,
            starts: [0, 8].map(start),
            key_stride,
            key_count: arguments.keys.rows,
            is_aligned,
        })
    }

    fn multiply_keys(&self, scores: &Accumulator, queries: MatrixDescriptor, keys: MatrixDescriptor) {
        for element in (0..self.desc.head_dim).step_by(WGMMA_K as usize) {
            let offset = |rows: u32| element / TILE_WIDTH * rows * ROW_BYTES + element % TILE_WIDTH * 2;
            scores.multiply(queries.plus(offset(WGMMA_M)), keys.plus(offset(self.desc.keys)), element > 0);
        }
    }

    fn hide_keys_past_the_end(&self, scores: &Accumulator, first_key: Int) {
        let keys_left = self.arguments.keys.rows - first_key;
        when(keys_left.lt(self.desc.keys), || {
            let own_keys_left = keys_left - Accumulator::thread_in_row() * VECTOR_WIDTH;
            for row in [0, 1] {
                for (index, score) in (0..).zip(scores.row(row)) {
                    score.set(Float::select(own_keys_left.gt_signed(key_offset(index)), score, f32::NEG_INFINITY));
                }
            }
        });
    }

    /// A thread has only pairs of adjacent elements. So each warp passes its rows through the place of its queries, and
    /// stores whole vectors.
    fn store(&self, results: &Accumulator, header: Address) {
        let Self { desc, arguments, .. } = self;
        let place = |row: Int, vector: Int| {
            shared_start()
                + self.offset
                + vector / ROW_VECTORS * (WGMMA_M * ROW_BYTES)
                + swizzled(row, vector % ROW_VECTORS)
        };
        let exists = |row: Int| (self.first_query + row).lt(arguments.queries.rows);
        for half in [0, 1] {
            let row = self.upper_row + 8 * half;
            let elements = results.row(half);
            if desc.saturates != 0 {
                saturate(&elements, exists(row), header);
            }
            for (vector, pair) in (0..).zip(elements.chunks(2)) {
                let address = place(row, Int::Literal(vector)) + Accumulator::thread_in_row() * 4;
                emit!("st.shared.b32 [{address}], {}", pack_f16(pair[0], pair[1]));
            }
        }
        emit!("bar.warp.sync -1");
        let padded_vectors = desc.head_dim / VECTOR_WIDTH;
        let row_vectors = arguments.values.row_vectors;
        for first in (0..16 * padded_vectors).step_by(32) {
            let index = Int::thread() % 32 + first;
            let row = self.thread / 32 * 16 + index / padded_vectors;
            let vector = index % padded_vectors;
            let words = [(); 4].map(|()| Int::fresh());
            emit!("ld.shared.v4.b32 {{{}}}, [{}]", List(&words), place(row, vector));
            let result_row =
                (self.batch * arguments.queries.rows + self.first_query + row) * arguments.heads.value + self.head;
            let address = arguments.result.at(result_row * row_vectors + vector, VECTOR_BYTES);
            store_vector(address, words, exists(row) & vector.lt(row_vectors));
        }
    }
}
