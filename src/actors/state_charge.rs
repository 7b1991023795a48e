//! Counts a sequence's state against the CPU's memory budget.

use std::sync::Arc;

use super::engine_state::EngineState;
use crate::cpu::WeightCharge;
use crate::error::Result;

pub struct StateCharge {
    charge: WeightCharge,
    engine: Arc<EngineState>,
}

impl StateCharge {
    pub(super) fn empty(engine: &Arc<EngineState>) -> Self {
        Self { charge: WeightCharge::empty(engine.cpu_pool.budget()), engine: engine.clone() }
    }

    /// Fails with `OutOfMemory`, and changes nothing, if the budget has no room for `bytes`.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        if bytes != self.charge.bytes() {
            self.charge.resize(bytes).map_err(|error| error.context("the sequence's state"))?;
            self.engine.update_cpu_memory_gauges();
        }
        Ok(())
    }
}

impl Drop for StateCharge {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}
