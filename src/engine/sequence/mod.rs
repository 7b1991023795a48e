//! Sequences: requests to one replica in a fixed order, of which each takes some inputs from the outputs of the one before.
//!
//! `handle` is what a caller holds, `steps` keeps the order and ends a sequence, and `states` holds the tensors. A step is
//! an ordinary request, so the steps of different sequences share batches.

mod handle;
mod states;
mod steps;

pub use handle::Sequence;
