//! What a kernel may use: memory, and loops that can spread over the workers.

use std::sync::Arc;

use super::awake;
use super::memory::{Buffer, WorkingMemory};
use super::number::Scalar;
use super::shares::Shares;
use super::thread_pool::CpuPool;
use super::value::Value;
use crate::error::Result;
use crate::tensor::Layout;

/// Elements of a simple loop in one job: a few microseconds' worth, and at home in the first-level cache.
pub const GRAIN: usize = 8192;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cpu_pool: &'a CpuPool,
    pub memory: &'a Arc<WorkingMemory>,
    place: Place,
}

/// Where a kernel runs. On any thread but a worker, a call into rayon would start its global pool.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// On one thread, loops and all.
    Alone,
    /// On a worker, which shares its loops with the others.
    Worker,
    /// On the caller's thread, which hands each loop to the workers.
    Caller,
}

/// Evenly spaced elements of a buffer.
#[derive(Clone, Copy)]
pub struct Lane {
    pub start: usize,
    pub stride: usize,
}

impl Lane {
    #[inline(always)]
    pub fn at(self, index: usize) -> usize {
        self.start + index * self.stride
    }

    #[inline]
    pub fn copy<T: Copy>(self, source: &[T], out: &mut [T]) {
        let source = &source[self.start..];
        match self.stride {
            0 => out.fill(source[0]),
            1 => out.copy_from_slice(&source[..out.len()]),
            stride => out.iter_mut().enumerate().for_each(|(index, out)| *out = source[index * stride]),
        }
    }
}

/// Fills a run of output elements, given where the matching elements of each input lie.
type Run<'a, T, const N: usize> = &'a (dyn Fn(&mut [T], [Lane; N]) + Sync);
/// Fills consecutive units of an output, given the index of the first.
type Fill<'a, T> = &'a (dyn Fn(usize, &mut [T]) -> Result<()> + Sync);

impl<'a> Context<'a> {
    pub fn new(cpu_pool: &'a CpuPool, memory: &'a Arc<WorkingMemory>) -> Self {
        Self { cpu_pool, memory, place: Place::Alone }
    }

    pub fn is_on_worker(self) -> bool {
        self.place == Place::Worker
    }

    pub fn is_alone(self) -> bool {
        self.place == Place::Alone
    }

    /// Runs `work` on a worker.
    pub fn hop<R: Send>(self, work: impl FnOnce(Self) -> Result<R> + Send) -> Result<R> {
        if self.is_on_worker() {
            work(self)
        } else {
            self.cpu_pool.install(|| work(Self { place: Place::Worker, ..self }))
        }
    }

    /// For a job whose loops should stay on its own thread.
    pub fn alone(self) -> Self {
        Self { place: Place::Alone, ..self }
    }

    /// For a kernel that should allocate on this thread, and still have the workers for its loops.
    pub fn with_workers(self) -> Self {
        Self { place: Place::Caller, ..self }
    }

    pub fn threads(self) -> usize {
        if self.is_alone() { 1 } else { self.cpu_pool.threads() }
    }

    pub fn allocate<T: Scalar>(self, shape: &[usize]) -> Result<Buffer<T>> {
        self.memory.allocate(shape)
    }

    /// Shares `jobs` among the threads. Each runs `worker` once, which takes jobs until none is left.
    pub fn share<J: Send>(
        self,
        mut jobs: impl Iterator<Item = J>,
        worker: impl Fn(&mut dyn Iterator<Item = J>) -> Result<()> + Sync,
    ) -> Result<()> {
        if self.threads() == 1 {
            return worker(&mut jobs);
        }
        let jobs = Vec::from_iter(jobs);
        let threads = jobs.len().min(self.threads());
        if threads <= 1 {
            return worker(&mut jobs.into_iter());
        }
        let shares = Shares::new(jobs, threads);
        let work = || worker(&mut shares.take(rayon::current_thread_index().unwrap_or(0)));
        self.hop(|_| awake::side_by_side(threads, &work))
    }

    /// A new value in `layout`, which has no gaps. `fill` gets units of `unit` elements in memory order, of which only
    /// the last may be short. An element costs about `cost` steps.
    pub fn build<T: Scalar>(self, layout: Layout, unit: usize, cost: usize, fill: Fill<T>) -> Result<Value> {
        let mut out = self.allocate::<T>(&layout.shape)?;
        if !out.is_empty() {
            let units = (GRAIN / unit.saturating_mul(cost.max(1))).max(1);
            self.share(out.chunks_mut(units * unit).enumerate(), |jobs| {
                for (index, chunk) in jobs {
                    fill(index * units, chunk)?;
                }
                Ok(())
            })?;
        }
        Ok(Value::new(out, layout))
    }

    /// An elementwise function of `inputs`, which have one shape. The result is laid out like the fullest of them.
    pub fn map<T: Scalar, const N: usize>(self, inputs: [&Layout; N], run: Run<T, N>) -> Result<Value> {
        let fullest = inputs.into_iter().rev().max_by_key(|layout| layout.distinct_len());
        self.map_in(&fullest.map(Layout::order).unwrap_or_default(), inputs, run)
    }

    /// The same, with the result's axes nested in `order`.
    pub fn map_in<T: Scalar, const N: usize>(
        self,
        order: &[usize],
        inputs: [&Layout; N],
        run: Run<T, N>,
    ) -> Result<Value> {
        let permuted = inputs.map(|layout| layout.permute(order));
        let merged = Layout::coalesce(&permuted.each_ref());
        self.build(Layout::dense_in(&inputs[0].shape, order), 1, 1, &|first, mut out: &mut [T]| {
            let mut cursor = Cursor::<N>::new(&merged, first);
            while !out.is_empty() {
                let head;
                (head, out) = out.split_at_mut(cursor.left_in_row().min(out.len()));
                run(head, cursor.lanes);
                cursor.next_row();
            }
            Ok(())
        })
    }
}

/// Walks `N` layouts of one shape in step, a run of the last axis at a time.
struct Cursor<const N: usize> {
    /// Innermost first.
    axes: Vec<CursorAxis<N>>,
    lanes: [Lane; N],
}

struct CursorAxis<const N: usize> {
    index: usize,
    size: usize,
    strides: [usize; N],
}

impl<const N: usize> Cursor<N> {
    fn new(layouts: &[Layout], mut element: usize) -> Self {
        let first = |layout: &Layout| Lane { start: layout.offset, stride: *layout.strides.last().unwrap_or(&1) };
        let mut lanes: [Lane; N] = std::array::from_fn(|input| first(&layouts[input]));
        let axes = layouts[0].shape.iter().enumerate().rev().map(|(axis, &size)| {
            let index = element % size;
            let strides = std::array::from_fn(|input| layouts[input].strides[axis]);
            element /= size;
            lanes.iter_mut().zip(strides).for_each(|(lane, stride)| lane.start += index * stride);
            CursorAxis { index, size, strides }
        });
        Self { axes: axes.collect(), lanes }
    }

    fn left_in_row(&self) -> usize {
        self.axes.first().map_or(1, |axis| axis.size - axis.index)
    }

    fn next_row(&mut self) {
        for (depth, axis) in self.axes.iter_mut().enumerate() {
            if depth > 0 && axis.index + 1 < axis.size {
                axis.index += 1;
                self.lanes.iter_mut().zip(axis.strides).for_each(|(lane, stride)| lane.start += stride);
                return;
            }
            self.lanes.iter_mut().zip(axis.strides).for_each(|(lane, stride)| lane.start -= axis.index * stride);
            axis.index = 0;
        }
    }
}
