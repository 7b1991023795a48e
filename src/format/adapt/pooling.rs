//! From an output's tokens to one vector for each row.

use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::graph::{Op, Reduction, Unary, ValueId};
use crate::options::{Pooling, PoolingMethod};
use crate::tensor::DType;

/// Keeps a vector of zeros from becoming NaN, and is too small to shorten any other.
const EPSILON: f32 = 1e-24;

/// Pools `output`, `[N,tokens,features]`. `input` finds one of the model's inputs by its name.
pub fn pool(
    b: &Builder,
    output: ValueId,
    pooling: &Pooling,
    input: impl Fn(&str) -> Result<ValueId>,
) -> Result<ValueId> {
    let dtype = b.dtype(output);
    let rank = b.rank(output)?;
    ensure!(dtype.is_float(), InvalidInput, "it does not hold floats");
    ensure!(rank == 3, InvalidInput, "it has {rank} axes, not those of [N,tokens,features]");
    let x = b.float_of(output)?;
    let pooled = match &pooling.method {
        PoolingMethod::FirstToken => b.gather(x, 1, 0)?,
        PoolingMethod::MaskedMean { mask } => {
            let kept = kept_tokens(b, x, mask, input(mask)?)?;
            // A choice and not a product, so that nothing in the padding, not even NaN, reaches the sum.
            let sum = b.reduce(Reduction::Sum, b.select(kept, x, 0.0)?, [1], false)?;
            if pooling.normalize {
                // It points the same way as the mean.
                sum
            } else {
                b.div(sum, b.max(b.reduce(Reduction::Sum, b.cast(kept, DType::F32)?, [1], false)?, 1.0)?)?
            }
        }
    };
    b.cast(if pooling.normalize { unit_length(b, pooled)? } else { pooled }, dtype)
}

/// The input `mask` as `Bool` `[N,tokens,1]`.
fn kept_tokens(b: &Builder, x: ValueId, name: &str, mask: ValueId) -> Result<ValueId> {
    let agree = |axis| b.size(mask, axis).zip(b.size(x, axis)).is_none_or(|(ours, theirs)| ours == theirs);
    let fits = b.rank(mask) == Ok(2) && agree(0) && agree(1);
    ensure!(fits, InvalidInput, "the mask {} is not its [N,tokens]", b.describe(name, mask));
    b.unsqueeze(b.cast(mask, DType::Bool)?, [2])
}

/// An RMS norm over the root of the row's length. That is one kernel, whose squares stay in f32 at any precision.
fn unit_length(b: &Builder, x: ValueId) -> Result<ValueId> {
    let scale = b.div(1.0, b.unary(Unary::Sqrt, b.cast(b.dim(x, 1)?, DType::F32)?)?)?;
    b.apply(Op::Normalize { axes: vec![1], epsilon: EPSILON, center: false }, &[x, scale])
}
