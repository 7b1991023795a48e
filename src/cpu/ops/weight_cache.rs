//! The packed forms of a node's constant weights, which the node keeps between runs.

use parking_lot::Mutex;

use super::gemm::Rhs;
use crate::cpu::context::OpContext;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Tensor;
use crate::weights::Restore;

#[derive(Default)]
pub struct WeightCache {
    /// For each input, whether it is a constant.
    constant: Vec<bool>,
    /// The packed matrices. The key is an input's index and a part of that input, such as one gate of an LSTM.
    weights: Mutex<Vec<((usize, usize), Rhs)>>,
    /// A depthwise convolution's filters, tap by tap.
    filters: Mutex<Option<CpuValue>>,
}

impl WeightCache {
    pub fn new(constant: Vec<bool>) -> Self {
        Self { constant, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        let filters = self.filters.lock().as_ref().map_or(0, |filters| filters.len() * filters.dtype.size());
        filters + self.weights.lock().iter().map(|(_, weights)| weights.bytes()).sum::<usize>()
    }

    /// Returns the matrices that `arrange` makes of one `part` of an `input`. If the input is constant, they are packed
    /// once and kept.
    pub fn weights(
        &self,
        cx: OpContext,
        input: usize,
        part: usize,
        arrange: &dyn Fn() -> Result<CpuValue>,
    ) -> Result<Rhs> {
        if !self.is_constant(input) {
            return arrange().map(Rhs::Plain);
        }
        if let Some((_, kept)) = self.weights.lock().iter().find(|kept| kept.0 == (input, part)) {
            return Ok(kept.clone());
        }
        let weights = Rhs::pack(cx, arrange()?)?;
        self.weights.lock().push(((input, part), weights.clone()));
        Ok(weights)
    }

    /// If a matmul's `weights` have been packed, returns the function that makes them again.
    pub fn restorer(&self, weights: &Tensor) -> Option<Restore> {
        let [(_, packed)] = &self.weights.lock()[..] else { return None };
        packed.restorer(weights)
    }

    /// Returns the depthwise filters that `arrange` makes of `input`. If the input is constant, they are kept.
    pub fn filters(&self, input: usize, arrange: &dyn Fn() -> Result<CpuValue>) -> Result<CpuValue> {
        if let Some(filters) = &*self.filters.lock() {
            return Ok(filters.clone());
        }
        let filters = arrange()?;
        *self.filters.lock() = self.is_constant(input).then(|| filters.clone());
        Ok(filters)
    }

    pub fn is_constant(&self, input: usize) -> bool {
        self.constant.get(input) == Some(&true)
    }
}
