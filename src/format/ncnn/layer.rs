//! The parameters, input blobs and weights of one ncnn layer, for its lowering.
//!
//! In this importer a blob's `dims` leave out the batch axis, as in ncnn, and its `rank` includes that axis.

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use super::param_file::LayerLine;
use super::params::LayerParams;
use super::weights::{BinReader, TaggedWeights};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::{Unary, ValueId, resolve_axis};
use crate::tensor::DType;

/// The inferred properties of an input blob.
#[derive(Clone, Default)]
pub struct InputSpec {
    /// `None` if the layers accept any number of dims.
    pub dims: Option<usize>,
    /// The size of the outermost axis, if a convolution's weights fix it.
    pub channels: Option<usize>,
    /// Set if the blob holds the `I32` indices of an `Embed`.
    pub is_indices: bool,
}

/// The number of spatial axes of a layer type, if that is a convolution or a pooling.
pub fn spatial_axes(kind: &str) -> Option<i64> {
    let has_window = ["Convolution", "Deconvolution", "Pooling"].iter().any(|family| kind.starts_with(family));
    has_window.then_some(2 - i64::from(kind.ends_with("1D")) + i64::from(kind.ends_with("3D")))
}

/// ncnn's names for a blob's axes. From the outermost to the innermost, a blob has `W`, `HW`, `CHW` or `CDHW`.
#[derive(Clone, Copy, PartialEq)]
pub enum NamedAxis {
    C,
    D,
    H,
    W,
}

impl NamedAxis {
    /// The axes of a blob that has `dims` of them, the outermost first.
    pub fn all(dims: usize) -> &'static [Self] {
        use NamedAxis::*;
        match dims {
            ..=1 => &[W],
            2 => &[H, W],
            3 => &[C, H, W],
            _ => &[C, D, H, W],
        }
    }
}

/// A layer that is being lowered. It dereferences to the graph builder, so `l.add(x, y)` adds a graph node.
pub struct NcnnLayer<'a> {
    builder: &'a Builder<'a>,
    pub kind: &'a str,
    pub params: &'a LayerParams<'a>,
    bottoms: Vec<ValueId>,
    /// The number of bottoms that the lowering has read.
    used: Cell<usize>,
    pub top_count: usize,
    /// The name of the first top.
    pub top_name: &'a str,
    /// The inferred properties of the first top, for `Input` and `MemoryData`.
    pub top_spec: &'a InputSpec,
    weights: &'a RefCell<BinReader>,
}

impl<'a> Deref for NcnnLayer<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        self.builder
    }
}

impl<'a> NcnnLayer<'a> {
    pub fn new(
        builder: &'a Builder<'a>,
        line: &'a LayerLine<'a>,
        bottoms: Vec<ValueId>,
        weights: &'a RefCell<BinReader>,
        top_name: &'a str,
        top_spec: &'a InputSpec,
    ) -> Self {
        let kind = line.kind;
        let params = &line.params;
        let top_count = line.tops.len();
        Self { builder, kind, params, bottoms, used: Cell::new(0), top_count, top_name, top_spec, weights }
    }

    /// Fails if the lowering left a parameter or a bottom unread.
    pub fn check_all_read(&self) -> Result<()> {
        self.params.check_all_read()?;
        let given = self.bottoms.len();
        let used = self.used.get();
        ensure!(given == used, InvalidModel, "it takes {used} input(s), not {given}");
        Ok(())
    }

    pub fn input_count(&self) -> usize {
        self.bottoms.len()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.used.set(self.used.get().max(index + 1));
        let missing = || error!(InvalidModel, "it takes {} input(s) or more, not {}", index + 1, self.bottoms.len());
        self.bottoms.get(index).copied().ok_or_else(missing)
    }

