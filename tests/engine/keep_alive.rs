//! The empty work that keeps a GPU's clocks up.

use std::time::Duration;

use test_macros::test_needing;
use vkserve::testing::backend::scripted::MODEL_BYTES;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{ErrorKind, Health, Residency};

use crate::rig::*;

/// Says whether the device is given work within fifty keep-alive periods.
fn submits(rig: &Rig) -> bool {
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Hang(Duration::ZERO));
    std::thread::sleep(Duration::from_millis(100));
    rig.diagnostics.faults.disarm() == 0
}

#[test_needing(vulkan)]
fn keep_alive_work_begins_with_a_request_and_ends_with_the_engine() {
    let rig = Rig::vulkan();
    let engine = rig.builder().keep_clocks_up(Duration::MAX).start().unwrap();
    let model = load(&engine, "double", 2);
    assert!(!submits(&rig));
    for _ in 0..3 {
        assert_serves(&model, 2);
        eventually("keep-alive work comes", || submits(&rig));
    }
    rig.finish(engine);
}

#[test_needing(vulkan)]
fn keep_alive_work_stops_after_the_quiet_period() {
    let rig = Rig::vulkan();
    let engine = rig.builder().keep_clocks_up(SHORT).start().unwrap();
    let model = load(&engine, "double", 2);
    eventually("keep-alive work follows a request", || {
        assert_serves(&model, 2);
        submits(&rig)
    });
    eventually("the pulses stop", || !submits(&rig));
}

#[test_needing(vulkan)]
fn a_device_that_is_lost_during_keep_alive_work_is_rebuilt_before_any_request_meets_it() {
    let rig = Rig::vulkan();
    let engine = rig.builder().keep_clocks_up(Duration::MAX).start().unwrap();
    let model = load(&engine, "double", 2);
    for (rebuilds, site) in [(1, FaultSite::Submit), (2, FaultSite::Wait)] {
        assert_serves(&model, 2);
        rig.diagnostics.faults.inject(site, 0, Fault::Fail(ErrorKind::DeviceLost));
        eventually("the device is rebuilt", || device(&engine).rebuilds == rebuilds);
        wait_for_health(&model, Health::Ready);
    }
    assert_serves(&model, 2);
    assert_eq!(model.stats().requests.failed, 0);
    rig.finish(engine);
}

#[test]
fn a_model_that_spins_for_its_next_request_still_makes_room_and_unloads() {
    let rig = Rig::scripted();
    let engine = rig.builder().keep_clocks_up(Duration::MAX).memory_budget(MODEL_BYTES).start().unwrap();
    let double = load(&engine, "double", 2);
    assert_serves(&double, 2);
    let triple = load(&engine, "triple", 3);
    assert_eq!(double.stats().residency, Residency::Parked);
    assert_serves(&double, 2);
    engine.unload("double").wait().unwrap();
    assert_serves(&triple, 3);
    rig.finish(engine);
}
