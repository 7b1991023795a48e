//! The word at the start of a I/O slot's upload region, which a kernel sets once it has saturated a value.
//!
//! It lies there because many threads may write it, and that region is on the device's side of the bus if any is.

use super::workspace::Workspace;
use crate::backend::IoSlot;
use crate::error::Result;
use crate::plan::Region;

pub fn clear(workspace: &mut Workspace, io_slot: IoSlot) -> Result<()> {
    *word(workspace, io_slot)? = 0;
    Ok(())
}

/// For a run that has finished.
pub fn has_happened(workspace: &mut Workspace, io_slot: IoSlot) -> Result<bool> {
    Ok(*word(workspace, io_slot)? != 0)
}

fn word(workspace: &mut Workspace, io_slot: IoSlot) -> Result<&mut u32> {
    Ok(bytemuck::from_bytes_mut(&mut workspace.buffer(io_slot, Region::Upload)?.mapped()[..size_of::<u32>()]))
}
