//! Puts tokenised texts into the rows of a request's tensors.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::text::{RowLayout, Tokens};
use crate::graph::TokenPacking;
use crate::signature::TensorInfo;
use crate::tensor::{DType, Tensor};

/// The most elements of a tensor of packed texts, in which one long text would otherwise pad many short ones.
const MAX_PACKED_ELEMENTS: usize = 1 << 17;

/// The texts of one request.
pub struct Rows {
    /// Each text with its position in the call. The longest is first.
    pub texts: Vec<(usize, Tokens)>,
    /// The length to which they are padded.
    pub length: usize,
}

/// Sorts `texts` into requests for a model with these `inputs`.
pub fn group(
    mut texts: Vec<(usize, Tokens)>,
    layout: RowLayout,
    inputs: &[TensorInfo],
    max_length: usize,
) -> Vec<Rows> {
    let ids = inputs.iter().find(|input| input.name() == TokenPacking::IDS);
    let fixed_length = ids.and_then(|ids| ids.shape()?.get(1)?.size());
    texts.sort_by_key(|(_, tokens)| std::cmp::Reverse(tokens.ids.len()));
    let mut groups = Vec::<Rows>::new();
    for text in texts {
        let own = text.1.ids.len();
        let length =
            fixed_length.unwrap_or(if layout == RowLayout::Padded { bucket(own).min(max_length) } else { own });
        let has_room = |rows: &&mut Rows| match layout {
            RowLayout::Packed => rows.texts.len() * rows.length < MAX_PACKED_ELEMENTS,
            RowLayout::Padded => rows.length == length,
            RowLayout::Alone => false,
        };
        match groups.last_mut().filter(has_room) {
            Some(rows) => rows.texts.push(text),
            None => groups.push(Rows { texts: vec![text], length }),
        }
    }
    groups
}

/// Pads to one of a few lengths, so that different callers' texts share a batch: two in each doubling from 8 on.
fn bucket(length: usize) -> usize {
    length.next_multiple_of((length.next_power_of_two() / 4).max(8))
}

impl Rows {
    /// The tensor for one of the model's inputs. The first `unpooled` tokens of each text are its prompt.
    pub fn tensor(&self, input: &TensorInfo, unpooled: usize) -> Result<Tensor> {
        if input.name() == TokenPacking::PROMPT_LENGTH {
            return Ok(Tensor::vector(vec![unpooled as i64; self.texts.len()]));
        }
        let shape = [self.texts.len(), self.length];
        let mut values = vec![0_i64; shape[0] * shape[1]];
        for (row, (_, Tokens { ids, types })) in values.chunks_mut(self.length).zip(&self.texts) {
            let row = &mut row[..ids.len()];
            match input.name() {
                TokenPacking::IDS => row.iter_mut().zip(ids).for_each(|(value, &id)| *value = id.into()),
                TokenPacking::MASK => row.fill(1),
                TokenPacking::TYPES => row.iter_mut().zip(types).for_each(|(value, &kind)| *value = kind.into()),
                _ => row.iter_mut().zip(0..).for_each(|(value, position)| *value = position),
            }
        }
        match input.dtype() {
            DType::I32 => Tensor::new(shape, values.into_iter().map(|value| value as i32).collect()),
            _ => Tensor::new(shape, values),
        }
    }

    /// The `spans` of [`TokenPacking`], for these rows laid end to end with their padding.
    pub fn spans(&self, unpooled: usize) -> Result<Tensor> {
        let span = |(row, (_, tokens)): (usize, &(usize, Tokens))| {
            let count = tokens.ids.len();
            [0, unpooled.min(count - 1), count].map(|offset| (row * self.length + offset) as i32)
        };
        Tensor::new([self.texts.len(), 3], self.texts.iter().enumerate().flat_map(span).collect_small())
    }
}
