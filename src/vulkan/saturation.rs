//! The header of a lane's upload region, which `memory.glsl` calls `saturation`.
//!
//! A kernel looks at it only once it has met a value that is too large for f16. The first word tells the kernel whether
//! to saturate. The kernel sets the second if it has done so.

use super::slot::Slot;
use crate::backend::Lane;
use crate::error::Result;
use crate::plan::Region;

/// Prepares a run.
pub fn reset(slot: &mut Slot, lane: Lane, is_enabled: bool) -> Result<()> {
    header(slot, lane)?.copy_from_slice(&[is_enabled.into(), 0]);
    Ok(())
}

/// Whether a kernel of the run that has finished saturated a value. It may read one word across the bus.
pub fn has_happened(slot: &mut Slot, lane: Lane) -> Result<bool> {
    Ok(header(slot, lane)?[1] != 0)
}

fn header(slot: &mut Slot, lane: Lane) -> Result<&mut [u32]> {
    Ok(bytemuck::cast_slice_mut(&mut slot.buffer(lane, Region::Upload)?.mapped()[..2 * size_of::<u32>()]))
}
