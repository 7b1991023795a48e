//! Pools packed tokens into one vector for each text.

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::DType;

/// sentence-transformers' ways to pool.
#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolingMode {
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    /// Each token counts as often as its position, from 1.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    LastToken,
}

/// Where the texts lie among the tokens: the `spans` of [`TokenPacking`](crate::graph::TokenPacking).
#[derive(Clone, Copy)]
pub struct Spans<'a> {
    b: &'a Builder<'a>,
    /// These three are `I32` `[texts,1]`.
    start: ValueId,
    first_pooled: ValueId,
    end: ValueId,
    max_length: usize,
}

impl<'a> Spans<'a> {
    /// Adds the input `spans`. No text has more tokens than `max_length`.
    pub fn add_input(b: &'a Builder<'a>, max_length: usize) -> Result<Self> {
        let axes = vec![Axis::Dynamic(Some("batch".into())), Axis::Fixed(3)];
        let spans = b.add_input(TensorInfo::new("spans", DType::I32, Some(axes)))?;
        let column = |index: i64| b.slice(spans, 1, [index], [index + 1]);
        Ok(Self { b, start: column(0)?, first_pooled: column(1)?, end: column(2)?, max_length })
    }

    /// Turns `x`, `[tokens,features]`, into `[texts,features]`.
    pub fn pool(self, x: ValueId, mode: PoolingMode) -> Result<ValueId> {
        let b = self.b;
        b.name_nodes("pooling");
        let count = b.cast(b.sub(self.end, self.first_pooled)?, DType::F32)?;
        let share = match mode {
            PoolingMode::Cls => return self.pick(x, self.first_pooled),
            PoolingMode::LastToken => return self.pick(x, self.last()?),
            PoolingMode::Max => return self.maximum(x),
            PoolingMode::Mean => b.div(1.0, count)?,
            PoolingMode::MeanSqrtLenTokens => b.div(1.0, b.sqrt(count)?)?,
            PoolingMode::WeightedMean => {
                let position = |token| b.add(b.cast(b.sub(token, self.start)?, DType::F32)?, 1.0);
                let mean_position = b.add(position(self.first_pooled)?, b.mul(b.sub(count, 1.0)?, 0.5)?)?;
                b.div(b.div(position(self.token_numbers(x)?)?, mean_position)?, count)?
            }
        };
        let tokens = self.token_numbers(x)?;
        let is_pooled = b.and(b.less_or_equal(self.first_pooled, tokens)?, b.less(tokens, self.end)?)?;
        b.matmul(b.select(is_pooled, share, 0.0)?, x)
    }

    fn pick(self, x: ValueId, tokens: ValueId) -> Result<ValueId> {
        self.b.gather(x, 0, self.b.squeeze(tokens, [1])?)
    }

    fn last(self) -> Result<ValueId> {
        self.b.sub(self.end, self.b.scalar_like(self.end, 1)?)
    }

    fn token_numbers(self, x: ValueId) -> Result<ValueId> {
        self.b.cast(self.b.iota(self.b.dim(x, 0)?)?, DType::I32)
    }

    /// After each round, a token holds the maximum of a run of tokens that starts with it and is twice as long as before.
    /// A text takes one run for each bit of its length.
    fn maximum(self, mut runs: ValueId) -> Result<ValueId> {
        let b = self.b;
        let tokens = self.token_numbers(runs)?;
        let last_token = b.cast(b.sub(b.dim(runs, 0)?, 1)?, DType::I32)?;
        let mut maximum = self.pick(runs, self.first_pooled)?;
        let mut next = self.first_pooled;
        let count = b.sub(self.end, self.first_pooled)?;
        for bit in 0..=self.max_length.ilog2() {
            let run_length = b.scalar_like(count, 1_u32 << bit)?;
            let taken = b.and(count, run_length)?;
            let run = self.pick(runs, b.min(next, last_token)?)?;
            maximum = b.select(b.equal(taken, run_length)?, b.max(maximum, run)?, maximum)?;
            next = b.add(next, taken)?;
            runs = b.max(runs, b.gather(runs, 0, b.min(b.add(tokens, run_length)?, last_token)?)?)?;
        }
        Ok(maximum)
    }
}
