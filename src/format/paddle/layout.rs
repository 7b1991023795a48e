//! Channels-last (NHWC) images. The graph's operators take channels first, so each layer transposes there and back. An
//! elementwise operator between two layers is applied to the channels-first image, so that the transposes cancel and
//! the layers can be fused.

use super::node::PaddleNode;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::ValueId;

impl PaddleNode<'_> {
    /// Applies `layer`, which works on channels-first images, to operand 0 in the node's layout.
    pub fn on_image(&self, layer: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let x = self.input(0)?;
        if !self.is_channels_last()? || self.rank(x)? < 3 {
            return layer(x);
        }
        self.channels_last(layer(self.channels_first(x)?)?)
    }

    /// Applies an elementwise `function` to operand 0.
    pub fn on_elements(&self, function: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        self.on_broadcast(&[self.input(0)?], &|operands| function(operands[0]))
    }

    /// Applies an elementwise `function` to `operands`, which broadcast against each other.
    pub fn on_broadcast(
        &self,
        operands: &[ValueId],
        function: &dyn Fn(&[ValueId]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let Some(image) = operands.iter().find_map(|&x| self.channels_first_source(x)) else {
            return function(operands);
        };
        let rank = self.rank(image)?;
        let can_follow = |&x: &ValueId| {
            let is_free_to_transpose = self.channels_first_source(x).is_some() || !self.depends_on_input(x);
            is_free_to_transpose && self.rank(x).is_ok_and(|own| own <= rank)
        };
        if !operands.iter().all(can_follow) {
            return function(operands);
        }
        let transposed = operands
            .iter()
            .map(|&x| self.channels_first(self.with_rank(x, rank)?))
            .collect_small::<Result<Vec<_>>>()?;
        self.channels_last(function(&transposed)?)
    }

    /// Prepends axes of size 1 to `x`, so that it has at least `rank`.
    pub fn with_rank(&self, x: ValueId, rank: usize) -> Result<ValueId> {
        match rank.saturating_sub(self.rank(x)?) {
            0 => Ok(x),
            missing => self.unsqueeze(x, Vec::from_iter(0..missing as i64)),
        }
    }

    fn channels_first_source(&self, x: ValueId) -> Option<ValueId> {
        self.scope.channels_first_sources.borrow().get(&x).copied()
    }

    fn channels_first(&self, x: ValueId) -> Result<ValueId> {
        self.channels_first_source(x).map_or_else(|| self.move_axis(x, -1, 1), Ok)
    }

    fn channels_last(&self, x: ValueId) -> Result<ValueId> {
        let moved = self.move_axis(x, 1, -1)?;
        self.scope.channels_first_sources.borrow_mut().insert(moved, x);
        Ok(moved)
    }
}
