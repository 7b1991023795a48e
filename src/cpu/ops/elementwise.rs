//! Binary functions, selection and casts. Operands broadcast by their strides, and results keep their memory order.

use crate::cpu::context::OpContext;
use crate::cpu::loops::{MapKernel, StridedRun};
use crate::cpu::number::{Number, Scalar, with_number};
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::{Result, ensure};
use crate::graph::Binary;
use crate::tensor::{DType, Element, with_element};

pub fn binary(cx: OpContext, function: Binary, a: &CpuValue, b: &CpuValue, shape: &[usize]) -> Result<CpuValue> {
    check_divisor(cx, Some(function), b)?;
    let a = &a.broadcast(shape)?;
    let b = &b.broadcast(shape)?;
    let compares = matches!(function, Binary::Equal | Binary::Less | Binary::LessOrEqual);
    let kernel: BinaryKernel =
        with_number!(a.dtype, T => Ok(if compares { compare::<T> as BinaryKernel } else { arithmetic::<T> }))?;
    kernel(cx, function, a, b)
}

type BinaryKernel = fn(OpContext, Binary, &CpuValue, &CpuValue) -> Result<CpuValue>;

/// Refuses a zero in `b` if `function` divides integers by it.
pub fn check_divisor(cx: OpContext, function: Option<Binary>, b: &CpuValue) -> Result<()> {
    if matches!(function, Some(Binary::Div | Binary::Rem | Binary::Mod)) && !b.dtype.is_float() {
        let nonzero = cast(cx, b, DType::Bool)?.dense(cx)?;
        ensure!(!nonzero.span()?.contains(&false), InvalidInput, "an integer is divided by zero");
    }
    Ok(())
}

fn compare<T: Number>(cx: OpContext, function: Binary, a: &CpuValue, b: &CpuValue) -> Result<CpuValue> {
    let buffers = [a.buffer::<T>()?, b.buffer::<T>()?];
    let kernel: &dyn MapKernel<bool, 2> = match function {
        Binary::Equal => &binary_kernel(buffers, |a, b| a == b),
        Binary::Less => &binary_kernel(buffers, |a, b| a.lt(&b)),
        _ => &binary_kernel(buffers, |a, b| a.le(&b)),
    };
    cx.map([&a.layout, &b.layout], kernel)
}

fn arithmetic<T: Number>(cx: OpContext, function: Binary, a: &CpuValue, b: &CpuValue) -> Result<CpuValue> {
    let buffers = [a.buffer::<T>()?, b.buffer::<T>()?];
    with_arithmetic(function, buffers, &mut |kernel| cx.map([&a.layout, &b.layout], kernel))
}

/// Calls `run` with the inner loop of `function` on two buffers. Each function that vectorises has a loop of its own.
pub fn with_arithmetic<T: Number, R>(
    function: Binary,
    buffers: [&[T]; 2],
    run: &mut dyn FnMut(&dyn MapKernel<T, 2>) -> R,
) -> R {
    macro_rules! with_own_loops {
        ($($own:ident),+) => {{
            let kernel: &dyn MapKernel<T, 2> = match function {
                $(Binary::$own => &binary_kernel(buffers, |a, b| a.combine(Binary::$own, b)),)+
                _ => &binary_kernel(buffers, |a, b| a.combine(function, b)),
            };
            run(kernel)
        }};
    }
    if const { matches!(T::DTYPE, DType::F32) } {
        match function {
            Binary::Add => run(&widened(binary_kernel(buffers, |a, b| a.combine(Binary::Add, b)))),
            Binary::Mul => run(&widened(binary_kernel(buffers, |a, b| a.combine(Binary::Mul, b)))),
            _ => with_own_loops!(Sub, Div, Min, Max, PRelu),
        }
    } else if const { matches!(T::DTYPE, DType::Bool) } {
        with_own_loops!(And)
    } else {
        with_own_loops!(Add, Sub, Mul)
    }
}

