//! A small model with known answers, run when a device opens. It catches drivers that advertise what they get wrong.
//!
//! It has a product, an attention, and a cast to f16 of numbers that show how the device rounds.

use std::sync::Arc;

use half::f16;

use super::kernels::KernelTarget;
use super::resources::DeviceResources;
use super::runner::VulkanRunner;
use crate::backend::Runner;
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::graph::{Graph, Op, ValueId};
use crate::signature::TensorInfo;
use crate::tensor::{DType, Tensor};

const ROWS: usize = 37;
const DEPTH: usize = 80;
const COLUMNS: usize = 40;
const HEAD: usize = 32;

/// A graph under construction, with the inputs to run it on and what each output must be.
#[derive(Default)]
struct Checks {
    graph: Graph,
    inputs: Vec<Tensor>,
    /// Each with the largest error that an element may have.
    answers: Vec<(Vec<f32>, f32)>,
}

/// Fails with `DeviceUnavailable` if a kernel does not compile or its answer is wrong.
pub fn self_check(resources: &Arc<DeviceResources>, target: KernelTarget) -> Result<()> {
    let mut checks = Checks::default();
    checks.product()?;
    checks.attention()?;
    checks.rounding()?;

    let name = &resources.context.physical.adapter.name;
    let graph = Arc::new(checks.graph);
    let outputs = match VulkanRunner::new(resources.clone(), target, graph.clone())?.run(checks.inputs) {
        Err(error) if error.kind() == ErrorKind::Internal => {
            bail!(DeviceUnavailable, "{name} failed its self-check: {error}")
        }
        outputs => outputs?,
    };
    for ((port, output), (answer, tolerance)) in graph.outputs().iter().zip(outputs).zip(checks.answers) {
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

impl Checks {
    /// Of small integers, so that every sum is exact even in f16.
    fn product(&mut self) -> Result<()> {
        let a: Vec<_> = (0..ROWS * DEPTH).map(|at| (at * at % 7) as f32 - 2.0).collect();
        let b: Vec<_> = (0..DEPTH * COLUMNS).map(|at| (at * at % 11 % 5) as f32 - 2.0).collect();
        let sum = |at: usize| (0..DEPTH).map(|k| a[at / COLUMNS * DEPTH + k] * b[k * COLUMNS + at % COLUMNS]).sum();
        let answer = (0..ROWS * COLUMNS).map(sum).collect();
        let left = self.input([ROWS, DEPTH], a)?;
        let right = self.graph.add_constant(Tensor::new([DEPTH, COLUMNS], b)?);
        self.output("a product", Op::MatMul { activation: None }, &[left, right], answer, 0.0)
    }

    /// With a mask of -∞ on the keys after each query, which a compiler that assumes finite numbers would get wrong.
    fn attention(&mut self) -> Result<()> {
        const SCALE: f32 = 0.5;
        let numbers =
            |prime: usize| Vec::from_iter((0..ROWS * HEAD).map(|at| (at * at % prime % 5) as f32 / 2.0 - 1.0));
        let [queries, keys, values] = [7, 11, 13].map(numbers);
        let mask = (0..ROWS * ROWS).map(|at| if at % ROWS > at / ROWS { f32::NEG_INFINITY } else { 0.0 }).collect();
        let mut answer = Vec::new();
        for (row, query) in queries.chunks(HEAD).enumerate() {
            let weight = |key: &[f32]| (SCALE * query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>()).exp();
            let weights: Vec<_> = keys.chunks(HEAD).take(row + 1).map(weight).collect();
            let total: f32 = weights.iter().sum();
            let mean =
                |at| weights.iter().zip(values.chunks(HEAD)).map(|(w, value)| w * value[at] / total).sum::<f32>();
            answer.extend((0..HEAD).map(mean));
        }
        let inputs = [
            self.input([ROWS, HEAD], queries)?,
            self.input([ROWS, HEAD], keys)?,
            self.input([ROWS, HEAD], values)?,
            self.input([ROWS, ROWS], mask)?,
        ];
        self.output("attention", Op::Attention { scale: SCALE, zero_masked_rows: false }, &inputs, answer, 4e-3)
    }

    /// Seven numbers, so that both the store of four elements and that of one are tried.
    fn rounding(&mut self) -> Result<()> {
        let numbers = vec![2051.5, -1e5, f32::NAN, -0.3, 0.3, 1e5, f32::NEG_INFINITY];
        let answer = numbers.iter().map(|&number| f16::from_f32(number).to_f32()).collect();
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
        let mut checks = Checks::default();
        checks.rounding().unwrap();
        let (answer, tolerance) = &checks.answers[0];
        let numbers = checks.inputs[0].as_slice::<f32>().unwrap();
        assert!(agrees(&Tensor::vector(answer.clone()), answer, *tolerance));
        for (at, number) in numbers.iter().enumerate().filter(|(_, number)| !number.is_infinite()) {
            let mut output = answer.clone();
            let truncated = f32::from_bits(number.to_bits() & !0x1fff).clamp(-65504.0, 65504.0);
            output[at] = if number.is_nan() { 0.0 } else { truncated };
            assert!(!agrees(&Tensor::vector(output), answer, *tolerance), "{number}");
        }
    }
}
