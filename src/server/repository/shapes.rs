//! The `dims`, `reshape` and `max_batch_size` of a `config.pbtxt`: the shapes that clients see, and their conversion to
//! and from the model's own shapes.
//!
//! A shape pattern here is a list of sizes in which -1 stands for any size.

use crate::collections::CollectSmall;
use crate::error::{ensure, error};
use crate::protocol::{datatype, datatype_of_number, parse_datatype};
use crate::server::api_error::{Result, api_error, require};
use crate::{Axis, DType, Tensor, TensorInfo};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TensorSide {
    Input,
    Output,
}

impl TensorSide {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
        }
    }
}

/// An input or an output as a configuration lists it. `dims` and `reshape` do not include the batch axis.
pub struct DeclaredTensor {
    pub side: TensorSide,
    pub name: String,
    pub data_type: Option<String>,
    pub dims: Vec<i64>,
    pub reshape: Option<Vec<i64>>,
}

impl DeclaredTensor {
    /// The position of this tensor among the model's inputs or outputs.
    pub fn position(&self, infos: &[TensorInfo]) -> crate::Result<usize> {
        TensorInfo::index_of(infos, self.side.name(), &self.name)
            .map_err(|error| error.context("Triton's configuration"))
    }

    fn check_type(&self, info: &TensorInfo) -> crate::Result<()> {
        let Some(declared) = &self.data_type else { return Ok(()) };
        ensure!(
            parse_data_type(declared) == Ok(info.dtype()),
            InvalidInput,
            "Triton's configuration gives {} {:?} the type {declared}, but the model has TYPE_{}",
            self.side.name(),
            self.name,
            datatype(info.dtype())
        );
        Ok(())
    }

    /// Checks the declared shape against the model's. Returns `None` if no shape is declared.
    fn shape_override(&self, info: &TensorInfo, max_batch_size: Option<usize>) -> crate::Result<Option<ShapeOverride>> {
        if self.dims.is_empty() && self.reshape.is_none() {
            return Ok(None);
        }
        let actual = pattern_of(info);
        let has_batch_axis = self.has_batch_axis(info, max_batch_size);
        let batch_axis: &[i64] = if has_batch_axis { &[-1] } else { &[] };
        // A configuration cannot have empty `dims`, so it declares a scalar as [1].
        let is_scalar = self.dims == [1] && actual.as_ref().is_some_and(|actual| actual.len() == batch_axis.len());
        let reshape = self.reshape.as_deref().or(is_scalar.then_some(&[]));
        let model_shape = reshape.map(|sizes| [batch_axis, sizes].concat());
        let client_shape = [batch_axis, &self.dims].concat();

        let declared = model_shape.as_ref().unwrap_or(&client_shape);
        if let Some(actual) = actual {
            let agree = |(&actual, &declared): (&i64, &i64)| actual < 0 || declared < 0 || actual == declared;
            let hint = if has_batch_axis { ", counting the batch axis" } else { "" };
            ensure!(
                actual.len() == declared.len() && actual.iter().zip(declared).all(agree),
                InvalidInput,
                "Triton's configuration gives {} {:?} the shape {declared:?}{hint}, but the model has {actual:?}",
                self.side.name(),
                self.name
            );
        }
        Ok(Some(ShapeOverride { side: self.side, name: self.name.clone(), client_shape, model_shape }))
    }

    /// Without a `max_batch_size`, Triton infers a batch axis if the model has one more axis and that axis is dynamic.
    fn has_batch_axis(&self, info: &TensorInfo, max_batch_size: Option<usize>) -> bool {
        let rank = self.reshape.as_ref().unwrap_or(&self.dims).len();
        match max_batch_size {
            Some(size) => size > 0,
            None => pattern_of(info).is_some_and(|actual| actual.len() == rank + 1 && actual[0] < 0),
        }
    }
}

/// The shape patterns of one tensor. Both include the batch axis if there is one.
struct ShapeOverride {
    side: TensorSide,
    name: String,
    client_shape: Vec<i64>,
    /// `None` if the tensor is not reshaped between the client and the model.
    model_shape: Option<Vec<i64>>,
}

