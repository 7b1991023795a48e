//! Copies a matmul's weights into shared memory. They are packed in panels of 32 columns, as `plan/mma_layout.rs`
//! describes, so a panel's part of one step is a single bulk copy.

use super::matmul_arguments::{Arguments, MatmulDesc, WorkItem};
use super::memory::ROW_BYTES;
use super::module::emit;
use super::ring::RingCursor;
use super::values::{Address, Int, for_each, when};

const PANEL_WIDTH: u32 = 32;
/// The size of a panel's weights for one step.
const BLOCK_BYTES: u32 = PANEL_WIDTH * ROW_BYTES;

/// The address that follows the panels of one batch.
pub fn tables_after_weights(arguments: &Arguments) -> Address {
    arguments.b.at(arguments.n.div_ceil(PANEL_WIDTH) * arguments.steps, BLOCK_BYTES)
}

/// One thread's part in copying the weights.
pub struct WeightCopier<'a> {
    desc: &'a MatmulDesc,
    item: &'a WorkItem,
    /// The panel of the tile that this thread copies, if the tile has so many.
    panel: Int,
    /// The address of that panel's block for the item's first step.
    start: Address,
}

impl<'a> WeightCopier<'a> {
    pub fn new(desc: &'a MatmulDesc, arguments: &Arguments, item: &'a WorkItem, panel: Int) -> Self {
        let panels = arguments.n.div_ceil(PANEL_WIDTH);
        // Columns past N repeat the last panel, and their sums are never stored.
        let source = item.batch * panels + (item.first_column / PANEL_WIDTH + panel).min(panels - 1);
        Self { desc, item, panel, start: arguments.b.at(source * arguments.steps + item.first_step, BLOCK_BYTES) }
    }

    /// Starts copying the weights of the item's `step` into the stage at `cursor`.
    pub fn copy(&self, cursor: &RingCursor, step: Int) {
        let tile = &self.desc.tile;
        when(self.panel.lt(tile.n / PANEL_WIDTH), || {
            cursor.expect_bulk_copies(tile.n * ROW_BYTES, self.panel.eq(0));
            cursor.bulk_copy(
                self.panel * BLOCK_BYTES + tile.m * ROW_BYTES,
                self.start.at(step, BLOCK_BYTES),
                BLOCK_BYTES,
            );
        });
    }

    /// Starts filling the empty ring with weights. The consumers' warps call this, and take the steps in turn. The
    /// first row of tiles also brings the later steps into the L2 cache.
    pub fn copy_early(&self) {
        let Self { desc, item, .. } = self;
        let tile = &desc.tile;
        let warp = Int::thread() / 32;
        let steps = item.steps.min(tile.stages);
        for_each(steps, 4 * tile.consumers, |first| {
            let step = first + warp;
            when(step.lt(steps), || self.copy(&desc.ring().at(step), step));
        });
        let has_panel = Int::thread().lt(tile.n / PANEL_WIDTH);
        when(has_panel & item.first_row.eq(0) & steps.lt(item.steps), || {
            let rest = self.start.at(steps, BLOCK_BYTES);
            emit!("cp.async.bulk.prefetch.L2.global [{rest}], {}", (item.steps - steps) * BLOCK_BYTES);
        });
    }
}
