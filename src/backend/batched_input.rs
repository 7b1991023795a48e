//! One input of a batch, as the pieces that its requests gave. A GPU copies each straight into its staging memory.

use crate::error::{Result, error};
use crate::tensor::{Tensor, with_element};

/// Tensors that differ only in the size of their first axis, and stand for their concatenation along it.
#[derive(Clone, Debug)]
pub struct BatchedInput {
    pieces: Vec<Tensor>,
    shape: Vec<usize>,
}

pub fn shapes_of(inputs: &[BatchedInput]) -> Vec<Vec<usize>> {
    inputs.iter().map(|input| input.shape.clone()).collect()
}

impl From<Tensor> for BatchedInput {
    fn from(tensor: Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), pieces: vec![tensor] }
    }
}

impl BatchedInput {
    pub fn push(&mut self, piece: Tensor) -> Result<()> {
        match (self.shape.split_first_mut(), piece.shape().split_first()) {
            (Some((rows, row)), Some((more, other))) if row == other && piece.dtype() == self.pieces[0].dtype() => {
                *rows += more;
            }
            _ => return Err(error!(Internal, "rows of different types or shapes were merged")),
        }
        self.pieces.push(piece);
        Ok(())
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn pieces(&self) -> &[Tensor] {
        &self.pieces
    }

    /// The concatenation. A single piece is not copied.
    pub fn join(mut self) -> Result<Tensor> {
        if self.pieces.len() == 1 {
            return Ok(self.pieces.remove(0));
        }
        let no_room = |_| error!(OutOfMemory, "the host has no room to merge a batch");
        with_element!(self.pieces[0].dtype(), T => {
            let mut values = Vec::<T>::new();
            values.try_reserve_exact(self.shape.iter().product()).map_err(no_room)?;
            for piece in &self.pieces {
                values.extend_from_slice(piece.as_slice()?);
            }
            Tensor::new(self.shape, values)
        })
    }
}
