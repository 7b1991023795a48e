//! Fuses the bias, residual and activation of a `MatMul` or `Conv` into its kernel, or else applies them afterwards.

use super::call::OpCall;
use super::elementwise::binary;
use super::epilogue::Epilogue;
use super::matrix::GemmElement;
use super::unary::unary;
use crate::cpu::memory::try_filled;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, Unary};

/// The output of a kernel, before a residual has broadcast it.
pub struct KernelOutput<'a> {
    pub shape: &'a [usize],
    /// How the kernel nests the axes in memory.
    pub order: &'a [usize],
    pub columns: usize,
    pub takes_residual: bool,
}

pub type EpilogueKernel<'a, T> = &'a dyn Fn(&Epilogue<T>) -> Result<CpuValue>;

/// Runs `kernel` with as much of the call's epilogue (inputs 2 and 3) as it can take, and does the rest afterwards.
pub fn with_epilogue<T: GemmElement>(
    call: &OpCall,
    output: &KernelOutput,
    activation: Option<Unary>,
    kernel: EpilogueKernel<T>,
) -> Result<CpuValue> {
    let cx = call.cx;
    let bias = call.optional(2).map(|bias| bias.broadcast(&[output.columns])?.dense(cx)).transpose()?;
    let zeros = try_filled(if bias.is_some() { 0 } else { output.columns }, T::default())?;
    let bias = bias.as_ref().map_or(Ok(&zeros[..]), CpuValue::span)?;

    let residual = call.optional(3);
    if output.shape != call.shape || (residual.is_some() && !output.takes_residual) {
        return apply_unfused(call, activation, kernel(&Epilogue::new(bias, None, None))?);
    }
    let residual = residual.map(|value| value.broadcast(output.shape)?.dense_in(cx, output.order)).transpose()?;
    let residual = residual.as_ref().map(CpuValue::span).transpose()?;
    kernel(&Epilogue::new(bias, residual, activation))
}

fn apply_unfused(call: &OpCall, activation: Option<Unary>, mut out: CpuValue) -> Result<CpuValue> {
    if let Some(residual) = call.optional(3) {
        out = binary(call.cx, Binary::Add, &out, residual, call.shape)?;
    }
    match activation {
        Some(function) => unary(call.cx, function, &out),
        None => Ok(out),
    }
}
