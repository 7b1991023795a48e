//! The right sides of products, and the forms of them that a node keeps between runs.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rten_gemm::PackedBMatrix;

use super::gemm::{Factor, Gemm, Right, Stack};
use crate::cpu::context::Context;
use crate::cpu::memory::filled;
use crate::cpu::value::Value;
use crate::error::{Result, error};
use crate::tensor::DType;

/// Columns in a panel. Panels are packed one by one, so that threads can share a product that has few rows.
const PANEL: usize = 64;
/// A matrix of no more elements than this stays in cache whole, and is one panel however wide it is.
const SMALL: usize = 1 << 15;
/// Packing pads a matrix to whole vectors, which would multiply the size of narrower ones.
const NARROWEST: usize = 4;

/// Columns in each panel but the last of a `[depth, columns]` matrix.
pub fn panel_width(depth: usize, columns: usize) -> usize {
    if depth * columns <= SMALL && columns <= 8 * PANEL { columns } else { columns.min(PANEL) }
}

/// A list of matrices of one shape.
#[derive(Clone)]
pub enum Weights {
    /// `[..., depth, columns]`.
    Plain(Value),
    /// The panels of each matrix in turn.
    Packed { panels: Arc<[Option<PackedBMatrix<f32>>]>, per_matrix: usize, width: usize },
}

impl Weights {
    /// Packs `matrices`, `[..., depth, columns]`, if that is worth doing.
    pub fn pack(cx: Context, matrices: Value) -> Result<Self> {
        let (depth, columns) = (matrices.shape()[matrices.rank() - 2], matrices.shape()[matrices.rank() - 1]);
        if matrices.dtype != DType::F32 || matrices.len() == 0 || columns < NARROWEST {
            return Ok(Self::Plain(matrices));
        }
        let width = panel_width(depth, columns);
        let (stack, per_matrix) = (Stack::<f32>::new(&matrices)?, columns.div_ceil(width));
        let mut panels = filled(matrices.len() / (depth * columns) * per_matrix, None)?;
        cx.share(panels.len(), panels.iter_mut().enumerate(), |jobs| {
            for (index, panel) in jobs {
                let first = index % per_matrix * width;
                *panel = Some(Gemm::pack(stack.get(index / per_matrix).narrow(1, first..columns.min(first + width)))?);
            }
            Ok(())
        })?;
        Ok(Self::Packed { panels: panels.into(), per_matrix, width })
    }

    /// The `columns` of one matrix that make up a panel.
    pub fn panel<T: Factor>(&self, matrix: usize, columns: Range<usize>) -> Result<Right<'_, T>> {
        match self {
            Self::Plain(matrices) => Ok(Right::Plain(Stack::new(matrices)?.get(matrix).narrow(1, columns))),
            Self::Packed { panels, per_matrix, width } => {
                let panel = panels[matrix * per_matrix + columns.start / width].as_ref();
                panel.map(Right::Packed).ok_or_else(|| error!(Internal, "a panel of weights was not packed"))
            }
        }
    }

    fn bytes(&self) -> usize {
        let bytes = |panel: &PackedBMatrix<f32>| panel.rows() * panel.cols().next_multiple_of(16) * size_of::<f32>();
        match self {
            Self::Plain(matrices) => matrices.own_bytes(),
            Self::Packed { panels, .. } => panels.iter().flatten().map(bytes).sum(),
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
        arrange: impl Fn() -> Result<Value>,
    ) -> Result<Weights> {
        if !self.is_constant(input) {
            return arrange().map(Weights::Plain);
        }
        let kept = self.weights.lock().iter().find(|kept| kept.0 == [input, part]).map(|kept| kept.1.clone());
        let weights = match kept {
            Some(weights) => weights,
            None => {
                let weights = Weights::pack(cx, arrange()?)?;
                self.weights.lock().push(([input, part], weights.clone()));
                weights
            }
        };
        match weights {
            Weights::Packed { .. } if !Gemm::takes_packed(cx, DType::F32) => arrange().map(Weights::Plain),
            weights => Ok(weights),
        }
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

    fn is_constant(&self, input: usize) -> bool {
        self.constant.get(input) == Some(&true)
    }
}
