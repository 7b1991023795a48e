//! The Hopper tier's kernels, as Rust functions that write PTX. Nothing here calls a driver.
//!
//! A function runs once, when its pipeline is compiled. Rust's own loops and branches therefore unroll and specialise
//! the kernel, while operations on the types of `values` become instructions.

mod activation;
mod attention;
mod attention_mask;
mod attention_ranges;
mod column_tables;
mod counters;
mod divisor;
mod implicit_gemm;
mod integer_epilogue;
mod matmul;
mod matmul_arguments;
mod matmul_epilogue;
mod matmul_weights;
mod memory;
mod module;
mod ring;
mod rounding;
mod softmax;
mod split_f32;
mod split_k;
mod tile;
mod values;
mod wgmma;

pub use activation::{Formula, Logistic};
pub use attention::AttentionDesc;
pub use attention_mask::MaskStorage;
pub use divisor::Divisor;
pub use matmul_arguments::{
    IMPLICIT_GEMM, LOGISTIC, MatmulDesc, Operands, RESIDUAL_HAS_CODES, RESULT_HAS_CODES, ROUNDS_BEFORE_RESIDUAL,
    SCALES_BY_ROW, WgmmaTile,
};
pub use memory::{Element, ROW_VECTORS};
pub use module::PtxDesc;