#[derive(Default)]
pub struct ShapeOverrides {
    tensors: Vec<ShapeOverride>,
    /// The limit that the configuration announces to clients.
    pub max_batch_size: Option<usize>,
    /// The inputs whose first axis counts against `max_batch_size`.
    batched_inputs: Vec<String>,
}

impl ShapeOverrides {
    /// Checks a configuration's tensors against the model's.
    pub fn new(
        declared: &[&DeclaredTensor],
        max_batch_size: Option<usize>,
        inputs: &[TensorInfo],
        outputs: &[TensorInfo],
    ) -> crate::Result<Self> {
        let mut overrides = Self { max_batch_size, ..Self::default() };
        // A configuration that gives full shapes for inputs and outputs, with no batch axis, implies a limit of 0.
        let mut declares_full_shapes = true;
        for (side, infos) in [(TensorSide::Input, inputs), (TensorSide::Output, outputs)] {
            declares_full_shapes &= declared.iter().any(|tensor| tensor.side == side);
            for tensor in declared.iter().filter(|tensor| tensor.side == side) {
                let info = &infos[tensor.position(infos)?];
                tensor.check_type(info)?;
                let shape = tensor.shape_override(info, max_batch_size)?;
                declares_full_shapes &= shape.is_some() && !tensor.has_batch_axis(info, max_batch_size);
                overrides.tensors.extend(shape);
            }
            // Triton shows a scalar as [1], even if the configuration does not list it.
            for scalar in infos.iter().filter(|info| info.shape() == Some(&[])) {
                if overrides.find(side, scalar.name()).is_none() {
                    let name = scalar.name().into();
                    overrides.tensors.push(ShapeOverride {
                        side,
                        name,
                        client_shape: vec![1],
                        model_shape: Some(vec![]),
                    });
                }
            }
        }
        if declares_full_shapes {
            overrides.max_batch_size = Some(0);
        }
        if max_batch_size > Some(0) {
            for input in inputs {
                if pattern_of(input).is_none_or(|actual| actual.first() == Some(&-1)) {
                    overrides.batched_inputs.push(input.name().into());
                }
            }
        }
        Ok(overrides)
    }

    /// The shape pattern that clients are told, or `None` if the tensor's rank is unknown.
    pub fn client_shape(&self, side: TensorSide, info: &TensorInfo) -> Option<Vec<i64>> {
        match (self.find(side, info.name()), pattern_of(info)) {
            (None, actual) => actual,
            (Some(ShapeOverride { client_shape, model_shape: None, .. }), Some(actual)) => {
                let narrower = |(&actual, &declared): (&i64, &i64)| if actual < 0 { declared } else { actual };
                Some(actual.iter().zip(client_shape).map(narrower).collect_small())
            }
            (Some(ShapeOverride { client_shape, .. }), _) => Some(client_shape.clone()),
        }
    }

    /// Describes a tensor as clients see it.
    pub fn client_info(&self, side: TensorSide, info: &TensorInfo) -> TensorInfo {
        let axis = |&size: &i64| usize::try_from(size).map_or(Axis::Dynamic(None), Axis::Fixed);
        match self.find(side, info.name()).and_then(|_| self.client_shape(side, info)) {
            Some(shape) => TensorInfo::new(info.name(), info.dtype(), Some(shape.iter().map(axis).collect_small())),
            None => info.clone(),
        }
    }

