//! The hang cache: remembering between processes that a GPU hangs with its driver.

use std::path::Path;
use std::sync::Arc;

use vkserve::testing::backend::scripted::Script;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::{AdapterKind, DeviceChoice, Engine, ErrorKind, ModelSpec};

use crate::rig::*;

fn machine(driver: &str) -> Arc<Script> {
    let mut adapter = Script::adapter(0, AdapterKind::Discrete);
    adapter.driver = driver.into();
    Script::new(Ok(vec![adapter]))
}

fn start(driver: &str, cache: &Path) -> (Rig, Engine) {
    let rig = Rig::with(machine(driver), DeviceChoice::Auto);
    let engine = rig.builder().cache_dir(cache).start().unwrap();
    (rig, engine)
}

fn remembering_hangs() -> ModelSpec {
    scaler(2).remember_hangs(true)
}

fn place(engine: &Engine, spec: ModelSpec) -> String {
    let device = engine.load("probe", spec).wait().unwrap().stats().device;
    engine.unload("probe").wait().unwrap();
    device
}

/// An engine in which a load of `spec` has hung.
fn after_a_hang(cache: &Path, spec: ModelSpec) -> Engine {
    let (rig, engine) = start("1.0", cache);
    let _hold = rig.script().hold(FaultSite::Compile);
    assert_eq!(place(&engine, spec.timeout(AMPLE)), "cpu");
    engine
}

#[test]
fn a_recorded_hang_spares_the_next_start_until_the_driver_changes_or_it_is_cleared() {
    let cache = tempfile::tempdir().unwrap();
    assert_eq!(place(&after_a_hang(cache.path(), remembering_hangs()), remembering_hangs()), "cpu");

    let (_, engine) = start("1.0", cache.path());
    let stats = engine.load("wary", remembering_hangs()).wait().unwrap().stats();
    assert_eq!(stats.device, "cpu");
    assert_mentions(&stats.fallbacks, "vulkan:0: it hung before with this driver");
    assert_fails(
        engine.load("bound", remembering_hangs().cpu_fallback(false)).wait(),
        ErrorKind::DeviceUnavailable,
        "hung before",
    );
    assert_eq!(place(&engine, scaler(2)), "vulkan:0");
    assert_eq!(place(&start("1.1", cache.path()).1, remembering_hangs()), "vulkan:0");

    engine.forget_hangs().unwrap();
    engine.forget_hangs().unwrap();
    assert_eq!(place(&engine, remembering_hangs()), "vulkan:0");
    assert_eq!(place(&start("1.0", cache.path()).1, remembering_hangs()), "vulkan:0");
}

#[test]
fn nothing_is_remembered_unless_it_was_asked_for() {
    let cache = tempfile::tempdir().unwrap();
    assert_eq!(place(&after_a_hang(cache.path(), scaler(2)), remembering_hangs()), "vulkan:0");
    assert_eq!(std::fs::read_dir(cache.path()).unwrap().count(), 0);
}

#[test]
fn a_load_that_fails_promptly_is_no_hang() {
    let cache = tempfile::tempdir().unwrap();
    let (rig, engine) = start("1.0", cache.path());
    rig.diagnostics.faults.inject(FaultSite::Compile, 0, Fault::Fail(ErrorKind::Internal));
    assert_eq!([place(&engine, remembering_hangs()), place(&engine, remembering_hangs())], ["cpu", "vulkan:0"]);
}

#[test]
fn a_record_that_is_damaged_or_of_another_version_is_ignored() {
    let cache = tempfile::tempdir().unwrap();
    after_a_hang(cache.path(), remembering_hangs());
    let file = std::fs::read_dir(cache.path().join("hangs")).unwrap().next().unwrap().unwrap().path();
    let text = std::fs::read_to_string(&file).unwrap();
    for (contents, expected) in
        [(&text[..20], "vulkan:0"), (&text.replace("verdict 1", "verdict 2"), "vulkan:0"), (&text, "cpu")]
    {
        std::fs::write(&file, contents).unwrap();
        assert_eq!(place(&start("1.0", cache.path()).1, remembering_hangs()), expected);
    }
}

#[test]
fn a_record_that_cannot_be_written_still_holds_for_its_engine() {
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(place(&after_a_hang(not_a_folder.path(), remembering_hangs()), remembering_hangs()), "cpu");
}

#[test]
fn a_gpu_that_hung_while_opening_is_not_opened_again() {
    let cache = tempfile::tempdir().unwrap();
    let rig = Rig::with(machine("1.0"), DeviceChoice::Auto);
    let builder = || rig.builder().cache_dir(cache.path()).remember_hangs(true).start_timeout(AMPLE);
    let _hold = rig.script().hold(FaultSite::OpenDevice);
    assert_mentions(&builder().start().unwrap().stats().passed_over, "did not open within");
    assert_mentions(&builder().start().unwrap().stats().passed_over, "hung before");
    assert_fails(builder().device(DeviceChoice::Gpu).start(), ErrorKind::DeviceUnavailable, "hung before");
    assert_eq!(device(&builder().remember_hangs(false).start().unwrap()).id, "vulkan:0");
}
