//! Matmul (GEMM) and implicit-GEMM convolution with `wgmma`, where `b` is a weight:
//!
//! ```text
//! result[m, n] = activation(sum over k of a[m, k] * b[n, k] + bias[n] + residual[m, n])
//! ```
//!
//! The kernel is persistent and warp-specialised. Each SM has one workgroup, which takes tile after tile. Its last
//! warpgroup, the producer, copies operands into a ring of stages. The others, the consumers, multiply them. So the
//! next tile's operands arrive during the epilogue. The consumers start copying the first weights before the inputs are
//! ready.
//!
//! In integers, the operands are 8-bit codes and the epilogue scales their sums.

use super::column_tables::ColumnTables;
use super::counters::Counters;
use super::implicit_gemm::InputCopier;
use super::integer_epilogue::IntegerEpilogue;
use super::matmul_arguments::{Arguments, IMPLICIT_GEMM, MatmulDesc, Operands, WorkItem};
use super::matmul_epilogue::{Epilogue, prefetch_residual};
use super::matmul_weights::WeightCopier;
use super::memory::{Parameters, ROW_BYTES, ThreadGroup};
use super::module::{PtxDesc, WorkgroupResources, emit};
use super::ring::{RingCursor, release};
use super::split_f32::{self, WeightCorrector};
use super::split_k;
use super::tile::shared_start;
use super::values::{Int, Predicate, do_while, for_each, when};
use super::wgmma::{
    Accumulator, MatrixDescriptor, WARPGROUP_THREADS, WGMMA_K_BYTES, WGMMA_M, await_products, start_products, warpgroup,
};

/// The columns of a tile of ones. Multiplying by it sums each row of `a`, which weights with zero points need.
const ONES_COLUMNS: u32 = 8;

impl MatmulDesc {
    /// The place of the tile of ones in shared memory, after the ring.
    fn ones_offset(&self) -> u32 {
        self.ring().shared_bytes().next_multiple_of(ROW_BYTES)
    }

    fn tables_offset(&self) -> u32 {
        self.ones_offset() + ONES_COLUMNS * ROW_BYTES
    }
}

impl PtxDesc for MatmulDesc {
    const NAME: &str = "matmul_wgmma";

    fn resources(&self) -> WorkgroupResources {
        let threads = (self.tile.consumers + 1) * WARPGROUP_THREADS;
        let shared_bytes = match self.operands {
            Operands::Floats => self.ring().shared_bytes(),
            _ => self.tables_offset() + ColumnTables::shared_bytes(self),
        };
        WorkgroupResources { threads, shared_bytes }
    }

    fn emit(&self) {
        let mut parameters = Parameters::default();
        let counters = Counters::read(&mut parameters);
        let kernel = MatmulKernel { desc: self, arguments: Arguments::read(&mut parameters), counters };
        let thread = Int::thread();
        when(thread.lt(self.tile.stages), || self.ring().initialise(thread, 4 * self.tile.consumers));
        if self.operands == Operands::CodesWithZeroPoints {
            let word = thread % (ONES_COLUMNS * ROW_BYTES / 4);
            emit!("st.shared.b32 [{} + {}], {}", shared_start() + word * 4, self.ones_offset(), 0x0101_0101);
            emit!("fence.proxy.async.shared::cta");
        }
        ThreadGroup { barrier: Int::Literal(0), threads: self.resources().threads }.synchronise();
        let warpgroup = warpgroup();
        when(warpgroup.eq(self.tile.consumers), || {
            let is_implicit_gemm = kernel.arguments.flags.has_bits(IMPLICIT_GEMM);
            when(is_implicit_gemm, || kernel.produce(true));
            when(!is_implicit_gemm, || kernel.produce(false));
            emit!("ret");
        });
        kernel.consume(warpgroup);
    }
}

struct MatmulKernel<'a> {
    desc: &'a MatmulDesc,
    arguments: Arguments,
    counters: Counters,
}

