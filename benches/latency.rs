//! Times each case of each fixture from host memory to host memory, through the public API, and prints a line of JSON
//! for it. `benches/compare` runs this beside other engines.

mod setup;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::json;
use setup::common::fixtures::{Case, Fixture};
use setup::{FixtureArgs, common};
use vkserve::{DeviceChoice, Engine, Model, ModelSpec, Result, Tensor};

/// A GPU's clocks take this long to rise.
const WARM_UP: Duration = Duration::from_secs(2);
const TIMED: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    setup: FixtureArgs,
    #[arg(long, default_value = "gpu")]
    device: DeviceChoice,
    /// The largest number of threads on the CPU.
    #[arg(long)]
    threads: Option<usize>,
    /// The folder of the pipeline cache.
    #[arg(long)]
    cache: Option<PathBuf>,
    /// Pause this long between requests. The run then takes three times as long, so that the GPU's clocks can fall.
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    period: Duration,
    /// Ask the engine to keep the clocks up.
    #[arg(long)]
    keep_clocks_up: bool,
    /// Host all the fixtures at once, spread this many callers over them, and print one line for all.
    #[arg(long)]
    callers: Option<usize>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if arguments.setup.fixtures.is_empty() {
        eprintln!("Name some fixtures, or run benches/compare.");
        return Ok(());
    }
    let engine = arguments.start()?;
    match arguments.callers {
        Some(callers) => arguments.time_together(&engine, callers),
        None => arguments.setup.fixtures.iter().try_for_each(|folder| arguments.time_alone(&engine, folder)),
    }
}

impl Arguments {
    fn start(&self) -> Result<Engine> {
        let mut builder = Engine::builder().device(self.device.clone());
        if let Some(tier) = self.setup.tier() {
            builder = builder.tier(tier);
        }
        if let Some(threads) = self.threads {
            builder = builder.cpu_threads(threads);
        }
        if let Some(folder) = &self.cache {
            builder = builder.cache_dir(folder);
        }
        if self.keep_clocks_up {
            builder = builder.keep_clocks_up(TIMED);
        }
        builder.start()
    }

    fn load(&self, engine: &Engine, name: &str, folder: &Path) -> Result<Model> {
        let spec = ModelSpec::file(Fixture::at(folder).model()).precision(self.setup.precision());
        engine.load(name, spec.cpu_fallback(false)).wait()
    }

    fn time_alone(&self, engine: &Engine, folder: &Path) -> Result<()> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let (model, load_ms) = timed(|| self.load(engine, &name, folder))?;
        for case in self.setup.cases(&Fixture::at(folder)) {
            let first = first_answer(&model, &case)?;
            let times = self.measure(&model, &case)?;
            let stats = model.stats();
            let line = json!({
                "model": name,
                "case": case.name,
                "p50_ms": times[times.len() / 2],
                "p99_ms": times[times.len() * 99 / 100],
                "first_ms": first.milliseconds,
                "load_ms": load_ms,
                "error": first.error,
                "device_bytes": stats.weight_bytes + stats.working_bytes,
                "dispatches": stats.dispatches,
                "fallbacks": stats.fallbacks,
            });
            println!("{line}");
        }
        engine.unload(&name).wait()
    }

    fn time_together(&self, engine: &Engine, callers: usize) -> Result<()> {
        let mut hosted = Vec::new();
        let mut error = 0.0_f64;
        for (index, folder) in self.setup.fixtures.iter().enumerate() {
            let model = self.load(engine, &format!("model{index}"), folder)?;
            for case in self.setup.cases(&Fixture::at(folder)) {
                error = max_or_nan(error, first_answer(&model, &case)?.error);
                hosted.push((model.clone(), case));
            }
        }
        let times = std::thread::scope(|scope| {
            let assignments = hosted.iter().cycle().take(callers);
            let threads: Vec<_> = assignments.map(|(model, case)| scope.spawn(|| self.measure(model, case))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a caller")).collect::<Result<Vec<_>>>()
        })?;
        let per_second = times.iter().map(Vec::len).sum::<usize>() as f64 / TIMED.as_secs_f64();
        let fallbacks: Vec<_> = hosted.iter().flat_map(|(model, _)| model.stats().fallbacks).collect();
        println!("{}", json!({ "per_second": per_second, "error": error, "fallbacks": fallbacks }));
        Ok(())
    }

    /// Returns the sorted latencies of one caller's requests after a warm-up. Each has its inputs in fresh memory.
    fn measure(&self, model: &Model, case: &Case) -> Result<Vec<f64>> {
        let time_scale = if self.period.is_zero() { 1 } else { 3 };
        let warm_up_end = Instant::now() + time_scale * WARM_UP;
        let mut times = Vec::new();
        while times.is_empty() || Instant::now() < warm_up_end + time_scale * TIMED {
            std::thread::sleep(self.period);
            let fresh_copy = |(name, tensor): (&String, &Tensor)| {
                Ok((name.clone(), Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes())?))
            };
            let inputs = case.inputs.iter().map(fresh_copy).collect::<Result<Vec<_>>>()?;
            let is_timed = Instant::now() >= warm_up_end;
            let (_outputs, time) = timed(|| model.infer(inputs.iter().cloned()).wait())?;
            if is_timed {
                times.push(time);
            }
        }
        times.sort_unstable_by(f64::total_cmp);
        Ok(times)
    }
}

/// Returns the result of `work`, and the milliseconds that it took.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    let result = work()?;
    Ok((result, start.elapsed().as_secs_f64() * 1e3))
}

struct FirstAnswer {
    milliseconds: f64,
    /// The largest relative error of any output.
    error: f64,
}

fn first_answer(model: &Model, case: &Case) -> Result<FirstAnswer> {
    let (outputs, milliseconds) = timed(|| model.infer(case.inputs.clone()).wait())?;
    let mut error = 0.0;
    for (name, expected) in &case.outputs {
        error = max_or_nan(error, common::relative_error(outputs[name.as_str()].as_slice()?, expected.as_slice()?));
    }
    Ok(FirstAnswer { milliseconds, error })
}

/// Unlike `f64::max`, this keeps a NaN.
fn max_or_nan(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}
