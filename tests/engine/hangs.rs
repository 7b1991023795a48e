//! Drivers that never return. A scripted one is held until the test has seen its answers, so an answer that waited
//! for the driver would hang the test.

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use test_macros::test_needing;
use vkserve::testing::backend::scripted::{MODEL_BYTES, Script, ScriptedCall};
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{DeviceChoice, ErrorKind, Health};

use crate::rig::*;

#[test]
fn a_hang_in_listing_or_opening_ends_the_start_on_time() {
    let holds = [Script::hold_listing, |script: &Script| script.hold(FaultSite::OpenDevice)];
    for (hold, words) in holds.into_iter().zip(["did not list their devices within", "did not open within"]) {
        let rig = Rig::with(Script::gpus(1), DeviceChoice::Auto);
        let held = hold(rig.script());
        let engine = rig.builder().start_timeout(AMPLE).start().unwrap();
        assert_mentions(&engine.stats().passed_over, words);
        assert_eq!(engine.stats().stuck_threads, 1);
        assert_serves(&load(&engine, "double", 2), 2);
        drop(held);
        rig.finish(engine);

        let rig = Rig::scripted();
        let held = hold(rig.script());
        assert_fails(rig.builder().start_timeout(SHORT).start(), ErrorKind::DeviceUnavailable, "within 50ms");
        drop(held);
        eventually("the engine has freed itself", || rig.diagnostics.leaks.live().is_empty());
    }
}

#[test]
fn a_load_that_hangs_times_out_or_falls_back_to_the_cpu() {
    for site in [FaultSite::Allocate, FaultSite::Compile] {
        let rig = Rig::scripted();
        let engine = rig.start();
        let neighbour = load(&engine, "neighbour", 3);
        let holds = [rig.script().hold(site), rig.script().hold(site)];
        let refused = engine.load("refused", scaler(2).timeout(AMPLE));
        let moved = engine.load("moved", scaler(2).timeout(AMPLE).cpu_fallback(true));
        assert_fails(refused.wait(), ErrorKind::DeadlineExceeded, "vulkan:0: the load did not finish within 2s");

        let model = moved.wait().unwrap();
        assert_serves(&model, 2);
        assert_eq!(model.stats().fallbacks, ["placed on cpu because vulkan:0: the load did not finish within 2s"]);
        assert_eq!((model.stats().device.as_str(), engine.stats().stuck_threads), ("cpu", 2));
        assert_serves(&neighbour, 3);
        engine.unload("moved").wait().unwrap();
        drop(holds);
        rig.finish(engine);
    }
}

#[test]
fn a_restart_that_hangs_falls_back_to_the_cpu() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = engine.load("double", scaler(2).timeout(AMPLE).cpu_fallback(true)).wait().unwrap();
    let hold = rig.script().hold(FaultSite::Compile);
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "injected panic");

    assert_serves(&model, 2);
    assert_eq!(model.stats().fallbacks, ["placed on cpu because vulkan:0: the load did not finish within 2s"]);
    assert_eq!((engine.stats().stuck_threads, device(&engine).rebuilds), (1, 0));
    drop(hold);
    rig.finish(engine);
}

/// Stands in for a driver's thread-local destructor: the thread that calls this waker cannot end until it is released.
struct BlockThreadExit(Mutex<Option<WaitOnDrop>>);

struct WaitOnDrop {
    reached: mpsc::Sender<()>,
    release: mpsc::Receiver<()>,
}

impl Wake for BlockThreadExit {
    fn wake(self: Arc<Self>) {
        thread_local!(static AT_EXIT: Cell<Option<WaitOnDrop>> = const { Cell::new(None) });
        AT_EXIT.set(self.0.lock().unwrap().take());
    }
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        let _ = self.reached.send(());
        let _ = self.release.recv();
    }
}

#[test]
fn a_thread_that_hangs_as_it_ends_holds_up_no_other_load_or_restart_on_its_device() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let leaving = load(&engine, "leaving", 2);
    let (reached, has_reached) = mpsc::channel();
    let (releaser, release) = mpsc::channel();
    let waker = Waker::from(Arc::new(BlockThreadExit(Mutex::new(Some(WaitOnDrop { reached, release })))));
    let hold = rig.script().hold(FaultSite::Wait);
    let mut running = pin!(ask(&leaving, 0));
    assert!(running.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    hold.reached();
    let unloading = engine.unload("leaving");
    drop(hold);
    has_reached.recv().unwrap();

    let model = load(&engine, "triple", 3);
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "injected panic");
    assert_serves(&model, 3);
    drop(releaser);
    unloading.wait().unwrap();
    rig.finish(engine);
}