impl MatmulKernel<'_> {
    /// Runs `body` for each of the workgroup's items, and tells it whether that is the first.
    fn for_each_item(&self, body: impl FnOnce(&WorkItem, Predicate)) {
        let arguments = &self.arguments;
        let first = arguments.first_workgroup + Int::workgroup();
        let number = Int::variable(first);
        do_while(|| {
            body(&WorkItem::locate(self.desc, arguments, number), number.eq(first));
            number.set(number + arguments.workgroups);
            number.lt(arguments.items)
        });
    }

    fn produce(&self, implicit_gemm: bool) {
        let Self { desc, arguments, counters } = self;
        let tile = &desc.tile;
        let ring = desc.ring();
        let thread = Int::thread() % WARPGROUP_THREADS;
        let producers = ThreadGroup { barrier: Int::Literal(2), threads: WARPGROUP_THREADS };
        let cursor = ring.at(0);
        let has_inputs = Int::variable(0);
        let corrector = desc.splits_f32().then(|| WeightCorrector::new(desc));
        self.for_each_item(|item, is_first| {
            // A warp issues its lanes' bulk copies one after another, so the panels are dealt out to the four warps.
            let weights = WeightCopier::new(desc, arguments, item, thread % 32 * 4 + thread / 32);
            let early_steps = Int::select(is_first, tile.stages, 0);
            let inputs = InputCopier::new(desc, arguments, item, thread, implicit_gemm);
            when(is_first, || has_inputs.set(Int::select(counters.await_inputs(&producers), 1, 0)));
            when(!is_first, || prefetch_residual(desc, arguments, item, thread));
            if desc.operands != Operands::Floats {
                inputs.find_padding(item, has_inputs.eq(1));
            }
            for_each(item.steps, 1, |step| {
                cursor.await_empty();
                inputs.copy(&cursor, item.first_step + step, has_inputs.eq(1));
                when(!step.lt(early_steps), || weights.copy(&cursor, step));
                cursor.advance();
                corrector.iter().for_each(WeightCorrector::follow);
            });
        });
        corrector.iter().for_each(WeightCorrector::finish);
        emit!("cp.async.wait_all");
    }

    fn consume(&self, warpgroup: Int) {
        let Self { desc, arguments, counters } = self;
        let tile = &desc.tile;
        let consumers = ThreadGroup { barrier: Int::Literal(1), threads: tile.consumers * WARPGROUP_THREADS };
        let own_rows = tile.m / tile.consumers;
        let first_row = warpgroup * own_rows;
        let cursor = desc.ring().at(0);
        // If the inputs never come, the workgroup works on no rows. It cannot just end, as weights are on their way.
        let m = Int::variable(0);
        let tables =
            (desc.operands != Operands::Floats).then(|| ColumnTables::new(desc, &consumers, desc.tables_offset()));
        self.for_each_item(|item, is_first| {
            let sums: Vec<_> = (0..own_rows / WGMMA_M).map(|_| Accumulator::undefined(tile.n)).collect();
            let epilogue = Epilogue::new(desc, arguments, item, first_row, m, &sums);
            when(is_first, || {
                epilogue.prefetch_bias();
                WeightCopier::new(desc, arguments, item, Int::thread() % 32).copy_early();
                m.set(Int::select(counters.await_inputs(&consumers), arguments.m, 0));
            });
            match &tables {
                None => self.compute_in_floats(&cursor, item, first_row, &sums, &epilogue, &consumers),
                Some(tables) => self.compute_in_integers(&cursor, item, first_row, &sums, &epilogue, tables),
            }
        });
        counters.signal_done(&consumers);
    }

    fn compute_in_floats(
        &self,
        cursor: &RingCursor,
        item: &WorkItem,
        first_row: Int,
        sums: &[Accumulator],
        epilogue: &Epilogue,
        consumers: &ThreadGroup,
    ) {
        let Self { desc, arguments, counters } = self;
        epilogue.start_sums(item.split.eq(0));
        if desc.splits_f32() {
            for_each(item.steps, 1, |_| {
                split_f32::multiply_stage(desc, cursor, first_row, &sums[0]);
                cursor.advance();
            });
        } else {
            self.multiply(cursor, item.steps, first_row, &|index, a, b| sums[index].multiply(a, b, true));
        }
        if desc.tile.max_splits > 1 {
            let has_totals =
                split_k::reduce(&desc.tile, arguments, item, counters, consumers, sums, epilogue.has_rows());
            when(has_totals, || epilogue.finish(counters.header));
        } else {
            epilogue.finish(counters.header);
        }
    }

    fn compute_in_integers(
        &self,
        cursor: &RingCursor,
        item: &WorkItem,
        first_row: Int,
        sums: &[Accumulator],
        epilogue: &Epilogue,
        tables: &ColumnTables,
    ) {
        tables.copy(&self.arguments, item);
        let count = if self.desc.operands == Operands::CodesWithZeroPoints { sums.len() } else { 0 };
        let row_sums: Vec<_> = (0..count).map(|_| Accumulator::zeros(ONES_COLUMNS)).collect();
        let ones = MatrixDescriptor::new(shared_start() + self.desc.ones_offset());
        let epilogue = IntegerEpilogue::start(epilogue, tables);
        self.multiply(cursor, item.steps, first_row, &|index, a, b| {
            sums[index].multiply_codes(a, b);
            if let Some(row_sums) = row_sums.get(index) {
                row_sums.multiply_codes(a, ones);
            }
        });
        epilogue.finish(&row_sums, self.counters.header);
    }

    /// Calls `product` with the number of each 64 of the warpgroup's rows, and with every part of their operands. A
    /// step's products stay in flight during the next step, and only then is its stage released.
    fn multiply(
        &self,
        cursor: &RingCursor,
        steps: Int,
        first_row: Int,
        product: &dyn Fn(usize, MatrixDescriptor, MatrixDescriptor),
    ) {
        let tile = &self.desc.tile;
        let a = MatrixDescriptor::new(shared_start() + first_row * ROW_BYTES);
        let b = MatrixDescriptor::new(shared_start() + tile.m * ROW_BYTES);
        let is_first_lane = (Int::thread() % 32).eq(0);
        let previous_stage = Int::variable(0);
        for_each(steps, 1, |step| {
            cursor.await_full();
            start_products(|| {
                let [a, b] = [a, b].map(|operand| operand.plus(cursor.offset()));
                for offset in (0..ROW_BYTES).step_by(WGMMA_K_BYTES as usize) {
                    for index in 0..tile.m / tile.consumers / WGMMA_M {
                        product(index as usize, a.plus(index * WGMMA_M * ROW_BYTES + offset), b.plus(offset));
                    }
                }
            });
            await_products(1);
            release(previous_stage, is_first_lane & !step.eq(0));
            previous_stage.set(cursor.empty_barrier());
            cursor.advance();
        });
        await_products(0);
        release(previous_stage, is_first_lane);
    }
}
