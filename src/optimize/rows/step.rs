//! What the proof knows of a value, and one node as its rules see it.
//!
//! Every claim compares a run of N rows with the N runs of one row each.

use super::sizes::{entries, integers};
use crate::collections::CollectSmall;
use crate::graph::{Dim, Fact, Op, Symbols, resolve_axes};
use crate::tensor::Tensor;

/// The error completes a sentence that starts with a node's name.
pub type Verdict<T> = Result<T, &'static str>;

pub const MIXES: &str = "works across the rows of a batch";
pub const COUNTS: &str = "depends on the number of rows";
pub const FIXES: &str = "works for one number of rows only";
pub const OBSCURE: &str = "has a shape or axes that are not known before a request";

#[derive(Clone, Debug)]
pub struct Known {
    pub fact: Fact,
    pub role: Role,
}

#[derive(Clone, Debug)]
pub enum Role {
    /// The same in all runs. If `natural`, it holds positions, which are not negative. `ones` marks the elements of a
    /// computed list of scales that are 1.
    Shared { natural: bool, ones: Vec<bool> },
    /// A short tensor of a fixed shape, computed from N. The labels of `counts` say which elements depend on it.
    Counts(Tensor),
    /// Has a part for each row. No other axis depends on N.
    Stacked(Place, Holds),
}

impl Role {
    /// Shared, and nothing more is known.
    pub const SHARED: Self = Self::Shared { natural: false, ones: Vec::new() };
}

/// Axis `axis`, of `size`, is `[outer, N, inner]` flattened. In the run of one row it is `[outer, inner]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub axis: usize,
    pub outer: Dim,
    pub size: Dim,
}

/// What the part of row `n` holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holds {
    /// What the run of that row gives.
    Rows,
    /// `n * step`, and if `offset` also shared positions that have been added to it.
    Numbers { step: Dim, offset: bool },
    /// Coordinates along the last axis: first `n`, and then what the run of that row gives.
    Keys,
    /// Anything. Only the shape may be used.
    Unknown,
}

pub struct Step<'a> {
    pub op: &'a Op,
    pub inputs: Vec<Option<&'a Known>>,
    /// The first output.
    pub output: &'a Fact,
    pub symbols: &'a mut Symbols,
    /// N.
    pub batch: Dim,
}

impl<'a> Step<'a> {
    pub fn input(&self, index: usize) -> Option<&'a Known> {
        self.inputs.get(index).copied().flatten()
    }

    /// The inputs that are present, with their indices.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &'a Known)> {
        self.inputs.iter().enumerate().filter_map(|(index, input)| Some((index, (*input)?)))
    }

    pub fn stacked(&self, index: usize) -> Option<(Place, Holds)> {
        if let Role::Stacked(place, holds) = self.input(index)?.role { Some((place, holds)) } else { None }
    }

    pub fn shape(&self, index: usize) -> Verdict<&'a [Dim]> {
        self.input(index).and_then(|input| input.fact.shape.as_deref()).ok_or(OBSCURE)
    }

    pub fn output_shape(&self) -> Verdict<&'a [Dim]> {
        self.output.shape.as_deref().ok_or(OBSCURE)
    }

    pub fn entries(&self, index: usize) -> Verdict<Vec<Dim>> {
        self.input(index).and_then(|input| entries(&input.fact)).ok_or(OBSCURE)
    }

    /// The axes of a tensor of `rank` that an input lists, or all of them if it is absent.
    pub fn axes(&self, index: usize, rank: usize) -> Verdict<Vec<usize>> {
        let Some(input) = self.input(index) else { return Ok((0..rank).collect_small()) };
        resolve_axes(integers(&input.fact).ok_or(OBSCURE)?, rank).map_err(|_| OBSCURE)
    }

    /// Whether N is in the formula of `dim`.
    pub fn involves_batch(&self, dim: Dim) -> bool {
        self.symbols.origins(&dim).any(|origin| origin == self.batch)
    }

    /// Whether `dim` is N times something else.
    pub fn is_multiple(&mut self, dim: Dim) -> bool {
        let factor = self.symbols.ratio(&[dim], &[self.batch]);
        self.involves_batch(dim) && factor.is_some_and(|factor| !self.involves_batch(factor))
    }
}
