//! Limits on the tensors that planning computes on the host from a request's shapes, such as a grid of positions.

use super::resources::DeviceResources;

/// One plan may always precompute this many bytes. A model's older cached plans together keep no more than this.
pub const PRECOMPUTED_BYTES: u64 = 64 << 20;

/// The limit for one plan. Its tensors are held on the host and copied to the device, so the smaller budget applies.
pub fn max_precomputed_bytes(resources: &DeviceResources) -> u64 {
    let budget = resources.context.budget.bytes.min(resources.cpu_pool.budget_bytes());
    budget.max(PRECOMPUTED_BYTES)
}
