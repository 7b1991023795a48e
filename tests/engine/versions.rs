//! Hot swaps, versions that serve side by side, and replicas on several GPUs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use test_macros::test_on;
use vkserve::testing::backend::scripted::{MODEL_BYTES, Script};
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{DeviceChoice, ErrorKind, Health, Model, ModelSpec, Residency};

use crate::rig::*;

#[test_on(cpu, scripted, vulkan)]
fn two_hundred_swaps_under_traffic_fail_no_request_and_mix_no_versions(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "model", 1);
    let done = AtomicBool::new(false);
    let live = rig.live();
    let bytes = device(&engine).memory_bytes;
    std::thread::scope(|scope| {
        let _done = SetOnDrop(&done);
        for tag in 0..4 {
            let model = &model;
            let done = &done;
            let mut latest = 0;
            scope.spawn(move || {
                while !done.load(Ordering::SeqCst) {
                    let outputs = ask(model, tag).wait().unwrap();
                    assert!(outputs.version() >= std::mem::replace(&mut latest, outputs.version()));
                    assert_scaled(Ok(outputs), tag, latest as u16);
                }
            });
        }
        for factor in 2..=201 {
            engine.swap("model", scaler(factor)).wait().unwrap();
            assert_serves(&model, factor);
        }
    });
    engine.swap("model", scaler(1).version(7)).wait().unwrap();
    let stats = model.stats();
    assert_eq!((stats.version, stats.requests.failed, stats.requests.succeeded > 200), (7, 0, true));
    assert_eq!((rig.live(), device(&engine).memory_bytes), (live, bytes));
    rig.finish(engine);
}

#[test]
fn a_swap_that_fails_or_is_dropped_changes_nothing() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    assert_fails(engine.swap("other", scaler(3)).wait(), ErrorKind::ModelUnavailable, "no model \"other\"");
    assert_fails(engine.swap("model", ModelSpec::bytes(b"<html>")).wait(), ErrorKind::InvalidModel, "");
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::Internal));
    assert_fails(
        engine.swap("model", scaler(3).warm_up([("x", vec![1, 8])])).wait(),
        ErrorKind::Internal,
        "warming up",
    );

    let hold = rig.script().hold(FaultSite::Compile);
    let swapping = engine.swap("model", scaler(3));
    hold.reached();
    assert_serves(&model, 2);
    assert_fails(engine.swap("model", scaler(4)).wait(), ErrorKind::AlreadyLoaded, "being swapped");
    drop((swapping, hold));

    eventually("the new version has gone", || device(&engine).memory_bytes == MODEL_BYTES);
    assert_serves(&engine.model("model").unwrap(), 2);
    assert_eq!((model.stats().version, engine.stats().health), (1, Health::Ready));
    rig.finish(engine);
}

#[test]
fn the_old_version_finishes_what_it_has_while_the_new_one_serves() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    let (queued, swapping) = rig.behind(
        || ask(&model, 0),
        || {
            let calls = (ask(&model, 1), engine.swap("model", scaler(3)));
            eventually("the traffic has moved", || model.stats().version == 2);
            assert_serves(&model, 3);
            assert_eq!(device(&engine).memory_bytes, 2 * MODEL_BYTES);
            calls
        },
    );
    swapping.wait().unwrap();
    assert_eq!(device(&engine).memory_bytes, MODEL_BYTES);
    assert_scaled(queued.wait(), 1, 2);
}

#[test]
fn a_swap_ends_when_the_old_versions_last_request_expires_in_its_queue() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    let hold = rig.script().hold(FaultSite::Wait);
    let running = ask(&model, 0);
    hold.reached();
    let queued = ask(&model, 1);
    let swapping = engine.swap("model", scaler(3));
    eventually("the traffic has moved", || model.stats().version == 2);
    drop(running);
    assert_fails(queued.timeout(Duration::ZERO).wait(), ErrorKind::DeadlineExceeded, "");
    drop(hold);
    assert_serves(&swapping.wait().unwrap(), 3);
    rig.finish(engine);
}

