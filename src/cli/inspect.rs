//! `vkserve inspect`: describes a model. It makes a trial run on zeros, because memory use and fallbacks depend on shapes.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use vkserve::bench::Inputs;
use vkserve::cli_support::{deviation, json};
use vkserve::{Axis, KernelTime, Model, ModelStats, Tensor, TensorInfo};

use super::model_arg::ModelArg;
use super::options::parse_shape;
use super::print::{self, HEADING, styled};

const JSON_VERSION: u32 = 1;
/// The fields of a model's statistics that the JSON report has.
const STATS_FIELDS: [&str; 12] = [
    "name",
    "operators",
    "device",
    "device_name",
    "tier",
    "precision",
    "fallbacks",
    "weight_bytes",
    "working_bytes",
    "dispatches",
    "unbatchable",
    "max_batch",
];
/// A GPU's clocks take this long to rise.
const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct InspectArgs {
    #[command(flatten)]
    model: ModelArg,

    /// An input's shape in the trial run; dynamic axes of the same name follow it, and the others are 1
    #[arg(long = "shape", value_name = "NAME=1x128", value_parser = parse_shape)]
    shapes: Vec<(String, Vec<usize>)>,

    /// Time each kernel on the GPU, after two seconds of warm-up
    #[arg(long)]
    profile: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The shapes in the trial run.
struct TrialShapes {
    inputs: Vec<Vec<usize>>,
    outputs: Vec<Vec<usize>>,
}

/// What the option `weights` does to a model.
struct QuantizationEffect {
    unquantized_weight_bytes: u64,
    /// The largest relative L2 error of any output, on synthetic inputs. `None` if the model refuses those.
    error: Option<f64>,
}

impl InspectArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (engine, model) = self.model.load()?;
        // A failed trial run is an error only if the user gave the shapes or needs the run for a profile.
        let trial = match self.trial_run(&model) {
            Err(error) if self.profile || !self.shapes.is_empty() => return Err(error),
            trial => trial.map_err(|error| format!("{error:#}")),
        };
        let stats = model.stats();
        let reasons = if self.json { print::all_reasons(&engine.stats()) } else { print::reasons(&engine.stats()) };
        let kernels = self.profile.then(|| self.time_kernels(&model)).transpose()?;
        let unquantized = self.model.load_unquantized(&engine)?;
        let quantization = unquantized.map(|unquantized| self.compare(&model, &unquantized));
        let report = InspectReport { model, stats, reasons, trial, kernels, quantization };
        Ok(if self.json { print::json(out, JSON_VERSION, report.to_json()) } else { report.write(out) }?)
    }

    fn synthetic_inputs(&self) -> Inputs {
        self.shapes.iter().fold(Inputs::new(), |inputs, (name, shape)| inputs.shape(name, shape.clone()))
    }

    /// A mask is left all ones, since it would otherwise hide every token.
    fn zeros(&self, model: &Model) -> Result<Vec<(String, Tensor)>> {
        let mut inputs = self.synthetic_inputs();
        for input in model.inputs().iter().filter(|input| !input.name().contains("mask")) {
            inputs = inputs.values(input.name(), 0.0..=0.0);
        }
        Ok(inputs.generate(model.inputs(), 0)?)
    }

    fn compare(&self, model: &Model, unquantized: &Model) -> QuantizationEffect {
        let answer = |model: &Model| {
            let outputs = model.infer(self.synthetic_inputs().generate(model.inputs(), 0).ok()?).wait().ok()?;
            Some(Vec::from_iter(outputs.iter().map(|(_, output)| output.clone())))
        };
        let error = answer(model).zip(answer(unquantized)).map(|(actual, expected)| deviation(&actual, &expected));
        QuantizationEffect { unquantized_weight_bytes: unquantized.stats().weight_bytes, error }
    }

    fn trial_run(&self, model: &Model) -> Result<TrialShapes> {
        let inputs = self.zeros(model)?;
        let shapes = inputs.iter().map(|(_, input)| input.shape().to_vec()).collect();
        let outputs = model.infer(inputs).wait()?;
        Ok(TrialShapes { inputs: shapes, outputs: outputs.iter().map(|(_, output)| output.shape().to_vec()).collect() })
    }

    fn time_kernels(&self, model: &Model) -> Result<Vec<KernelTime>> {
        ensure!(model.stats().tier.is_some(), "--profile times kernels on a GPU, but the model runs on the CPU");
        let inputs = self.zeros(model)?;
        wait_for_tuning(model);
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            model.infer(inputs.clone()).wait()?;
        }
        Ok(model.profile(inputs).wait()?)
    }
}

/// Leaves the device idle until it has measured the tiles of the plans that have run.
fn wait_for_tuning(model: &Model) {
    const PATIENCE: Duration = Duration::from_secs(30);
    let start = Instant::now();
    while model.stats().untuned_plans > 0 && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// An input or an output, with its shape in the trial run if that succeeded.
struct TensorRow<'a> {
    info: &'a TensorInfo,
    trial_shape: Option<&'a Vec<usize>>,
}

fn tensor_rows<'a>(infos: &'a [TensorInfo], shapes: Option<&'a [Vec<usize>]>) -> Vec<TensorRow<'a>> {
    let row = |(index, info)| TensorRow { info, trial_shape: shapes.and_then(|shapes| shapes.get(index)) };
    infos.iter().enumerate().map(row).collect()
}

struct InspectReport {
    model: Model,
    stats: ModelStats,
    reasons: Vec<String>,
    trial: Result<TrialShapes, String>,
    kernels: Option<Vec<KernelTime>>,
    quantization: Option<QuantizationEffect>,
}

