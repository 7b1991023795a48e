//! Panics, lost devices and failed allocations.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use test_macros::test_on;
use vkserve::testing::backend::scripted::Script;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{DeviceChoice, Engine, ErrorKind, Health, Model, ModelSpec};

use crate::rig::*;

const LOST: Fault = Fault::Fail(ErrorKind::DeviceLost);

fn lose_device(rig: &Rig, model: &Model, site: FaultSite) {
    rig.diagnostics.faults.inject(site, 0, LOST);
    assert_fails(ask(model, 0).wait(), ErrorKind::DeviceLost, "");
}

#[test_on(scripted, vulkan)]
fn a_lost_device_is_rebuilt_and_its_models_return_behind_the_same_handles(rig: Rig) {
    let engine = rig.start();
    let double = load(&engine, "double", 2);
    let triple = load(&engine, "triple", 3);
    for (rebuilds, site) in [(1, FaultSite::Submit), (2, FaultSite::Wait)] {
        assert_serves(&double, 2);
        lose_device(&rig, &double, site);
        assert_serves(&double, 2);
        assert_serves(&triple, 3);
        let stats = engine.stats();
        assert_eq!((stats.health, stats.devices[0].rebuilds), (Health::Ready, rebuilds));
        assert!(stats.models.iter().all(|model| model.restarts == rebuilds && model.device == stats.devices[0].id));
    }
    rig.finish(engine);
}

#[test]
fn nothing_reads_as_ready_from_the_first_error_until_the_device_is_back() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let double = load(&engine, "double", 2);
    let triple = load(&engine, "triple", 3);
    let reopening = rig.script().hold(FaultSite::OpenDevice);
    lose_device(&rig, &double, FaultSite::Wait);
    let healths =
        |engine: &Engine| [engine.stats().health, device(engine).health, double.stats().health, triple.stats().health];
    assert_eq!(healths(&engine), [Health::Recovering; 4]);

    reopening.reached();
    assert_eq!(device(&engine).last_failure.unwrap(), "injected fault at Wait");
    let waiting = ask(&triple, 1);
    let loading = engine.load("late", scaler(4));
    assert_fails(ask(&triple, 2).timeout(SHORT).wait(), ErrorKind::DeadlineExceeded, "");
    assert_fails(engine.load("hasty", scaler(5).timeout(SHORT)).wait(), ErrorKind::DeadlineExceeded, "");
    assert_serves(&engine.load("elsewhere", scaler(6).device(DeviceChoice::Cpu)).wait().unwrap(), 6);

    drop(reopening);
    assert_scaled(waiting.wait(), 1, 3);
    assert_serves(&loading.wait().unwrap(), 4);
    eventually("all is ready", || healths(&engine) == [Health::Ready; 4]);
    rig.finish(engine);
}

/// Blocks the thread that wakes it, until the other end of `release` is dropped.
struct BlockingWaker {
    reached: flume::Sender<()>,
    release: flume::Receiver<()>,
}

impl Wake for BlockingWaker {
    fn wake(self: Arc<Self>) {
        self.reached.send(()).unwrap();
        let _ = self.release.recv();
    }
}

#[test]
fn a_request_that_follows_a_loss_waits_for_the_rebuild_however_late_the_supervisor_is() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let double = load(&engine, "double", 2);
    let triple = load(&engine, "triple", 3);
    // The engine supervisor answers loads, so it is the thread that blocks in this waker.
    let (reached, has_reached) = flume::bounded(1);
    let (releaser, release) = flume::bounded(1);
    let waker = Waker::from(Arc::new(BlockingWaker { reached, release }));
    let compiling = rig.script().hold(FaultSite::Compile);
    let mut loading = engine.load("late", scaler(4));
    assert!(Pin::new(&mut loading).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(compiling);
    has_reached.recv().unwrap();

    lose_device(&rig, &double, FaultSite::Wait);
    let waiting = ask(&triple, 1);
    assert_fails(ask(&triple, 2).timeout(SHORT).wait(), ErrorKind::DeadlineExceeded, "");
    drop(releaser);
    assert_scaled(waiting.wait(), 1, 3);
    assert_serves(&loading.wait().unwrap(), 4);
    rig.finish(engine);
}

