//! Hands a model from thread to thread, with a load timeout, a CPU fallback and the hang cache turned on.

use std::time::Duration;

use vkserve::testing::backend::FaultSite;
use vkserve::{Engine, Model, ModelSpec, Tensor};

use crate::child::Backend;
use crate::common;
use crate::rig::{SHORT, assert_mentions};

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// The upscaler leaves a grey image grey.
fn assert_upscales(model: &Model) {
    let image = Tensor::new([1, 3, 24, 20], vec![0.5_f32; 3 * 24 * 20]).unwrap();
    let outputs = model.infer([("Input1", image)]).wait().unwrap();
    let error = common::relative_error(outputs["output"].as_slice().unwrap(), &[0.5; 3 * 20 * 12]);
    assert!(error < 1e-4, "{error}");
}

/// Loads on one thread, uses on a second, reloads on a third, uses on this one and drops on a fourth. `check` sees the
/// model after each load.
fn pass_around(engine: Engine, timeout: Duration, check: impl Fn(&Engine, [&Model; 2])) {
    let folder = tempfile::tempdir().unwrap();
    let file = common::ncnn_models::write_upscaler(folder.path(), 8);
    let spec = ModelSpec::file(file).timeout(timeout).cpu_fallback(true).remember_hangs(true);
    let load = || engine.load("upscaler", spec.clone()).wait().unwrap();
    let first = on_another_thread(load);
    on_another_thread(|| assert_upscales(&first));
    let second = on_another_thread(|| engine.unload("upscaler").wait().map(|()| load()).unwrap());
    assert_upscales(&second);
    check(&engine, [&first, &second]);
    on_another_thread(move || drop((engine, first, second)));
}

pub fn on_a_working_device(backend: &Backend) {
    let rig = backend.rig();
    pass_around(rig.start(), Duration::from_secs(200), |engine, models| {
        for model in models {
            assert_eq!(model.stats().device, engine.stats().devices[0].id);
        }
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
