//! A kernel's registers and literals, with arithmetic and control flow that emit instructions.

use std::fmt::{self, Display};
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Shr, Sub};

use super::module::{emit, fresh_name, place_label};

/// A 32-bit integer. Arithmetic wraps, and is unsigned unless a method's name says otherwise.
#[derive(Clone, Copy)]
pub enum Int {
    Register(u32),
    Literal(u32),
}

#[derive(Clone, Copy)]
pub enum Float {
    Register(u32),
    Literal(f32),
}

/// An address in global memory, or another value of 64 bits. An address in shared memory is an [`Int`].
#[derive(Clone, Copy)]
pub struct Address(u32);

#[derive(Clone, Copy)]
pub struct Predicate(u32);

pub trait Register: Copy + Display {
    /// A new register, whose contents are undefined.
    fn fresh() -> Self;
}

/// Emits an instruction whose first operand is a new register, and returns that register.
macro_rules! compute {
    ($opcode:expr $(, $operand:expr)+) => {{
        let result = $crate::vulkan::ptx::values::Register::fresh();
        $crate::vulkan::ptx::values::instruction($opcode, &[&result $(, &$operand)+]);
        result
    }};
}
pub(super) use compute;

pub fn instruction(opcode: &str, operands: &[&dyn Display]) {
    emit!("{opcode} {}", List(operands));
}

/// Shows operands with commas between them.
pub struct List<'a, T>(pub &'a [T]);

impl<T: Display> Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, operand) in self.0.iter().enumerate() {
            write!(f, "{}{operand}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

/// Runs `body` in the threads where `condition` holds.
pub fn when(condition: Predicate, body: impl FnOnce()) {
    let end = fresh_name();
    emit!("@!{condition} bra L{end}");
    body();
    place_label(end);
}

/// Runs `body` once, and again for as long as it returns true.
pub fn do_while(body: impl FnOnce() -> Predicate) {
    let start = fresh_name();
    place_label(start);
    emit!(".pragma \"nounroll\"");
    let again = body();
    emit!("@{again} bra L{start}");
}

/// Runs `body` for every `step`th number from 0 to below `end`, which must not be 0.
pub fn for_each(end: impl Into<Int>, step: u32, body: impl FnOnce(Int)) {
    let index = Int::variable(0);
    do_while(|| {
        body(index);
        index.set(index + step);
        index.lt(end)
    });
}

macro_rules! register {
    ($type:ident, $constructor:path, |$self:ident, $f:ident| $show:expr) => {
        impl Register for $type {
            fn fresh() -> Self {
                $constructor(fresh_name())
            }
        }

        impl Display for $type {
            fn fmt(&$self, $f: &mut fmt::Formatter) -> fmt::Result {
                $show
            }
        }
    };
}

register!(Address, Address, |self, f| write!(f, "%d{}", self.0));
register!(Predicate, Predicate, |self, f| write!(f, "%p{}", self.0));
register!(Int, Int::Register, |self, f| match self {
    Self::Register(name) => write!(f, "%r{name}"),
    Self::Literal(number) => write!(f, "{number}"),
});
register!(Float, Float::Register, |self, f| match self {
    Self::Register(name) => write!(f, "%r{name}"),
    Self::Literal(number) => write!(f, "0f{:08X}", number.to_bits()),
});

impl From<u32> for Int {
    fn from(number: u32) -> Self {
        Self::Literal(number)
    }
}

impl From<f32> for Float {
    fn from(number: f32) -> Self {
        Self::Literal(number)
    }
}

/// Implements Rust's binary operators, each as one instruction.
macro_rules! operators {
    ($type:ident: $($trait:ident $method:ident $opcode:literal),+) => {$(
        impl<T: Into<$type>> $trait<T> for $type {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                compute!($opcode, self, other.into())
            }
        }
    )+};
}

operators!(Int: Add add "add.u32", Sub sub "sub.u32", Mul mul "mul.lo.u32");
operators!(Int: BitAnd bitand "and.b32", BitXor bitxor "xor.b32", Shr shr "shr.u32");
operators!(Float: Add add "add.f32", Sub sub "sub.f32", Mul mul "mul.f32");
operators!(Predicate: BitAnd bitand "and.pred", BitOr bitor "or.pred");

/// The assembler emits a full division even by a literal, so the powers of two are shifts here.
impl<T: Into<Int>> Div<T> for Int {
    type Output = Self;

