//! Times each case of each fixture from host memory to host memory, through the public API, and prints a line of JSON
//! for it. `benches/compare` runs this beside other engines.

mod setup;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::json;
use setup::common::fixtures::{Case, Fixture};
use setup::{Setup, common};
use vkserve::{DeviceChoice, Engine, Model, ModelSpec, Result, Tensor};

/// A GPU's clocks take this long to rise.
const WARM_UP: Duration = Duration::from_secs(2);
const TIMED: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    setup: Setup,
    #[arg(long, default_value = "gpu")]
    device: DeviceChoice,
    /// The most threads on the CPU.
    #[arg(long)]
    threads: Option<usize>,
    /// The folder of the pipeline cache.
    #[arg(long)]
    cache: Option<PathBuf>,
    /// Rest this long after each request. It takes three times as long, so that the clocks can fall.
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    period: Duration,
    /// Ask the engine to keep the clocks up.
    #[arg(long)]
    keep_clocks_up: bool,
    /// Host all the fixtures at once, share out this many callers among them, and print one line for all.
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
        builder = self.setup.tier().into_iter().fold(builder, |builder, tier| builder.tier(tier));
        builder = self.threads.into_iter().fold(builder, |builder, threads| builder.cpu_threads(threads));
        builder = self.cache.iter().fold(builder, |builder, folder| builder.cache_dir(folder));
        if self.keep_clocks_up { builder.keep_clocks_up(TIMED) } else { builder }.start()
    }

    fn load(&self, engine: &Engine, name: &str, folder: &Path) -> Result<Model> {
        let spec = ModelSpec::file(Fixture::at(folder).model()).precision(self.setup.precision());
        engine.load(name, spec.cpu_fallback(false)).wait()
    }

    fn time_alone(&self, engine: &Engine, folder: &Path) -> Result<()> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let (model, load_ms) = timed(|| self.load(engine, &name, folder))?;
        for case in self.setup.cases(&Fixture::at(folder)) {
            let (first_ms, error) = first_answer(&model, &case)?;
            let times = self.measure(&model, &case)?;
            let stats = model.stats();
            let line = json!({
                "model": name,
                "case": case.name,
                "p50_ms": times[times.len() / 2],
                "p99_ms": times[times.len() * 99 / 100],
                "first_ms": first_ms,
                "load_ms": load_ms,
                "error": error,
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
                error = worse(error, first_answer(&model, &case)?.1);
                hosted.push((model.clone(), case));
            }
        }
        let times = std::thread::scope(|scope| {
            let each = hosted.iter().cycle().take(callers);
            let threads: Vec<_> = each.map(|(model, case)| scope.spawn(|| self.measure(model, case))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a caller")).collect::<Result<Vec<_>>>()
        })?;
        let per_second = times.iter().map(Vec::len).sum::<usize>() as f64 / TIMED.as_secs_f64();
        let fallbacks: Vec<_> = hosted.iter().flat_map(|(model, _)| model.stats().fallbacks).collect();
        println!("{}", json!({ "per_second": per_second, "error": error, "fallbacks": fallbacks }));
        Ok(())
    }

    /// The times of one caller's requests after a warm-up, sorted. Each has inputs in memory of its own.
    fn measure(&self, model: &Model, case: &Case) -> Result<Vec<f64>> {
        let stretch = if self.period.is_zero() { 1 } else { 3 };
        let from = Instant::now() + stretch * WARM_UP;
        let mut times = Vec::new();
        while times.is_empty() || Instant::now() < from + stretch * TIMED {
            std::thread::sleep(self.period);
            let fresh = |(name, it): (&String, &Tensor)| {
                Ok((name.clone(), Tensor::from_bytes(it.dtype(), it.shape(), it.as_bytes())?))
            };
            let inputs = case.inputs.iter().map(fresh).collect::<Result<Vec<_>>>()?;
            let counts = Instant::now() >= from;
            let (_outputs, time) = timed(|| model.infer(inputs.iter().cloned()).wait())?;
            times.extend(counts.then_some(time));
        }
        times.sort_unstable_by(f64::total_cmp);
        Ok(times)
    }
}

/// What `work` gave, and its milliseconds.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

/// How long it took, and its largest relative error.
fn first_answer(model: &Model, case: &Case) -> Result<(f64, f64)> {
    let (outputs, time) = timed(|| model.infer(case.inputs.clone()).wait())?;
    let mut error = 0.0;
    for (name, expected) in &case.outputs {
        error = worse(error, common::relative_error(outputs[name.as_str()].as_slice()?, expected.as_slice()?));
    }
    Ok((time, error))
}

/// Unlike `max`, it keeps a NaN.
fn worse(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}
