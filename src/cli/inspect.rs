//! `vkserve inspect`: loads a model and runs it once on zeros, as only a plan for real shapes shows memory and fallbacks.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use vkserve::bench::Inputs;
use vkserve::cli_support::json;
use vkserve::{Axis, KernelTime, Model, ModelStats, Tensor, TensorInfo};

use super::options::parse_shape;
use super::print::{self, HEADING, styled};
use super::source::Source;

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
pub struct Inspect {
    #[command(flatten)]
    source: Source,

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

/// The shape of each input and each output in the trial run.
type Trial = [Vec<Vec<usize>>; 2];

impl Inspect {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (engine, model) = self.source.host()?;
        // Shapes that were asked for must work. Our own guess need not.
        let trial = match self.try_out(&model) {
            Err(failure) if self.profile || !self.shapes.is_empty() => return Err(failure),
            trial => trial.map_err(|failure| format!("{failure:#}")),
        };
        let stats = model.stats();
        let reasons = print::reasons(&engine.stats());
        let kernels = self.profile.then(|| self.time_kernels(&model)).transpose()?;
        let report = Report { model, stats, reasons, trial, kernels };
        Ok(if self.json { print::json(out, JSON_VERSION, report.to_json()) } else { report.write(out) }?)
    }

    fn zeros(&self, model: &Model) -> Result<Vec<(String, Tensor)>> {
        let inputs = model.inputs().iter().fold(Inputs::new(), |inputs, input| inputs.values(input.name(), 0.0..=0.0));
        let inputs = self.shapes.iter().cloned().fold(inputs, |inputs, (name, shape)| inputs.shape(name, shape));
        Ok(inputs.generate(model.inputs(), 0)?)
    }

    fn try_out(&self, model: &Model) -> Result<Trial> {
        let inputs = self.zeros(model)?;
        let shapes = inputs.iter().map(|(_, input)| input.shape().to_vec()).collect();
        let outputs = model.infer(inputs).wait()?;
        Ok([shapes, outputs.iter().map(|(_, output)| output.shape().to_vec()).collect()])
    }

    fn time_kernels(&self, model: &Model) -> Result<Vec<KernelTime>> {
        ensure!(model.stats().tier.is_some(), "--profile times kernels on a GPU, but the model runs on the CPU");
        let inputs = self.zeros(model)?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            model.infer(inputs.clone()).wait()?;
        }
        Ok(model.profile(inputs).wait()?)
    }
}

/// An input or an output, with its shape in the trial run.
type Tried<'a> = (&'a TensorInfo, Option<&'a Vec<usize>>);

struct Report {
    model: Model,
    stats: ModelStats,
    reasons: Vec<String>,
    trial: Result<Trial, String>,
    kernels: Option<Vec<KernelTime>>,
}

impl Report {
    /// The inputs and the outputs.
    fn tensors(&self) -> [Vec<Tried<'_>>; 2] {
        [(0, self.model.inputs()), (1, self.model.outputs())].map(|(side, tensors)| {
            let tried = |index| self.trial.as_ref().ok().and_then(|trial| trial[side].get(index));
            tensors.iter().enumerate().map(|(index, tensor)| (tensor, tried(index))).collect()
        })
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { stats, reasons, trial, .. } = self;
        writeln!(out, "{} on {}", styled(HEADING, &stats.name), print::placement(stats))?;
        reasons.iter().try_for_each(|reason| writeln!(out, "  {reason}"))?;

        let sides = ["input", "output"].into_iter().zip(self.tensors());
        let tensors = sides.flat_map(|(side, tensors)| tensors.into_iter().map(move |tensor| (side, tensor)));
        let rows = tensors.map(|(side, (tensor, tried))| {
            let dtype = tensor.dtype();
            let declared = tensor.shape().map_or(format!("{dtype}[...]"), |axes| print::tensor_type(dtype, axes));
            let tried = tried.map_or("-".to_owned(), |shape| print::tensor_type("", shape));
            [side.to_owned(), tensor.name().to_owned(), declared, tried]
        });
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
        match &stats.unbatchable {
            Some(reason) => writeln!(out, "Its requests are not batched: {reason}"),
            None => writeln!(out, "Its requests are batched, up to {} rows at a time.", stats.max_batch),
        }?;
        match trial {
            Err(failure) => writeln!(out, "The trial run on zeros failed; --shape sets its sizes: {failure}"),
            Ok(_) if stats.tier.is_some() => writeln!(out, "The trial run took {} kernel launches.", stats.dispatches),
            Ok(_) => Ok(()),
        }?;
        self.kernels.iter().try_for_each(|kernels| write_kernels(out, kernels))
    }

    fn to_json(&self) -> Value {
        let axis = |axis: &Axis| axis.size().map_or_else(|| json!(axis.name()), Value::from);
        let describe = |(tensor, tried): Tried| {
            let shape = tensor.shape().map(|axes| axes.iter().map(axis).collect::<Value>());
            json!({ "name": tensor.name(), "dtype": tensor.dtype().to_string(), "shape": shape, "trial_shape": tried })
        };
        let [inputs, outputs] = self.tensors().map(|tensors| tensors.into_iter().map(describe).collect::<Value>());
        let time = |KernelTime { label, kernel, flops, time, .. }: &KernelTime| {
            let microseconds = time.as_secs_f64() * 1e6;
            json!({ "node": label, "kernel": kernel, "flops": flops, "microseconds": microseconds })
        };
        let mut report = print::select_fields(json::model(&self.stats), &STATS_FIELDS);
        report["inputs"] = inputs;
        report["outputs"] = outputs;
        report["notes"] = self.reasons.as_slice().into();
        report["batchable"] = self.stats.unbatchable.is_none().into();
        report["kernels"] = self.kernels.as_ref().map(|kernels| kernels.iter().map(time).collect::<Value>()).into();
        report["trial_error"] = self.trial.as_ref().err().cloned().into();
        report
    }
}

/// In the order of their launch.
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
