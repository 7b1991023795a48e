//! Sees through what MNN's converter wraps around operators, so that the optimiser meets the graph that the model's
//! author exported. Each method looks back at how a value was made; what it goes around is left for the optimiser to drop.

use super::node::Node;
use crate::error::Result;
use crate::graph::{Binary, Dim, Op, ValueId};
use crate::tensor::DType;

/// The most views that one operator is moved in front of.
const MAX_VIEWS: usize = 4;
const TO_NHWC: [usize; 4] = [0, 2, 3, 1];
const TO_NCHW: [usize; 4] = [0, 3, 1, 2];

impl Node<'_> {
    /// Applies a function of single elements before the reshapes and changes of layout that follow a layer, where it
    /// can become that layer's activation.
    pub fn beneath_views(&self, x: ValueId, map: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let mut source = x;
        let mut views = Vec::new();
        while let Some(view) = self.producer(source).filter(|_| views.len() < MAX_VIEWS) {
            let is_view = match &view.op {
                Op::Transpose { order } => *order == TO_NHWC,
                Op::Reshape { .. } => self.is_pixels(source),
                _ => false,
            };
            let Some(input) = view.input(0).filter(|_| is_view) else { break };
            source = input;
            views.push(view);
        }
        views.into_iter().rev().try_fold(map(source)?, |result, mut view| {
            view.inputs[0] = Some(result);
            Ok(self.node(view.op, &view.inputs)?[0])
        })
    }

    /// The same for a function of two images, or of an image and a constant, between the layers of an `NHWC` model.
    pub fn beneath_layouts(
        &self,
        operands: [ValueId; 2],
        combine: impl Fn([ValueId; 2]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let planar = |x| {
            let moved =
                self.producer(x).filter(|node| matches!(&node.op, Op::Transpose { order } if *order == TO_NHWC));
            moved?.input(0)
        };
        let fits = |&x: &ValueId| planar(x).is_some() || (!self.varies(x) && self.rank(x).is_ok_and(|rank| rank <= 4));
        if !operands.iter().all(fits) || operands.iter().all(|&x| planar(x).is_none()) {
            return combine(operands);
        }
        let [a, b] = operands.map(|x| match (planar(x), self.rank(x)?) {
            (Some(image), _) => Ok(image),
            (None, 0) => Ok(x),
            (None, rank) => self.transpose(self.unsqueeze(x, Vec::from_iter(0..4 - rank as i64))?, TO_NCHW),
        });
        self.transpose(combine([a?, b?])?, TO_NHWC)
    }

    /// What `x` is a reshape of, if `x` is a batch of single pixels: that is how a product's rows reach a convolution.
    pub fn before_pixels(&self, x: ValueId) -> Option<ValueId> {
        let moved = self.producer(x).filter(|node| matches!(&node.op, Op::Transpose { order } if *order == TO_NCHW));
        let [_, _, Dim::Fixed(1), Dim::Fixed(1)] = self.dims(x)?[..] else { return None };
        self.before_reshape(moved.and_then(|node| node.input(0)).unwrap_or(x))
    }

    pub fn before_reshape(&self, x: ValueId) -> Option<ValueId> {
        self.producer(x).filter(|node| matches!(node.op, Op::Reshape { .. }))?.input(0)
    }

    /// `x` without the cast that turned a boolean into MNN's integer.
    pub fn before_widening(&self, x: ValueId) -> ValueId {
        let cast = self.producer(x).filter(|node| matches!(node.op, Op::Cast(DType::I32)));
        cast.and_then(|node| node.input(0)).filter(|&source| self.dtype(source) == DType::Bool).unwrap_or(x)
    }

    /// Whether each element is not 0.
    pub fn truth(&self, x: ValueId) -> Result<ValueId> {
        self.cast(self.before_widening(x), DType::Bool)
    }

    /// `i` for `(i + size) % size`, where `size` is that of the axis: our operators count negative indices from the end
    /// themselves, and refuse those that are out of range.
    pub fn before_wrapping(&self, indices: ValueId, x: ValueId, axis: i64) -> Option<ValueId> {
        let [sum, modulus] = self.operands(Binary::Mod, indices)?;
        let [plain, term] = self.operands(Binary::Add, sum)?;
        let size = self.dims(x)?[self.axis(x, axis).ok()?];
        [modulus, term].iter().all(|&value| self.tracked_scalar(value) == Some(size)).then_some(plain)
    }

    fn is_pixels(&self, x: ValueId) -> bool {
        matches!(self.dims(x).as_deref(), Some([_, _, Dim::Fixed(1), Dim::Fixed(1)]))
    }
}