    #[expect(clippy::suspicious_arithmetic_impl)]
    fn div(self, divisor: T) -> Self {
        match divisor.into() {
            Self::Literal(divisor) if divisor.is_power_of_two() => self >> divisor.ilog2(),
            divisor => compute!("div.u32", self, divisor),
        }
    }
}

impl<T: Into<Int>> Rem<T> for Int {
    type Output = Self;

    fn rem(self, divisor: T) -> Self {
        let divisor = divisor.into();
        match divisor {
            Self::Literal(divisor) if divisor.is_power_of_two() => self & (divisor - 1),
            _ => self - self / divisor * divisor,
        }
    }
}

/// Implements methods of two operands, each as one instruction.
macro_rules! methods {
    ($type:ident -> $result:ident: $($method:ident $opcode:literal),+) => {
        impl $type {$(
            pub fn $method(self, other: impl Into<Self>) -> $result {
                compute!($opcode, self, other.into())
            }
        )+}
    };
}

methods!(Int -> Int: min "min.u32", max "max.u32", max_signed "max.s32", multiply_high "mul.hi.u32");
methods!(Int -> Predicate: eq "setp.eq.u32", lt "setp.lt.u32", gt_signed "setp.gt.s32");
methods!(Float -> Predicate: eq "setp.eq.f32", lt "setp.lt.f32");
// `min` and `max` ignore a NaN.
methods!(Float -> Float: min "min.f32", max "max.f32", at_least "max.NaN.f32", at_most "min.NaN.f32");

/// Implements what both kinds of 32-bit register have.
macro_rules! word_methods {
    ($($type:ident),+) => {$(
        impl $type {
            /// A register that may be [`Self::set`] later, such as in a loop.
            pub fn variable(initial: impl Into<Self>) -> Self {
                compute!("mov.b32", initial.into())
            }

            pub fn set(self, value: impl Into<Self>) {
                emit!("mov.b32 {self}, {}", value.into());
            }

            pub fn select(condition: Predicate, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
                compute!("selp.b32", then.into(), otherwise.into(), condition)
            }
        }
    )+};
}

word_methods!(Int, Float);

impl Int {
    pub fn thread() -> Self {
        compute!("mov.u32", "%tid.x")
    }

    pub fn workgroup() -> Self {
        compute!("mov.u32", "%ctaid.x")
    }

    /// This value, which all of a warp's lanes have. Knowing that, the assembler keeps it in a uniform register.
    pub fn warp_uniform(self) -> Self {
        compute!("shfl.sync.idx.b32", self, 0, 31, -1)
    }

    pub fn div_ceil(self, divisor: u32) -> Self {
        (self + (divisor - 1)) / divisor
    }

    pub fn byte(self, index: u32) -> Self {
        compute!("bfe.u32", self, 8 * index, 8)
    }

    /// Converts a signed number.
    pub fn to_float(self) -> Float {
        compute!("cvt.rn.f32.s32", self)
    }

    pub fn has_bits(self, mask: u32) -> Predicate {
        !(self & mask).eq(0)
    }
}

impl Float {
    pub fn from_bits(bits: Int) -> Self {
        compute!("mov.b32", bits)
    }

    pub fn to_bits(self) -> Int {
        compute!("mov.b32", self)
    }

    pub fn mul_add(self, factor: impl Into<Self>, term: impl Into<Self>) -> Self {
        compute!("fma.rn.f32", self, factor.into(), term.into())
    }

    pub fn abs(self) -> Self {
        compute!("abs.f32", self)
    }

    pub fn exp2(self) -> Self {
        compute!("ex2.approx.ftz.f32", self)
    }

    pub fn log2(self) -> Self {
        compute!("lg2.approx.ftz.f32", self)
    }

    pub fn recip(self) -> Self {
        compute!("rcp.approx.ftz.f32", self)
    }

    /// The value of the lane whose number differs from this one's by the bits of `lane_mask`.
    pub fn shuffle_xor(self, lane_mask: u32) -> Self {
        compute!("shfl.sync.bfly.b32", self, lane_mask, 31, -1)
    }
}

impl Neg for Float {
    type Output = Self;

    fn neg(self) -> Self {
        compute!("neg.f32", self)
    }
}

impl Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        compute!("not.pred", self)
    }
}

impl Address {
    pub fn null() -> Self {
        compute!("mov.b64", 0)
    }

    /// The address of element `index` of an array that starts here.
    pub fn at(self, index: impl Into<Int>, element_bytes: u32) -> Self {
        compute!("mad.wide.u32", index.into(), element_bytes, self)
    }

    pub fn plus(self, bytes: u32) -> Self {
        compute!("add.u64", self, bytes)
    }
}
