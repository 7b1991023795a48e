//! Copies tensors into and out of mapped memory. Such memory is slow if it is cold or lies across PCIe, so a large copy
//! is split among the CPU pool's workers, whose waits then overlap.

use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_vec};
use half::f16;
use parking_lot::Mutex;

use crate::backend::BatchedInput;
use crate::cpu::CpuPool;
use crate::error::{Result, error};
use crate::plan::{Storage, View};
use crate::tensor::{DType, Tensor, widen};
use crate::weights::write_tensor;

/// A smaller write would be finished before the workers had woken.
const MIN_PARALLEL_WRITE_BYTES: usize = 2 << 20;
/// Reads are slower, since the device has just written the memory, and their workers are woken ahead of time.
const MIN_PARALLEL_READ_BYTES: usize = 512 << 10;
/// The bytes that one worker writes at a time, and the fewest that one reads.
const WRITE_PART_BYTES: usize = 256 << 10;
const READ_PART_BYTES: usize = 64 << 10;
/// An overlapped write gets a thread for each so many bytes, which takes it about half a millisecond.
const OVERLAPPED_BYTES_PER_WRITER: usize = 1 << 20;
const MIN_OVERLAPPED_WRITERS: usize = 4;

/// Whether the device waits for the inputs that are being written.
#[derive(Clone, Copy)]
pub enum WriteTiming {
    Awaited,
    /// The device has the batch before to work on. The write then leaves cores to the threads that bring requests,
    /// because it would have to wait for any writer that one of them preempted.
    Overlapped,
}

impl WriteTiming {
    fn max_writers(self, bytes: usize) -> usize {
        match self {
            Self::Awaited => usize::MAX,
            Self::Overlapped => (bytes / OVERLAPPED_BYTES_PER_WRITER).max(MIN_OVERLAPPED_WRITERS),
        }
    }
}

/// Fills one part of a destination, given the part's offset.
type WritePart<'a> = dyn Fn(usize, &mut [u8]) -> Result<()> + Sync + 'a;

/// Calls `write` for each part of `bytes`. If there are enough bytes, up to `max_writers` threads do so.
pub fn fill_in_parallel(bytes: &mut [u8], cpu_pool: &CpuPool, max_writers: usize, write: &WritePart) -> Result<()> {
    if bytes.len() < MIN_PARALLEL_WRITE_BYTES {
        return write(0, bytes);
    }
    let writers = max_writers.min(bytes.len() / WRITE_PART_BYTES);
    let parts = Mutex::new(bytes.chunks_mut(WRITE_PART_BYTES).enumerate());
    let next_part = || parts.lock().next();
    cpu_pool.for_each(vec![(); writers], |()| {
        std::iter::from_fn(next_part).try_for_each(|(index, part)| write(index * WRITE_PART_BYTES, part))
    })
}

/// Writes the requests of a batch one after the other. Returns whether a value saturated when narrowed to f16.
pub fn write_batch(
    batch: &BatchedInput,
    storage: Storage,
    bytes: &mut [u8],
    cpu_pool: &CpuPool,
    timing: WriteTiming,
) -> Result<bool> {
    let saturated = AtomicBool::new(false);
    let pieces = batch.pieces().iter().map(|piece| piece.reshape([piece.len()])).collect::<Result<Vec<_>>>()?;
    let max_writers = timing.max_writers(bytes.len());
    fill_in_parallel(bytes, cpu_pool, max_writers, &|offset, mut part| {
        let mut skipped = offset / storage.size();
        for piece in &pieces {
            let first = skipped.min(piece.len());
            let count = (piece.len() - first).min(part.len() / storage.size());
            if let Some(place) = part.split_off_mut(..count * storage.size()).filter(|_| count > 0)
                && write_tensor(&piece.rows(first..first + count)?, storage, place)?
            {
                saturated.store(true, Ordering::Relaxed);
            }
            skipped -= first;
        }
        Ok(())
    })?;
    Ok(saturated.into_inner())
}

/// Wakes the workers that [`read_tensor`] will need for `view`.
pub fn prewake_for_read(view: &View, cpu_pool: &CpuPool) {
    let bytes = view.layout.len() * view.storage.size();
    if bytes >= MIN_PARALLEL_READ_BYTES {
        cpu_pool.prewake(bytes / READ_PART_BYTES);
    }
}

