//! The shapes that a `config.pbtxt` shows to clients, where they are not the model's own.

use crate::Tensor;
use crate::server::failure::{Result, failure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Input,
    Output,
}

/// Both shapes have the batch axis if there is one, and -1 for any size.
pub struct Face {
    pub side: Side,
    pub name: String,
    pub shown: Vec<i64>,
    /// The model's, if the tensor is reshaped on its way.
    pub inner: Option<Vec<i64>>,
}

#[derive(Default)]
pub struct Faces(pub(super) Vec<Face>);

impl Faces {
    /// What to tell clients of a tensor whose shape in the model is `own`.
    pub fn shape(&self, side: Side, name: &str, own: Vec<i64>) -> Vec<i64> {
        match self.find(side, name) {
            Some(Face { shown, inner: Some(_), .. }) => shown.clone(),
            Some(Face { shown, .. }) if shown.len() == own.len() => {
                own.iter().zip(shown).map(|(&own, &shown)| if own < 0 { shown } else { own }).collect()
            }
            _ => own,
        }
    }

    pub fn inward(&self, mut inputs: Vec<(String, Tensor)>) -> Result<Vec<(String, Tensor)>> {
        for (name, tensor) in &mut inputs {
            if let Some(Face { shown, inner: Some(inner), .. }) = self.find(Side::Input, name) {
                *tensor = reshape(tensor, shown, inner).map_err(|it| it.context(format_args!("input {name:?}")))?;
            }
        }
        Ok(inputs)
    }

    pub fn outward(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        let Some(Face { shown, inner: Some(inner), .. }) = self.find(Side::Output, name) else {
            return Ok(tensor.clone());
        };
        reshape(tensor, inner, shown).map_err(|it| it.context(format_args!("output {name:?}")))
    }

    fn find(&self, side: Side, name: &str) -> Option<&Face> {
        self.0.iter().find(|face| face.side == side && face.name == name)
    }
}

/// The free sizes of `from` go to those of `to`, in order.
fn reshape(tensor: &Tensor, from: &[i64], to: &[i64]) -> Result<Tensor> {
    let sizes = tensor.shape().iter().copied().zip(from.iter().copied());
    let fits = tensor.shape().len() == from.len() && sizes.clone().all(|(size, from)| from < 0 || size as i64 == from);
    let mut free = sizes.filter(|(_, from)| *from < 0).map(|(size, _)| size);
    let shape: Option<Vec<_>> = to.iter().map(|&size| size.try_into().ok().or_else(|| free.next())).collect();
    let wrong = || failure!(Invalid, "it has shape {:?}; the configuration expects {from:?}", tensor.shape());
    Ok(tensor.reshape(shape.filter(|_| fits).ok_or_else(wrong)?)?)
}
