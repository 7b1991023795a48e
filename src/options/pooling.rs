//! Pooling for embedding models: mean or CLS pooling of an output's tokens, with L2 normalisation.

/// Turns an output `[N,tokens,features]` into vectors `[N,features]` of length 1: see
/// [`ModelSpec::pool`](crate::ModelSpec::pool).
///
/// ```
/// use vkserve::{ModelSpec, Pooling};
///
/// let spec = ModelSpec::file("minilm.onnx").pool("last_hidden_state", Pooling::masked_mean("attention_mask"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Pooling {
    pub(crate) method: PoolingMethod,
    pub(crate) normalize: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum PoolingMethod {
    FirstToken,
    MaskedMean { mask: String },
}

impl Pooling {
    /// The mean of the tokens at which the input `mask`, `[N,tokens]`, is not 0. With no such token, the mean is zero.
    pub fn masked_mean(mask: impl Into<String>) -> Self {
        Self { method: PoolingMethod::MaskedMean { mask: mask.into() }, normalize: true }
    }

    /// The first token, which BERT calls `[CLS]`.
    pub fn first_token() -> Self {
        Self { method: PoolingMethod::FirstToken, normalize: true }
    }

    /// Sets whether each vector is divided by its L2 norm. The default is true.
    pub fn normalize(mut self, normalize: bool) -> Self {
        self.normalize = normalize;
        self
    }
}
