//! Binary functions, selection and casts. Operands broadcast by their strides, and results keep their memory order.

use crate::cpu::context::Context;
use crate::cpu::number::{Number, Scalar, with_number};
use crate::cpu::value::Value;
use crate::error::{Result, ensure};
use crate::graph::Binary;
use crate::tensor::{DType, with_element};

pub fn binary(cx: Context, function: Binary, a: &Value, b: &Value, shape: &[usize]) -> Result<Value> {
    check_divisor(cx, Some(function), b)?;
    let a = &a.broadcast(shape)?;
    let b = &b.broadcast(shape)?;
    with_number!(a.dtype, T => match function {
        Binary::Equal => zip(cx, a, b, |a: T, b| a == b),
        Binary::Less => zip(cx, a, b, |a: T, b| a.lt(&b)),
        Binary::LessOrEqual => zip(cx, a, b, |a: T, b| a.le(&b)),
        _ => arithmetic::<T>(cx, function, a, b),
    })
}

/// Refuses a zero in `b` if `function` divides integers by it.
pub fn check_divisor(cx: Context, function: Option<Binary>, b: &Value) -> Result<()> {
    if matches!(function, Some(Binary::Div | Binary::Rem | Binary::Mod)) && !b.dtype.is_float() {
        let nonzero = cast(cx, b, DType::Bool)?.dense(cx)?;
        ensure!(!nonzero.span()?.contains(&false), InvalidInput, "an integer is divided by zero");
    }
    Ok(())
}

/// Each function that vectorises gets a loop of its own.
fn arithmetic<T: Number>(cx: Context, function: Binary, a: &Value, b: &Value) -> Result<Value> {
    macro_rules! loops {
        ($($own:ident),+) => {
            match function {
                $(Binary::$own => zip(cx, a, b, |a: T, b| a.combine(Binary::$own, b)),)+
                _ => zip(cx, a, b, |a: T, b| a.combine(function, b)),
            }
        };
    }
    if const { matches!(T::DTYPE, DType::F32) } {
        loops!(Add, Sub, Mul, Div, Min, Max, PRelu)
    } else {
        loops!(Add, Sub, Mul)
    }
}

fn zip<T: Scalar, O: Scalar>(cx: Context, a: &Value, b: &Value, f: impl Fn(T, T) -> O + Sync) -> Result<Value> {
    let buffers = (a.buffer::<T>()?, b.buffer::<T>()?);
    cx.map([&a.layout, &b.layout], &|out: &mut [O], [i, j]| {
        let a = &buffers.0[i.start..];
        let b = &buffers.1[j.start..];
        let first_a = a[0];
        let first_b = b[0];
        match (i.stride, j.stride) {
            (1, 1) => out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = f(a, b)),
            (1, 0) => out.iter_mut().zip(a).for_each(|(out, &a)| *out = f(a, first_b)),
            (0, 1) => out.iter_mut().zip(b).for_each(|(out, &b)| *out = f(first_a, b)),
            (i, j) => out.iter_mut().enumerate().for_each(|(index, out)| *out = f(a[index * i], b[index * j])),
        }
    })
}

/// `f` of each element.
pub fn each<T: Scalar, O: Scalar>(cx: Context, x: &Value, f: impl Fn(T) -> O + Sync) -> Result<Value> {
    let source = x.buffer::<T>()?;
    cx.map([&x.layout], &|out: &mut [O], [lane]| match lane.stride {
        1 => out.iter_mut().zip(&source[lane.start..]).for_each(|(out, &x)| *out = f(x)),
        _ => out.iter_mut().enumerate().for_each(|(index, out)| *out = f(source[lane.at(index)])),
    })
}

pub fn select(cx: Context, condition: &Value, a: &Value, b: &Value, shape: &[usize]) -> Result<Value> {
    let condition = condition.broadcast(shape)?;
    let a = a.broadcast(shape)?;
    let b = b.broadcast(shape)?;
    let conditions = condition.buffer::<bool>()?;
    with_element!(a.dtype, T => {
            let chosen = a.buffer::<T>()?;
    let others = b.buffer::<T>()?;
            cx.map([&a.layout, &b.layout, &condition.layout], &|out: &mut [T], [a, b, condition]| {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = if conditions[condition.at(index)] { chosen[a.at(index)] } else { others[b.at(index)] };
                }
            })
        })
}

pub fn cast(cx: Context, x: &Value, dtype: DType) -> Result<Value> {
    if x.dtype == dtype {
        return Ok(x.clone());
    }
    with_element!(x.dtype, S => with_element!(dtype, T => each(cx, x, S::cast::<T>)))
}
