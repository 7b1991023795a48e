//! The self-check: a small model with known answers, run when a device opens. It catches drivers that advertise a
//! feature but compute it wrongly.
//!
//! The model has a matmul, an attention, and a cast to f16 of numbers that show how the device rounds. The integer
//! kernels have a model of their own, since a device can do without them.

use std::sync::Arc;

use half::f16;

use super::kernels::{KernelTarget, Launch, plan_config};
use super::program::Program;
use super::resources::DeviceResources;
use super::runner::VulkanRunner;
use crate::backend::Runner;
use crate::collections::CollectSmall;
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::graph::{Graph, Op, Quantization, Unary, ValueId};
use crate::plan::{Storage, plan};
use crate::signature::TensorInfo;
use crate::tensor::{DType, QuantizedElements, QuantizedFormat, QuantizedMatrix, Tensor};

const ROWS: usize = 37;
const K: usize = 80;
const N: usize = 40;
const HEAD_DIM: usize = 32;

/// A graph under construction, with the inputs to run it on and the expected outputs.
#[derive(Default)]
struct CheckModel {
    graph: Graph,
    inputs: Vec<Tensor>,
    /// The expected values of each output, and the largest error that one may have.
    answers: Vec<(Vec<f32>, f32)>,
}

/// Compiles the pipelines of several checks side by side. A failure is left for its own check to report.
pub fn precompile_checks(resources: &DeviceResources, targets: &[KernelTarget]) {
    let launches = |target: &KernelTarget| -> Result<_> {
        let CheckModel { graph, inputs, .. } = CheckModel::new(target)?;
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect_small();
        let plan = plan(&graph, &shapes, plan_config(target), &|op, inputs| resources.cpu_pool.evaluate(op, inputs))?;
        Ok(Program::new(plan, target, None)?.launches.into_iter().flatten())
    };
    let launches: Vec<_> = targets.iter().flat_map(launches).flatten().collect_small();
    let pipelines: Vec<_> = launches.iter().map(Launch::pipeline).collect_small();
    _ = resources.pipelines.compile_missing(&pipelines, &mut || Ok(()));
}

/// Fails with `DeviceUnavailable` if a kernel does not compile or its answer is wrong. If `target` has integer kernels,
/// only those are checked.
pub fn self_check(resources: &Arc<DeviceResources>, target: KernelTarget) -> Result<()> {
    let model = CheckModel::new(&target)?;
    let name = &resources.context.physical.adapter.name;
    let graph = Arc::new(model.graph);
    let mut runner = Runner::new(Box::new(VulkanRunner::new(resources.clone(), target, graph.clone())?));
    let outputs = match runner.run(model.inputs) {
        Err(error) if error.kind() == ErrorKind::Internal => {
            bail!(DeviceUnavailable, "{name} failed its self-check: {error}")
        }
        outputs => outputs?,
    };
    for ((port, output), (answer, tolerance)) in graph.outputs().iter().zip(outputs).zip(model.answers) {
        let what = port.info.name();
        ensure!(agrees(&output, &answer, tolerance), DeviceUnavailable, "{name} got {what} wrong in its self-check");
    }
    Ok(())
}

fn agrees(output: &Tensor, answer: &[f32], tolerance: f32) -> bool {
    output.iter_f64().map(|got| got as f32).zip(answer).all(|(got, &wanted)| match wanted {
        _ if wanted.is_nan() => got.is_nan(),
        _ => got == wanted || (got - wanted).abs() <= tolerance,
    })
}

impl CheckModel {
    fn new(target: &KernelTarget) -> Result<Self> {
        let mut model = Self::default();
        if target.integers.is_some() {
            model.integer_matmul()?;
            return Ok(model);
        }
        match target.storage {
            // Every sum is exact even in f16.
            Storage::F16 => model.matmul(1.0, 0.0)?,
            // Neither f16 nor TF32 can hold these operands.
            _ => model.matmul(1.0004, 2e-3)?,
        }
        model.attention()?;
        model.rounding()?;
        Ok(model)
    }

    /// Adds a matmul of small multiples of `unit`.
    fn matmul(&mut self, unit: f32, tolerance: f32) -> Result<()> {
        let a: Vec<_> = (0..ROWS * K).map(|at| ((at * at % 7) as f32 - 2.0) * unit).collect_small();
        let b: Vec<_> = (0..K * N).map(|at| ((at * at % 11 % 5) as f32 - 2.0) * unit).collect_small();
        let sum = |at: usize| (0..K).map(|k| a[at / N * K + k] * b[k * N + at % N]).sum();
        let answer = (0..ROWS * N).map(sum).collect_small();
        let a = self.input([ROWS, K], a)?;
        let b = self.graph.add_constant(Tensor::new([K, N], b)?);
        self.output("a matmul", Op::MatMul { activation: None }, &[a, b], answer, tolerance)
    }

