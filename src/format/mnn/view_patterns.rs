//! Looks through the reshapes, layout conversions and casts that MNN's converter wraps around operators, so that the
//! optimiser sees the graph that was exported. Each method looks at how a value was produced. The optimiser later drops
//! the nodes that were bypassed.

use super::node::MnnNode;
use crate::error::Result;
use crate::graph::{Binary, Dim, Op, ValueId};
use crate::tensor::DType;

/// The most views that one operator is moved in front of.
const MAX_VIEWS: usize = 4;
const TO_NHWC: [usize; 4] = [0, 2, 3, 1];
const TO_NCHW: [usize; 4] = [0, 3, 1, 2];

impl MnnNode<'_> {
    /// Applies an elementwise function to `x` in front of the reshapes and layout conversions that produced `x`. The
    /// function can then be fused into the preceding layer as its activation.
    pub fn apply_before_views(&self, x: ValueId, map: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let mut source = x;
        let mut views = Vec::new();
        while let Some(view) = self.producer(source).filter(|_| views.len() < MAX_VIEWS) {
            let is_view = match &view.op {
                Op::Transpose { order } => *order == TO_NHWC,
                Op::Reshape { .. } => self.is_1x1_images(source),
                _ => false,
            };
            let Some(input) = view.input(0).filter(|_| is_view) else { break };
            source = input;
            views.push(view);
        }
        views.into_iter().rev().try_fold(map(source)?, |result, mut view| {
            view.inputs[0] = Some(result);
            self.apply_optional(view.op, &view.inputs)
        })
    }

    /// Applies an elementwise function to two `NHWC` images, or to an image and a constant, in front of the conversions
    /// from `NCHW` that produced them.
    pub fn apply_before_nhwc(
        &self,
        operands: [ValueId; 2],
        combine: &dyn Fn([ValueId; 2]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let nchw_source = |x| {
            let producer = self.producer(x)?;
            producer.input(0).filter(|_| matches!(&producer.op, Op::Transpose { order } if *order == TO_NHWC))
        };
        let is_small_constant = |x| !self.depends_on_input(x) && self.rank(x).is_ok_and(|rank| rank <= 4);
        let has_image = operands.iter().any(|&x| nchw_source(x).is_some());
        if !has_image || !operands.iter().all(|&x| nchw_source(x).is_some() || is_small_constant(x)) {
            return combine(operands);
        }
        let to_nchw = |x| match (nchw_source(x), self.rank(x)?) {
            (Some(image), _) => Ok(image),
            (None, 0) => Ok(x),
            (None, rank) => self.transpose(self.unsqueeze(x, Vec::from_iter(0..4 - rank as i64))?, TO_NCHW),
        };
        let result = combine([to_nchw(operands[0])?, to_nchw(operands[1])?])?;
        self.transpose(result, TO_NHWC)
    }

    /// If `x` is a reshape to `[N,C,1,1]`, returns the source of that reshape. The converter uses such a reshape to
    /// feed the rows of a matmul to a 1x1 convolution.
    pub fn source_of_1x1_images(&self, x: ValueId) -> Option<ValueId> {
        let moved = self.producer(x).filter(|node| matches!(&node.op, Op::Transpose { order } if *order == TO_NCHW));
        let [_, _, Dim::Fixed(1), Dim::Fixed(1)] = self.dims(x)?[..] else { return None };
        self.source_of_reshape(moved.and_then(|node| node.input(0)).unwrap_or(x))
    }

    /// If `x` is a reshape, returns its source.
    pub fn source_of_reshape(&self, x: ValueId) -> Option<ValueId> {
        self.producer(x).filter(|node| matches!(node.op, Op::Reshape { .. }))?.input(0)
    }

    /// Bypasses a cast from `Bool` to `I32`, which is how MNN holds booleans.
    pub fn source_of_bool_cast(&self, x: ValueId) -> ValueId {
        let cast = self.producer(x).filter(|node| matches!(node.op, Op::Cast(DType::I32)));
        cast.and_then(|node| node.input(0)).filter(|&source| self.dtype(source) == DType::Bool).unwrap_or(x)
    }

    /// Converts `x` to `Bool`.
    pub fn as_bool(&self, x: ValueId) -> Result<ValueId> {
        self.cast(self.source_of_bool_cast(x), DType::Bool)
    }

    /// If `indices` is `(i + size) % size` for the size of `axis`, returns `i`. The gather operator counts negative
    /// indices from the end itself, and rejects indices that are out of range.
    pub fn source_of_index_wrap(&self, indices: ValueId, x: ValueId, axis: i64) -> Option<ValueId> {
        let [sum, modulus] = self.operands(Binary::Mod, indices)?;
        let [plain, term] = self.operands(Binary::Add, sum)?;
        let size = self.dims(x)?[self.axis(x, axis).ok()?];
        [modulus, term].iter().all(|&value| self.symbolic_scalar(value) == Some(size)).then_some(plain)
    }

    fn is_1x1_images(&self, x: ValueId) -> bool {
        matches!(self.dims(x).as_deref(), Some([_, _, Dim::Fixed(1), Dim::Fixed(1)]))
    }
}