#[test]
fn a_swap_needs_room_for_one_version_only_and_an_unload_ends_both() {
    let rig = Rig::scripted();
    let engine = rig.builder().memory_budget(MODEL_BYTES).start().unwrap();
    let model = engine.load("model", scaler(2).pinned(true)).wait().unwrap();
    engine.swap("model", scaler(3).pinned(true).lazy(true)).wait().unwrap();
    assert_eq!(model.stats().residency, Residency::Resident);
    assert_serves(&model, 3);

    let hold = rig.script().hold(FaultSite::Compile);
    let swapping = engine.swap("model", scaler(4));
    hold.reached();
    let unloading = engine.unload("model");
    drop(hold);
    unloading.wait().unwrap();
    assert_eq!(device(&engine).memory_bytes, 0);
    assert_fails(swapping.wait(), ErrorKind::ModelUnavailable, "was unloaded");
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_second_version_serves_beside_the_first_and_has_its_own_statistics(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    let first = model.at_version(1).unwrap();
    let second = engine.load_version("model", scaler(3)).wait().unwrap();
    assert_eq!((model.version(), second.version(), model.versions()), (1, 2, vec![1, 2]));
    assert_serves(&model, 2);
    assert_serves(&second, 3);
    engine.set_default_version("model", 2).unwrap();
    assert_eq!(ask(&model, 0).wait().unwrap().version(), 2);
    assert_serves(&engine.model("model").unwrap(), 3);
    assert_serves(&first, 2);

    let [whole, of_first, of_second] = [&model, &first, &second].map(Model::stats);
    assert_eq!([&whole, &of_first, &of_second].map(|stats| stats.requests.succeeded), [5, 2, 3]);
    assert_eq!((whole.version, whole.versions, of_first.version, of_first.versions), (2, vec![1, 2], 1, vec![1]));
    assert_eq!(whole.weight_bytes, of_first.weight_bytes + of_second.weight_bytes);

    assert_fails(engine.unload_version("model", 2).wait(), ErrorKind::InvalidInput, "make another the default");
    engine.unload_version("model", 1).wait().unwrap();
    assert_fails(ask(&first, 0).wait(), ErrorKind::ModelUnavailable, "has no version 1; it has [2]");
    assert_fails(model.at_version(1), ErrorKind::ModelUnavailable, "has no version 1");
    assert_fails(engine.set_default_version("model", 1), ErrorKind::ModelUnavailable, "has no version 1");
    assert_fails(engine.unload_version("model", 1).wait(), ErrorKind::ModelUnavailable, "has no version 1");
    assert_eq!((first.stats().health, model.stats().requests.succeeded), (Health::Stopped, 5));
    rig.finish(engine);
}

#[test]
fn versions_are_added_replaced_promoted_and_unloaded_under_traffic() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 1);
    let first = model.at_version(1).unwrap();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _done = SetOnDrop(&done);
        for handle in [&model, &model, &first] {
            scope.spawn(|| {
                while !done.load(Ordering::SeqCst) {
                    let outputs = ask(handle, 1).wait().unwrap();
                    let factor = outputs.version() as u16;
                    assert_scaled(Ok(outputs), 1, factor);
                }
            });
        }
        for factor in 2..40 {
            let number = u64::from(factor);
            engine.load_version("model", scaler(factor).version(number)).wait().unwrap();
            engine.set_default_version("model", number).unwrap();
            engine.load_version("model", scaler(1).version(1)).wait().unwrap();
            assert_serves(&model, factor);
            engine.set_default_version("model", None).unwrap();
            engine.unload_version("model", number).wait().unwrap();
        }
    });
    assert_fails(engine.unload_version("model", 1).wait(), ErrorKind::InvalidInput, "unload the model");
    assert_eq!((model.versions(), device(&engine).memory_bytes), (vec![1], MODEL_BYTES));
    rig.finish(engine);
}

#[test]
fn an_unloaded_version_answers_what_it_has_and_a_swap_replaces_only_the_default() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    let canary = engine.load_version("model", scaler(3)).wait().unwrap();
    engine.swap("model", scaler(4)).wait().unwrap();
    assert_eq!((model.version(), model.versions()), (3, vec![2, 3]));

    let (queued, unloading) = rig.behind(
        || ask(&canary, 0),
        || {
            let calls = (ask(&canary, 1), engine.unload_version("model", 2));
            assert_fails(ask(&canary, 2).wait(), ErrorKind::ModelUnavailable, "has no version 2");
            calls
        },
    );
    unloading.wait().unwrap();
    assert_scaled(queued.wait(), 1, 3);
    assert_eq!(device(&engine).memory_bytes, MODEL_BYTES);
    rig.finish(engine);
}

