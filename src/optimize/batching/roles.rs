//! The roles that a value can have in a batch, and one node as the rules of the proof see it.
//!
//! Every role compares a run of N rows with the N runs of one row each.

use super::sizes::{entries, integers};
use crate::collections::CollectSmall;
use crate::graph::{Dim, Fact, Op, Symbols, resolve_axes};
use crate::tensor::Tensor;

/// The error completes a sentence that starts with a node's name.
pub type ProofResult<T> = Result<T, &'static str>;

pub const MIXES_ROWS: &str = "works across the rows of a batch";
pub const DEPENDS_ON_BATCH_SIZE: &str = "depends on the number of rows";
pub const FIXED_BATCH_SIZE: &str = "works for one number of rows only";
pub const UNKNOWN_SHAPE: &str = "has a shape or axes that are not known before a request";

#[derive(Clone, Debug)]
pub struct ProvenValue {
    pub fact: Fact,
    pub role: BatchRole,
}

#[derive(Clone, Debug)]
pub enum BatchRole {
    /// The value is the same in all runs. With `holds_positions`, its elements are positions, which are not negative.
    /// `ones` marks the elements of a computed list of scales that are 1.
    Invariant { holds_positions: bool, ones: Vec<bool> },
    /// The value is a short tensor of a fixed shape, computed from N. The labels, which `batch_size` defines, say which
    /// elements depend on N.
    BatchSize(Tensor),
    /// The value has a part for each row. No other axis depends on N.
    Batched(BatchAxis, RowContents),
}

impl BatchRole {
    /// The role of an invariant value of which nothing more is known.
    pub const INVARIANT: Self = Self::Invariant { holds_positions: false, ones: Vec::new() };
}

/// The axis that holds the batch. Axis `axis`, of `size`, is `[outer, N, inner]` flattened. In the run of one row it is
/// `[outer, inner]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchAxis {
    pub axis: usize,
    pub outer: Dim,
    pub size: Dim,
}

/// The contents of the part that belongs to row `n`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowContents {
    /// The part is what the run of that row alone gives.
    Data,
    /// The part holds `n * stride`. With `offset`, invariant positions have been added to that.
    RowIndices { stride: Dim, offset: bool },
    /// The part holds coordinates along the last axis: first `n`, and then what the run of that row alone gives.
    Coordinates,
    /// The part may hold anything. Only its shape may be used.
    Unknown,
}

pub struct NodeView<'a> {
    pub op: &'a Op,
    pub inputs: Vec<Option<&'a ProvenValue>>,
    /// The first output.
    pub output: &'a Fact,
    pub symbols: &'a mut Symbols,
    /// The symbol of the batch size, N.
    pub batch: Dim,
}

impl<'a> NodeView<'a> {
    pub fn input(&self, index: usize) -> Option<&'a ProvenValue> {
        self.inputs.get(index).copied().flatten()
    }

    /// The inputs that are present, with their indices.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &'a ProvenValue)> {
        self.inputs.iter().enumerate().filter_map(|(index, input)| Some((index, (*input)?)))
    }

    pub fn batched(&self, index: usize) -> Option<(BatchAxis, RowContents)> {
        if let BatchRole::Batched(batch_axis, row_contents) = self.input(index)?.role {
            Some((batch_axis, row_contents))
        } else {
            None
        }
    }

    pub fn shape(&self, index: usize) -> ProofResult<&'a [Dim]> {
        self.input(index).and_then(|input| input.fact.shape.as_deref()).ok_or(UNKNOWN_SHAPE)
    }

    pub fn output_shape(&self) -> ProofResult<&'a [Dim]> {
        self.output.shape.as_deref().ok_or(UNKNOWN_SHAPE)
    }

    pub fn entries(&self, index: usize) -> ProofResult<Vec<Dim>> {
        self.input(index).and_then(|input| entries(&input.fact)).ok_or(UNKNOWN_SHAPE)
    }

    /// The axes of a tensor of `rank` that an input lists, or all of them if it is absent.
    pub fn axes(&self, index: usize, rank: usize) -> ProofResult<Vec<usize>> {
        let Some(input) = self.input(index) else { return Ok((0..rank).collect_small()) };
        resolve_axes(integers(&input.fact).ok_or(UNKNOWN_SHAPE)?, rank).map_err(|_| UNKNOWN_SHAPE)
    }

    /// Returns true if N is in the formula of `dim`.
    pub fn involves_batch(&self, dim: Dim) -> bool {
        self.symbols.origins(&dim).any(|origin| origin == self.batch)
    }

    /// Returns true if `dim` is N times something else.
    pub fn is_multiple(&mut self, dim: Dim) -> bool {
        let factor = self.symbols.ratio(&[dim], &[self.batch]);
        self.involves_batch(dim) && factor.is_some_and(|factor| !self.involves_batch(factor))
    }
}
