//! Element types, and the typed storage behind a tensor.

use std::fmt;

use bytemuck::{checked, try_cast_slice};
use half::f16;
use prost::bytes::Bytes;

use super::quantized_constant::QuantizedElements;

macro_rules! element_types {
    ($($(#[$doc:meta])* $variant:ident($rust:ty) = $name:literal, $widen:expr, $cast:path;)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)+
        }

        impl DType {
            /// Bytes per element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)+
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)+
                })
            }
        }

        /// A vector of any element type.
        #[derive(Debug)]
        pub enum Data {
            $($variant(Vec<$rust>),)+
            /// Elements in a buffer that has another owner, and that is aligned for them.
            Shared(DType, Bytes),
            /// The `F32` elements of a constant of a graph, which cannot be borrowed.
            Quantized(Box<QuantizedElements>),
        }

        impl Data {
            pub fn dtype(&self) -> DType {
                match self {
                    $(Self::$variant(_) => DType::$variant,)+
                    Self::Shared(dtype, _) => *dtype,
                    Self::Quantized(_) => DType::F32,
                }
            }

            pub fn bytes(&self) -> &[u8] {
                match self {
                    $(Self::$variant(values) => bytemuck::cast_slice(values),)+
                    Self::Shared(_, bytes) => bytes,
                    Self::Quantized(elements) => elements.matrix.bytes(),
                }
            }

            #[inline]
            pub fn widened(&self, index: usize) -> f64 {
                match self {
                    $(Self::$variant(values) => $widen(values[index]),)+
                    $(Self::Shared(DType::$variant, _) => $widen(<$rust>::view(self).unwrap_or_default()[index]),)+
                    Self::Quantized(elements) => elements.get(index).into(),
                }
            }
        }

        $(
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }

            impl Stored for $rust {
                fn wrap(values: Vec<Self>) -> Data {
                    Data::$variant(values)
                }

                fn view(data: &Data) -> Option<&[Self]> {
                    match data {
                        Data::$variant(values) => Some(values),
                        Data::Shared(DType::$variant, bytes) => $cast(bytes).ok(),
                        _ => None,
                    }
                }

                fn take(data: Data) -> Option<Vec<Self>> {
                    match data {
                        Data::$variant(values) => Some(values),
                        other => Self::view(&other).map(<[Self]>::to_vec),
                    }
                }
            }
        )+
    };
}

element_types! {
    /// 32-bit float.
    F32(f32) = "f32", f64::from, try_cast_slice;
    /// 16-bit IEEE float.
    F16(f16) = "f16", f64::from, try_cast_slice;
    /// 64-bit signed integer.
    I64(i64) = "i64", |value| value as f64, try_cast_slice;
    /// 32-bit signed integer.
    I32(i32) = "i32", f64::from, try_cast_slice;
    /// 8-bit signed integer.
    I8(i8) = "i8", f64::from, try_cast_slice;
    /// 8-bit unsigned integer.
    U8(u8) = "u8", f64::from, try_cast_slice;
    /// One byte, 0 or 1.
    Bool(bool) = "bool", f64::from, checked::try_cast_slice;
    /// 64-bit float. Operators on it run on the CPU.
    F64(f64) = "f64", f64::from, try_cast_slice;
}

impl DType {
    /// Returns true for `F16`, `F32` and `F64`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }
}

/// A Rust type that a [`Tensor`](super::Tensor) can hold. It cannot be implemented outside this crate.
pub trait Element: Stored + Copy + Default + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

/// Moves vectors in and out of [`Data`], and seals [`Element`].
pub trait Stored: Sized {
    #[doc(hidden)]
    fn wrap(values: Vec<Self>) -> Data;
    #[doc(hidden)]
    fn view(data: &Data) -> Option<&[Self]>;
    #[doc(hidden)]
    fn take(data: Data) -> Option<Vec<Self>>;
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(
            @each $dtype, $T, $body,
            F32: f32, F16: ::half::f16, F64: f64, I64: i64, I32: i32, I8: i8, U8: u8, Bool: bool
        )
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($variant:ident: $rust:ty),+) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $rust;
                $body
            })+
        }
    };
}

pub(crate) use with_element;
