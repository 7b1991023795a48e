//! The tensors that a `config.pbtxt` shows to clients, and the limits that it puts on their shapes.

use crate::error::ensure;
use crate::protocol::{datatype, parse_datatype, type_number};
use crate::server::failure::{Result, failure, require};
use crate::{Axis, Tensor, TensorInfo};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Input,
    Output,
}

/// An input or an output as a configuration lists it. Its shapes have no batch axis, and -1 for any size.
pub struct Declared {
    pub side: Side,
    pub name: String,
    pub data_type: Option<String>,
    pub dims: Vec<i64>,
    pub reshape: Option<Vec<i64>>,
}

/// Both shapes have the batch axis if there is one, and -1 for any size.
#[derive(Clone)]
struct Face {
    side: Side,
    name: String,
    shown: Vec<i64>,
    /// The model's, if the tensor is reshaped on its way.
    inner: Option<Vec<i64>>,
}

#[derive(Clone, Default)]
pub struct Faces {
    faces: Vec<Face>,
    /// What the configuration has promised to clients.
    pub max_batch_size: Option<usize>,
    /// The inputs whose first axis counts against `max_batch_size`.
    batched: Vec<String>,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
        }
    }
}

impl Declared {
    /// The position of this tensor among the model's tensors of its side.
    pub fn position(&self, infos: &[TensorInfo]) -> crate::Result<usize> {
        TensorInfo::index_of(infos, self.side.name(), &self.name)
            .map_err(|error| error.context("Triton's configuration"))
    }

    /// The configuration may spell a type by its name or by its number.
    fn check_type(&self, info: &TensorInfo) -> crate::Result<()> {
        let Some(declared) = &self.data_type else { return Ok(()) };
        let is_same = declared.strip_prefix("TYPE_").is_some_and(|name| parse_datatype(name) == Ok(info.dtype()))
            || declared.parse() == Ok(type_number(info.dtype()));
        let side = self.side.name();
        let own = datatype(info.dtype());
        ensure!(
            is_same,
            InvalidInput,
            "Triton's configuration gives {side} {:?} the type {declared}, but the model has TYPE_{own}",
            self.name
        );
        Ok(())
    }

    /// `None` if no shape is declared.
    fn face(&self, info: &TensorInfo, max_batch_size: Option<usize>) -> crate::Result<Option<Face>> {
        if self.dims.is_empty() && self.reshape.is_none() {
            return Ok(None);
        }
        let own = sizes(info);
        let has_rows = self.has_rows(info, max_batch_size);
        let whole = |sizes: &[i64]| Vec::from_iter(has_rows.then_some(-1).into_iter().chain(sizes.iter().copied()));
        // A configuration cannot have empty `dims`, so it spells a scalar as [1].
        let is_scalar = self.dims == [1] && own.as_ref().is_some_and(|own| own.len() == usize::from(has_rows));
        let inner = self.reshape.as_deref().or(is_scalar.then_some(&[])).map(whole);
        let shown = whole(&self.dims);

        let expected = inner.as_ref().unwrap_or(&shown);
        if let Some(own) = own {
            let agree = |(&own, &expected): (&i64, &i64)| own < 0 || expected < 0 || own == expected;
            let hint = if has_rows { ", counting the batch axis" } else { "" };
            ensure!(
                own.len() == expected.len() && own.iter().zip(expected).all(agree),
                InvalidInput,
                "Triton's configuration gives {} {:?} the shape {expected:?}{hint}, but the model has {own:?}",
                self.side.name(),
                self.name
            );
        }
        Ok(Some(Face { side: self.side, name: self.name.clone(), shown, inner }))
    }

    /// Without a `max_batch_size`, Triton completes a configuration from the model, whose first axis may be rows.
    fn has_rows(&self, info: &TensorInfo, max_batch_size: Option<usize>) -> bool {
        let rank = self.reshape.as_ref().unwrap_or(&self.dims).len();
        match max_batch_size {
            Some(size) => size > 0,
            None => sizes(info).is_some_and(|own| own.len() == rank + 1 && own[0] < 0),
        }
    }
}

impl Faces {
    /// Checks a configuration's tensors against the model's.
    pub fn new(
        declared: &[&Declared],
        max_batch_size: Option<usize>,
        inputs: &[TensorInfo],
        outputs: &[TensorInfo],
    ) -> crate::Result<Self> {
        let mut this = Self { max_batch_size, ..Self::default() };
        let mut is_complete = true;
        for (side, infos) in [(Side::Input, inputs), (Side::Output, outputs)] {
            let listed: Vec<_> = declared.iter().filter(|tensor| tensor.side == side).collect();
            is_complete &= !listed.is_empty();
            for tensor in listed {
                let info = &infos[tensor.position(infos)?];
                tensor.check_type(info)?;
                let face = tensor.face(info, max_batch_size)?;
                is_complete &= face.is_some() && !tensor.has_rows(info, max_batch_size);
                this.faces.extend(face);
            }
            for scalar in infos.iter().filter(|info| info.shape() == Some(&[])) {
                if this.find(side, scalar.name()).is_none() {
                    this.faces.push(Face { side, name: scalar.name().into(), shown: vec![1], inner: Some(Vec::new()) });
                }
            }
        }
        if is_complete {
            this.max_batch_size = Some(0);
        }
        if max_batch_size > Some(0) {
            let has_rows = |info: &&TensorInfo| sizes(info).is_none_or(|own| own.first() == Some(&-1));
            this.batched = inputs.iter().filter(has_rows).map(|info| info.name().into()).collect();
        }
        Ok(this)
    }

