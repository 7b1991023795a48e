//! Descriptions of a model's inputs and outputs.

use std::fmt;

use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Dims, Tensor};

/// One axis of an input or output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// Always this size.
    Fixed(usize),
    /// Chosen by each request, with the name that the model gives it, if any.
    Dynamic(Option<String>),
}

impl Axis {
    /// The size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }

    /// The name, if it is dynamic and has one.
    pub fn name(&self) -> Option<&str> {
        if let Self::Dynamic(name) = self { name.as_deref() } else { None }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Dynamic(name) => f.write_str(name.as_deref().unwrap_or("?")),
        }
    }
}

/// The name, type and shape of an input or output. Displays as `x: f32[N,3,224,224]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: String,
    dtype: DType,
    shape: Option<Vec<Axis>>,
}

impl TensorInfo {
    /// Describes a tensor; without a `shape`, one of any rank.
    pub fn new(name: impl Into<String>, dtype: DType, shape: Option<Vec<Axis>>) -> Self {
        Self { name: name.into(), dtype, shape }
    }

    /// The name by which requests and answers refer to the tensor.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The tensor's axes, or `None` if their number is not known before a request.
    pub fn shape(&self) -> Option<&[Axis]> {
        self.shape.as_deref()
    }

    /// The index of `name` among a model's inputs or outputs. `role` is "input" or "output", for the error message.
    pub(crate) fn index_of(infos: &[Self], role: &str, name: &str) -> Result<usize> {
        infos.iter().position(|info| info.name == name).ok_or_else(|| {
            let known: Vec<_> = infos.iter().map(Self::name).collect_small();
            error!(InvalidInput, "the model has no {role} {name:?}; it has {known:?}")
        })
    }

    /// Describes the tensors that both `self` and `other` describe, under this name. `None` if there are no such tensors.
    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let common_axis = |(own, other): (&Axis, &Axis)| match (own.size(), other.size()) {
            (None, Some(_)) => Some(other.clone()),
            (own_size, other_size) => (other_size.is_none() || own_size == other_size).then(|| own.clone()),
        };
        let shape = match (self.shape(), other.shape()) {
            (Some(own), Some(other)) if own.len() != other.len() => return None,
            (Some(own), Some(other)) => Some(own.iter().zip(other).map(common_axis).collect_small::<Option<_>>()?),
            (own, other) => own.or(other).map(<[Axis]>::to_vec),
        };
        (self.dtype == other.dtype).then(|| Self::new(&self.name, self.dtype, shape))
    }

    pub(crate) fn renamed(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Checks that `tensor` may be given as this input.
    pub(crate) fn check(&self, tensor: &Tensor) -> Result<()> {
        let Self { name, dtype, shape } = self;
        let given = tensor.dtype();
        ensure!(given == *dtype, InvalidInput, "input \"{name}\" has type {given}; the model expects {dtype}");
        let Some(axes) = shape else { return Ok(()) };
        let fits = axes.len() == tensor.shape().len()
            && axes.iter().zip(tensor.shape()).all(|(axis, &size)| axis.size().is_none_or(|fixed| fixed == size));
        let given = Dims(tensor.shape());
        ensure!(fits, InvalidInput, "input \"{name}\" has shape {given}; the model expects {}", Dims(axes));
        Ok(())
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Some(axes) => write!(f, "{}: {}{}", self.name, self.dtype, Dims(axes)),
            None => write!(f, "{}: {}[...]", self.name, self.dtype),
        }
    }
}
