//! The objects that all models on one Vulkan device share.

use std::sync::Arc;

use super::api::{DeviceContext, Pipelines};
use super::counters::CounterPolicy;
use super::measured_tiles::MeasuredTiles;
use super::weight_uploader::WeightUploader;
use crate::cpu::CpuPool;
use crate::weights::SpillFile;

/// The objects of one open device. Each loaded model holds a reference to them.
pub struct DeviceResources {
    pub pipelines: Pipelines,
    pub uploader: WeightUploader,
    pub context: Arc<DeviceContext>,
    pub counter_policy: Arc<CounterPolicy>,
    /// `None` if the cost model alone chooses the tiles.
    pub tiles: Option<MeasuredTiles>,
    pub cpu_pool: CpuPool,
    pub spill: Arc<SpillFile>,
}