impl InspectReport {
    fn inputs(&self) -> Vec<TensorRow<'_>> {
        tensor_rows(self.model.inputs(), self.trial.as_ref().ok().map(|trial| &trial.inputs[..]))
    }

    fn outputs(&self) -> Vec<TensorRow<'_>> {
        tensor_rows(self.model.outputs(), self.trial.as_ref().ok().map(|trial| &trial.outputs[..]))
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { stats, reasons, trial, .. } = self;
        writeln!(out, "{} on {}", styled(HEADING, &stats.name), print::placement(stats))?;
        reasons.iter().try_for_each(|reason| writeln!(out, "  {reason}"))?;

        let mut rows = Vec::new();
        for (side, tensors) in [("input", self.inputs()), ("output", self.outputs())] {
            for TensorRow { info, trial_shape } in tensors {
                let dtype = info.dtype();
                let declared = info.shape().map_or(format!("{dtype}[...]"), |axes| print::tensor_type(dtype, axes));
                let in_trial = trial_shape.map_or("-".to_owned(), |shape| print::tensor_type("", shape));
                rows.push([side.to_owned(), info.name().to_owned(), declared, in_trial]);
            }
        }
        writeln!(out)?;
        print::table(out, ["Tensor", "Name", "Type", "In the trial run"], rows)?;

        let mut operators: Vec<_> = stats.operators.iter().collect();
        operators.sort_by_key(|&(_, count)| Reverse(count));
        let rows = operators.iter().map(|(name, count)| [name.to_string(), count.to_string()]);
        writeln!(out)?;
        print::table(out, ["Operator, once optimised", ">Nodes"], rows)?;

        let weights = print::bytes(stats.weight_bytes);
        let working = print::bytes(stats.working_bytes);
        writeln!(out, "\nIt holds {weights} of weights and {working} of working memory.")?;
        if let Some(QuantizationEffect { unquantized_weight_bytes, error }) = self.quantization {
            let saved = print::bytes(unquantized_weight_bytes.saturating_sub(stats.weight_bytes));
            write!(out, "Quantising its weights saves {saved} of {}", print::bytes(unquantized_weight_bytes))?;
            match error {
                Some(error) => writeln!(out, ", and moves its answer to a synthetic request by {:.2}%.", 100.0 * error),
                None => writeln!(out, ". It refused a synthetic request, so the error is not known."),
            }?;
        }
        match &stats.unbatchable {
            Some(reason) => writeln!(out, "Its requests are not batched: {reason}"),
            None => writeln!(out, "Its requests are batched, up to {} rows at a time.", stats.max_batch),
        }?;
        match trial {
            Err(error) => writeln!(out, "The trial run on zeros failed; --shape sets its sizes: {error}"),
            Ok(_) if stats.tier.is_some() => writeln!(out, "The trial run took {} kernel launches.", stats.dispatches),
            Ok(_) => Ok(()),
        }?;
        self.kernels.iter().try_for_each(|kernels| write_kernels(out, kernels))
    }

    fn to_json(&self) -> Value {
        let axis = |axis: &Axis| axis.size().map_or_else(|| json!(axis.name()), Value::from);
        let describe = |TensorRow { info, trial_shape }: TensorRow| {
            let shape = info.shape().map(|axes| axes.iter().map(axis).collect::<Value>());
            json!({ "name": info.name(), "dtype": info.dtype().to_string(), "shape": shape, "trial_shape": trial_shape })
        };
        let time = |KernelTime { label, kernel, flops, time, .. }: &KernelTime| {
            let microseconds = time.as_secs_f64() * 1e6;
            json!({ "node": label, "kernel": kernel, "flops": flops, "microseconds": microseconds })
        };
        let mut report = print::select_fields(json::model(&self.stats), &STATS_FIELDS);
        report["inputs"] = self.inputs().into_iter().map(describe).collect();
        report["outputs"] = self.outputs().into_iter().map(describe).collect();
        report["notes"] = self.reasons.as_slice().into();
        report["batchable"] = self.stats.unbatchable.is_none().into();
        report["kernels"] = self.kernels.as_ref().map(|kernels| kernels.iter().map(time).collect::<Value>()).into();
        let effect = |it: &QuantizationEffect| json!({ "unquantized_weight_bytes": it.unquantized_weight_bytes, "error": it.error });
        report["quantization"] = self.quantization.as_ref().map(effect).into();
        report["trial_error"] = self.trial.as_ref().err().cloned().into();
        report
    }
}

/// Prints the kernels in the order in which they were launched.
fn write_kernels(out: &mut dyn Write, kernels: &[KernelTime]) -> io::Result<()> {
    let total: Duration = kernels.iter().map(|kernel| kernel.time).sum();
    let rows = kernels.iter().map(|KernelTime { label, kernel, flops, time, .. }| {
        let micros = time.as_secs_f64() * 1e6;
        let share = 100.0 * time.div_duration_f64(total);
        let speed =
            if *flops == 0 || time.is_zero() { "-".into() } else { format!("{:.1}", *flops as f64 / micros / 1e3) };
        [format!("{micros:.1}"), format!("{share:.1}%"), speed, kernel.clone(), label.clone()]
    });
    writeln!(out)?;
    print::table(out, [">µs", ">Share", ">GFLOP/s", "Kernel", "Node"], rows)?;
    writeln!(out, "\nThe kernels took {} together, each with a barrier of its own.", print::duration(total))
}
