//! The numbers that an integer matmul's epilogue needs for each column of a tile, staged in shared memory.
//!
//! Every warp reads all of them. From global memory, that would crowd the loads of all SMs onto a few cache lines.

use super::matmul_arguments::{Arguments, HAS_BIAS, MatmulDesc, Operands, RUN, WorkItem};
use super::matmul_weights::tables_after_weights;
use super::memory::ThreadGroup;
use super::module::emit;
use super::tile::shared_start;
use super::values::{Int, List, Register, when};
use super::wgmma::Accumulator;

/// The first three follow the weights in this order.
#[derive(Clone, Copy)]
pub enum Table {
    Scales,
    CodeSums,
    ZeroPoints,
    Bias,
}

const TABLES: [Table; 4] = [Table::Scales, Table::CodeSums, Table::ZeroPoints, Table::Bias];

/// Two sets of tables, which tiles use in turn. So a warp can begin a tile while others finish the one before.
pub struct ColumnTables<'a> {
    desc: &'a MatmulDesc,
    consumers: &'a ThreadGroup,
    start: u32,
    /// The distance of the current set from the first.
    offset: Int,
}

impl<'a> ColumnTables<'a> {
    pub fn shared_bytes(desc: &MatmulDesc) -> u32 {
        2 * TABLES.len() as u32 * desc.tile.n * 4
    }

    /// `start` counts from the start of shared memory.
    pub fn new(desc: &'a MatmulDesc, consumers: &'a ThreadGroup, start: u32) -> Self {
        Self { desc, consumers, start, offset: Int::variable(0) }
    }

    /// Starts copying the tables of the next item. Columns past N get zeros, and so does an absent bias.
    pub fn copy(&self, arguments: &Arguments, item: &WorkItem) {
        debug_assert!(self.desc.tile.n <= self.consumers.threads);
        self.offset.set(self.offset ^ (Self::shared_bytes(self.desc) / 2));
        let column = item.first_column + Int::thread();
        let exists = column.lt(arguments.n);
        when(Int::thread().lt(self.desc.tile.n), || {
            for table in TABLES {
                let (source, exists) = match table {
                    Table::ZeroPoints if self.desc.operands == Operands::Codes => continue,
                    Table::Bias => (arguments.bias.at(column, 4), exists & arguments.flags.has_bits(HAS_BIAS)),
                    _ => {
                        let table_start = arguments.n.div_ceil(RUN) * (RUN * table as u32);
                        (tables_after_weights(arguments).at(table_start + column, 4), exists)
                    }
                };
                emit!("cp.async.ca.shared.global {}, [{source}], 4, {}", self.place(table, Int::thread(), 0), !exists);
            }
        });
    }

    /// Every consumer must call this, between `copy` and `read_run`.
    pub fn await_copies(&self) {
        emit!("cp.async.wait_all");
        self.consumers.synchronise();
    }

    /// Returns the entries of the run that lies `distance` columns after this thread's first.
    pub fn read_run(&self, table: Table, distance: u32) -> Vec<Int> {
        let words: Vec<_> = (0..RUN).map(|_| Int::fresh()).collect();
        for (first, quad) in (distance..).step_by(4).zip(words.chunks(4)) {
            emit!(
                "ld.shared.v4.b32 {{{}}}, {}",
                List(quad),
                self.place(table, Accumulator::thread_in_row() * RUN, first)
            );
        }
        words
    }

    fn place(&self, table: Table, column: Int, distance: u32) -> String {
        let fixed = self.start + 4 * (table as u32 * self.desc.tile.n + distance);
        format!("[{} + {fixed}]", shared_start() + self.offset + column * 4)
    }
}
