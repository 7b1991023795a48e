//! The bias, residual and activation of a PTX matmul, and the stores of its result.
//!
//! The sums start out as the bias plus the residual. Those loads then overlap with the first copies of the operands.

use super::activation::Formula;
use super::matmul_arguments::{
    Arguments, BIAS_BY_BATCH, CLIPS, HAS_BIAS, HAS_RESIDUAL, LOGISTIC, MatmulDesc, Operands, RESIDUAL_HAS_CODES,
    RESULT_ALIGNED, WorkItem,
};
use super::memory::{load_element, load_vector, saturate, store_vector};
use super::module::emit;
use super::values::{Address, Float, Int, Predicate, when};
use super::wgmma::{Accumulator, WARPGROUP_THREADS, WGMMA_M};

pub struct Epilogue<'a> {
    pub desc: &'a MatmulDesc,
    pub arguments: &'a Arguments,
    /// The rows of the result that the workgroup may touch.
    pub m: Int,
    batch: Int,
    /// This thread's first column of the result.
    pub column: Int,
    /// The signed number of columns from there to N.
    columns_left: Int,
    pub rows: Vec<ResultRow>,
}

/// One thread's part of a row of the result.
pub struct ResultRow {
    pub index: Int,
    pub sums: Vec<Float>,
}

impl ResultRow {
    /// Each run of `width` sums, with its distance from the thread's first column. Four threads share a row, and each
    /// takes a few adjacent columns in turn.
    pub fn runs(&self, desc: &MatmulDesc, width: u32) -> impl Iterator<Item = (u32, &[Float])> + use<'_> {
        let lane_columns = desc.operands.lane_columns(desc.element);
        let distance = move |first: u32| first / lane_columns * 4 * lane_columns + first % lane_columns;
        (0..).step_by(width as usize).map(distance).zip(self.sums.chunks(width as usize))
    }

    fn vectors(&self, desc: &MatmulDesc) -> impl Iterator<Item = (u32, &[Float])> + use<'_> {
        self.runs(desc, desc.element.vector_width())
    }
}

impl<'a> Epilogue<'a> {
    pub fn new(
        desc: &'a MatmulDesc,
        arguments: &'a Arguments,
        item: &WorkItem,
        warpgroup_row: Int,
        m: Int,
        sums: &[Accumulator],
    ) -> Self {
        let first_row = item.first_row + warpgroup_row + Accumulator::upper_row();
        let mut rows = Vec::new();
        for (index, sums) in (0..).zip(sums) {
            rows.extend(
                [0, 1].map(|row| ResultRow { index: first_row + (index * WGMMA_M + 8 * row), sums: sums.row(row) }),
            );
        }
        let column = item.first_column + Accumulator::thread_in_row() * desc.operands.lane_columns(desc.element);
        Self { desc, arguments, m, batch: item.batch, column, columns_left: arguments.n - column, rows }
    }

    /// Returns whether any of this thread's rows lies within M.
    pub fn has_rows(&self) -> Predicate {
        self.rows[0].index.lt(self.m)
    }

    /// Starts bringing the tile's bias into the L2 cache.
    pub fn prefetch_bias(&self) {
        let distance = Int::thread() / 4 * (4 * self.desc.element.vector_width());
        let exists = distance.lt(self.desc.tile.n) & self.columns_left.gt_signed(distance);
        let wanted = exists & self.arguments.flags.has_bits(HAS_BIAS);
        emit!("@{wanted} prefetch.global.L2 [{}]", self.bias().at(distance, 4));
    }

    /// Sets the sums to the bias plus the residual where those are `wanted`, and otherwise to zero.
    pub fn start_sums(&self, wanted: Predicate) {
        let bias = self.bias();
        let arguments = self.arguments;
        let bias_columns = Int::select(wanted & arguments.flags.has_bits(HAS_BIAS), self.columns_left, 0);
        let mut terms = Vec::new();
        for (distance, _) in self.rows[0].vectors(self.desc) {
            terms.append(&mut self.bias_vector(bias.plus(4 * distance), bias_columns - distance));
        }
        for row in &self.rows {
            row.sums.iter().zip(&terms).for_each(|(sum, &term)| sum.set(Float::from_bits(term)));
        }
        when(wanted & arguments.flags.has_bits(HAS_RESIDUAL), || {
            for row in &self.rows {
                self.add_residual(row);
            }
        });
    }

    /// Applies the activation, and stores the result.
    pub fn finish(&self, header: Address) {
        self.apply_common_activation();
        for row in &self.rows {
            self.apply_formula(row);
            self.store(row, header);
        }
    }

