//! Measuring the kernels' tiles while a GPU is idle.

use test_macros::test_needing;
use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::{ErrorKind, Health, Model};

use crate::rig::*;

const CHANNELS: usize = 16;

fn rig() -> Rig {
    let overrides = TestOverrides { tunes_software: true, ..TestOverrides::default() };
    Rig::vulkan().with_diagnostics(Diagnostics::new(overrides, false))
}

fn run(model: &Model) {
    convolve(model, CHANNELS, 20).unwrap();
}

#[test_needing(vulkan)]
fn an_idle_device_tunes_the_plans_that_have_run_unless_that_is_turned_off() {
    for tunes in [true, false] {
        let rig = rig();
        let cache = tempfile::tempdir().unwrap();
        let engine = rig.builder().cache_dir(cache.path()).tune_kernels(tunes).start().unwrap();
        let model = engine.load("conv", convolver(CHANNELS)).wait().unwrap();
        run(&model);
        eventually("no plan is left to tune", || model.stats().untuned_plans == 0);
        let mut files = cache.path().read_dir().unwrap();
        assert_eq!(files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("tiles-")), tunes);
        run(&model);
        rig.finish(engine);
    }
}

#[test_needing(vulkan)]
fn a_device_that_is_lost_during_tuning_is_rebuilt() {
    let rig = rig();
    let engine = rig.builder().no_cache().start().unwrap();
    let model = engine.load("conv", convolver(CHANNELS)).wait().unwrap();
    // The request makes one submission, and tuning makes the next.
    rig.diagnostics.faults.inject(FaultSite::Submit, 1, Fault::Fail(ErrorKind::DeviceLost));
    run(&model);
    eventually("the device is rebuilt", || device(&engine).rebuilds == 1);
    wait_for_health(&model, Health::Ready);
    run(&model);
    assert_eq!(model.stats().requests.failed, 0);
    rig.finish(engine);
}
