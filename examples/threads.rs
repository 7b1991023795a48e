//! Hosts several models in one engine, and calls them from many threads: `cargo run --example threads`.

use std::thread;

use vkserve::{Engine, Model, ModelSpec, Result, Tensor};

/// The demo's classifiers, each with the shape of one sample.
const MODELS: [(&str, &[usize]); 3] = [("digits", &[1, 1, 8, 8]), ("wine", &[1, 13]), ("biopsy", &[1, 30])];
const THREADS_PER_MODEL: usize = 4;
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/cli/demo/models");

fn main() -> Result<()> {
    // The engine uses every GPU, or else the CPU.
    let engine = Engine::builder().start()?;

    // A call starts at once, so the three load side by side.
    let loads = MODELS.map(|(name, _)| engine.load(name, ModelSpec::file(format!("{FOLDER}/{name}.onnx"))));
    let models = loads.into_iter().map(|load| load.wait()).collect::<Result<Vec<_>>>()?;

    // Handles need no lock: borrow them, or clone them into any thread.
    thread::scope(|scope| {
        let mut callers = Vec::new();
        for (model, (_, shape)) in models.iter().zip(MODELS) {
            for _ in 0..THREADS_PER_MODEL {
                callers.push(scope.spawn(move || call(model, shape)));
            }
        }
        callers.into_iter().try_for_each(|caller| caller.join().expect("a caller panicked"))
    })?;

    for stats in engine.stats().models {
        let answers = stats.requests.succeeded;
        let time = stats.run_time.mean();
        println!("{} on {}: {answers} answers, {time:.1?} each", stats.name, stats.device_name);
    }
    Ok(())
}

fn call(model: &Model, shape: &[usize]) -> Result<()> {
    for step in 0..100_u8 {
        let sample = Tensor::new(shape, vec![f32::from(step) / 100.0; shape.iter().product()])?;
        let outputs = model.infer([("x", sample)]).wait()?;
        let probabilities: &[f32] = outputs["probabilities"].as_slice()?;
        assert!((probabilities.iter().sum::<f32>() - 1.0).abs() < 1e-3);
    }
    Ok(())
}
