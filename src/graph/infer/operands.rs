//! Helpers for the shape rules: checked access to a node's inputs, and comparing, broadcasting and tracking dimensions.

use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Contents, Dim, Fact, Symbols, resolve_axis};
use crate::tensor::{DType, Dims};

pub const MAX_RANK: usize = 32;
/// The most elements in a parameter, and so the most that are worth following through shape arithmetic.
pub const MAX_TRACKED: usize = 2 * MAX_RANK;

pub const ONE: Dim = Dim::Fixed(1);

pub const FLOAT: &[DType] = &[DType::F32, DType::F64];
pub const BOOL: &[DType] = &[DType::Bool];
pub const INDEX: &[DType] = &[DType::I64, DType::I32];
pub const NUMBER: &[DType] = &[DType::F32, DType::F64, DType::I64, DType::I32, DType::I8, DType::U8];
pub const BITS: &[DType] = &[DType::Bool, DType::I64, DType::I32, DType::I8, DType::U8];
pub const ANY: &[DType] = &[DType::F32, DType::F64, DType::Bool, DType::I64, DType::I32, DType::I8, DType::U8];
const TRACKED: &[DType] = &[DType::I64, DType::I32, DType::Bool];

/// A shape, which is `None` if the rank is unknown.
pub type Shape = Option<Vec<Dim>>;

pub struct Operands<'a> {
    inputs: &'a [Option<&'a Fact>],
    pub symbols: &'a mut Symbols,
}

impl<'a> Operands<'a> {
    pub fn new(inputs: &'a [Option<&'a Fact>], symbols: &'a mut Symbols) -> Self {
        Self { inputs, symbols }
    }

    pub fn count(&self) -> usize {
        self.inputs.len()
    }

    pub fn has(&self, index: usize) -> bool {
        matches!(self.inputs.get(index), Some(Some(_)))
    }

    pub fn get(&self, index: usize) -> Result<&'a Fact> {
        self.inputs.get(index).copied().flatten().ok_or_else(|| error!(InvalidInput, "input {index} is missing"))
    }

    pub fn typed(&self, index: usize, types: &[DType]) -> Result<&'a Fact> {
        let input = self.get(index)?;
        if !types.contains(&input.dtype) {
            let names: Vec<_> = types.iter().map(DType::to_string).collect_small();
            bail!(InvalidInput, "input {index} has type {}, not {}", input.dtype, names.join(" or "));
        }
        Ok(input)
    }

    pub fn optional(&self, index: usize, types: &[DType]) -> Result<Option<&'a Fact>> {
        self.has(index).then(|| self.typed(index, types)).transpose()
    }

    /// Returns the shape of an input that must have `rank`.
    pub fn ranked(&mut self, index: usize, types: &[DType], rank: usize) -> Result<Vec<Dim>> {
        let Some(shape) = &self.typed(index, types)?.shape else { return Ok(self.fresh(rank)) };
        ensure!(shape.len() == rank, InvalidInput, "input {index} has shape {}; it must have rank {rank}", Dims(shape));
        Ok(shape.clone())
    }

    /// Checks that an input, if it is given, can have the shape `expected`.
    pub fn conform(&self, index: usize, types: &[DType], expected: &[Dim]) -> Result<()> {
        if let Some(shape) = self.optional(index, types)?.and_then(|input| input.shape.as_ref()) {
            let fits = shape.len() == expected.len() && shape.iter().zip(expected).all(|(&a, &b)| may_equal(a, b));
            ensure!(fits, InvalidInput, "input {index} has shape {}, not {}", Dims(shape), Dims(expected));
        }
        Ok(())
    }

    /// Returns an input that must hold one element, at any rank.
    pub fn single(&self, index: usize, types: &[DType]) -> Result<&'a Fact> {
        let input = self.typed(index, types)?;
        let shape = input.shape.as_deref().unwrap_or_default();
        let is_single = shape.iter().all(|&dim| may_equal(dim, ONE));
        ensure!(is_single, InvalidInput, "input {index} has shape {}; it must hold one element", Dims(shape));
        Ok(input)
    }

    /// The value of an input that holds one integer.
    pub fn integer(&mut self, index: usize) -> Result<Dim> {
        let known = elements(self.single(index, INDEX)?).and_then(|values| values.first().copied());
        Ok(known.unwrap_or_else(|| self.symbols.signed()))
    }

    /// The entries of a parameter that is a list of integers, or `None` if even their number is unknown.
    pub fn list(&mut self, index: usize) -> Result<Option<Vec<Dim>>> {
        let input = self.typed(index, INDEX)?;
        let shape = input.shape.as_deref().unwrap_or_default();
        let is_list = shape.len() <= 1 && length(input).is_none_or(|length| length <= MAX_TRACKED);
        ensure!(is_list, InvalidInput, "input {index} has shape {}; it must be a short list", Dims(shape));
        Ok(self.entries(input))
    }

    /// Reads a parameter that names axes. Returns `Some(None)` if it is absent, and `None` if it is not known.
    pub fn axes(&mut self, index: usize) -> Result<Option<Option<Vec<i64>>>> {
        Ok(if self.has(index) { self.list(index)?.as_deref().and_then(values).map(Some) } else { Some(None) })
    }

    /// The elements of a short integer tensor, with symbols for those that are unknown.
    pub fn entries(&mut self, fact: &Fact) -> Option<Vec<Dim>> {
        elements(fact).or_else(|| {
            let length = length(fact).filter(|&length| length <= MAX_TRACKED && TRACKED.contains(&fact.dtype))?;
            Some((0..length).map(|_| self.symbols.signed()).collect_small())
        })
    }

    /// Returns a shape of `rank` new symbols.
    pub fn fresh(&mut self, rank: usize) -> Vec<Dim> {
        (0..rank).map(|_| self.symbols.fresh()).collect_small()
    }

    /// Checks an entry of a parameter that gives the size of an axis, and returns that size.
    pub fn size(&mut self, entry: Dim) -> Result<Dim> {
        ensure!(entry.value().is_none_or(|size| size >= 0), InvalidInput, "the size {entry} is negative");
        Ok(if entry.is_size() { entry } else { self.symbols.fresh() })
    }

    pub fn broadcast(&mut self, a: Option<&[Dim]>, b: Option<&[Dim]>) -> Result<Shape> {
        let (Some(a), Some(b)) = (a, b) else { return Ok(None) };
        let (mut shape, short) = if a.len() >= b.len() { (a.to_vec(), b) } else { (b.to_vec(), a) };
        for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
            let mismatch = || error!(InvalidInput, "shapes {} and {} do not broadcast", Dims(a), Dims(b));
            *dim = self.symbols.broadcast(*dim, other).ok_or_else(mismatch)?;
        }
        Ok(Some(shape))
    }
}

