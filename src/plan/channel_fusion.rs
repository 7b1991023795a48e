//! Fuses squeeze-and-excite blocks, GroupNorms with their reshapes, and the activation that follows a norm of channels.
//!
//! Each node of a pattern is lowered on its own. The last one then gets steps that compute the whole pattern from its
//! inputs, and the scheduler drops the steps that this leaves unread.

use super::lower::{GateLayer, are_spatial_axes};
use super::node_builder::{NodeBuilder, NodeContext};
use super::step::ChannelKernel;
use super::view::View;
use super::walk::GraphWalker;
use crate::error::Result;
use crate::graph::{Binary, Node, Op, Reduction, ValueId, reduced_axes, resolve_axes};
use crate::tensor::DType;

/// The most reshapes that may lie between two nodes of a pattern.
const MAX_RESHAPES: usize = 3;

impl<'a> GraphWalker<'a> {
    /// Returns the output of `node` if that node ends one of the patterns.
    pub(super) fn fuse_channel_kernels(&mut self, cx: &NodeContext, node: &Node) -> Result<Option<View>> {
        if self.scope.values[node.outputs[0].0].fact.dtype != DType::F32 {
            return Ok(None);
        }
        match (&node.op, &node.inputs[..]) {
            (&Op::Unary(function), &[Some(x)]) => {
                let follows_a_norm =
                    self.producer_before_reshapes(x).is_some_and(|norm| matches!(norm.op, Op::Normalize { .. }));
                let Some(x) = self.scope.values[x.0].view.as_ref().filter(|_| follows_a_norm) else { return Ok(None) };
                NodeBuilder::new(&mut self.builder, cx).activated_group_norm(x, function)
            }
            (Op::Binary(Binary::Mul), &[Some(a), Some(b)]) => {
                let fused = self.squeeze_and_excite(cx, node, a, b).or_else(|| self.squeeze_and_excite(cx, node, b, a));
                fused.transpose()
            }
            (Op::Reshape { .. }, _) => self.group_norm(cx, node).transpose(),
            _ => Ok(None),
        }
    }

