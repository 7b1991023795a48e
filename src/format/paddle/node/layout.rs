//! Images with their channels last. The operator set has them first, so each layer moves them there and back.
//! Elementwise operators between two layers work on the moved image, so that the moves drop out and the layers fuse.

use super::Node;
use crate::error::Result;
use crate::graph::ValueId;

impl Node<'_> {
    /// Applies `layer`, which takes and gives its channels first, to operand 0 in the node's layout.
    pub fn on_image(&self, layer: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let x = self.input(0)?;
        if !self.is_channels_last()? || self.rank(x)? < 3 {
            return layer(x);
        }
        self.channels_last(layer(self.channels_first(x)?)?)
    }

    /// Applies a `function` of single elements to operands that broadcast.
    pub fn on_elements<const N: usize>(
        &self,
        operands: [ValueId; N],
        function: impl FnOnce([ValueId; N]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let planar = |x| self.scope.planar.borrow().get(&x).copied();
        let Some(image) = operands.into_iter().find_map(planar) else { return function(operands) };
        let rank = self.rank(image)?;
        let follows =
            |&x: &ValueId| self.rank(x).is_ok_and(|own| own <= rank) && (planar(x).is_some() || !self.varies(x));
        if !operands.iter().all(follows) {
            return function(operands);
        }
        let mut moved = operands;
        for x in &mut moved {
            *x = self.channels_first(self.with_rank(*x, rank)?)?;
        }
        self.channels_last(function(moved)?)
    }

    /// `x` with axes of size 1 in front, so that it has `rank` at least.
    pub fn with_rank(&self, x: ValueId, rank: usize) -> Result<ValueId> {
        match rank.saturating_sub(self.rank(x)?) {
            0 => Ok(x),
            missing => self.unsqueeze(x, Vec::from_iter(0..missing as i64)),
        }
    }

    fn channels_first(&self, x: ValueId) -> Result<ValueId> {
        let planar = self.scope.planar.borrow().get(&x).copied();
        planar.map_or_else(|| self.move_axis(x, -1, 1), Ok)
    }

    fn channels_last(&self, x: ValueId) -> Result<ValueId> {
        let moved = self.move_axis(x, 1, -1)?;
        self.scope.planar.borrow_mut().insert(moved, x);
        Ok(moved)
    }
}
