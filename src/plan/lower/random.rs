//! Random numbers. The kernel reads its seed from memory, so that one recording serves every run.

use crate::error::Result;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, Region, Storage, View};
use crate::tensor::{Layout, Tensor};

impl NodeBuilder<'_> {
    pub(super) fn random(&mut self, seed: Option<u64>, shape: &[usize]) -> Result<View> {
        let seed = match seed {
            Some(seed) => self.literal(Tensor::scalar(seed.cast_signed()))?,
            None => {
                let fresh = self.reserve(Region::Upload, Storage::I64, Layout::dense(&[]))?;
                self.plan.seeds.push(fresh.clone());
                fresh
            }
        };
        let seed = self.in_device_memory(&seed)?;
        let result = self.reserve(Region::Arena, Storage::F32, Layout::dense(shape))?;
        self.emit(Kernel::Random, result.clone(), vec![Some(seed)])?;
        Ok(result)
    }
}