    /// Returns `None` unless `reshape` restores the shape of an image that was reshaped to `[n, groups, ...]` and
    /// normalised over all further axes.
    fn group_norm(&mut self, cx: &NodeContext, reshape: &Node) -> Option<Result<View>> {
        let norm = self.producer(reshape.input(0)?).filter(|norm| norm.precision == reshape.precision)?;
        let Op::Normalize { ref axes, epsilon, center: true } = norm.op else { return None };
        let grouping = self.producer(norm.input(0)?).filter(|node| matches!(node.op, Op::Reshape { .. }))?;
        let image = self.scope.values[grouping.input(0)?.0].view.clone()?;
        let rows = NodeBuilder::new(&mut self.builder, cx).pixel_rows(&image)?;
        let [images, pixels, channels] = rows.sizes();
        let grouped = self.sizes(norm.outputs[0])?;
        let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), grouped.len()).ok()?;
        let &[grouped_images, groups, _, ..] = &grouped[..] else { return None };
        let fits = grouped_images == images
            && channels.is_multiple_of(groups)
            && are_spatial_axes(&axes, grouped.len())
            && self.sizes(reshape.outputs[0])? == image.shape();
        if !fits {
            return None;
        }

        let group_size = channels / groups;
        let mut parameters = [None, None];
        for (index, parameter) in parameters.iter_mut().enumerate() {
            let Some(value) = norm.input(1 + index) else { continue };
            let view = self.bring_to_device(cx, value).ok()?;
            let layout = view.layout.broadcast(&grouped)?.reshape(&[images, groups, group_size, pixels])?;
            let is_by_channel = layout.permute(&[0, 3]).distinct_len() == 1;
            *parameter = Some(is_by_channel.then(|| view.with(layout.permute(&[1, 2])))?);
        }
        let parameters = parameters.each_ref().map(Option::as_ref);
        Some(NodeBuilder::new(&mut self.builder, cx).group_norm(rows, group_size, parameters, epsilon, image.shape()))
    }

    /// Returns `None` unless `gates` has one factor for each channel of `image`, made by two layers from a global
    /// average pool.
    fn squeeze_and_excite(
        &mut self,
        cx: &NodeContext,
        product: &Node,
        image: ValueId,
        gates: ValueId,
    ) -> Option<Result<View>> {
        let second = self.producer_before_reshapes(gates)?;
        let first = self.producer_before_reshapes(second.input(0)?)?;
        let pooled = self.globally_averaged(self.producer_before_reshapes(first.input(0)?)?)?;
        let image = self.scope.values[image.0].view.clone()?;
        let shape = image.shape();
        let builder = NodeBuilder::new(&mut self.builder, cx);
        let rows = [builder.pixel_rows(&pooled)?, builder.pixel_rows(&image)?];

        let images = shape[0];
        let layers = [self.gate_layer(cx, first, images)?, self.gate_layer(cx, second, images)?];
        let [hidden, pooled_channels] = layers[0].weights.sizes();
        let mut gate_shape = vec![1; shape.len()];
        gate_shape[..2].copy_from_slice(&shape[..2]);
        let fits = [first.precision, second.precision] == [product.precision; 2]
            && hidden <= ChannelKernel::MAX_HIDDEN
            && pooled.shape()[..2] == [images, pooled_channels]
            && layers[1].weights.shape() == [shape[1], hidden]
            && self.sizes(gates)? == gate_shape;
        fits.then(|| NodeBuilder::new(&mut self.builder, cx).squeeze_and_excite(rows, layers, shape))
    }

    /// Returns the input of `node`, if that node averages it over all axes but the first two.
    fn globally_averaged(&self, node: &Node) -> Option<View> {
        let Op::Reduce { kind: Reduction::Mean, .. } = node.op else { return None };
        let x = self.scope.values[node.input(0)?.0].view.clone()?;
        let axes = reduced_axes(x.layout.rank(), self.scope.values[node.input(1)?.0].fact.constant()).ok()?;
        are_spatial_axes(&axes, x.layout.rank()).then_some(x)
    }

    /// Returns the parts of `node`, if it multiplies one vector for each of the `images` by a constant matrix.
    fn gate_layer(&mut self, cx: &NodeContext, node: &Node, images: usize) -> Option<GateLayer> {
        let (activation, is_matmul) = match node.op {
            Op::MatMul { activation } => (activation, true),
            Op::Conv { activation, groups: 1, .. } => (activation, false),
            _ => return None,
        };
        let mut constant = |index: usize| {
            let value = node.input(index).filter(|value| self.scope.values[value.0].weight.is_some())?;
            self.bring_to_device(cx, value).ok()
        };
        let weights = constant(1)?;
        let bias = constant(2);
        let weights = match *weights.shape() {
            [_, _] if is_matmul => weights.permute(&[1, 0]),
            [_, _, 1] | [_, _, 1, 1] if !is_matmul => weights.permute(&[0, 1]),
            _ => return None,
        };
        let [outputs, inputs] = weights.sizes();
        let has_length = |value: ValueId, length: usize| {
            let is_vectors = |shape: &[usize]| shape[0] == images && shape[1..].iter().product::<usize>() == length;
            self.sizes(value).is_some_and(|shape| is_vectors(&shape))
        };
        // A convolution with padding has too many outputs, unless it has a stride.
        let is_strided = matches!(&node.op, Op::Conv { window, .. } if window.strides.iter().any(|&stride| stride > 1));
        let fits = has_length(node.input(0)?, inputs)
            && has_length(node.outputs[0], outputs)
            && !is_strided
            && bias.as_ref().map(|bias| bias.layout.len()) == node.input(2).map(|_| outputs)
            && node.input(3).is_none();
        fits.then_some(GateLayer { weights, bias, activation })
    }

    pub(super) fn sizes(&self, value: ValueId) -> Option<Vec<usize>> {
        self.scope.values[value.0].fact.sizes()
    }

    pub(super) fn producer(&self, value: ValueId) -> Option<&'a Node> {
        self.scope.values[value.0].producer.map(|index| &self.scope.graph.nodes()[index])
    }

    fn producer_before_reshapes(&self, value: ValueId) -> Option<&'a Node> {
        let mut node = self.producer(value)?;
        for _ in 0..MAX_RESHAPES {
            if matches!(node.op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze) {
                node = self.producer(node.input(0)?)?;
            }
        }
        Some(node)
    }
}
