//! Moves weights out of the branches of an `If`, and back in. A GPU can keep only the outermost graph's weights.

use super::fact::{Contents, Fact};
use super::ir::{Graph, Port, ValueId};
use crate::collections::CollectSmall;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::Tensor;

/// A constant of up to this many elements stays in its branch, since shapes may depend on it.
const MAX_BRANCH_CONSTANT: usize = 64;

impl Graph {
    /// Turns the weights of both `branches` into further inputs of both, and returns what to pass for those.
    pub fn lift_weights(branches: &mut [Self; 2]) -> Vec<Tensor> {
        let mut lifted = Vec::new();
        for owner in 0..2 {
            for value in (0..branches[owner].facts.len()).map(ValueId) {
                let Some(weight) =
                    branches[owner].constant(value).filter(|tensor| tensor.len() > MAX_BRANCH_CONSTANT).cloned()
                else {
                    continue;
                };
                let axes = weight.shape().iter().copied().map(Axis::Fixed).collect_small();
                let info = TensorInfo::new(format!("weight {}", lifted.len()), weight.dtype(), Some(axes));
                branches[1 - owner].add_input(info.clone());
                branches[owner].facts[value.0].contents = Contents::Unknown;
                branches[owner].inputs.push(Port { info, value });
                lifted.push(weight);
            }
        }
        lifted
    }

    /// Returns a copy of this branch in which the constant `captures` are constants.
    pub fn with_captures<'a>(&self, captures: impl Iterator<Item = Option<&'a Tensor>>) -> Self {
        let mut bound = self.clone();
        for (port, constant) in self.inputs.iter().zip(captures) {
            if let Some(constant) = constant {
                bound.facts[port.value.0] = Fact::of_constant(constant.clone());
            }
        }
        bound
    }
}
