//! The right sides of products, and the forms of them that a node keeps between runs.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::gemm::Right;
use super::matrix::{Factor, Stack};
use super::strips::{Strips, panel_width, pieces};
use crate::cpu::context::Context;
use crate::cpu::memory::{CACHE_LINE, filled};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::tensor::DType;

/// Packing pads a matrix to whole vectors, which would multiply the size of narrower ones.
const NARROWEST: usize = 4;

/// A list of matrices of one shape.
#[derive(Clone)]
pub enum Weights {
    /// `[..., depth, columns]`.
    Plain(Value),
    /// In [`Strips`], from `start` on, which is on a cache line. Each matrix has `len` elements.
    Packed { values: Arc<Vec<f32>>, start: usize, depth: usize, len: usize },
}

impl Weights {
    /// Packs `matrices`, `[..., depth, columns]`, if that is worth doing.
    pub fn pack(cx: Context, matrices: Value) -> Result<Self> {
        let depth = matrices.shape()[matrices.rank() - 2];
        let columns = matrices.shape()[matrices.rank() - 1];
        if matrices.dtype != DType::F32 || matrices.len() == 0 || columns < NARROWEST {
            return Ok(Self::Plain(matrices));
        }
        let strips = Strips::of_this_processor();
        let count = matrices.len() / (depth * columns);
        let len = strips.len([depth, columns]);
        let slack = CACHE_LINE / size_of::<f32>();
        let mut values = filled(count.saturating_mul(len).saturating_add(slack), 0.0)?;
        let start = values.as_ptr().align_offset(CACHE_LINE).min(slack);
        let width = panel_width(depth, columns);
        let panels = values[start..].chunks_exact_mut(len).take(count).enumerate().flat_map(|(matrix, out)| {
            out.chunks_mut(strips.len([depth, width])).zip(pieces(columns, width)).map(move |panel| (matrix, panel))
        });
        cx.share(panels, |panels| {
            for (matrix, (out, columns)) in panels {
                match Stack::of_bits(&matrices) {
                    Some((bits, encoding)) => strips.pack_encoded(bits.get(matrix).narrow(1, columns), encoding, out),
                    None => strips.pack(Stack::<f32>::new(&matrices)?.get(matrix).narrow(1, columns), out),
                }
            }
            Ok(())
        })?;
        Ok(Self::Packed { values: values.into(), start, depth, len })
    }

    /// The `columns` of one matrix that make up a panel.
    pub fn panel<T: Factor>(&self, matrix: usize, columns: Range<usize>) -> Result<Right<'_, T>> {
        Ok(match self {
            Self::Plain(matrices) => match Stack::of_bits(matrices).filter(|_| matrices.len() > 0) {
                Some((bits, encoding)) => Right::Encoded(bits.get(matrix).narrow(1, columns), encoding),
                None => Right::Plain(Stack::new(matrices)?.get(matrix).narrow(1, columns)),
            },
            Self::Packed { values, start, depth, len } => {
                Right::Packed(&values[start + matrix * len + columns.start * depth..])
            }
        })
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Plain(matrices) => matrices.own_bytes(),
            Self::Packed { values, .. } => size_of_val(&values[..]),
        }
    }
}

/// What one node has made of its constant inputs.
#[derive(Default)]
pub struct Packed {
    /// By input.
    constant: Vec<bool>,
    /// By input and part.
    weights: Mutex<Vec<([usize; 2], Weights)>>,
    /// A depthwise convolution's filters, tap by tap.
    filters: Mutex<Option<Value>>,
}

impl Packed {
    pub fn new(constant: Vec<bool>) -> Self {
        Self { constant, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        let filters = self.filters.lock().as_ref().map_or(0, |filters| filters.len() * filters.dtype.size());
        filters + self.weights.lock().iter().map(|(_, weights)| weights.bytes()).sum::<usize>()
    }

    /// The weights that `arrange` makes of one `part` of an `input`: packed once and kept, if the input is constant.
    pub fn weights(
        &self,
        cx: Context,
        [input, part]: [usize; 2],
        arrange: impl FnOnce() -> Result<Value>,
    ) -> Result<Weights> {
        if !self.is_constant(input) {
            return arrange().map(Weights::Plain);
        }
        if let Some((_, kept)) = self.weights.lock().iter().find(|kept| kept.0 == [input, part]) {
            return Ok(kept.clone());
        }
        let weights = Weights::pack(cx, arrange()?)?;
        self.weights.lock().push(([input, part], weights.clone()));
        Ok(weights)
    }

    /// What `arrange` makes of `input`: made once and kept, if the input is constant.
    pub fn filters(&self, input: usize, arrange: impl FnOnce() -> Result<Value>) -> Result<Value> {
        if let Some(filters) = &*self.filters.lock() {
            return Ok(filters.clone());
        }
        let filters = arrange()?;
        *self.filters.lock() = self.is_constant(input).then(|| filters.clone());
        Ok(filters)
    }

    pub fn is_constant(&self, input: usize) -> bool {
        self.constant.get(input) == Some(&true)
    }
}
