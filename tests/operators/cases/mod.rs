//! The table of cases, one family to a file.
//!
//! Software Vulkan takes about a third of a second for each distinct pipeline, so each case needs a reason.

pub mod attention;
pub mod chains;
pub mod channels;
pub mod control_flow;
pub mod convolution;
pub mod doubles;
pub mod elementwise;
pub mod fused_norm;
pub mod fusion;
pub mod indexing;
pub mod matmul;
pub mod numbers;
pub mod quantized;
pub mod recurrent;
pub mod reduction;
pub mod resampling;
mod separable;
pub mod shaping;
pub mod wide_integers;

use vkserve::testing::graph::Unary;

/// Sizes on both sides of a vector, a subgroup and a workgroup.
const EDGE_SIZES: [usize; 6] = [0, 1, 3, 63, 65, 257];

/// The functions that models put after a matmul or a convolution.
const ACTIVATIONS: [Unary; 13] = [
    Unary::Relu,
    Unary::Sigmoid,
    Unary::Tanh,
    Unary::Softplus,
    Unary::Gelu,
    Unary::GeluTanh,
    Unary::Silu,
    Unary::Mish,
    Unary::LeakyRelu { alpha: 0.1 },
    Unary::Elu { alpha: 0.7 },
    Unary::HardSigmoid { alpha: 0.2, beta: 0.5 },
    Unary::HardSwish { alpha: 1.0 / 6.0, beta: 0.5 },
    Unary::Clip { min: -0.25, max: 1.5 },
];