    /// Adds a matmul of codes that span their whole range. Every sum is exact.
    fn integer_matmul(&mut self) -> Result<()> {
        let a: Vec<_> = (0..ROWS * K).map(|at| (at * at % 251) as f32 - 100.0).collect_small();
        let code = |k: usize, column: usize| (k * k + 7 * column) as i8;
        let product = |at: usize, k: usize| a[at / N * K + k] * f32::from(code(k, at % N));
        let answer = (0..ROWS * N).map(|at| (0..K).map(|k| product(at, k)).sum()).collect_small();
        let format = QuantizedFormat { rows: N, depth: K, taps: 1, bits: 8, block: None, has_zeros: false };
        let matrix = QuantizedMatrix::from_rows(format, &mut |column, row| {
            row.codes = (0..K).map(|k| code(k, column)).collect_small();
            row.scales[0] = 1.0;
        })?;
        let b = Tensor::of_quantized(vec![K, N], QuantizedElements { matrix, is_transposed: true });
        let b = self.graph.add_constant(b);
        let a = self.input([ROWS, K], a)?;
        let quantize = Op::Unary(Unary::Quantize(Quantization { scale: 1.0, min: -100, max: 155 }));
        let a = self.graph.apply("self-check", quantize, &[a])?;
        self.output("a matmul in integers", Op::MatMul { activation: None }, &[a, b], answer, 0.0)
    }

    /// Adds an attention with a causal mask of -∞, which a compiler that assumes finite numbers would get wrong.
    fn attention(&mut self) -> Result<()> {
        const SCALE: f32 = 0.5;
        let numbers = |prime: usize| {
            (0..ROWS * HEAD_DIM).map(|at| (at * at % prime % 5) as f32 / 2.0 - 1.0).collect_small::<Vec<_>>()
        };
        let [queries, keys, values] = [7, 11, 13].map(numbers);
        let mask =
            (0..ROWS * ROWS).map(|at| if at % ROWS > at / ROWS { f32::NEG_INFINITY } else { 0.0 }).collect_small();
        let mut answer = Vec::new();
        for (row, query) in queries.chunks(HEAD_DIM).enumerate() {
            let weight = |key: &[f32]| (SCALE * query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>()).exp();
            let weights: Vec<_> = keys.chunks(HEAD_DIM).take(row + 1).map(weight).collect_small();
            let total: f32 = weights.iter().sum();
            let mean =
                |at| weights.iter().zip(values.chunks(HEAD_DIM)).map(|(w, value)| w * value[at] / total).sum::<f32>();
            answer.extend((0..HEAD_DIM).map(mean));
        }
        let inputs = [
            self.input([ROWS, HEAD_DIM], queries)?,
            self.input([ROWS, HEAD_DIM], keys)?,
            self.input([ROWS, HEAD_DIM], values)?,
            self.input([ROWS, ROWS], mask)?,
        ];
        self.output("attention", Op::Attention { scale: SCALE, zero_masked_rows: false }, &inputs, answer, 4e-3)
    }

    /// Adds a cast of seven numbers, which exercises both the wide store and the store of a single element.
    fn rounding(&mut self) -> Result<()> {
        let numbers = vec![2051.5, -1e5, f32::NAN, -0.3, 0.3, 1e5, f32::NEG_INFINITY];
        let answer = numbers.iter().map(|&number| f16::from_f32(number).to_f32()).collect_small();
        let x = self.input([1, numbers.len()], numbers)?;
        self.output("rounding to f16", Op::Cast(DType::F16), &[x], answer, 0.0)
    }

    fn input(&mut self, shape: [usize; 2], values: Vec<f32>) -> Result<ValueId> {
        self.inputs.push(Tensor::new(shape, values)?);
        Ok(self.graph.add_input(TensorInfo::new("input", DType::F32, None)))
    }

    fn output(&mut self, name: &str, op: Op, inputs: &[ValueId], answer: Vec<f32>, tolerance: f32) -> Result<()> {
        let output = self.graph.apply("self-check", op, inputs)?;
        self.graph.add_output(name, output);
        self.answers.push((answer, tolerance));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_truncates_or_loses_a_nan_fails_the_check_of_rounding() {
        let mut model = CheckModel::default();
        model.rounding().unwrap();
        let (answer, tolerance) = &model.answers[0];
        let numbers = model.inputs[0].as_slice::<f32>().unwrap();
        assert!(agrees(&Tensor::vector(answer.clone()), answer, *tolerance));
        for (at, number) in numbers.iter().enumerate().filter(|(_, number)| !number.is_infinite()) {
            let mut output = answer.clone();
            let truncated = f32::from_bits(number.to_bits() & !0x1fff).clamp(-65504.0, 65504.0);
            output[at] = if number.is_nan() { 0.0 } else { truncated };
            assert!(!agrees(&Tensor::vector(output), answer, *tolerance), "{number}");
        }
    }
}
