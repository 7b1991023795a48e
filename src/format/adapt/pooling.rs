//! Embedding pooling in the graph: first-token (CLS) or masked mean pooling, and L2 normalisation.

use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::graph::{Op, Reduction, ValueId};
use crate::options::{Pooling, PoolingMethod};
use crate::tensor::DType;

/// Keeps a zero vector from becoming NaN, and is too small to affect any other vector.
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
    let x = b.as_float(output)?;
    let pooled = match &pooling.method {
        PoolingMethod::FirstToken => b.gather(x, 1, 0)?,
        PoolingMethod::MaskedMean { mask } => {
            let is_kept = token_mask(b, x, mask, input(mask)?)?;
            // Selecting, unlike multiplying by the mask, keeps a NaN in the padding out of the sum.
            let sum = b.reduce(Reduction::Sum, b.select(is_kept, x, 0.0)?, [1], false)?;
            if pooling.normalize {
                // The sum and the mean are equal after L2 normalisation.
                sum
            } else {
                let count = b.reduce(Reduction::Sum, b.cast(is_kept, DType::F32)?, [1], false)?;
                b.div(sum, b.max(count, 1.0)?)?
            }
        }
    };
    let pooled = if pooling.normalize { l2_normalize(b, pooled)? } else { pooled };
    b.cast(pooled, dtype)
}

/// Checks the shape of the input `mask`, and returns the mask as `Bool` `[N,tokens,1]`.
fn token_mask(b: &Builder, x: ValueId, name: &str, mask: ValueId) -> Result<ValueId> {
    let agree = |axis| b.known_size(mask, axis).zip(b.known_size(x, axis)).is_none_or(|(ours, theirs)| ours == theirs);
    let fits = b.rank(mask) == Ok(2) && agree(0) && agree(1);
    ensure!(fits, InvalidInput, "the mask {} is not its [N,tokens]", b.tensor_info(name, mask));
    b.unsqueeze(b.cast(mask, DType::Bool)?, [2])
}

/// L2 normalisation, as an RMSNorm scaled by `1 / sqrt(features)`. That is one kernel, which squares in f32 at any
/// precision.
pub fn l2_normalize(b: &Builder, x: ValueId) -> Result<ValueId> {
    let features = b.cast(b.dim(x, 1)?, DType::F32)?;
    let scale = b.div(1.0, b.sqrt(features)?)?;
    b.apply(Op::Normalize { axes: vec![1], epsilon: EPSILON, center: false }, &[x, scale])
}
