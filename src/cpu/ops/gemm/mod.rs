//! GEMM (matrix multiplication), on which `MatMul`, convolutions, attention and recurrent cells are built.
//!
//! From the outside in:
//!
//! | File | Job |
//! |---|---|
//! | `driver` | runs a batch of GEMMs on the threads, in the jobs that `partition` chooses |
//! | `cached` | runs GEMMs on one thread, and keeps their right operand packed from one to the next |
//! | `panel` | multiplies a band of rows by one panel of columns, a block of K at a time |
//! | `microkernel` | accumulates a tile of the output in SIMD registers |
//! | `lhs` | the left operand A, read in place or produced on demand |
//! | `rhs`, `packing` | the right operand B, and its packed layout |
//! | `unpacking` | reads a quantised B as floats |
//! | `integer` | multiplies a quantised A by a quantised B, in the jobs of `driver` |
//! | `fixed_point` | multiplies a few rows of floats by a quantised B in integers, in the same jobs |

mod cached;
mod driver;
mod fixed_point;
mod integer;
mod lhs;
mod microkernel;
mod packing;
mod panel;
mod partition;
mod rhs;
mod unpacking;

pub use cached::CachedMultiplier;
pub use driver::{GemmShape, LazyGemm};
pub use fixed_point::{FixedPointGemm, MAX_FIXED_POINT_ROWS};
pub use integer::{IntegerGemm, integer_weights};
pub use lhs::{BandReader, Lhs, RowReader, infallible_reader};
pub use microkernel::TILE_ROWS;
pub use packing::{PackedLayout, pieces};
pub use partition::{MAX_BAND_ROWS, band_rows};
pub use rhs::Rhs;
