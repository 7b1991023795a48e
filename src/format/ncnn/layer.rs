//! What a lowering sees of its layer: the builder, the parameters, the input blobs and the weights.
//!
//! In the words of these files a blob's `dims` leave out the batch axis, as ncnn's do, and its `rank` counts it.

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use super::inputs::Form;
use super::layers::Lowering;
use super::params::Params;
use super::text::Line;
use super::weights::{Tagged, Weights};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::{Unary, ValueId, resolve_axis};
use crate::tensor::DType;

/// ncnn's names for a blob's axes. From the outside in, a blob has `W`, `HW`, `CHW` or `CDHW`.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    C,
    D,
    H,
    W,
}

impl Side {
    /// The axes of a blob with so many dims, from the outside in.
    pub fn all(dims: usize) -> &'static [Self] {
        use Side::*;
        [&[W][..], &[H, W], &[C, H, W], &[C, D, H, W]][dims.clamp(1, 4) - 1]
    }
}

pub struct Layer<'a> {
    builder: &'a Builder<'a>,
    pub kind: &'a str,
    pub params: &'a Params<'a>,
    bottoms: Vec<ValueId>,
    /// How many of the bottoms have been asked for.
    used: Cell<usize>,
    pub top_count: usize,
    /// The name of the first top, and what its readers expect of it.
    pub top_name: &'a str,
    pub top_form: &'a Form,
    weights: &'a RefCell<Weights>,
}

impl<'a> Deref for Layer<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        self.builder
    }
}

impl<'a> Layer<'a> {
    pub fn new(
        builder: &'a Builder<'a>,
        line: &'a Line<'a>,
        bottoms: Vec<ValueId>,
        weights: &'a RefCell<Weights>,
        top_name: &'a str,
        top_form: &'a Form,
    ) -> Self {
        let kind = line.kind;
        let params = &line.params;
        let top_count = line.tops.len();
        Self { builder, kind, params, bottoms, used: Cell::new(0), top_count, top_name, top_form, weights }
    }

    /// The value of each top. It is an error if the lowering left a parameter or a bottom unread.
    pub fn lower(&self, lowering: Lowering) -> Result<Vec<ValueId>> {
        let tops = match lowering {
            Lowering::Map(lower) => vec![lower(self, self.input(0)?)?],
            Lowering::One(lower) => vec![lower(self)?],
            Lowering::Many(lower) => lower(self)?,
        };
        self.params.check_all_read()?;
        let given = self.bottoms.len();
        let used = self.used.get();
        let named = self.top_count;
        let made = tops.len();
        ensure!(given == used, InvalidModel, "it takes {used} input(s), not {given}");
        ensure!(named == made, InvalidModel, "it gives {made} output(s), not {named}");
        Ok(tops)
    }

    pub fn input_count(&self) -> usize {
        self.bottoms.len()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.used.set(self.used.get().max(index + 1));
        let missing = || error!(InvalidModel, "it takes {} input(s) or more, not {}", index + 1, self.bottoms.len());
        self.bottoms.get(index).copied().ok_or_else(missing)
    }

    /// Never empty.
    pub fn all_inputs(&self) -> Result<&[ValueId]> {
        self.input(self.bottoms.len().max(1) - 1)?;
        Ok(&self.bottoms)
    }

    /// Input `index`, which must have so many dims.
    pub fn input_with(&self, index: usize, dims: usize) -> Result<ValueId> {
        let x = self.input(index)?;
        let found = self.blob_dims(self.input(index)?)?;
        ensure!(found == dims, InvalidModel, "input {index} has {found} dimension(s), not {dims}");
        Ok(x)
    }

    /// The next weights, which start with a tag.
    pub fn tagged(&self, shape: &[usize]) -> Result<ValueId> {
        match self.weights.borrow_mut().tagged(shape)? {
            Tagged::Floats(floats) => Ok(self.constant(floats)),
            Tagged::Picks { palette, picks } => {
                self.gather(self.constant(palette), 0, self.cast(self.constant(picks), DType::I32)?)
            }
        }
    }

    /// The next weights, which have no tag.
    pub fn plain(&self, shape: &[usize]) -> Result<ValueId> {
        Ok(self.constant(self.weights.borrow_mut().plain(shape)?))
    }

