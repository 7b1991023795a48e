//! GEMMs on one thread whose right operand is no constant, but is used for several bands in turn, as attention's keys
//! and values are.

use super::microkernel::GemmOutput;
use super::packing::{PackedLayout, panel_width, pieces};
use super::panel::{PanelMultiplier, RhsPanel};
use super::rhs::MIN_PACKED_COLUMNS;
use crate::cpu::context::OpContext;
use crate::cpu::memory::{PooledBuffer, try_filled};
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::matrix::Matrix;
use crate::error::Result;

/// Multiplies by matrices of one shape and one layout, and keeps the latest of them packed.
pub struct CachedMultiplier<'a> {
    multiplier: PanelMultiplier<'a>,
    packing: PackedLayout,
    /// `None` if packing a whole matrix would not pay.
    packed: Option<PooledBuffer<f32>>,
    /// The first element of the matrix that is packed.
    held: Option<&'a f32>,
    zeros: Vec<f32>,
}

impl<'a> CachedMultiplier<'a> {
    /// Prepares for left operands of `m` rows in all, and right operands of the shape `[k, n]`.
    pub fn new(cx: OpContext<'a>, m: usize, [k, n]: [usize; 2]) -> Result<Self> {
        let packing = PackedLayout::of_this_processor();
        let is_worth_packing = m > 1 && k > 0 && n >= MIN_PACKED_COLUMNS;
        let packed = is_worth_packing.then(|| cx.allocate(&[packing.len([k, n])])).transpose()?;
        let zeros = try_filled(panel_width(k, n), 0.0)?;
        Ok(Self { multiplier: PanelMultiplier::new(cx), packing, packed, held: None, zeros })
    }

    /// Computes `out = a @ b`, with `stride` elements from one row of `out` to the next.
    pub fn multiply(&mut self, a: Matrix<f32>, b: Matrix<'a, f32>, out: &mut [f32], stride: usize) -> Result<()> {
        let [k, n] = b.shape;
        let is_held = self.held.is_some_and(|first| std::ptr::eq(first, b.data.as_ptr()));
        self.held = b.data.first();
        let epilogue = Epilogue::new(&self.zeros, None, None);
        for columns in pieces(n, panel_width(k, n)) {
            let plain = b.slice(1, columns.clone());
            let panel = match &mut self.packed {
                Some(packed) => {
                    let packed = &mut packed[columns.start * k..];
                    if !is_held {
                        self.packing.pack(plain, packed);
                    }
                    RhsPanel::Packed(packed)
                }
                None => RhsPanel::Plain(plain),
            };
            let out = &mut out[columns.start..];
            let output = GemmOutput { out, columns: columns.len(), stride, epilogue, residual_stride: 0 };
            self.multiplier.multiply(a, panel, output)?;
        }
        Ok(())
    }
}