#[test]
fn a_device_is_not_reopened_before_its_back_off_is_over() {
    let rig = Rig::scripted();
    let engine = rig.builder().restarts(3, Duration::from_secs(3600)).start().unwrap();
    let model = load(&engine, "double", 2);
    lose_device(&rig, &model, FaultSite::Submit);
    assert_fails(ask(&model, 1).timeout(SHORT * 4).wait(), ErrorKind::DeadlineExceeded, "");
    let waiting = ask(&model, 2);
    rig.finish(engine);
    assert_fails(waiting.wait(), ErrorKind::Stopped, "");
}

#[test_on(scripted, vulkan)]
fn a_device_that_keeps_failing_is_given_up_and_models_move_where_they_may(rig: Rig) {
    let engine = rig.start();
    let bound = load(&engine, "bound", 2);
    let free = engine.load("free", scaler(3).cpu_fallback(true)).wait().unwrap();
    (0..3).for_each(|_| {
        rig.diagnostics.faults.inject(FaultSite::OpenDevice, 0, Fault::Fail(ErrorKind::DeviceUnavailable))
    });
    lose_device(&rig, &bound, FaultSite::Submit);

    assert_fails(ask(&bound, 1).wait(), ErrorKind::ModelUnavailable, "it kept failing: injected fault at OpenDevice");
    assert_serves(&free, 3);
    assert_eq!(rig.diagnostics.faults.disarm(), 0);
    assert_eq!(free.stats().device, "cpu");
    assert_mentions(&free.stats().fallbacks, "it kept failing");
    assert_eq!([engine.stats().health, device(&engine).health, bound.stats().health], [Health::Failed; 3]);

    engine.unload("bound").wait().unwrap();
    assert_eq!(engine.stats().health, Health::Ready);
    rig.finish(engine);
}

#[test]
fn a_model_moves_to_another_gpu_when_its_own_is_lost_once_too_often() {
    let rig = Rig::with(Script::gpus(2), DeviceChoice::Auto);
    let engine = rig.start();
    let moving = load(&engine, "moving", 2);
    let bystander = load(&engine, "bystander", 3);
    for _ in 0..4 {
        assert_serves(&moving, 2);
        assert_eq!(moving.stats().device, "vulkan:0");
        lose_device(&rig, &moving, FaultSite::Wait);
        assert_eq!(bystander.stats().health, Health::Ready);
    }
    assert_serves(&moving, 2);
    assert_eq!((moving.stats().device.as_str(), bystander.stats().restarts), ("vulkan:1", 0));
    rig.finish(engine);
}