/// Compiles an inner loop for each instruction set. Only the commonest functions are worth those copies.
fn widened<T>(kernel: impl Fn(&mut [T], [StridedRun; 2]) + Sync) -> impl Fn(&mut [T], [StridedRun; 2]) + Sync {
    /// A shorter run would not reach the vectorised part of the loop.
    const MIN_LEN: usize = 64;
    move |out, runs| {
        if out.len() < MIN_LEN {
            return kernel(out, runs);
        }
        vectorized(
            #[inline(always)]
            || kernel(out, runs),
        );
    }
}

/// Returns the inner loop of `f` on two buffers.
///
/// The loops here and in [`unary_kernel`] count up to the shortest length, which removes their bounds checks. `zip`
/// does the same, but would be compiled anew for each pair of types.
fn binary_kernel<T: Scalar, O>(
    buffers: [&[T]; 2],
    f: impl Fn(T, T) -> O + Sync,
) -> impl Fn(&mut [O], [StridedRun; 2]) + Sync {
    #[inline(always)]
    move |out, [run_a, run_b]| {
        let a = run_a.tail(buffers[0]);
        let b = run_b.tail(buffers[1]);
        let first_a = a[0];
        let first_b = b[0];
        match (run_a.stride, run_b.stride) {
            (1, 1) => {
                for index in 0..out.len().min(a.len()).min(b.len()) {
                    out[index] = f(a[index], b[index]);
                }
            }
            (1, 0) => {
                for index in 0..out.len().min(a.len()) {
                    out[index] = f(a[index], first_b);
                }
            }
            (0, 1) => {
                for index in 0..out.len().min(b.len()) {
                    out[index] = f(first_a, b[index]);
                }
            }
            (stride_a, stride_b) => {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = f(a[index * stride_a], b[index * stride_b]);
                }
            }
        }
    }
}

/// Applies `f` to each element.
pub fn each<T: Scalar, O: Scalar>(cx: OpContext, x: &CpuValue, f: impl Fn(T) -> O + Sync) -> Result<CpuValue> {
    cx.map([&x.layout], &unary_kernel(x.buffer()?, f))
}

/// Returns the inner loop of `f` on `source`.
fn unary_kernel<T: Scalar, O>(source: &[T], f: impl Fn(T) -> O + Sync) -> impl Fn(&mut [O], [StridedRun; 1]) + Sync {
    move |out, [run]| {
        if run.stride == 1 {
            let source = run.tail(source);
            for index in 0..out.len().min(source.len()) {
                out[index] = f(source[index]);
            }
        } else {
            for (index, out) in out.iter_mut().enumerate() {
                *out = f(source[run.at(index)]);
            }
        }
    }
}

pub fn select(cx: OpContext, condition: &CpuValue, a: &CpuValue, b: &CpuValue, shape: &[usize]) -> Result<CpuValue> {
    let condition = condition.broadcast(shape)?;
    let a = a.broadcast(shape)?;
    let b = b.broadcast(shape)?;
    let select = with_element!(a.dtype, T => select_typed::<T>);
    select(cx, &condition, &a, &b)
}

fn select_typed<T: Scalar>(cx: OpContext, condition: &CpuValue, a: &CpuValue, b: &CpuValue) -> Result<CpuValue> {
    let conditions = condition.buffer::<bool>()?;
    let if_true = a.buffer::<T>()?;
    let if_false = b.buffer::<T>()?;
    cx.map([&a.layout, &b.layout, &condition.layout], &|out: &mut [T], [a, b, condition]: [StridedRun; 3]| {
        for (index, out) in out.iter_mut().enumerate() {
            *out = if conditions[condition.at(index)] { if_true[a.at(index)] } else { if_false[b.at(index)] };
        }
    })
}

pub fn cast(cx: OpContext, x: &CpuValue, dtype: DType) -> Result<CpuValue> {
    // This returns before an encoded constant is decoded. The constant condition below only saves compiling a loop.
    if x.dtype == dtype {
        return Ok(x.clone());
    }
    with_element!(x.dtype, S => {
        let source = x.buffer::<S>()?;
        with_element!(dtype, T => if const { S::DTYPE as u8 == T::DTYPE as u8 } {
            Ok(x.clone())
        } else {
            cx.map([&x.layout], &unary_kernel(source, S::cast::<T>))
        })
    })
}
