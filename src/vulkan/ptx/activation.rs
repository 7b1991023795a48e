//! The activations that a PTX epilogue applies. They are those that the optimiser fuses, and follow `functions.glsl`.

use std::f32::consts::{LN_2, LOG2_E};

use bytemuck::{CheckedBitPattern, NoUninit};

use super::memory::{Element, Parameters};
use super::rounding::Rounding;
use super::values::Float;
use crate::graph::Unary;

/// Minimax fits to the logit of the normal distribution, in base 2. They give GELU within 4e-6 and 7e-8.
const GELU_F16: [f32; 5] = [-2.302_045_4, -0.105_226_69, 3.602_736_8e-4, 8.823_83e-5, -3.228_998_6e-6];
const GELU_F32: [f32; 7] =
    [-2.302_208, -0.104_837_51, 9.508_73e-5, 1.594_984_4e-4, -1.146_398_3e-5, 3.856_234_5e-7, -5.220_721e-9];

/// The activation that a kernel is specialised for. It gets the parameters at run time.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Formula {
    /// No activation, a clip or a [`Logistic`]. Flags tell them apart, so that most layers share their pipelines.
    Common,
    Tanh,
    Softplus,
    Mish,
    LeakyRelu,
    Elu,
    HardSigmoid,
    HardSwish,
    Quantize,
}

/// The coefficients of an activation of the form `gain / (1 + 2^(x * series(x²))) + offset`.
#[derive(Clone, Copy, Default)]
pub struct Logistic<T = f32> {
    series: [T; 7],
    /// Zero stands for `x` itself.
    gain: T,
    offset: T,
    /// Where `x²` is less than this, the offset would cancel, and the result is `x`.
    linear_below: T,
}

impl Logistic {
    /// Returns `None` if the form does not fit `activation` to the precision of `element`.
    pub fn of(activation: Unary, element: Element) -> Option<Self> {
        let gated = |terms: &[f32]| Self {
            series: std::array::from_fn(|power| terms.get(power).copied().unwrap_or(0.0)),
            ..Self::default()
        };
        let odd_cubic = |linear: f32, cubic: f32| gated(&[linear * -LOG2_E, cubic * -LOG2_E]);
        Some(match (activation, element) {
            (Unary::Silu, _) => odd_cubic(1.0, 0.0),
            (Unary::Sigmoid, _) => Self { gain: 1.0, ..odd_cubic(1.0, 0.0) },
            (Unary::GeluTanh, _) => odd_cubic(1.595_769, 1.595_769 * 0.044715),
            (Unary::Tanh, Element::F16) => Self { gain: 2.0, offset: -1.0, linear_below: 1e-4, ..odd_cubic(2.0, 0.0) },
            (Unary::Gelu, Element::F16) => gated(&GELU_F16),
            (Unary::Gelu, Element::F32) => gated(&GELU_F32),
            _ => return None,
        })
    }

    pub fn words(&self) -> Vec<u32> {
        self.series
            .iter()
            .chain([&self.gain, &self.offset, &self.linear_below])
            .map(|number| number.to_bits())
            .collect()
    }
}

impl Logistic<Float> {
    pub(super) fn read(parameters: &mut Parameters) -> Self {
        let [series @ .., gain, offset, linear_below] = [(); 10].map(|()| parameters.float());
        Self { series, gain, offset, linear_below }
    }

    pub(super) fn apply(&self, values: &[Float], element: Element) {
        let series = &self.series[..if element == Element::F16 { GELU_F16.len() } else { GELU_F32.len() }];
        let is_gated = self.gain.eq(0.0);
        for &x in values {
            // The limit keeps an infinity from meeting a coefficient of zero.
            let square = (x * x).min(1e4);
            let logistic = ((x * polynomial(square, series)).exp2() + 1.0).recip();
            let result = logistic.mul_add(Float::select(is_gated, x, self.gain), self.offset);
            x.set(Float::select(square.lt(self.linear_below), x, result));
        }
    }
}

impl Formula {
    /// Returns `None` for an activation that only the shaders have.
    pub fn of(activation: Option<Unary>, element: Element) -> Option<Self> {
        Some(match activation {
            None | Some(Unary::Relu | Unary::Clip { .. }) => Self::Common,
            Some(activation) if Logistic::of(activation, element).is_some() => Self::Common,
            Some(Unary::Tanh) => Self::Tanh,
            Some(Unary::Softplus) => Self::Softplus,
            Some(Unary::Mish) => Self::Mish,
            Some(Unary::LeakyRelu { .. }) => Self::LeakyRelu,
            Some(Unary::Elu { .. }) => Self::Elu,
            Some(Unary::HardSigmoid { .. }) => Self::HardSigmoid,
            Some(Unary::HardSwish { .. }) => Self::HardSwish,
            Some(Unary::Quantize(_)) => Self::Quantize,
            Some(_) => return None,
        })
    }

    /// The epilogue itself applies the common activations.
    pub(super) fn apply(self, x: Float, alpha: Float, beta: Float) -> Float {
        let hard_sigmoid = || x.mul_add(alpha, beta).at_least(0.0).at_most(1.0);
        match self {
            Self::Common => x,
            Self::Tanh => tanh(x),
            Self::Softplus => softplus(x),
            Self::Mish => x * tanh(softplus(x)),
            Self::LeakyRelu => Float::select(x.lt(0.0), x * alpha, x),
            Self::Elu => Float::select(x.lt(0.0), exp_m1(x) * alpha, x),
            Self::HardSigmoid => hard_sigmoid(),
            Self::HardSwish => x * hard_sigmoid(),
            Self::Quantize => Rounding::of_activation(alpha, beta).apply(x),
        }
    }
}

/// The `coefficients` start with the constant term.
fn polynomial(x: Float, coefficients: &[impl Into<Float> + Copy]) -> Float {
    let from_highest = coefficients.iter().rev().map(|&coefficient| coefficient.into());
    from_highest.reduce(|sum, coefficient| sum.mul_add(x, coefficient)).unwrap_or(Float::Literal(0.0))
}

/// Switches to a series near 0, where the direct form cancels.
fn exp_m1(x: Float) -> Float {
    let series = x * polynomial(x, &[1.0, 0.5, 1.0 / 6.0]);
    Float::select(x.abs().lt(0.03), series, (x * LOG2_E).exp2() - 1.0)
}

fn tanh(x: Float) -> Float {
    let e = exp_m1(x.abs() * -2.0);
    let negative = e * (e + 2.0).recip();
    Float::select(x.lt(0.0), negative, -negative)
}

fn softplus(x: Float) -> Float {
    let e = (x.abs() * -LOG2_E).exp2();
    let series = e * polynomial(e, &[1.0, -0.5, 1.0 / 3.0]);
    x.at_least(0.0) + Float::select(e.lt(0.03), series, (e + 1.0).log2() * LN_2)
}