/// Reads the `bytes` of a dense view that a kernel wrote.
pub fn read_tensor(dtype: DType, view: &View, bytes: &[u8], cpu_pool: &CpuPool) -> Result<Tensor> {
    fn same<T: Copy>(from: &[T], to: &mut [T]) {
        to.copy_from_slice(from);
    }
    let shape = view.shape();
    let integers = || bytemuck::cast_slice::<u8, i32>(bytes).iter();
    match dtype {
        DType::F32 if view.storage == Storage::F16 => Tensor::new(shape, convert(bytes, cpu_pool, widen)?),
        DType::F32 => Tensor::new(shape, convert(bytes, cpu_pool, same::<f32>)?),
        DType::F16 => Tensor::new(shape, convert(bytes, cpu_pool, same::<f16>)?),
        // Types of one size share a copy of `convert`, which is slow to compile.
        DType::I32 => Tensor::new(shape, cast_vec::<f32, i32>(convert(bytes, cpu_pool, same)?)),
        DType::I64 => Tensor::new(shape, convert(bytes, cpu_pool, same::<i64>)?),
        DType::F64 => Tensor::new(shape, cast_vec::<i64, f64>(convert(bytes, cpu_pool, same)?)),
        DType::I8 => Tensor::new(shape, integers().map(|&value| value as i8).collect()),
        DType::U8 => Tensor::new(shape, integers().map(|&value| value as u8).collect()),
        DType::Bool => Tensor::new(shape, integers().map(|&value| value != 0).collect()),
    }
}

/// Converts a block at a time, so that the new memory is written only once, by the thread that first touches it.
fn convert<T: Pod + Sync, U: Pod + Send>(bytes: &[u8], cpu_pool: &CpuPool, step: fn(&[T], &mut [U])) -> Result<Vec<U>> {
    const BLOCK: usize = 512;
    let (blocks, rest) = bytemuck::cast_slice::<u8, T>(bytes).as_chunks::<BLOCK>();
    let no_room = |_| error!(OutOfMemory, "the host has no room for an output of {} bytes", bytes.len());
    let converted = |values: &[T]| {
        let mut block = [U::zeroed(); BLOCK];
        step(values, &mut block[..values.len()]);
        block
    };
    let mut all = Vec::new();
    all.try_reserve_exact(blocks.len() + usize::from(!rest.is_empty())).map_err(no_room)?;
    if bytes.len() < MIN_PARALLEL_READ_BYTES {
        all.extend(blocks.iter().map(|block| converted(block)));
    } else {
        let grain = READ_PART_BYTES / size_of::<[T; BLOCK]>();
        cpu_pool.collect_into(&mut all, blocks.len(), grain, &|at| converted(&blocks[at]))?;
    }
    let mut all = all.into_flattened();
    all.extend_from_slice(&converted(rest)[..rest.len()]);
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Layout;

    #[test]
    fn an_overlapped_write_takes_few_of_the_threads() {
        let mut bytes = vec![0; 5 << 20];
        let max_writers = WriteTiming::Overlapped.max_writers(bytes.len());
        let threads = Mutex::new(std::collections::HashSet::new());
        let write = |_, part: &mut [u8]| {
            threads.lock().insert(std::thread::current().id());
            std::thread::sleep(std::time::Duration::from_millis(1));
            part.fill(1);
            Ok(())
        };
        fill_in_parallel(&mut bytes, &CpuPool::new(Some(16)), max_writers, &write).unwrap();
        assert!(threads.lock().len() <= 5 && !bytes.contains(&0));
    }

    #[test]
    fn pieces_come_back_in_order_whether_or_not_the_copy_is_parallel() {
        let cpu_pool = CpuPool::new(Some(3));
        for row in [0, 7, 200_003] {
            let values = |rows: std::ops::Range<usize>| {
                let values = (rows.start * row..rows.end * row).map(|at| (at % 2039) as f32);
                Tensor::new([rows.len(), row], values.collect()).unwrap()
            };
            let mut batch = BatchedInput::from(values(0..1));
            [1..1, 1..5, 5..7].into_iter().for_each(|rows| batch.push(values(rows)).unwrap());
            for storage in [Storage::F16, Storage::F32] {
                let mut words = vec![0_u32; 7 * row];
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..7 * row * storage.size()];
                write_batch(&batch, storage, bytes, &cpu_pool, WriteTiming::Awaited).unwrap();
                let view = View { buffer: 0, storage, layout: Layout::dense(&[7, row]) };
                assert!(read_tensor(DType::F32, &view, bytes, &cpu_pool).unwrap() == values(0..7));
            }
        }
    }
}
