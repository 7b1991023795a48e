//! The epilogue of a PTX matmul in integers. It follows `integer_sums.glsl`, which explains the arguments.

use super::column_tables::{ColumnTables, Table};
use super::matmul_arguments::{
    Arguments, HAS_RESIDUAL, RESIDUAL_HAS_CODES, RESULT_HAS_CODES, ROUNDS_BEFORE_RESIDUAL, RUN, SCALES_BY_ROW,
};
use super::matmul_epilogue::{Epilogue, ResultRow};
use super::memory::load_pair;
use super::module::emit;
use super::rounding::{Rounding, pack_codes};
use super::values::{Address, Float, Int, List, Predicate, when};
use super::wgmma::Accumulator;

/// A thread with more sums than this has no registers to hold the residual's codes while it multiplies.
const MAX_SUMS_BESIDE_RESIDUAL: usize = 64;

pub struct IntegerEpilogue<'a> {
    floats: &'a Epilogue<'a>,
    tables: &'a ColumnTables<'a>,
    /// The scale and the code of 0 of each of the thread's rows of `a`.
    inputs: Vec<(Float, Int)>,
    /// For each row, the words of the residual's codes, if they were loaded ahead.
    residual: Option<Vec<Vec<Int>>>,
}

/// Returns the scale and the code of 0 of one `row` of `a`. A dynamic scale is read only where it is `wanted`.
pub fn input_quantization(arguments: &Arguments, row: Int, wanted: Predicate) -> (Float, Int) {
    let is_dynamic = arguments.flags.has_bits(SCALES_BY_ROW);
    let [scale, zero] = load_pair(arguments.a.at(arguments.a_strides.batch + row, 8), is_dynamic & wanted);
    let scale = Float::from_bits(Int::select(is_dynamic, scale, arguments.a_strides.batch));
    (scale, Int::select(is_dynamic, zero, arguments.b_strides.batch.byte(0)))
}

impl<'a> IntegerEpilogue<'a> {
    /// Sets the sums to zero, and starts the loads that can overlap with the products.
    pub fn start(floats: &'a Epilogue<'a>, tables: &'a ColumnTables<'a>) -> Self {
        let Epilogue { arguments, rows, .. } = floats;
        rows.iter().flat_map(|row| &row.sums).for_each(|sum| sum.set(0.0));
        let input =
            |row: &ResultRow| input_quantization(arguments, arguments.input_row(row.index), row.index.lt(floats.m));
        let mut epilogue = Self { floats, tables, inputs: rows.iter().map(input).collect(), residual: None };
        if rows.len() * rows[0].sums.len() <= MAX_SUMS_BESIDE_RESIDUAL {
            epilogue.residual = Some(rows.iter().map(|row| epilogue.load_residual(row)).collect());
        }
        epilogue
    }

    /// `row_sums` holds the sum of each row's codes, if the weights have zero points.
    pub fn finish(&self, row_sums: &[Accumulator], header: Address) {
        let Epilogue { arguments, rows, .. } = self.floats;
        let Arguments { flags, alpha, beta, .. } = **arguments;
        let codes = arguments.b_strides.batch;
        self.tables.await_copies();
        when(flags.has_bits(SCALES_BY_ROW) | !codes.byte(0).eq(0), || self.subtract_input_zeros());
        self.scale_sums(row_sums);
        when(flags.has_bits(ROUNDS_BEFORE_RESIDUAL), || self.round(&Rounding::of_activation(alpha, beta)));
        when(flags.has_bits(RESIDUAL_HAS_CODES), || self.add_residual_codes());
        when((flags & (HAS_RESIDUAL | RESIDUAL_HAS_CODES)).eq(HAS_RESIDUAL), || {
            rows.iter().for_each(|row| self.floats.add_residual(row));
        });
        self.floats.apply_common_activation();
        rows.iter().for_each(|row| self.floats.apply_formula(row));

        let result_scale = arguments.result_strides.batch;
        let rounding = Rounding::new(Float::from_bits(result_scale), codes.byte(2), codes.byte(3));
        let stores_codes = flags.has_bits(RESULT_HAS_CODES);
        when(stores_codes, || {
            self.update_sums(|sum| rounding.unclamped_code(sum));
            let highest = rounding.highest_code();
            // A NaN must stay one, to become the lowest code.
            when(highest.lt(255.0), || self.update_sums(|code| code.at_most(highest)));
            rows.iter().for_each(|row| self.store_codes(row));
        });
        when(!stores_codes, || {
            when(!result_scale.eq(0), || self.round(&rounding));
            rows.iter().for_each(|row| self.floats.store(row, header));
        });
    }

