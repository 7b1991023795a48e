//! MNN's three layouts. A value holds its axes in the order that its layout's name gives, and `NC4HW4`, which pads and
//! interleaves channels in memory alone, holds them as `NCHW` does.

use super::flat::Table;
use crate::error::{Result, bail};
use crate::format::builder::Builder;
use crate::graph::ValueId;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Nchw,
    Nhwc,
    Nc4hw4,
}

#[derive(Clone, Copy)]
pub struct Value {
    pub id: ValueId,
    pub layout: Layout,
}

impl Layout {
    pub fn read(table: &Table, slot: u16, default: Self) -> Result<Self> {
        Ok(match table.byte(slot, default as u8)? {
            0 => Self::Nchw,
            1 => Self::Nhwc,
            2 => Self::Nc4hw4,
            // The converter left it open.
            4 => default,
            code => bail!(Unsupported, "layout {code} is not supported"),
        })
    }
}

impl Value {
    /// Its elements in another layout.
    pub fn to(self, layout: Layout, b: &Builder) -> Result<ValueId> {
        let (from, to) = match (self.layout == Layout::Nhwc, layout == Layout::Nhwc) {
            (true, false) => (-1, 1),
            (false, true) => (1, -1),
            _ => return Ok(self.id),
        };
        if b.rank(self.id)? < 3 { Ok(self.id) } else { b.move_axis(self.id, from, to) }
    }
}