#[test_on(scripted, vulkan)]
fn a_device_lost_in_a_load_fails_that_load_and_is_rebuilt_for_the_others(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    rig.diagnostics.faults.inject(FaultSite::Allocate, 0, LOST);
    assert_fails(engine.load("triple", scaler(3)).wait(), ErrorKind::DeviceLost, "injected");
    assert_serves(&model, 2);
    assert_eq!(device(&engine).rebuilds, 1);
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_model_that_panics_restarts_alone(rig: Rig) {
    assert_restarts_alone_after_a_panic(&rig, FaultSite::Run);
}

#[test_on(scripted, vulkan)]
fn a_model_that_panics_while_waiting_for_the_gpu_restarts_alone(rig: Rig) {
    assert_restarts_alone_after_a_panic(&rig, FaultSite::Wait);
}

fn assert_restarts_alone_after_a_panic(rig: &Rig, site: FaultSite) {
    let engine = rig.start();
    // In a batch, neither request would be to blame.
    let model = engine.load("double", scaler(2).max_batch(1)).wait().unwrap();
    let sibling = load(&engine, "triple", 3);
    // More than the limit: a model that serves in between is not one that keeps on.
    for _ in 0..5 {
        assert_serves(&model, 2);
        rig.diagnostics.faults.inject(site, 0, Fault::Panic);
        let poisoned = ask(&model, 0);
        let next = ask(&model, 1);
        assert_fails(poisoned.wait(), ErrorKind::Internal, "injected panic");
        assert_eq!(sibling.stats().health, Health::Ready);
        assert_scaled(next.wait(), 1, 2);
    }
    assert_serves(&sibling, 3);
    assert_eq!((model.stats().restarts, sibling.stats().restarts, device(&engine).rebuilds), (5, 0, 0));
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_model_that_keeps_panicking_is_marked_failed(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let sibling = load(&engine, "triple", 3);
    for _ in 0..4 {
        rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
        assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "injected panic");
    }
    assert_fails(ask(&model, 0).wait(), ErrorKind::ModelUnavailable, "\"double\" has failed: a panic was caught");
    assert_eq!((model.stats().health, model.stats().restarts), (Health::Failed, 3));
    assert_serves(&sibling, 3);
    engine.unload("double").wait().unwrap();
    assert_serves(&load(&engine, "double", 2), 2);
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_panic_in_a_load_is_an_error_of_that_load(rig: Rig) {
    assert_a_panic_fails_only_its_load(&rig, FaultSite::Load);
}

#[test_on(scripted, vulkan)]
fn a_panic_in_an_allocation_is_an_error_of_that_load(rig: Rig) {
    assert_a_panic_fails_only_its_load(&rig, FaultSite::Allocate);
}

fn assert_a_panic_fails_only_its_load(rig: &Rig, site: FaultSite) {
    let engine = rig.start();
    let idle = rig.live();
    rig.diagnostics.faults.inject(site, 0, Fault::Panic);
    assert_fails(engine.load("double", scaler(2)).wait(), ErrorKind::Internal, "injected panic");
    assert_eq!(rig.live(), idle);
    assert_serves(&load(&engine, "double", 2), 2);
    rig.finish(engine);
}

#[test]
fn a_model_that_no_longer_loads_on_its_gpu_moves_to_the_cpu() {
    let rig = Rig::with(Script::gpus(1), DeviceChoice::Auto);
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    rig.script().set_max_models(0);
    lose_device(&rig, &model, FaultSite::Wait);
    assert_serves(&model, 2);
    assert_mentions(&model.stats().fallbacks, "placed on cpu because vulkan:0: the scripted device is full");
    rig.finish(engine);
}

#[test]
fn a_restart_does_not_need_the_models_file() {
    let rig = Rig::cpu();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wine.onnx");
    std::fs::write(&path, include_bytes!("../../src/cli/demo/models/wine.onnx")).unwrap();
    let model = rig.start().load("wine", ModelSpec::file(path)).wait().unwrap();
    drop(folder);

    let input = &model.inputs()[0];
    let shape: Vec<_> = input.shape().unwrap().iter().map(|axis| axis.size().unwrap_or(1)).collect();
    let ones = vkserve::Tensor::new(shape.clone(), vec![1.0_f32; shape.iter().product()]).unwrap();
    let answer = || model.infer([(input.name(), ones.clone())]).wait().map(Vec::from_iter);
    let before = answer().unwrap();
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    assert_fails(answer(), ErrorKind::Internal, "injected panic");
    assert_eq!(answer().unwrap(), before);
}

#[test_on(cpu, scripted, vulkan)]
fn whichever_allocation_fails_the_error_is_typed_and_the_next_request_is_right(rig: Rig) {
    let engine = rig.start();
    let idle = (rig.live(), device(&engine).memory_bytes);
    let mut failures = 0;
    for skip in 0.. {
        rig.diagnostics.faults.inject(FaultSite::Allocate, skip, Fault::Fail(ErrorKind::OutOfMemory));
        let loaded = engine.load("convolver", convolver(4)).wait();
        let ran = loaded.clone().and_then(|model| convolve(&model, 4, 8).and_then(|()| convolve(&model, 4, 40)));
        let struck = rig.diagnostics.faults.disarm() == 0;
        if ran.is_err() {
            assert_fails(ran, ErrorKind::OutOfMemory, "injected");
            failures += 1;
        }
        if let Ok(model) = loaded {
            convolve(&model, 4, 40).unwrap();
            engine.unload("convolver").wait().unwrap();
        }
        assert_eq!((rig.live(), device(&engine).memory_bytes), idle, "after allocation {skip}");
        if !struck {
            break;
        }
    }
    assert!(failures >= 2, "{failures} allocations failed on {}", rig.device);
    rig.finish(engine);
}
