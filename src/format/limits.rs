//! Size limits for models of every format, which keep a small hostile file from exhausting memory or time. Each limit
//! lies well above real use, and is checked before the allocation that it guards.

use std::cell::Cell;

use crate::error::{Result, ensure};
use crate::tensor::{DType, Dims};

/// The size of a file that is read whole. Separate files of weights do not count.
pub const MAX_FILE_BYTES: u64 = 2 << 30;
/// The nodes in a file, both before and after its functions are inlined and its loops unrolled.
pub const MAX_NODES: usize = 250_000;
/// The operands of all nodes, after inlining and unrolling.
const MAX_OPERANDS: usize = 16 * MAX_NODES;
/// The inputs, constants and results that a file lowers to, in all its branches. One node becomes a few, seldom dozens.
pub const MAX_VALUES: usize = 8 * MAX_NODES;
/// Memory for a parsed file's nodes, names and attributes.
pub const MAX_STRUCTURE_BYTES: usize = 256 << 20;
/// The nesting depth of subgraphs and function calls.
pub const MAX_NESTING: usize = 24;
/// Axes of a tensor.
pub const MAX_RANK: usize = 16;
/// The size of a weight, or of any other tensor whose size the file fixes.
pub const MAX_TENSOR_BYTES: u64 = 16 << 30;
/// The size of a tensor that is computed from much smaller constants alone.
pub const MAX_GENERATED_BYTES: u64 = 1 << 30;

/// Counts the nodes and operands that have been lowered. Function calls and loops can multiply those of a small file.
#[derive(Default)]
pub(super) struct WorkCounter {
    nodes: Cell<usize>,
    operands: Cell<usize>,
}

impl WorkCounter {
    pub fn add_nodes(&self, count: usize) -> Result<()> {
        self.nodes.set(self.nodes.get().saturating_add(count));
        check_nodes(self.nodes.get())
    }

    pub fn add_operands(&self, count: usize) -> Result<()> {
        let total = self.operands.get().saturating_add(count);
        self.operands.set(total);
        ensure!(total <= MAX_OPERANDS, Unsupported, "the model has more operands than the limit of {MAX_OPERANDS}");
        Ok(())
    }
}

pub(super) fn check_file_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_FILE_BYTES, Unsupported, "the file has {bytes} bytes; the limit is {MAX_FILE_BYTES}");
    Ok(())
}

pub(super) fn check_structure(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_STRUCTURE_BYTES,
        Unsupported,
        "the model's nodes, names and attributes take more than the limit of {MAX_STRUCTURE_BYTES} bytes"
    );
    Ok(())
}

pub(super) fn check_nodes(count: usize) -> Result<()> {
    ensure!(count <= MAX_NODES, Unsupported, "the model has more nodes than the limit of {MAX_NODES}");
    Ok(())
}

pub(super) fn check_values(count: usize) -> Result<()> {
    ensure!(count <= MAX_VALUES, Unsupported, "the model lowers to more values than the limit of {MAX_VALUES}");
    Ok(())
}

pub(super) fn check_nesting(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_NESTING, Unsupported, "subgraphs or functions nest deeper than the limit of {MAX_NESTING}");
    Ok(())
}

pub(super) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, Unsupported, "a tensor has rank {rank}; the limit is {MAX_RANK}");
    Ok(())
}

/// Returns the tensor's size in bytes. For the limit an empty axis counts as 1, so the other axes are still bounded.
pub(super) fn check_tensor(dtype: DType, shape: &[usize]) -> Result<u64> {
    check_rank(shape.len())?;
    let extent = shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size.max(1) as u64));
    let shape_text = Dims(shape);
    ensure!(
        extent <= MAX_TENSOR_BYTES,
        Unsupported,
        "a tensor of {dtype}{shape_text} is larger than the limit of {MAX_TENSOR_BYTES} bytes"
    );
    Ok(if shape.contains(&0) { 0 } else { extent })
}