    /// Checks a request's inputs against the configuration, and gives them the model's shapes.
    pub fn inputs_for_model<'a>(&self, inputs: &'a [(String, Tensor)]) -> Result<Vec<(&'a str, Tensor)>> {
        self.check_batch_size(inputs)?;
        let mut converted = Vec::with_capacity(inputs.len());
        for (name, tensor) in inputs {
            let tensor = match self.find(TensorSide::Input, name) {
                Some(ShapeOverride { client_shape, model_shape: Some(model_shape), .. }) => {
                    reshape(tensor, client_shape, model_shape)
                }
                Some(ShapeOverride { client_shape, .. }) => check_shape(tensor, client_shape).map(|()| tensor.clone()),
                None => Ok(tensor.clone()),
            };
            converted.push((name.as_str(), tensor.map_err(|error| error.context(format_args!("input {name:?}")))?));
        }
        Ok(converted)
    }

    pub fn output_for_client(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        let converted = match self.find(TensorSide::Output, name) {
            Some(ShapeOverride { client_shape, model_shape: Some(model_shape), .. }) => {
                reshape(tensor, model_shape, client_shape)
            }
            // The load could not tell that an output of unknown rank is a scalar.
            Some(ShapeOverride { client_shape, .. }) if *client_shape == [1] && tensor.shape().is_empty() => {
                reshape(tensor, &[], client_shape)
            }
            _ => Ok(tensor.clone()),
        };
        converted.map_err(|error| error.context(format_args!("output {name:?}")))
    }

    fn check_batch_size(&self, inputs: &[(String, Tensor)]) -> Result<()> {
        let limit = self.max_batch_size.unwrap_or_default();
        let mut first_input = None;
        for (name, tensor) in inputs.iter().filter(|(name, _)| self.batched_inputs.contains(name)) {
            let rows = tensor.shape().first().copied();
            let rows = rows.ok_or_else(|| api_error!(Invalid, "input {name:?} has no batch axis"))?;
            require!(rows <= limit, Invalid, "input {name:?} has {rows} rows, and max_batch_size is {limit}");
            let (other, expected) = *first_input.get_or_insert((name, rows));
            require!(rows == expected, Invalid, "input {name:?} has {rows} rows, but input {other:?} has {expected}");
        }
        Ok(())
    }

    fn find(&self, side: TensorSide, name: &str) -> Option<&ShapeOverride> {
        self.tensors.iter().find(|tensor| tensor.side == side && tensor.name == name)
    }
}

/// A configuration may give a type by its name or by its number.
pub fn parse_data_type(text: &str) -> crate::Result<DType> {
    let name = text.strip_prefix("TYPE_").or(text.parse().ok().map(datatype_of_number));
    parse_datatype(name.unwrap_or_default())
        .map_err(|_| error!(Unsupported, "vkserve has no tensors of the type {text}"))
}

/// Fills each -1 of the pattern `to` with the next size that `shape` has at a -1 of the pattern `from`. For example, the
/// shape `[2, 7]` goes from `[2, -1]` to `[1, -1, 2]` as `[1, 7, 2]`. Returns `None` if `to` needs more sizes.
pub fn map_sizes(shape: &[usize], from: &[i64], to: &[i64]) -> Option<Vec<usize>> {
    let mut dynamic_sizes = shape.iter().zip(from).filter(|(_, from)| **from < 0).map(|(&size, _)| size);
    let mut mapped = Vec::with_capacity(to.len());
    for &size in to {
        mapped.push(size.try_into().ok().or_else(|| dynamic_sizes.next())?);
    }
    Some(mapped)
}

/// Returns `None` if the tensor's rank is unknown.
fn pattern_of(info: &TensorInfo) -> Option<Vec<i64>> {
    let size = |axis: &Axis| axis.size().map_or(-1, |size| size as i64);
    Some(info.shape()?.iter().map(size).collect_small())
}

fn check_shape(tensor: &Tensor, pattern: &[i64]) -> Result<()> {
    let shape = tensor.shape();
    let size_fits = |(&size, &expected): (&usize, &i64)| expected < 0 || size as i64 == expected;
    let fits = shape.len() == pattern.len() && shape.iter().zip(pattern).all(size_fits);
    require!(fits, Invalid, "it has shape {shape:?}; the configuration expects {pattern:?}");
    Ok(())
}

fn reshape(tensor: &Tensor, from: &[i64], to: &[i64]) -> Result<Tensor> {
    check_shape(tensor, from)?;
    let shape = map_sizes(tensor.shape(), from, to);
    let shape = shape.ok_or_else(|| api_error!(Invalid, "the configuration cannot reshape {from:?} to {to:?}"))?;
    Ok(tensor.reshape(shape)?)
}
