//! Nothing grows with age: not the heap, the threads, the file descriptors or the device's memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use vkserve::testing::backend::{Fault, Site};
use vkserve::{ErrorKind, ModelSpec};

use crate::child::Backend;
use crate::common;
use crate::rig::*;

/// Bytes that Rust code holds. A driver's own allocations do not pass through here.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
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
static ALLOCATOR: Counting = Counting;

/// Threads and file descriptors.
fn system_objects() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| std::fs::read_dir(folder).unwrap().count())
}

/// `parking_lot` has one table for the process, which grows with the most threads that ever waited at once.
fn grow_the_table_of_waiting_threads() {
    let all = std::sync::Barrier::new(64);
    let wait = || {
        parking_lot::Condvar::new().wait_for(&mut parking_lot::Mutex::new(()).lock(), SHORT);
        all.wait();
    };
    std::thread::scope(|scope| (0..64).for_each(|_| drop(scope.spawn(wait))));
}

/// After a warm-up, runs `cycle` for `count` times more. A leak of the smallest allocation in each would show.
fn assert_levels_off(count: usize, cycle: impl Fn(usize), settled: impl Fn() -> bool) {
    grow_the_table_of_waiting_threads();
    (0..count / 2).for_each(&cycle);
    eventually("the warm-up has settled", &settled);
    let (objects, heap) = (system_objects(), HEAP.load(Ordering::SeqCst));
    (count..2 * count).for_each(&cycle);
    eventually("the cycles have settled", &settled);
    // The kernel lists a joined thread for a moment longer.
    eventually("threads and descriptors are back", || {
        system_objects().iter().zip(objects).all(|(&now, then)| now <= then)
    });
    let (grown, bound) = (|| HEAP.load(Ordering::SeqCst) as i64 - heap as i64, 8 * count as i64);
    // What a worker of rayon leaves is freed by a later one, now and then a cycle late. A leak would only grow on.
    for round in (2 * count..2 * count + 10).take_while(|_| grown() >= bound) {
        cycle(round);
        eventually("one more cycle has settled", &settled);
    }
    let growth = grown();
    println!("the heap grew by {growth} bytes over {count} cycles");
    assert!(growth < bound);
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
                rig.seams.inject(Site::Load, 0, Fault::Fail(ErrorKind::OutOfMemory));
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
    assert_levels_off(1000, cycle, settled);
    rig.finish(engine);
}

pub fn lifetimes(backend: &Backend) {
    let (rig, cache) = (backend.rig(), tempfile::tempdir().unwrap());
    let cycle = |_| {
        let engine = rig.builder().cache_dir(cache.path()).start().unwrap();
        convolve(&engine.load("convolver", convolver(16)).wait().unwrap(), 16, 48).unwrap();
        rig.finish(engine);
    };
    assert_levels_off(if backend.is_vulkan() && !common::full() { 10 } else { 100 }, cycle, || true);
}