    /// The next `count` weights, if the flag `id` says that they are there.
    pub fn bias(&self, id: u8, count: usize) -> Result<Option<ValueId>> {
        self.params.flag(id)?.then(|| self.plain(&[count])).transpose()
    }

    /// The count of weights in parameter `id`, over the product of the sizes that are known.
    pub fn weights_per(&self, id: u8, sizes: &[usize]) -> Result<usize> {
        let total = self.params.positive(id)?;
        let each = sizes.iter().fold(1, |all: usize, &size| all.saturating_mul(size));
        ensure!(
            total.is_multiple_of(each),
            InvalidModel,
            "its {total} weights ({id}={total}) are no multiple of {each}"
        );
        Ok(total / each)
    }

    pub fn refuse_int8(&self, id: u8) -> Result<()> {
        self.params.forbid(id, "int8 quantisation")
    }

    /// Applies the activation that parameters 9 and 10 fuse into a convolution or a product.
    pub fn activate(&self, x: ValueId) -> Result<ValueId> {
        let function = match (self.params.int(9, 0)?, &self.params.floats(10)?[..]) {
            (0, _) => return Ok(x),
            (1, _) => Unary::Relu,
            (2, &[alpha, ..]) => Unary::LeakyRelu { alpha },
            (3, &[min, max, ..]) => Unary::Clip { min, max },
            (4, _) => Unary::Sigmoid,
            (5, _) => Unary::Mish,
            (6, &[alpha, beta, ..]) => Unary::HardSwish { alpha, beta },
            (kind @ (2 | 3 | 6), _) => bail!(InvalidModel, "activation {kind} lacks its numbers in parameter 10"),
            (kind, _) => bail!(Unsupported, "activation {kind} is not supported"),
        };
        self.unary(function, x)
    }
}

/// Blobs, in ncnn's terms.
impl Builder<'_> {
    pub(super) fn blob_dims(&self, x: ValueId) -> Result<usize> {
        Ok(self.rank(x)? - 1)
    }

    /// The axis of `x` that ncnn calls `axis`. It ignores the number for a blob that has only one.
    pub(super) fn blob_axis(&self, x: ValueId, axis: i64) -> Result<i64> {
        let dims = self.blob_dims(x)?;
        Ok(if dims == 1 { 1 } else { resolve_axis(axis, dims)? as i64 + 1 })
    }

    pub(super) fn side_axis(&self, x: ValueId, side: Side) -> Result<Option<i64>> {
        Ok(Side::all(self.blob_dims(x)?).iter().position(|&other| other == side).map(|index| index as i64 + 1))
    }

    /// The size of a side, as a vector of one element. It is 1 where the blob has no such side.
    pub(super) fn side(&self, x: ValueId, side: Side) -> Result<ValueId> {
        self.side_axis(x, side)?.map_or(Ok(self.value([1])), |axis| self.dim(x, axis))
    }

    /// Gives `x` the sides that it lacks to have `dims` of them.
    pub(super) fn with_dims(&self, x: ValueId, dims: usize) -> Result<ValueId> {
        let own = Side::all(self.blob_dims(x)?);
        let lacking = (1..).zip(Side::all(dims)).filter_map(|(axis, side)| (!own.contains(side)).then_some(axis));
        if own.len() >= dims { Ok(x) } else { self.unsqueeze(x, Vec::from_iter(lacking)) }
    }

    /// `x`, repeated for each sample of `other` if it holds constants.
    pub(super) fn batched_like(&self, x: ValueId, other: ValueId) -> Result<ValueId> {
        if self.size(x, 0) != Some(1) || self.size(other, 0) == Some(1) {
            return Ok(x);
        }
        self.expand(x, self.concat(0, &[self.dim(other, 0)?, self.value(vec![1; self.blob_dims(x)?])])?)
    }

    /// `parts`, all with one batch size.
    pub(super) fn same_batch(&self, parts: &[ValueId]) -> Result<Vec<ValueId>> {
        let leader = parts.iter().find(|&&part| self.size(part, 0) != Some(1));
        parts.iter().map(|&part| leader.map_or(Ok(part), |&leader| self.batched_like(part, leader))).collect()
    }
}