pub fn output(dtype: DType, shape: Shape) -> Fact {
    Fact { dtype, shape, contents: Contents::Unknown }
}

/// Describes an output, and keeps its `elements` if they are few, fill its shape, and have a type that shapes are
/// computed in.
pub fn tracked(dtype: DType, shape: Shape, elements: Option<Vec<Dim>>) -> Fact {
    let mut fact = output(dtype, shape);
    if let Some(elements) = elements
        && TRACKED.contains(&dtype)
        && elements.len() <= MAX_TRACKED
        && length(&fact) == Some(elements.len())
    {
        fact.contents = Contents::Dims(elements);
    }
    fact
}

/// The elements of a short integer tensor, if anything is known of them.
pub fn elements(fact: &Fact) -> Option<Vec<Dim>> {
    match &fact.contents {
        Contents::Dims(dims) => Some(dims.clone()),
        Contents::Constant(tensor) if TRACKED.contains(&fact.dtype) && tensor.len() <= MAX_TRACKED => {
            Some(tensor.to_i64s().ok()?.into_iter().map(Dim::Fixed).collect_small())
        }
        _ => None,
    }
}

/// The number of elements, if it is known.
pub fn length(fact: &Fact) -> Option<usize> {
    fact.shape.as_ref()?.iter().try_fold(1_usize, |count, dim| count.checked_mul(dim.size()?))
}

pub fn values(dims: &[Dim]) -> Option<Vec<i64>> {
    dims.iter().map(|dim| dim.value()).collect_small()
}

pub fn axis_of(shape: &[Dim], axis: isize) -> Result<usize> {
    resolve_axis(axis as i64, shape.len())
}

pub fn may_equal(a: Dim, b: Dim) -> bool {
    unify(a, b).is_some()
}

/// Returns the better description of two sizes that must be equal, or `None` if they differ.
pub fn unify(a: Dim, b: Dim) -> Option<Dim> {
    match (a, b) {
        (Dim::Fixed(_), Dim::Fixed(_)) => (a == b).then_some(a),
        (_, Dim::Fixed(_)) => Some(b),
        _ => Some(a),
    }
}

/// Checks that `shape` can be repeated to fill `target`, which stays as it is.
pub fn check_broadcasts_to(shape: &[Dim], target: &[Dim]) -> Result<()> {
    let fits = shape.len() <= target.len()
        && shape.iter().rev().zip(target.iter().rev()).all(|(&dim, &size)| dim == ONE || may_equal(dim, size));
    ensure!(fits, InvalidInput, "shape {} does not broadcast to {}", Dims(shape), Dims(target));
    Ok(())
}
