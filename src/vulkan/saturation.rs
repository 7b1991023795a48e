//! The saturation flag: a word at the start of an I/O slot's upload region, which a kernel sets if it clamps a value to
//! the range of f16.
//!
//! Many threads may write the flag, so it lies in the mapped region that is most likely to be in device memory.

use super::workspace::Workspace;
use crate::backend::IoSlot;
use crate::error::Result;
use crate::plan::Region;

pub fn clear(workspace: &mut Workspace, io_slot: IoSlot) -> Result<()> {
    *word(workspace, io_slot)? = 0;
    Ok(())
}

/// Returns whether a kernel set the flag. The run must have finished.
pub fn has_happened(workspace: &mut Workspace, io_slot: IoSlot) -> Result<bool> {
    Ok(*word(workspace, io_slot)? != 0)
}

fn word(workspace: &mut Workspace, io_slot: IoSlot) -> Result<&mut u32> {
    Ok(bytemuck::from_bytes_mut(&mut workspace.buffer(io_slot, Region::Upload)?.mapped()[..size_of::<u32>()]))
}