    pub fn apply_common_activation(&self) {
        let Arguments { flags, alpha, beta, logistic, .. } = *self.arguments;
        if self.desc.activation == Formula::Common {
            let sums: Vec<_> = self.rows.iter().flat_map(|row| &row.sums).copied().collect();
            when(flags.has_bits(CLIPS), || {
                sums.iter().for_each(|sum| sum.set(sum.at_least(alpha)));
                when(beta.lt(f32::INFINITY), || sums.iter().for_each(|sum| sum.set(sum.at_most(beta))));
            });
            when(flags.has_bits(LOGISTIC), || logistic.apply(&sums, self.desc.element));
        }
    }

    pub fn apply_formula(&self, row: &ResultRow) {
        for &sum in &row.sums {
            sum.set(self.desc.activation.apply(sum, self.arguments.alpha, self.arguments.beta));
        }
    }

    fn bias(&self) -> Address {
        let arguments = self.arguments;
        let batch_start = Int::select(arguments.flags.has_bits(BIAS_BY_BATCH), self.batch * arguments.n, 0);
        arguments.bias.at(batch_start + self.column, 4)
    }

    /// Loads the bias for one vector of the result, of whose elements the first `count` exist.
    fn bias_vector(&self, start: Address, count: Int) -> Vec<Int> {
        let indices = 0..self.desc.element.vector_width();
        if self.desc.whole_vectors {
            return indices
                .step_by(4)
                .flat_map(|index| load_vector(start.plus(4 * index), count.gt_signed(0)))
                .collect();
        }
        indices.map(|index| load_element(start.plus(4 * index), 4, count.gt_signed(index))).collect()
    }

    pub fn add_residual(&self, row: &ResultRow) {
        let arguments = self.arguments;
        let element = self.desc.element;
        let first = arguments.residual_strides.offset(self.batch, row.index) + self.column;
        let start = arguments.residual.at(first, element.bytes());
        let columns = self.columns_of(row);
        for (distance, sums) in row.vectors(self.desc) {
            // The residual's rows are padded to whole vectors, with anything.
            let terms =
                element.unpack(load_vector(start.plus(element.bytes() * distance), columns.gt_signed(distance)));
            for ((column, &sum), mut term) in (distance..).zip(sums).zip(terms) {
                if !self.desc.whole_vectors {
                    term = Float::select(columns.gt_signed(column), term, 0.0);
                }
                sum.set(sum + term);
            }
        }
    }

    pub fn store(&self, row: &ResultRow, header: Address) {
        if self.desc.saturates {
            saturate(&row.sums, row.index.lt(self.m), header);
        }
        let arguments = self.arguments;
        let element = self.desc.element;
        let first = arguments.result_strides.offset(self.batch, row.index) + self.column;
        let start = arguments.result.at(first, element.bytes());
        let columns = self.columns_of(row);
        for (distance, sums) in row.vectors(self.desc) {
            let address = start.plus(element.bytes() * distance);
            let words = element.pack(sums);
            if self.desc.whole_vectors {
                store_vector(address, words, columns.gt_signed(distance));
                continue;
            }
            let last = distance + element.vector_width() - 1;
            let is_whole = arguments.flags.has_bits(RESULT_ALIGNED) & columns.gt_signed(last);
            store_vector(address, words, is_whole);
            let lone_columns = Int::select(is_whole, 0, columns);
            for index in 0..element.vector_width() {
                let offset = index * element.bytes();
                let bits = words[offset as usize / 4] >> (offset % 4 * 8);
                let exists = lone_columns.gt_signed(distance + index);
                emit!("@{exists} st.global.u{} [{address} + {offset}], {bits}", 8 * element.bytes());
            }
        }
    }

    /// The columns that `row` has from this thread's first on. A row past M has none.
    pub fn columns_of(&self, row: &ResultRow) -> Int {
        Int::select(row.index.lt(self.m), self.columns_left, 0)
    }
}

/// Starts bringing the residual of an item into the L2 cache. The producer's threads call this, well ahead of its use.
pub fn prefetch_residual(desc: &MatmulDesc, arguments: &Arguments, item: &WorkItem, thread: Int) {
    const LINE_BYTES: u32 = 128;
    let tile = &desc.tile;
    let prefetch = |bytes: u32| {
        for distance in (0..tile.m).step_by(WARPGROUP_THREADS as usize) {
            let row = item.first_row + thread + distance;
            let start =
                arguments.residual.at(arguments.residual_strides.offset(item.batch, row) + item.first_column, bytes);
            let exists = (thread + distance).lt(tile.m) & row.lt(arguments.m);
            let columns = Int::select(exists, arguments.n - item.first_column, 0);
            for column in (0..tile.n).step_by((LINE_BYTES / bytes) as usize) {
                emit!("@{} prefetch.global.L2 [{start} + {}]", columns.gt_signed(column), bytes * column);
            }
        }
    };
    let kind = arguments.flags & (HAS_RESIDUAL | RESIDUAL_HAS_CODES);
    when(kind.eq(HAS_RESIDUAL), || prefetch(desc.element.bytes()));
    if desc.operands != Operands::Floats {
        when(kind.has_bits(RESIDUAL_HAS_CODES), || prefetch(1));
    }
}
