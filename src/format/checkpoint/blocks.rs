//! The blocks that all architectures share: embeddings, rotary positions and attention, over packed tokens.

use std::cell::RefCell;

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::{Builder, END};
use crate::format::folder::Settings;
use crate::format::text::layers::Layers;
use crate::format::text::pooling::Spans;
use crate::graph::{Op, TokenPacking, Unary, ValueId};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// The most angles in a table of rotary positions.
const MAX_ANGLES: usize = 1 << 24;

pub struct Architecture {
    /// What the names of the tensors start with, in a checkpoint that has a head.
    pub prefix: &'static str,
    /// Gives `[tokens,features]`.
    pub encode: fn(&Blocks) -> Result<ValueId>,
    /// Turns that into the logits `[texts,labels]`.
    pub classify: fn(&Blocks, ValueId) -> Result<ValueId>,
}

pub struct Blocks<'a> {
    pub b: &'a Builder<'a>,
    pub layers: Layers<'a>,
    pub config: &'a Settings,
    /// The blocks note here what the model's tables allow.
    pub packing: &'a RefCell<TokenPacking>,
    ids: ValueId,
    types: ValueId,
    positions: ValueId,
    /// With these ranges, each token attends to all of its own text.
    pub whole_text: ValueId,
    pub spans: Spans<'a>,
}

/// The cosines and sines of each token's position, as `[tokens,1,head size]`.
#[derive(Clone, Copy)]
pub struct Rotation {
    cos: ValueId,
    sin: ValueId,
}

impl<'a> Blocks<'a> {
    /// Adds the inputs of [`TokenPacking`].
    pub fn new(layers: Layers<'a>, config: &'a Settings, packing: &'a RefCell<TokenPacking>) -> Result<Self> {
        let b = layers.b;
        let input = |name: &str, width: Option<usize>| {
            let axes = [Axis::Dynamic(None)].into_iter().chain(width.map(Axis::Fixed)).collect_small();
            b.add_input(TensorInfo::new(name, DType::I32, Some(axes)))
        };
        Ok(Self {
            b,
            layers,
            config,
            packing,
            ids: input("ids", None)?,
            types: input("types", None)?,
            positions: input("positions", None)?,
            whole_text: input("key_ranges", Some(2))?,
            spans: Spans::add_input(b, packing.borrow().max_length)?,
        })
    }

    /// A setting that counts something, such as heads or layers.
    pub fn count(&self, key: &str) -> Result<usize> {
        Ok(self.config.require::<std::num::NonZeroU16>(key)?.get().into())
    }

    /// The activation that the setting `key` names.
    pub fn activation(&self, key: &str, default: &str) -> Result<Unary> {
        Ok(match &*self.config.get_or(key, default.to_owned())? {
            "gelu" | "gelu_python" => Unary::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Unary::GeluTanh,
            "relu" => Unary::Relu,
            "silu" | "swish" => Unary::Silu,
            "tanh" => Unary::Tanh,
            _ => return Err(self.config.unsupported(key)),
        })
    }

    pub fn token_embeddings(&self, name: &str) -> Result<ValueId> {
        let (table, rows) = self.table(name)?;
        self.packing.borrow_mut().vocabulary = rows;
        self.b.gather(table, 0, self.ids)
    }

    pub fn type_embeddings(&self, name: &str) -> Result<ValueId> {
        let (table, rows) = self.table(name)?;
        self.packing.borrow_mut().type_count = rows;
        if rows == 1 { Ok(table) } else { self.b.gather(table, 0, self.types) }
    }

    /// With a `padding` id, positions start after that number, as in RoBERTa.
    pub fn position_embeddings(&self, name: &str, padding: Option<u16>) -> Result<ValueId> {
        let (table, rows) = self.table(name)?;
        let mut packing = self.packing.borrow_mut();
        packing.padding_position = padding.map(i32::from);
        packing.max_length = packing.max_length.min(rows.saturating_sub(padding.map_or(0, |id| usize::from(id) + 1)));
        self.b.gather(table, 0, self.positions)
    }

    /// The ranges with which a token attends to those at most `back` before it and `ahead` after it, in its own text.
    pub fn window(&self, back: usize, ahead: usize) -> Result<ValueId> {
        let b = self.b;
        b.name_nodes("attention window");
        let limit = self.packing.borrow().max_length;
        let tokens = b.unsqueeze(b.cast(b.iota(b.dim(self.whole_text, 0)?)?, DType::I32)?, [1])?;
        let bound = |start: i32, end: i32| b.add(tokens, b.constant(Tensor::vector(vec![start, end])));
        let raised = b.max(self.whole_text, bound(-(back.min(limit) as i32), 0)?)?;
        b.min(raised, bound(0, ahead.min(limit) as i32 + 1)?)
    }

