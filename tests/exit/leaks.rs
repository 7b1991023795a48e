//! Looks for leaks over many loads and many engines: of heap memory, threads, file descriptors and device memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{Engine, ErrorKind, ModelSpec};

use crate::child::Backend;
use crate::rig::*;

/// Bytes that Rust code holds. A driver's own allocations do not pass through here.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The numbers of threads and of file descriptors.
fn system_objects() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| std::fs::read_dir(folder).unwrap().count())
}

/// `parking_lot` has a table that grows with the most threads that ever waited at once. Each version that is linked
/// has its own, and tokio's need not be ours, so the threads wait in both.
fn grow_parking_lot_tables() {
    let all = std::sync::Barrier::new(64);
    let wait = || {
        parking_lot::Condvar::new().wait_for(&mut parking_lot::Mutex::new(()).lock(), SHORT);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async { tokio::time::sleep(SHORT).await });
        all.wait();
    };
    std::thread::scope(|scope| (0..64).for_each(|_| drop(scope.spawn(wait))));
}

/// The table of models has up to eight shards for each core, and each allocates when a name first falls into it.
fn allocate_every_model_table_shard(engine: &Engine) {
    for name in 0..64 * std::thread::available_parallelism().unwrap().get() {
        engine.load(format!("shard {name}"), ModelSpec::bytes(b"<html>")).wait().unwrap_err();
    }
}

/// Frees the garbage that rayon's workers left to crossbeam's epoch collector, which would free it at no fixed time.
/// Each call leaves the same small remainder.
fn collect_epoch_garbage() {
    for _ in 0..1000 {
        let guard = crossbeam_epoch::pin();
        guard.defer(|| ());
        guard.flush();
    }
}

/// After a warm-up, runs `cycle` another `count` times. A leak of even the smallest allocation in each cycle fails.
fn assert_levels_off(count: usize, cycle: impl Fn(usize), settled: impl Fn() -> bool) {
    // The record of a model is freed a moment after its unload is answered. So a reading waits, and the lowest of
    // five counts. A leak would be in them all.
    let heap_after = |round| {
        cycle(round);
        eventually("a cycle has settled", &settled);
        std::thread::sleep(SHORT);
        collect_epoch_garbage();
        HEAP.load(Ordering::SeqCst) as i64
    };
    let lowest = |first: usize| (first..first + 5).map(heap_after).min().unwrap();
    grow_parking_lot_tables();
    (0..count / 2).for_each(&cycle);
    let heap = lowest(count / 2);
    let objects = system_objects();
    (count..2 * count).for_each(&cycle);
    eventually("the cycles have settled", &settled);
    // The kernel lists a joined thread for a moment longer.
    eventually("threads and descriptors are back", || {
        system_objects().iter().zip(objects).all(|(&now, then)| now <= then)
    });
    let growth = lowest(2 * count) - heap;
    println!("the heap grew by {growth} bytes over {count} cycles");
    assert!(growth < 8 * count as i64);
}

pub fn load_cycles(backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.start();
    let idle = (rig.live(), device(&engine).memory_bytes);
    let settled = || (rig.live(), device(&engine).memory_bytes) == idle;
    let cycle = |round: usize| {
        let name = if round.is_multiple_of(2) { "the same".into() } else { format!("fresh {round}") };
        match round % 5 {
            0 => assert_fails(engine.load(&name, ModelSpec::bytes(b"<html>")).wait(), ErrorKind::InvalidModel, "HTML"),
            1 => {
                rig.diagnostics.faults.inject(FaultSite::Load, 0, Fault::Fail(ErrorKind::OutOfMemory));
                assert_fails(engine.load(&name, scaler(2)).wait(), ErrorKind::OutOfMemory, "injected");
            }
            2 => drop(engine.load(&name, scaler(2))),
            _ => {}
        }
        let model = load(&engine, &name, 2);
        assert_scaled(ask(&model, 1).timeout(AMPLE * 600).wait(), 1, 2);
        engine.unload(&name).wait().unwrap();
        eventually("the cancelled load has gone too", settled);
    };
    allocate_every_model_table_shard(&engine);
    assert_levels_off(1000, cycle, settled);
    rig.finish(engine);
}

pub fn lifetimes(count: usize, backend: &Backend) {
    let rig = backend.rig();
    let cache = tempfile::tempdir().unwrap();
    let cycle = |round| {
        let engine = rig.builder().cache_dir(cache.path()).start().unwrap();
        // One engine has more threads than any in the warm-up, as may happen by chance on a busy machine.
        for model in 0..if round == count { 8 } else { 1 } {
            convolve(&engine.load(format!("convolver {model}"), convolver(16)).wait().unwrap(), 16, 48).unwrap();
        }
        rig.finish(engine);
    };
    assert_levels_off(count, cycle, || true);
}
