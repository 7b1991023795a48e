//! Lowerings that several importers share. Each composes one layer from the graph's operators, mostly as a method of
//! the builder.
//!
//! Images are `[N,C,...]`.

mod conditional;
pub mod einsum;
mod elementwise;
pub mod grid_sample;
pub mod im2col;
mod movement;
pub mod norm;
pub mod pooling;
mod quantize;
