//! InstanceNorm, GroupNorm and squeeze-and-excite on channels-last images. The first step reduces chunks of pixels, and
//! the last combines those results and scales the image.

use crate::error::Result;
use crate::graph::Unary;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ChannelKernel, Kernel, PlanConfig, Region, Storage, View};
use crate::tensor::Layout;

/// The first step cuts images into chunks until it has this many workgroups.
const MOMENT_WORKGROUPS: usize = 512;
const SQUEEZE_WORKGROUPS: usize = 1024;
/// Every workgroup of the last step reads the results of all chunks.
const MAX_CHUNKS: usize = 128;

/// One of the two small layers of a squeeze-and-excite block.
pub struct GateLayer {
    /// `[outputs, inputs]`.
    pub weights: View,
    pub bias: Option<View>,
    pub activation: Option<Unary>,
}

impl NodeBuilder<'_> {
    /// Returns `image [n, c, ...]` as aligned rows `[n, pixels, c]`, if that takes no copy.
    pub fn pixel_rows(&self, image: &View) -> Option<View> {
        let &[images, channels, _, ..] = image.shape() else { return None };
        let channels_last = image.layout.permute(&Layout::channels_last(image.layout.rank()));
        let rows = image.with(channels_last.reshape(&[images, image.layout.len() / images / channels, channels])?);
        self.is_channels_last(image).then_some(rows)
    }

    /// Normalises each group of channels of `rows`, which [`Self::pixel_rows`] has made of an image of `shape`. The `parameters`
    /// are the scale and the bias, with one element for each channel.
    pub fn group_norm(
        &mut self,
        rows: View,
        group_size: usize,
        parameters: [Option<&View>; 2],
        epsilon: f32,
        shape: &[usize],
    ) -> Result<View> {
        let [images, _, channels] = rows.sizes();
        let mut moments =
            self.partial_results(&[images, 2 * chunk_count(&self.config, &rows, MOMENT_WORKGROUPS), channels])?;
        self.emit(Kernel::Channels(ChannelKernel::Moments), moments.clone(), vec![Some(rows.clone())])?;
        if group_size > 1 {
            let inputs = vec![Some(rows.clone()), Some(moments)];
            moments = self.partial_results(&[images, 2, channels])?;
            self.emit(Kernel::Channels(ChannelKernel::GroupMoments { group_size }), moments.clone(), inputs)?;
        }
        let mut inputs = vec![Some(rows), Some(moments)];
        for parameter in parameters {
            inputs.push(parameter.map(|parameter| self.bias(parameter, &[channels])).transpose()?);
        }
        self.scale_channels(ChannelKernel::InstanceNorm { epsilon, activation: None }, inputs, shape)
    }

    /// If `x` is the whole result of `group_norm`, returns that of the same step with `function` as its activation.
    pub fn activated_group_norm(&mut self, x: &View, function: Unary) -> Result<Option<View>> {
        let Some(step) = self.plan.only_writer(x) else { return Ok(None) };
        let Kernel::Channels(ChannelKernel::InstanceNorm { epsilon, activation: None }) = step.kernel else {
            return Ok(None);
        };
        let [images, _, channels] = step.result.sizes();
        if !x.shape().starts_with(&[images, channels]) || x.layout.rank() < 3 || x.storage != self.config.storage {
            return Ok(None);
        }
        let kernel = ChannelKernel::InstanceNorm { epsilon, activation: Some(function) };
        self.scale_channels(kernel, step.inputs.clone(), x.shape()).map(Some)
    }

    /// Multiplies each channel of `scaled` by a gate, which the `layers` compute from the means of `pooled`. Both come
    /// from [`Self::pixel_rows`], and the result has `shape`.
    pub fn squeeze_and_excite(
        &mut self,
        [pooled, scaled]: [View; 2],
        layers: [GateLayer; 2],
        shape: &[usize],
    ) -> Result<View> {
        let activations = [layers[0].activation, layers[1].activation];
        let [images, _, channels] = pooled.sizes();
        let parts = chunk_count(&self.config, &pooled, SQUEEZE_WORKGROUPS) * channels.div_ceil(ChannelKernel::BLOCK);
        let hidden_sums = self.partial_results(&[images, parts, layers[0].weights.shape()[0]])?;
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for layer in &layers {
            weights.push(Some(self.aligned_rows(&layer.weights, layer.weights.shape())?));
            biases.push(layer.bias.as_ref().map(|bias| self.bias(bias, &layer.weights.shape()[..1])).transpose()?);
        }
        let squeeze = Kernel::Channels(ChannelKernel::Squeeze);
        self.emit(squeeze, hidden_sums.clone(), vec![Some(pooled), weights[0].take()])?;
        let inputs = vec![Some(scaled), Some(hidden_sums), biases[0].take(), weights[1].take(), biases[1].take()];
        self.scale_channels(ChannelKernel::Excite { activations }, inputs, shape)
    }

    fn partial_results(&mut self, shape: &[usize]) -> Result<View> {
        self.reserve(Region::Arena, Storage::F32, self.padded_rows(shape))
    }

    /// Emits the last step, and returns its result as an image of `shape`.
    fn scale_channels(&mut self, kernel: ChannelKernel, inputs: Vec<Option<View>>, shape: &[usize]) -> Result<View> {
        let image = self.activation(self.config.storage, shape, &Layout::channels_last(shape.len()), true)?;
        let rows = self.padded_rows(&[shape[0], shape[2..].iter().product(), shape[1]]);
        self.emit(Kernel::Channels(kernel), image.with(rows), inputs)?;
        Ok(image)
    }
}

/// Returns whether `axes` are all those of an image of `rank` but its first two.
pub fn are_spatial_axes(axes: &[usize], rank: usize) -> bool {
    (0..rank).all(|axis| axes.contains(&axis) == (axis >= 2))
}

/// The chunks into which the first step cuts each image of `rows`. None of them is empty.
fn chunk_count(config: &PlanConfig, rows: &View, workgroups: usize) -> usize {
    let [images, pixels, channels] = rows.sizes();
    let images = if config.is_batch_invariant { PlanConfig::NOMINAL_BATCH } else { images };
    let wanted = workgroups.div_ceil(images * channels.div_ceil(ChannelKernel::BLOCK));
    wanted.min(pixels.div_ceil(ChannelKernel::MIN_CHUNK)).min(MAX_CHUNKS)
}