#[test]
fn a_load_that_finishes_after_its_timeout_frees_itself_on_its_own_thread() {
    let rig = Rig::scripted();
    let engine = rig.start();
    rig.script().journal();
    let hold = rig.script().hold(FaultSite::Wait);
    let spec = scaler(2).warm_up([("x", vec![1, 8])]).timeout(AMPLE);
    assert_fails(engine.load("slow", spec).wait(), ErrorKind::DeadlineExceeded, "");
    assert_eq!(device(&engine).memory_bytes, MODEL_BYTES);

    drop(hold);
    eventually("the thread is back", || engine.stats().stuck_threads == 0);
    let [(ScriptedCall::Load, loader), _, (ScriptedCall::Unload, freer)] = &rig.script().journal()[..] else {
        panic!("other calls")
    };
    assert_eq!(loader.id(), freer.id());
    assert_eq!((device(&engine).memory_bytes, engine.models().len()), (0, 0));
}

#[test]
fn a_run_that_hangs_is_answered_and_the_device_is_rebuilt_around_it() {
    for site in [FaultSite::Allocate, FaultSite::Submit, FaultSite::Wait] {
        let rig = Rig::scripted();
        let engine = rig.builder().stall_timeout(AMPLE).start().unwrap();
        let model = load(&engine, "double", 2);
        let sibling = load(&engine, "triple", 3);
        // So that the stall begins while the check for an earlier run is pending.
        assert_serves(&model, 2);
        let hold = rig.script().hold(site);
        let stuck = ask(&model, 0);
        hold.reached();
        let next = ask(&model, 1);
        assert_fails(stuck.wait(), ErrorKind::DeviceLost, "vulkan:0 did not answer within 2s");
        assert_scaled(next.wait(), 1, 2);
        assert_serves(&sibling, 3);
        assert_eq!((engine.stats().stuck_threads, device(&engine).rebuilds), (1, 1));
        drop(hold);
        rig.finish(engine);
    }
}

#[test]
fn a_model_that_is_idle_between_runs_is_not_taken_for_stalled() {
    let engine = Rig::scripted().builder().stall_timeout(AMPLE).start().unwrap();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);
    std::thread::sleep(AMPLE + SHORT * 4);
    assert_eq!((engine.stats().health, device(&engine).rebuilds), (Health::Ready, 0));
}

#[test]
fn an_unload_that_hangs_says_that_the_memory_is_not_free() {
    let rig = Rig::scripted();
    let engine = rig.builder().stall_timeout(AMPLE).start().unwrap();
    load(&engine, "double", 2);
    let hold = rig.script().hold(FaultSite::Allocate);
    assert_fails(engine.unload("double").wait(), ErrorKind::DeadlineExceeded, "the memory of \"double\" is not free");
    assert_eq!(engine.stats().stuck_threads, 1);
    assert_serves(&load(&engine, "double", 3), 3);
    drop(hold);
    rig.finish(engine);
}

#[test]
fn a_rebuild_waits_for_neither_a_hung_destroy_nor_a_hung_open() {
    let rig = Rig::scripted();
    let engine = rig.builder().start_timeout(AMPLE).stall_timeout(AMPLE).start().unwrap();
    let model = load(&engine, "double", 2);
    let holds = [FaultSite::DestroyDevice, FaultSite::OpenDevice].map(|site| rig.script().hold(site));
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::DeviceLost));
    assert_fails(ask(&model, 0).wait(), ErrorKind::DeviceLost, "");
    assert_serves(&model, 2);
    eventually("both supervisors count as stuck", || engine.stats().stuck_threads == 2);
    drop(holds);
    rig.finish(engine);
}

/// A real driver cannot be held, so it sleeps for well over the deadline. The stuck thread shows that no answer waited.
#[test_needing(vulkan)]
fn hangs_inside_a_real_back_end_are_survived_too() {
    let rig = Rig::vulkan();
    let hang = Fault::Hang(AMPLE * 6);
    let engine = rig.builder().stall_timeout(AMPLE * 4).start().unwrap();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);

    rig.diagnostics.faults.inject(FaultSite::Submit, 0, hang);
    assert_fails(ask(&model, 0).wait(), ErrorKind::DeviceLost, "did not answer within");
    assert_eq!(engine.stats().stuck_threads, 1);
    assert_serves(&model, 2);

    eventually("the thread is back", || engine.stats().stuck_threads == 0);
    rig.diagnostics.faults.inject(FaultSite::Allocate, 0, Fault::Hang(AMPLE * 3));
    let moved = engine.load("moved", scaler(3).timeout(AMPLE).cpu_fallback(true)).wait().unwrap();
    assert_eq!((moved.stats().device.as_str(), engine.stats().stuck_threads), ("cpu", 1));
    assert_serves(&moved, 3);
    rig.finish(engine);
}