    /// Calls `body` for each run of columns, with its distance from the thread's first, and each row's sums there.
    fn for_each_run(&self, mut body: impl FnMut(u32, &[&[Float]])) {
        let Epilogue { desc, rows, .. } = self.floats;
        let runs: Vec<Vec<_>> = rows.iter().map(|row| row.runs(desc, RUN).collect()).collect();
        for (index, &(distance, _)) in runs[0].iter().enumerate() {
            body(distance, &Vec::from_iter(runs.iter().map(|runs| runs[index].1)));
        }
    }

    fn subtract_input_zeros(&self) {
        let negated: Vec<_> = self.inputs.iter().map(|&(_, zero)| Int::Literal(0) - zero).collect();
        self.for_each_run(|distance, rows| {
            let code_sums = self.tables.read_run(Table::CodeSums, distance);
            for (sums, &negated) in rows.iter().zip(&negated) {
                for (sum, &code_sum) in sums.iter().zip(&code_sums) {
                    sum.set(Float::from_bits(code_sum * negated + sum.to_bits()));
                }
            }
        });
    }

    /// Turns the sums into floats, and adds the bias.
    fn scale_sums(&self, row_sums: &[Accumulator]) {
        let depth = self.floats.arguments.depth();
        let row_sums = row_sums.iter().flat_map(|sums| [0, 1].map(|row| sums.row(row)[0]));
        let negated_row_sums: Vec<_> =
            row_sums.zip(&self.inputs).map(|(sum, &(_, zero))| (zero * depth - sum.to_bits()).to_float()).collect();
        self.for_each_run(|distance, rows| {
            let scales = self.tables.read_run(Table::Scales, distance);
            let zeros = (!negated_row_sums.is_empty()).then(|| self.tables.read_run(Table::ZeroPoints, distance));
            let bias = self.tables.read_run(Table::Bias, distance);
            for (row, sums) in rows.iter().enumerate() {
                for (column, sum) in sums.iter().enumerate() {
                    let mut x = sum.to_bits().to_float();
                    if let Some(zeros) = &zeros {
                        x = Float::from_bits(zeros[column]).mul_add(negated_row_sums[row], x);
                    }
                    let scale = Float::from_bits(scales[column]) * self.inputs[row].0;
                    sum.set(x.mul_add(scale, Float::from_bits(bias[column])));
                }
            }
        });
    }

    fn round(&self, rounding: &Rounding) {
        self.update_sums(|sum| rounding.apply(sum));
    }

    fn update_sums(&self, update: impl Fn(Float) -> Float) {
        self.floats.rows.iter().flat_map(|row| &row.sums).for_each(|&sum| sum.set(update(sum)));
    }

    fn load_residual(&self, row: &ResultRow) -> Vec<Int> {
        let Epilogue { desc, arguments, column, .. } = *self.floats;
        let start = arguments.residual.at(row.index * arguments.residual_strides.row + column, 1);
        let columns = Int::select(arguments.flags.has_bits(RESIDUAL_HAS_CODES), self.floats.columns_of(row), 0);
        row.runs(desc, RUN)
            .flat_map(|(distance, _)| load_pair(start.plus(distance), columns.gt_signed(distance)))
            .collect()
    }

    fn add_residual_codes(&self) {
        let arguments = self.floats.arguments;
        let scale = Float::from_bits(arguments.residual_strides.batch);
        let quantization = Rounding::new(scale, arguments.b_strides.batch.byte(1), Int::Literal(0));
        for (index, row) in self.floats.rows.iter().enumerate() {
            let words = self.residual.as_ref().map_or_else(|| self.load_residual(row), |rows| rows[index].clone());
            for (sums, word) in row.sums.chunks(4).zip(words) {
                for (byte, &sum) in (0..).zip(sums) {
                    sum.set(quantization.decode_steps(word, byte).mul_add(scale, sum));
                }
            }
        }
    }

    /// Rows of codes are padded, so a run that starts within N is stored whole.
    fn store_codes(&self, row: &ResultRow) {
        let Epilogue { desc, arguments, column, .. } = *self.floats;
        let start = arguments.result.at(row.index * arguments.result_strides.row + column, 1);
        let columns = self.floats.columns_of(row);
        for (distance, sums) in row.runs(desc, RUN) {
            let words: Vec<_> = sums.chunks(4).map(pack_codes).collect();
            emit!("@{} st.global.v2.b32 [{start} + {distance}], {{{}}}", columns.gt_signed(distance), List(&words));
        }
    }
}
