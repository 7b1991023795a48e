//! MNN's tensor layouts: `NCHW`, `NHWC` and `NC4HW4`. A graph value has its axes in the order of its layout's name.
//! `NC4HW4` only packs channels in MNN's memory, so here its axes are those of `NCHW`.

use super::flatbuffer::FlatTable;
use crate::error::{Result, bail};
use crate::format::builder::Builder;
use crate::graph::ValueId;

#[derive(Clone, Copy, PartialEq)]
pub enum MnnLayout {
    Nchw,
    Nhwc,
    Nc4hw4,
}

/// A graph value, with the layout that MNN gives it.
#[derive(Clone, Copy)]
pub struct LayoutValue {
    pub id: ValueId,
    pub layout: MnnLayout,
}

impl MnnLayout {
    pub fn read(table: &FlatTable, slot: u16, default: Self) -> Result<Self> {
        Ok(match table.byte(slot, default as u8)? {
            0 => Self::Nchw,
            1 => Self::Nhwc,
            2 => Self::Nc4hw4,
            // The converter left the layout unknown.
            4 => default,
            code => bail!(Unsupported, "layout {code} is not supported"),
        })
    }
}

impl LayoutValue {
    /// Transposes the value to `layout`.
    pub fn to_layout(self, layout: MnnLayout, b: &Builder) -> Result<ValueId> {
        let from_nhwc = self.layout == MnnLayout::Nhwc;
        let to_nhwc = layout == MnnLayout::Nhwc;
        if from_nhwc == to_nhwc || b.rank(self.id)? < 3 {
            return Ok(self.id);
        }
        if to_nhwc { b.move_axis(self.id, 1, -1) } else { b.move_axis(self.id, -1, 1) }
    }
}