#[test]
fn versions_load_at_the_same_time_and_one_that_fails_or_is_dropped_changes_nothing() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "model", 2);
    assert_fails(engine.load_version("other", scaler(3)).wait(), ErrorKind::ModelUnavailable, "no model \"other\"");
    let broken = ModelSpec::bytes(b"<html>").version(1);
    assert_fails(engine.load_version("model", broken).wait(), ErrorKind::InvalidModel, "");

    let hold = rig.script().hold(FaultSite::Compile);
    let loading = engine.load_version("model", scaler(3));
    hold.reached();
    assert_fails(engine.load_version("model", scaler(3).version(2)).wait(), ErrorKind::AlreadyLoaded, "version 2");
    let third = engine.load_version("model", scaler(4));
    drop((loading, hold));
    assert_serves(&third.wait().unwrap(), 4);
    eventually("the dropped version has gone", || device(&engine).memory_bytes == 2 * MODEL_BYTES);
    assert_eq!(model.versions(), [1, 3]);
    assert_serves(&model, 2);

    engine.unload("model").wait().unwrap();
    assert_eq!(device(&engine).memory_bytes, 0);
    rig.finish(engine);
}

#[test]
fn a_version_beside_a_pinned_one_cannot_evict_it() {
    let rig = Rig::scripted();
    let engine = rig.builder().memory_budget(MODEL_BYTES).start().unwrap();
    let model = engine.load("model", scaler(2).pinned(true)).wait().unwrap();
    let canary = engine.load_version("model", scaler(3).cpu_fallback(false)).wait();
    assert_fails(canary, ErrorKind::OutOfMemory, "");
    assert_eq!((model.stats().residency, model.stats().evictions), (Residency::Resident, 0));
    rig.finish(engine);
}

#[test]
fn replicas_spread_over_the_gpus_and_a_request_goes_to_the_least_loaded() {
    let rig = Rig::with(Script::gpus(2), DeviceChoice::Gpu);
    let engine = rig.start();
    engine.load("neighbour", scaler(3).device(DeviceChoice::Vulkan(1))).wait().unwrap();
    let model = engine.load("double", scaler(2).replicas(3)).wait().unwrap();
    let stats = model.stats();
    assert_eq!((stats.replicas, stats.weight_bytes), (vec!["vulkan:0".into(), "vulkan:1".into()], 2 * MODEL_BYTES));
    assert_mentions(&stats.fallbacks, "it has 2 of 3 replicas");
    rig.behind(|| ask(&model, 0), || (0..5).for_each(|_| assert_serves(&model, 2)));
    engine.unload("double").wait().unwrap();
    assert_eq!(engine.stats().devices.iter().map(|device| device.memory_bytes).sum::<u64>(), MODEL_BYTES);

    rig.diagnostics.faults.inject(FaultSite::Load, 1, Fault::Fail(ErrorKind::InvalidModel));
    assert_fails(engine.load("double", scaler(2).replicas(2)).wait(), ErrorKind::InvalidModel, "injected");
    assert_eq!(engine.stats().devices.iter().map(|device| device.memory_bytes).sum::<u64>(), MODEL_BYTES);
    rig.finish(engine);
}

#[test_on(scripted, vulkan)]
fn a_model_serves_on_while_one_of_its_replicas_has_lost_its_device(rig: Rig) {
    let twice = match rig.device {
        DeviceChoice::Gpu => {
            Rig::with(Script::gpus(2), DeviceChoice::Gpu).with_diagnostics(rig.diagnostics.clone()).builder()
        }
        _ => rig.builder().device(rig.device.clone()),
    };
    let engine = twice.restarts(3, Duration::from_secs(3600)).start().unwrap();
    let model = engine.load("double", scaler(2).replicas(2)).wait().unwrap();
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::DeviceLost));
    assert_fails(ask(&model, 0).wait(), ErrorKind::DeviceLost, "");
    assert_serves(&model, 2);
    assert_eq!((model.stats().health, engine.stats().health), (Health::Ready, Health::Recovering));
    rig.finish(engine);
}

#[test]
fn a_replica_that_cannot_be_reloaded_moves_on_although_another_serves_meanwhile() {
    let rig = Rig::with(Script::gpus(2), DeviceChoice::Gpu);
    let engine = rig.start();
    let model = engine.load("double", scaler(2).replicas(2)).wait().unwrap();
    let reloads = [(); 3].map(|()| rig.script().hold(FaultSite::Compile));
    for _ in &reloads {
        rig.diagnostics.faults.inject(FaultSite::Compile, 0, Fault::Fail(ErrorKind::OutOfMemory));
    }
    rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
    assert_fails(ask(&model, 0).wait(), ErrorKind::Internal, "injected panic");
    for reload in reloads {
        reload.reached();
        assert_serves(&model, 2);
    }
    eventually("the replica is back", || model.stats().restarts == 1);
    assert_eq!(model.stats().replicas, ["vulkan:1", "vulkan:1"]);
    rig.finish(engine);
}
