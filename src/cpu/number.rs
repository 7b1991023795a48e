//! Arithmetic on single elements: conversions between types, and every binary function for each type.

use half::f16;

use crate::graph::Binary;
use crate::tensor::Element;

/// Any element type.
pub trait Scalar: Element {
    fn from_float(value: f32) -> Self;
    fn from_double(value: f64) -> Self;
    fn from_integer(value: i64) -> Self;
    /// Converts as the `Cast` operator does.
    fn cast<T: Scalar>(self) -> T;
    fn widened(self) -> Widened;
}

/// An element of any type, held without loss in the type that `Cast` converts it through.
#[derive(Clone, Copy)]
pub enum Widened {
    Float(f32),
    Double(f64),
    Integer(i64),
}

impl Widened {
    #[inline(always)]
    pub fn cast<T: Scalar>(self) -> T {
        match self {
            Self::Float(value) => T::from_float(value),
            Self::Double(value) => T::from_double(value),
            Self::Integer(value) => T::from_integer(value),
        }
    }
}

macro_rules! scalars {
    ($(
        $rust:ty: $through:ident as $widened:ident,
        |$float:ident| $from_float:expr, |$integer:ident| $from_integer:expr;
    )+) => {$(
        impl Scalar for $rust {
            #[inline(always)]
            fn from_float($float: f32) -> Self {
                $from_float
            }

            #[inline(always)]
            fn from_double($float: f64) -> Self {
                $from_float
            }

            #[inline(always)]
            fn from_integer($integer: i64) -> Self {
                $from_integer
            }

            #[inline(always)]
            fn cast<T: Scalar>(self) -> T {
                T::$through(self.into())
            }

            fn widened(self) -> Widened {
                Widened::$widened(self.into())
            }
        }
    )+};
}

// A float that is out of range for a byte wraps like an integer, as it does in NumPy and ONNX Runtime.
scalars! {
    f32: from_float as Float, |float| float as _, |integer| integer as f32;
    f64: from_double as Double, |float| float as _, |integer| integer as f64;
    f16: from_float as Float, |float| f16::from_f32(float as _), |integer| f16::from_f64(integer as f64);
    i64: from_integer as Integer, |float| float as i64, |integer| integer;
    i32: from_integer as Integer, |float| float as i32, |integer| integer as i32;
    i8: from_integer as Integer, |float| float as i32 as i8, |integer| integer as i8;
    u8: from_integer as Integer, |float| float as i32 as u8, |integer| integer as u8;
    bool: from_integer as Integer, |float| float != 0.0, |integer| integer != 0;
}

/// An element type that operators compute on: all but `f16`.
pub trait Number: Scalar {
    const LOWEST: Self;
    const HIGHEST: Self;

    /// Computes `function(self, b)`. Given a constant `function`, this compiles to that function alone. The shape rules
    /// keep each function to the types that have it, and callers refuse an integer division by zero.
    fn combine(self, function: Binary, b: Self) -> Self;

    #[inline(always)]
    fn plus(self, b: Self) -> Self {
        self.combine(Binary::Add, b)
    }

    #[inline(always)]
    fn times(self, b: Self) -> Self {
        self.combine(Binary::Mul, b)
    }

    /// Computes `min(max(self, low), high)`, but passes NaN through.
    #[inline(always)]
    fn clamped(self, low: Self, high: Self) -> Self {
        let raised = if self < low { low } else { self };
        if raised > high { high } else { raised }
    }

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! floats {
    ($($rust:ty: $bits:ty),+) => {$(
        impl Number for $rust {
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn combine(self, function: Binary, b: Self) -> Self {
                // NaN is propagated by its bits, because a loop that chooses between its old value and a new one
                // compiles to slow masked stores.
                let nan_bits = <$bits>::from(self.is_nan()).wrapping_neg();
                let or_nan = |value: Self| Self::from_bits(value.to_bits() | nan_bits);
                match function {
                    Binary::Add => self + b,
                    Binary::Sub => self - b,
                    Binary::Mul => self * b,
                    Binary::Div => self / b,
                    Binary::Rem => self % b,
                    Binary::Mod => match self % b {
                        rest if rest != 0.0 && (rest < 0.0) != (b < 0.0) => rest + b,
                        rest => rest,
                    },
                    Binary::Pow if b == 2.0 => self * self,
                    Binary::Pow => self.powf(b),
                    Binary::Min => or_nan(if self < b { self } else { b }),
                    Binary::Max => or_nan(if self > b { self } else { b }),
                    Binary::PRelu if self < 0.0 => self * b,
                    _ => self,
                }
            }
        }
    )+};
}

floats!(f32: u32, f64: u64);

macro_rules! integers {
    ($($rust:ty),+) => {$(
        impl Number for $rust {
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)]
            fn combine(self, function: Binary, b: Self) -> Self {
                let zero = Self::default();
                match function {
                    Binary::Add => self.wrapping_add(b),
                    Binary::Sub => self.wrapping_sub(b),
                    Binary::Mul => self.wrapping_mul(b),
                    Binary::Div if b != 0 => self.wrapping_div(b),
                    Binary::Rem if b != 0 => self.wrapping_rem(b),
                    Binary::Mod if b != 0 => match self.wrapping_rem(b) {
                        rest if rest != 0 && (rest < zero) != (b < zero) => rest + b,
                        rest => rest,
                    },
                    Binary::Min => self.min(b),
                    Binary::Max => self.max(b),
                    Binary::And => self & b,
                    Binary::Or => self | b,
                    Binary::Xor => self ^ b,
                    _ => self,
                }
            }
        }
    )+};
}

integers!(i64, i32, i8, u8);

impl Number for bool {
    const LOWEST: Self = false;
    const HIGHEST: Self = true;

    #[inline(always)]
    fn combine(self, function: Binary, b: Self) -> Self {
        u8::from(self).combine(function, b.into()) != 0
    }
}

/// Evaluates `$body`, a `Result`, with `$T` naming the [`Number`] type of `$dtype`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!(
            $dtype, $T in F32: f32, F64: f64, I64: i64, I32: i32, I8: i8, U8: u8, Bool: bool => $body
        )
    };
    ($dtype:expr, $T:ident in $($variant:ident: $rust:ty),+ => $body:expr) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $rust;
                $body
            })+
            other => Err($crate::error::error!(Unsupported, "this operator does not compute on {other}")),
        }
    };
}

/// Evaluates `$body`, a `Result`, with `$T` naming the float type of `$dtype`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!($dtype, $T in F32: f32, F64: f64 => $body)
    };
}

pub(super) use {with_float, with_number};