    /// Splits `[tokens,features]` into `[tokens,heads,head size]`.
    pub fn split_heads(&self, x: ValueId, heads: usize) -> Result<ValueId> {
        let features = self.b.known_size(x, 1).unwrap_or(0);
        let fits = features > 0 && features.is_multiple_of(heads);
        ensure!(fits, InvalidModel, "{features} features do not make {heads} heads");
        self.b.reshape(x, [0, heads as i64, (features / heads) as i64])
    }

    /// Attends with heads from [`Self::split_heads`], and joins them again. `bias` is by head and distance.
    pub fn attend(&self, [q, k, v]: [ValueId; 3], ranges: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
        let size = |x, axis| self.b.known_size(x, axis).unwrap_or(0);
        let attention = Op::VarlenAttention { scale: (size(q, 2) as f32).sqrt().recip() };
        let heads = self.b.apply_optional(attention, &[Some(q), Some(k), Some(v), Some(ranges), bias])?;
        self.b.reshape(heads, [0, (size(q, 1) * size(v, 2)) as i64])
    }

    /// Reads `rope_theta` from the settings under `parameters`, or else from `older_key`.
    ///
    /// The angles are tabulated, in f32 as transformers computes them. On a GPU an f16 could not hold them.
    pub fn rotation(&self, head_size: usize, parameters: &str, older_key: &str, default: f32) -> Result<Rotation> {
        let config = self.config;
        for group in [parameters, "rope_scaling"] {
            config.allow_only(&format!("{group}/rope_type"), "default")?;
            config.allow_only(&format!("{group}/type"), "default")?;
            config.allow_only(&format!("{group}/partial_rotary_factor"), 1.0)?;
        }
        config.allow_only("partial_rotary_factor", 1.0)?;
        let theta = config.get_or(&format!("{parameters}/rope_theta"), config.get_or(older_key, default)?)?;
        let positions = self.packing.borrow().max_length;
        let half = head_size / 2;
        ensure!(head_size.is_multiple_of(2), InvalidModel, "heads of {head_size} elements cannot be rotated in pairs");
        let fits = positions.saturating_mul(half) <= MAX_ANGLES;
        ensure!(fits, Unsupported, "{positions} positions of {half} angles are over the limit of {MAX_ANGLES} angles");
        let frequencies: Vec<_> = (0..half).map(|pair| theta.powf(pair as f32 / half as f32).recip()).collect();

        let b = self.b;
        b.name_nodes("rotary positions");
        let look_up = |function: fn(f32) -> f32| {
            let row = |position| frequencies.iter().map(move |frequency| function(position as f32 * frequency));
            let table = Tensor::new([positions, 1, half], (0..positions).flat_map(row).collect())?;
            let values = b.gather(b.constant(table), 0, self.positions)?;
            b.concat(2, &[values, values])
        };
        Ok(Rotation { cos: look_up(f32::cos)?, sin: look_up(f32::sin)? })
    }

    /// Rotates each element of a head's first half together with its partner in the second.
    pub fn rotate(&self, x: ValueId, Rotation { cos, sin }: Rotation) -> Result<ValueId> {
        let b = self.b;
        let half = b.known_size(x, 2).unwrap_or(0) as i64 / 2;
        let crossed = [b.unary(Unary::Neg, b.slice(x, 2, [half], [END])?)?, b.slice(x, 2, [0], [half])?];
        b.add(b.mul(x, cos)?, b.mul(b.concat(2, &crossed)?, sin)?)
    }

    /// Splits the features of `x` into equal parts.
    pub fn split<const N: usize>(&self, x: ValueId) -> Result<[ValueId; N]> {
        let features = self.b.known_size(x, 1).unwrap_or(0);
        ensure!(features.is_multiple_of(N), InvalidModel, "{features} features do not make {N} equal parts");
        let size = (features / N) as i64;
        let mut parts = [x; N];
        for (index, part) in (0..).zip(&mut parts) {
            *part = self.b.slice(x, 1, [index * size], [(index + 1) * size])?;
        }
        Ok(parts)
    }

    /// Whether each layer attends within a window. `usual` says so for a checkpoint without `layer_types`.
    pub fn sliding_layers(&self, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = self.count("num_hidden_layers")?;
        let Some(types) = self.config.get::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(usual).collect_small());
        };
        let is_sliding = |layer: usize| match types.get(layer).map(String::as_str) {
            Some("sliding_attention") => Ok(true),
            Some("full_attention") => Ok(false),
            _ => Err(self.config.unsupported("layer_types")),
        };
        (0..layers).map(is_sliding).collect_small()
    }

    fn table(&self, name: &str) -> Result<(ValueId, usize)> {
        let table = self.layers.matrix(name)?;
        Ok((table, self.b.known_size(table, 0).unwrap_or(0).min(i32::MAX as usize)))
    }
}