    /// What to tell clients of a tensor's shape, unless its rank is unknown.
    pub fn shape(&self, side: Side, info: &TensorInfo) -> Option<Vec<i64>> {
        match (self.find(side, info.name()), sizes(info)) {
            (None, own) => own,
            (Some(Face { shown, inner: None, .. }), Some(own)) => {
                Some(own.iter().zip(shown).map(|(&own, &shown)| if own < 0 { shown } else { own }).collect())
            }
            (Some(Face { shown, .. }), _) => Some(shown.clone()),
        }
    }

    /// Checks a request's inputs against the configuration, and gives them the model's shapes.
    pub fn inward<'a>(&self, inputs: &'a [(String, Tensor)]) -> Result<Vec<(&'a str, Tensor)>> {
        self.check_rows(inputs)?;
        let convert = |(name, tensor): &'a (String, Tensor)| {
            let converted = match self.find(Side::Input, name) {
                Some(Face { shown, inner: Some(inner), .. }) => reshape(tensor, shown, inner),
                Some(Face { shown, .. }) => check_shape(tensor, shown).map(|()| tensor.clone()),
                None => Ok(tensor.clone()),
            };
            Ok((name.as_str(), converted.map_err(|failure| failure.context(format_args!("input {name:?}")))?))
        };
        inputs.iter().map(convert).collect()
    }

    pub fn outward(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        let converted = match self.find(Side::Output, name) {
            Some(Face { shown, inner: Some(inner), .. }) => reshape(tensor, inner, shown),
            // The load could not tell that an output of unknown rank is a scalar.
            Some(Face { shown, .. }) if *shown == [1] && tensor.shape().is_empty() => reshape(tensor, &[], shown),
            _ => Ok(tensor.clone()),
        };
        converted.map_err(|failure| failure.context(format_args!("output {name:?}")))
    }

    fn check_rows(&self, inputs: &[(String, Tensor)]) -> Result<()> {
        let most = self.max_batch_size.unwrap_or_default();
        let mut first = None;
        for (name, tensor) in inputs.iter().filter(|(name, _)| self.batched.contains(name)) {
            let rows = tensor.shape().first().copied();
            let rows = rows.ok_or_else(|| failure!(Invalid, "input {name:?} has no batch axis"))?;
            require!(rows <= most, Invalid, "input {name:?} has {rows} rows, and max_batch_size is {most}");
            let (other, expected) = *first.get_or_insert((name, rows));
            require!(rows == expected, Invalid, "input {name:?} has {rows} rows, but input {other:?} has {expected}");
        }
        Ok(())
    }

    fn find(&self, side: Side, name: &str) -> Option<&Face> {
        self.faces.iter().find(|face| face.side == side && face.name == name)
    }
}

/// The position of the tensor called `name` among `infos`.
/// Gives the free sizes that `shape` has in the pattern `from` to those of the pattern `to`, in order.
pub fn map_sizes(shape: &[usize], from: &[i64], to: &[i64]) -> Option<Vec<usize>> {
    let mut free = shape.iter().zip(from).filter(|(_, from)| **from < 0).map(|(&size, _)| size);
    to.iter().map(|&size| size.try_into().ok().or_else(|| free.next())).collect()
}

fn sizes(info: &TensorInfo) -> Option<Vec<i64>> {
    let size = |axis: &Axis| axis.size().map_or(-1, |size| size as i64);
    Some(info.shape()?.iter().map(size).collect())
}

fn check_shape(tensor: &Tensor, pattern: &[i64]) -> Result<()> {
    let shape = tensor.shape();
    let fits =
        shape.len() == pattern.len() && shape.iter().zip(pattern).all(|(&size, &to)| to < 0 || size as i64 == to);
    require!(fits, Invalid, "it has shape {shape:?}; the configuration expects {pattern:?}");
    Ok(())
}

fn reshape(tensor: &Tensor, from: &[i64], to: &[i64]) -> Result<Tensor> {
    check_shape(tensor, from)?;
    let shape = map_sizes(tensor.shape(), from, to);
    Ok(tensor
        .reshape(shape.ok_or_else(|| failure!(Invalid, "the configuration cannot reshape {from:?} to {to:?}"))?)?)
}
