//! Where an engine's GPUs come from: Vulkan, or in tests a scripted stand-in.

use std::sync::Arc;

use crate::backend::{Device, DeviceDesc, FaultSite};
use crate::cpu::CpuPool;
use crate::device::Adapter;
use crate::error::Result;
use crate::vulkan;

/// Both methods call a driver, and may never return.
#[derive(Clone, Debug, Default)]
pub enum GpuSource {
    #[default]
    Vulkan,
    #[cfg(feature = "testing")]
    Scripted(Arc<crate::backend::scripted::Script>),
}

impl GpuSource {
    pub fn adapters(&self) -> Result<Vec<Adapter>> {
        match self {
            Self::Vulkan => vulkan::list_adapters(),
            #[cfg(feature = "testing")]
            Self::Scripted(script) => script.adapters(),
        }
    }

    pub fn open(&self, adapter: &Adapter, desc: &DeviceDesc, cpu_pool: CpuPool) -> Result<Arc<dyn Device>> {
        desc.diagnostics.faults.check(FaultSite::OpenDevice)?;
        match self {
            Self::Vulkan => vulkan::open(adapter, desc, cpu_pool),
            #[cfg(feature = "testing")]
            Self::Scripted(script) => {
                // The CPU does the scripted device's arithmetic, and must not show in its counts or budgets.
                let uncounted = DeviceDesc { diagnostics: Arc::default(), ..desc.clone() };
                let cpu_pool = cpu_pool.with_budget(crate::cpu::CpuBudget::unlimited());
                script.open(desc, crate::cpu::open(&uncounted, cpu_pool)?)
            }
        }
    }
}
