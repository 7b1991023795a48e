//! Layers that several formats have, in terms of the operator set. Most are methods of the builder.
//!
//! Images are `[N,C,...]`.

mod branch;
pub mod einsum;
mod elementwise;
mod movement;
mod norm;
pub mod patches;
pub mod pooling;
pub mod sampling;