    /// Every input, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<&[ValueId]> {
        self.input(self.bottoms.len().max(1) - 1)?;
        Ok(&self.bottoms)
    }

    /// Input `index`, which must have `dims` dims.
    pub fn input_with_dims(&self, index: usize, dims: usize) -> Result<ValueId> {
        let x = self.input(index)?;
        let found = self.blob_dims(x)?;
        ensure!(found == dims, InvalidModel, "input {index} has {found} dimension(s), not {dims}");
        Ok(x)
    }

    /// Reads the next weights, which start with a tag for their encoding.
    pub fn tagged_weights(&self, shape: &[usize]) -> Result<ValueId> {
        self.weights_or_codes(shape, false)
    }

    pub fn raw_bytes(&self, shape: &[usize]) -> Result<Vec<u8>> {
        self.weights.borrow_mut().raw_bytes(shape)
    }

    /// Like [`Self::tagged_weights`]. If the layer `is_quantized`, they may be `I8` codes.
    pub fn weights_or_codes(&self, shape: &[usize], is_quantized: bool) -> Result<ValueId> {
        match self.weights.borrow_mut().tagged(shape)? {
            TaggedWeights::Floats(floats) => Ok(self.constant(floats)),
            TaggedWeights::Codes(codes) if is_quantized => Ok(self.constant(codes)),
            TaggedWeights::Codes(_) => {
                bail!(InvalidModel, "its weights are int8, but it has no scales: the .bin is for another .param")
            }
            TaggedWeights::Palettized { palette, indices } => {
                let palette = self.constant(palette);
                self.gather(palette, 0, self.cast(self.constant(indices), DType::I32)?)
            }
        }
    }

    /// Reads the next weights, which are f32 without a tag.
    pub fn raw_weights(&self, shape: &[usize]) -> Result<ValueId> {
        Ok(self.constant(self.weights.borrow_mut().raw(shape)?))
    }

    pub fn raw_floats(&self, count: usize) -> Result<Vec<f32>> {
        self.weights.borrow_mut().raw(&[count])?.into_vec()
    }

    /// Reads a bias of `count` elements, if the flag `id` says that the layer has one.
    pub fn bias(&self, id: u8, count: usize) -> Result<Option<ValueId>> {
        self.params.flag(id)?.then(|| self.raw_weights(&[count])).transpose()
    }

    /// The number of weights in parameter `id`, divided by the product of `sizes`. This gives the one size that ncnn
    /// does not state, such as a convolution's input channels.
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

    /// Applies the activation that parameters 9 and 10 fuse into a convolution or an `InnerProduct`.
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

/// Helpers that speak of blobs in ncnn's terms.
impl Builder<'_> {
    pub(super) fn blob_dims(&self, x: ValueId) -> Result<usize> {
        Ok(self.rank(x)? - 1)
    }

    /// The graph axis of `x` that ncnn numbers `axis`. ncnn ignores the number for a blob of one dim.
    pub(super) fn blob_axis(&self, x: ValueId, axis: i64) -> Result<i64> {
        let dims = self.blob_dims(x)?;
        Ok(if dims == 1 { 1 } else { resolve_axis(axis, dims)? as i64 + 1 })
    }

    fn named_axis_index(&self, x: ValueId, name: NamedAxis) -> Result<Option<i64>> {
        let index = NamedAxis::all(self.blob_dims(x)?).iter().position(|&other| other == name);
        Ok(index.map(|index| index as i64 + 1))
    }

    /// The size of a named axis, as a vector of one element. The size is 1 if the blob has no such axis.
    pub(super) fn named_axis_size(&self, x: ValueId, name: NamedAxis) -> Result<ValueId> {
        match self.named_axis_index(x, name)? {
            Some(axis) => self.dim(x, axis),
            None => Ok(self.literal([1])),
        }
    }

    /// Adds the named axes that `x` lacks, with size 1, so that it has at least `dims` dims.
    pub(super) fn with_dims(&self, x: ValueId, dims: usize) -> Result<ValueId> {
        let own = NamedAxis::all(self.blob_dims(x)?);
        let missing = (1..).zip(NamedAxis::all(dims)).filter_map(|(axis, name)| (!own.contains(name)).then_some(axis));
        if own.len() >= dims { Ok(x) } else { self.unsqueeze(x, missing.collect_small::<Vec<_>>()) }
    }

    /// Broadcasts `x`, if its batch size is 1, to the batch size of `other`.
    pub(super) fn batched_like(&self, x: ValueId, other: ValueId) -> Result<ValueId> {
        if self.known_size(x, 0) != Some(1) || self.known_size(other, 0) == Some(1) {
            return Ok(x);
        }
        let ones = self.literal(vec![1; self.blob_dims(x)?]);
        self.expand(x, self.concat(0, &[self.dim(other, 0)?, ones])?)
    }

    /// Broadcasts `parts` to a common batch size.
    pub(super) fn same_batch(&self, parts: &[ValueId]) -> Result<Vec<ValueId>> {
        let Some(&batched) = parts.iter().find(|&&part| self.known_size(part, 0) != Some(1)) else {
            return Ok(parts.to_vec());
        };
        parts.iter().map(|&part| self.batched_like(part, batched)).collect_small()
    }
}
