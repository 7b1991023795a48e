//! YOLO11n from thread to thread, loaded with a timeout, a fallback and a remembered verdict.

use std::path::Path;
use std::time::Duration;

use vkserve::testing::backend::FaultSite;
use vkserve::{Engine, Model, ModelSpec, Tensor};

use crate::child::Backend;
use crate::common;
use crate::rig::{SHORT, assert_mentions};

pub const FIXTURE: &str = "ncnn-yolo11n";

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn read(path: &Path) -> Tensor {
    let file = npyz::NpyFile::new(std::fs::File::open(path).unwrap()).unwrap();
    let shape: Vec<_> = file.shape().iter().map(|&size| size as usize).collect();
    Tensor::new(shape, file.into_vec::<f32>().unwrap()).unwrap()
}

/// Compares with ncnn's answer.
fn assert_detects(model: &Model) {
    let case = common::fixture(FIXTURE).unwrap().join("1x96x64");
    let outputs = model.infer([("in0", read(&case.join("inputs/in0.npy")))]).wait().unwrap();
    let expected = read(&case.join("outputs/out0.npy"));
    let error = common::relative_error(outputs["out0"].as_slice().unwrap(), expected.as_slice().unwrap());
    assert!(error < 1e-4, "{error}");
}

/// Loads on one thread, uses on a second, reloads on a third, uses on this one and drops on a fourth. `check` sees the
/// model after each load.
fn pass_around(engine: Engine, timeout: Duration, check: impl Fn(&Engine, [&Model; 2])) {
    let file = common::fixture(FIXTURE).unwrap().join("model.param");
    let spec = ModelSpec::file(file).timeout(timeout).cpu_fallback(true).remember_hangs(true);
    let load = || engine.load("yolo", spec.clone()).wait().unwrap();
    let first = elsewhere(load);
    elsewhere(|| assert_detects(&first));
    let second = elsewhere(|| engine.unload("yolo").wait().map(|()| load()).unwrap());
    assert_detects(&second);
    check(&engine, [&first, &second]);
    elsewhere(move || drop((engine, first, second)));
}

pub fn on_a_working_device(backend: &Backend) {
    let rig = backend.rig();
    pass_around(rig.start(), Duration::from_secs(200), |engine, models| {
        assert_eq!(models.map(|model| model.stats().device), [0; 2].map(|_| engine.stats().devices[0].id.clone()));
    });
    assert_eq!(rig.diagnostics.leaks.live(), []);
}

/// The process ends with the first load still inside the driver.
pub fn on_a_driver_that_hangs(backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.builder().shutdown_timeout(SHORT).start().unwrap();
    std::mem::forget(rig.script().hold(FaultSite::Compile));
    pass_around(engine, Duration::from_secs(3), |engine, [first, second]| {
        assert_eq!([first.stats().device, second.stats().device], ["cpu"; 2]);
        assert_mentions(&first.stats().fallbacks, "did not finish within 3s");
        assert_mentions(&second.stats().fallbacks, "it hung before");
        assert_eq!(engine.stats().stuck_threads, 1);
    });
}
