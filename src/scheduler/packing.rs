//! Packs texts of different lengths into one batch, end to end. [`TokenPacking`] describes the tensors.

use std::ops::Range;

use crate::error::{Result, ensure, error};
use crate::graph::TokenPacking;
use crate::tensor::{Dims, Tensor};

/// The most texts of a packed batch, unless `max_batch` is set.
pub const DEFAULT_MAX_TEXTS: usize = 1024;
/// The most tokens of a packed batch, unless `token_budget` is set.
pub const DEFAULT_TOKEN_BUDGET: usize = 16 << 10;

/// Rounds up to one of a few sizes, so that a GPU needs few plans: multiples of 16, with four sizes in each doubling.
pub fn round_up_tokens(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(16))
}

/// Only the pooled vectors grow with the number of texts, so that is rounded up coarsely: to a power of four.
pub fn round_up_texts(texts: usize) -> usize {
    1 << texts.next_power_of_two().ilog2().next_multiple_of(2)
}

/// The inputs of one request, as [`TokenPacking::request_inputs`] lists them.
struct PaddedTexts<'a> {
    length: usize,
    ids: &'a [i64],
    mask: &'a [i64],
    types: Option<&'a [i64]>,
    prompt_lengths: Option<&'a [i64]>,
}

impl<'a> PaddedTexts<'a> {
    fn new(packing: &TokenPacking, inputs: &'a [Tensor]) -> Result<Self> {
        let shape = inputs[0].shape();
        ensure!(!inputs[0].is_empty(), InvalidInput, "input \"{}\" is empty", TokenPacking::IDS);
        for input in inputs {
            let fits = shape.starts_with(input.shape());
            ensure!(
                fits,
                InvalidInput,
                "inputs of the shapes {} and {} do not agree",
                Dims(shape),
                Dims(input.shape())
            );
        }
        let optional = |is_there: bool, index: usize| is_there.then(|| inputs[index].as_slice()).transpose();
        Ok(Self {
            length: shape[1],
            ids: inputs[0].as_slice()?,
            mask: inputs[1].as_slice()?,
            types: optional(packing.type_count > 1, 2)?,
            prompt_lengths: optional(packing.takes_prompt_length, inputs.len() - 1)?,
        })
    }

    /// The id and the type of each token that the mask keeps.
    fn tokens(&self, row: usize) -> impl Iterator<Item = (i64, i64)> {
        let kept = (row * self.length..(row + 1) * self.length).filter(|&at| self.mask[at] != 0);
        kept.map(|at| (self.ids[at], self.types.map_or(0, |types| types[at])))
    }
}

/// Checks a request's inputs, and returns the number of tokens in each of its rows.
pub fn count_tokens(packing: &TokenPacking, inputs: &[Tensor]) -> Result<Vec<usize>> {
    let texts = PaddedTexts::new(packing, inputs)?;
    let TokenPacking { max_length, vocabulary, type_count, .. } = *packing;
    let count = |row: usize| {
        let mut count = 0;
        for (id, kind) in texts.tokens(row) {
            let is_known = (0..vocabulary as i64).contains(&id);
            ensure!(is_known, InvalidInput, "the token id {id} is outside the model's vocabulary of {vocabulary}");
            let is_known = (0..type_count.max(1) as i64).contains(&kind);
            ensure!(is_known, InvalidInput, "the token type {kind} is not among the model's {type_count}");
            count += 1;
        }
        ensure!(count > 0, InvalidInput, "row {row} has no token: its \"{}\" is all 0", TokenPacking::MASK);
        ensure!(
            count <= max_length,
            InvalidInput,
            "row {row} has {count} tokens; the model takes at most {max_length}"
        );
        Ok(count)
    };
    (0..inputs[0].shape()[0]).map(count).collect()
}

/// Makes the graph's inputs from some rows of each request, which [`count_tokens`] has checked. Texts of one token are
/// added until there are at least `min_texts` and `min_tokens`.
pub fn pack(
    packing: &TokenPacking,
    requests: &[(Vec<Tensor>, Range<usize>)],
    min_texts: usize,
    min_tokens: usize,
) -> Result<Vec<Tensor>> {
    let [mut ids, mut types, mut positions] = [(); 3].map(|()| Vec::<i32>::with_capacity(min_tokens));
    let mut key_ranges = Vec::<[i32; 2]>::with_capacity(min_tokens);
    let mut spans = Vec::<[i32; 3]>::with_capacity(min_texts);
    let index = |count: usize| i32::try_from(count).map_err(|_| error!(OutOfMemory, "a batch has too many tokens"));
    for (inputs, rows) in requests {
        let texts = PaddedTexts::new(packing, inputs)?;
        for row in rows.clone() {
            let first = ids.len();
            let mut next_position = packing.padding_position.map_or(0, |padding| padding + 1);
            for (id, kind) in texts.tokens(row) {
                let padding = packing.padding_position.filter(|&padding| padding == id as i32);
                ids.push(id as i32);
                types.push(kind as i32);
                positions.push(padding.unwrap_or(next_position));
                next_position += i32::from(padding.is_none());
            }
            let start = index(first)?;
            key_ranges.resize(ids.len(), [start, index(ids.len())?]);
            let last = ids[first..].iter().rposition(|&id| Some(id) != packing.unpooled_last_id).unwrap_or(0);
            let prompt = texts.prompt_lengths.map_or(0, |lengths| lengths[row].clamp(0, last as i64));
            spans.push([start, start + prompt as i32, start + last as i32 + 1]);
        }
    }
    let tokens = ids.len().max(min_tokens);
    key_ranges.extend((index(ids.len())?..index(tokens)?).map(|token| [token, token + 1]));
    spans.resize(spans.len().max(min_texts), [0, 0, 1]);
    let shapes = TokenPacking::graph_shapes(spans.len(), tokens);
    let inputs = [ids, types, positions, key_ranges.into_flattened(), spans.into_flattened()];
    let tensor = |(shape, mut values): (Vec<usize>, Vec<i32>)| {
        values.resize(shape.iter().product(), 0);
        Tensor::new(shape, values)
    };
    shapes.into_iter().zip(inputs).map(tensor).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_up_to_a_few() {
        assert_eq!([1, 16, 17, 129, 513, 1025, 16000].map(round_up_tokens), [16, 16, 32, 160, 640, 1280, 16384]);
        assert_eq!([1, 2, 4, 5, 17, 300].map(round_up_texts), [1, 4, 4, 16, 64, 1024]);
    }

    #[test]
    fn texts_lie_end_to_end_whichever_side_they_were_padded_on() {
        let packing = TokenPacking { max_length: 3, vocabulary: 9, padding_position: Some(1), ..Default::default() };
        let ids = Tensor::new([2, 3], vec![5_i64, 1, 6, 99, 7, 8]).unwrap();
        let mask = Tensor::new([2, 3], vec![1_i64, 1, 1, 0, 1, 1]).unwrap();
        let inputs = vec![ids, mask];
        assert_eq!(count_tokens(&packing, &inputs).unwrap(), [3, 2]);
        let packed = pack(&packing, &[(inputs, 0..2)], 3, 6).unwrap();
        let values = |input: usize| packed[input].as_slice::<i32>().unwrap();
        assert_eq!(values(0), [5, 1, 6, 7, 8, 0]);
        assert_eq!(values(2), [2, 1, 3, 2, 3, 0]);
        assert_eq!(values(3), [0, 3, 0, 3, 0, 3, 3, 5, 3, 5, 5, 6]);
        assert_eq!(values(4), [0, 0, 3, 3, 3, 5, 0, 0, 1]);
    }
}
