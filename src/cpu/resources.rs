//! The resources that all models on the CPU share.

use std::sync::Arc;
use std::time::Duration;

use super::thread_pool::CpuPool;
use crate::backend::Diagnostics;

pub struct CpuResources {
    pub cpu_pool: CpuPool,
    pub diagnostics: Arc<Diagnostics>,
    /// How long a model waits for other runs to free their memory.
    pub stall_limit: Duration,
}
